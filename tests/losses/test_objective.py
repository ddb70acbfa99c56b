import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_llm import losses

MASK = np.arange(5) < np.array([5, 3, 1, 4])[:, None]


def arrays(seed=0):
    random = np.random.default_rng(seed)
    logprobs = -random.uniform(0.5, 3, MASK.shape).astype(np.float32)
    noise = random.normal(0, 0.6, (2, *MASK.shape)).astype(np.float32)
    return {"logprobs": logprobs, "old_logprobs": logprobs + noise[0], "ref_logprobs": logprobs + noise[1]}


@jax.jit(static_argnums=1)
@jax.value_and_grad
def total_and_gradient(logprobs, objective, **others):
    inputs = losses.LossInputs.from_padded(
        logprobs, np.array([1.0, -0.5, 0.25, -1.0]), MASK, entropy=-logprobs, **others
    )
    values, _ = losses.policy_loss(inputs, objective)
    return losses.reduce_loss(values, inputs.mask, inputs.sequence_ids, objective.reduction, constant_length=5)


def gradient(objective, logprobs, **others):
    return np.asarray(total_and_gradient(logprobs, objective, **others)[1])


def test_clipped_surrogate_worked_by_hand():
    ratio, advantages = jnp.array([1.5, 0.5, 0.5, 1.5, 9.0, 1.25]), jnp.array([2.0, 2, -2, -2, -2, 2])

    def surrogate(ratio):
        return losses.clipped_surrogate(ratio, advantages, clip_low=0.2, clip_high=0.28, dual_clip=3.0)

    values, metrics = jax.jit(surrogate)(ratio)
    np.testing.assert_allclose(values, [-2.56, -1.0, 1.6, 3.0, 6.0, -2.5], rtol=1e-6)
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda r: surrogate(r)[0].sum()))(ratio), [0, -2, 0, 2, 0, -2])
    assert {name: np.flatnonzero(x).tolist() for name, x in metrics.items()} == {
        "clip/high": [0],
        "clip/low": [2],
        "clip/dual": [4],
    }


def test_kl_estimators_worked_by_hand():
    policy, reference = np.log([0.5]), np.log([0.25])
    expected = {"k1": math.log(2), "k2": math.log(2) ** 2 / 2, "k3": math.log(2) - 0.5}
    found = jax.jit(lambda: {name: losses.kl_estimate(policy, reference, name)[0] for name in expected})()
    assert jax.tree.map(float, found) == pytest.approx(expected)


@pytest.mark.parametrize(("reduction", "expected"), [("token", 1.5), ("sequence", 2.0), ("constant", 0.6)])
def test_micro_batches_add_up_to_the_whole(reduction, expected):
    """2 tokens at loss 3 and 6 at loss 1, beside a reply that is masked out."""
    values = np.array([3.0] * 2 + [1.0] * 6 + [math.nan] * 3)
    mask, ids = np.arange(11) < 8, np.array([0] * 2 + [1] * 6 + [2] * 3)
    reduce = jax.jit(functools.partial(losses.reduce_loss, reduction=reduction, constant_length=10))
    assert reduce(values, mask, ids) == pytest.approx(expected)
    parts = [float(reduce(values[at], mask[at], ids[at], num_tokens=8, num_sequences=2)) for at in np.s_[:2, 2:]]
    assert sum(parts) == pytest.approx(expected)


@pytest.mark.parametrize("loss", [losses.grpo_loss, losses.rloo_loss])
def test_on_policy_the_gradient_is_reinforce(loss):
    advantages = np.array([1.0, -0.5, 0.25, -1.0])
    slope = jax.jit(jax.grad(lambda x: loss(losses.LossInputs.from_padded(x, advantages, MASK))[0].sum()))
    got = slope(arrays()["logprobs"])
    np.testing.assert_allclose(got, -advantages[:, None] * MASK, atol=1e-6)


@pytest.mark.parametrize("preset", losses.PRESETS)
@pytest.mark.parametrize("extreme", [150.0, -150.0])
def test_extreme_and_masked_values_give_finite_gradients(preset, extreme):
    objective = dataclasses.replace(losses.PRESETS[preset], beta=0.1, kl_in="loss", entropy_bonus=0.1)
    values = {name: np.where(MASK, x, np.nan) for name, x in arrays().items()}
    values["old_logprobs"][:2, 0] -= extreme
    values["ref_logprobs"][:2, 0] += extreme
    total, got = jax.device_get(total_and_gradient(values.pop("logprobs"), objective, **values))
    assert np.isfinite(total) and np.isfinite(np.square(got).sum())
    assert got[MASK].any() and not got[~MASK].any()


@pytest.mark.parametrize(
    "change",
    [
        {"surrogate": "cispo"},
        {"ratio": "sequence_mean"},
        {"ratio": "sequence_sum"},
        {"clip_low": 0.9},
        {"clip_high": 2.0},
        {"dual_clip": 1.05},
        {"beta": 0.2},
        {"kl_estimator": "k1"},
        {"kl_in": "reward"},
        {"kl_times_ratio": False},
        {"entropy_bonus": 0.1},
        {"reduction": "sequence"},
        {"reduction": "constant"},
    ],
    ids=str,
)
def test_every_option_changes_the_gradient(change):
    base = losses.Objective(beta=0.1)
    assert abs(gradient(base, **arrays()) - gradient(dataclasses.replace(base, **change), **arrays())).max() > 1e-3


@given(st.sampled_from(list(losses.PRESETS)), st.integers(0, 1000), st.permutations(range(MASK.size)))
def test_the_layout_of_tokens_changes_nothing(preset, seed, order):
    objective = losses.PRESETS[preset]
    padded = losses.LossInputs.from_padded(advantages=np.array([1.0, -1, 2, -2]), mask=MASK, **arrays(seed))
    shuffled = jax.tree.map(lambda x: np.asarray(x).ravel()[order], padded)
    loss = jax.jit(losses.policy_loss, static_argnums=1)
    expected = np.asarray(loss(padded, objective)[0]).ravel()[order]
    np.testing.assert_allclose(loss(shuffled, objective)[0], expected, rtol=1e-4, atol=1e-6)


def test_vmap_equals_a_loop():
    batches = [losses.LossInputs.from_padded(advantages=np.ones(4), mask=MASK, **arrays(seed)) for seed in range(3)]
    stacked, _ = jax.jit(jax.vmap(losses.rloo_loss))(jax.tree.map(lambda *x: np.stack(x), *batches))
    np.testing.assert_allclose(stacked, [jax.jit(losses.rloo_loss)(batch)[0] for batch in batches], rtol=1e-6)


def test_mistakes_are_refused():
    inputs = losses.LossInputs.from_padded(arrays()["logprobs"], np.ones(4), MASK)
    with pytest.raises(ValueError, match="one shape"):
        losses.grpo_loss(dataclasses.replace(inputs, advantages=jnp.ones((4, 1))))
    with pytest.raises(ValueError, match="ref_logprobs"):
        losses.grpo_loss(inputs, beta=0.1)
    with pytest.raises(ValueError, match="Unknown ratio"):
        losses.grpo_loss(inputs, ratio="sequence")
    with pytest.raises(ValueError, match="constant_length"):
        losses.reduce_loss(inputs.logprobs, inputs.mask, inputs.sequence_ids, "constant")


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (losses.grpo_loss, {"reduction": "sequence"}, "reduction"),
        (losses.grpo_loss, {"advantage": "nonsense"}, "advantage"),
        (losses.rloo_loss, {"advantage": "group"}, "advantage"),
        (losses.rloo_loss, {"beta": 0.1}, "beta does nothing"),
        (losses.grpo_loss, {"beta": 0.1, "kl_in": "reward"}, "beta does nothing"),
        (losses.grpo_loss, {"surrogate": "cispo", "dual_clip": 3.0}, "no dual_clip"),
        (lambda _, **options: losses.Objective(**options), {"advantage": "nonsense"}, "Unknown advantage"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(loss, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loss(losses.LossInputs.from_padded(advantages=np.ones(4), mask=MASK, **arrays()), **options)


def test_grpo_loss_passes_on_each_of_its_options():
    options = {"ratio": "sequence_mean", "clip_low": 0.01, "clip_high": 0.02, "dual_clip": 1.1, "entropy_bonus": 0.1}
    options |= {"beta": 0.3, "kl_estimator": "k2", "kl_times_ratio": False}
    options |= {"correction": "token_mask", "correction_floor": 0.7, "correction_cap": 1.2}
    others = {"sampler_logprobs": arrays()["logprobs"], "entropy": np.ones(MASK.shape)}
    inputs = losses.LossInputs.from_padded(advantages=np.array([1.0, -1, -2, -1]), mask=MASK, **arrays(), **others)
    for chosen in (options, {"surrogate": "cispo"}):
        expected = jax.jit(losses.policy_loss, static_argnums=1)(inputs, losses.Objective(**chosen))
        found = jax.jit(functools.partial(losses.grpo_loss, **chosen))(inputs)
        jax.tree.map(np.testing.assert_array_equal, found, expected)
