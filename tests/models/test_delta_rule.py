"""The chunked rule on forests, against the recurrence written out for each token."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxrl_llm.data.packing import PrefixTree
from jaxrl_llm.models.kernels import delta_rule

SIZE, HEADS = 330, 2


def forest(shape):
    """Each sequence keeps some share of the one before it, and adds tokens."""
    tree, last, parent = PrefixTree(), [], np.full(SIZE, -1)
    for number, (share, new) in enumerate(shape):
        if tree.size + new <= SIZE:
            slots = tree.add(np.array(last := last[: round(share * len(last))] + [number] * new))
            parent[slots[1:]] = slots[:-1]
    return *tree.arrays(SIZE)[1:], parent


def inputs():
    random = np.random.default_rng(0)
    q, k, v, weights = (random.normal(size=(SIZE, HEADS, size)) for size in (4, 4, 3, 3))
    log_decay = -random.exponential(size=(SIZE, HEADS)) * [0.003, 3]  # one head remembers, and one forgets at once
    arrays = q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, log_decay, random.uniform(size=(SIZE, HEADS))
    return [np.float32(x) for x in arrays], np.float32(weights)


def by_token(q, k, v, log_decay, beta, parent, span_end):
    def one(states, n):
        state = states[parent[n]] * jnp.exp(log_decay[n])[:, None, None]  # the last of them stays 0
        state += jnp.einsum("hk,h,hv->hkv", k[n], beta[n], v[n] - jnp.einsum("hk,hkv->hv", k[n], state))
        return states.at[n].set(state), jnp.einsum("hk,hkv->hv", q[n], state)

    return jax.lax.scan(one, jnp.zeros((SIZE + 1, HEADS, 4, 3)), jnp.arange(SIZE))[1]


@jax.jit(static_argnums=0)
def with_gradients(rule, parent, span_end):
    arrays, weights = inputs()
    out, backward = jax.vjp(lambda *x: rule(*x, parent, span_end) * (span_end > 0)[:, None, None], *arrays)
    return out, *backward(jnp.asarray(weights))


def error(*arguments, parent):
    pairs = zip(
        with_gradients(delta_rule.chunked, *arguments), with_gradients(by_token, parent, arguments[1]), strict=True
    )
    return max(float(abs(ours - expected).max() / (abs(expected).max() + 1e-9)) for ours, expected in pairs)


@hypothesis.given(
    st.lists(st.tuples(st.floats(0, 1), st.sampled_from([1, 2, 20, 63, 64, 65, 140])), min_size=1, max_size=25)
)
@hypothesis.example([(0, 200), (0.9, 3), (0.5, 3), (0.4, 3), (0, 3), (1, 100)])
def test_values_and_gradients_follow_ancestors(shape):
    positions, span_end, parent = forest(shape)
    np.testing.assert_array_equal(jax.jit(delta_rule.parents)(positions), parent)
    assert error(parent, span_end, parent=parent) < 1e-4


@pytest.mark.parametrize("prompt", [10, 100])
def test_a_leak_between_siblings_would_be_seen(prompt):
    _, _, parent = forest([(0, prompt + 30), (prompt / (prompt + 30), 30)])
    _, span_end, neighbours = forest([(0, prompt + 60)])
    assert error(neighbours, span_end, parent=parent) > 0.1
