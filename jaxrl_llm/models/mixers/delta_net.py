"""The gated delta net (arXiv:2412.06464): a short convolution, and then a recurrence whose state has a fixed size.

How tokens follow each other is up to the caller's `recur`: `packed` in training, and `cached` in sampling.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl_llm.models.architecture import Delta, ModelConfig
from jaxrl_llm.models.kernels import delta_rule
from jaxrl_llm.models.lookup import take_rows
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.modules import Heads, Hidden, Linear, Projecting, RMSNorm, placeholder
from jaxrl_llm.models.paged_attention import CACHE_AXES, Layout
from jaxrl_llm.parallel.mesh import constrain, platform, spec

AT_ONCE = 128  # the most states that a step of decoding works on


class Inputs(NamedTuple):
    channels: Float[Array, "*token key_heads channel"]  # a head's query, key and values, before the convolution
    log_decay: Float[Array, "*token value_heads"]
    beta: Float[Array, "*token value_heads"]


class States(NamedTuple):
    """One layer's cache, with a slot for each sequence."""

    matrices: Float[Array, "slot key value_heads value"]
    tails: Float[Array, "slot tap key_heads channel"]  # the last tokens' channels, the latest first


Taps = Float[Array, "tap key_heads channel"]  # the convolution's weights, from the current token backwards
Recur = Callable[[Delta, Taps, Inputs], tuple[Heads, Any]]


class _Convolution(nnx.Module):
    def __init__(self, *shape: int) -> None:
        self.weight = placeholder(shape)


class GatedDeltaNet(Projecting):
    """Qwen has one projection and one convolution for its queries, keys and values. OLMo has three of each."""

    def __init__(self, arch: ModelConfig, lora: Lora | None) -> None:
        assert arch.delta
        layers, hidden, sizes, heads = arch.num_layers, arch.hidden_size, arch.delta, arch.delta.value_heads
        keys, values, self.sizes = sizes.key_heads * sizes.key_dim, heads * sizes.value_dim, sizes
        if sizes.is_split:
            self.inputs, norm, out = tuple(f"{x}_proj" for x in "qkvgab"), "o_norm", "o_proj"
            channels = {"q_conv1d": keys, "k_conv1d": keys, "v_conv1d": values}
        else:
            self.inputs, norm, out = tuple(f"in_proj_{x}" for x in ("qkv", "z", "a", "b")), "norm", "out_proj"
            channels = {"conv1d": 2 * keys + values}
        self.convolutions, self.outputs = tuple(channels), (norm, out)
        for name, size in zip(self.inputs, (*channels.values(), values, heads, heads), strict=True):
            setattr(self, name, Linear((layers, size, hidden), "heads", "embed", name=name, lora=lora))
        for name, size in channels.items():
            setattr(self, name, _Convolution(layers, size, 1, sizes.taps))
        self.A_log, self.dt_bias = placeholder((layers, heads)), placeholder((layers, heads))
        setattr(self, norm, RMSNorm(1e-5 if sizes.is_split else arch.norm_epsilon, 0.0, layers, sizes.value_dim))
        setattr(self, out, Linear((layers, hidden, values), "embed", "heads", name=out, lora=lora))

    def __call__(self, x: Hidden, recur: Recur) -> tuple[Hidden, Any]:
        def wide(value: Array) -> Array:
            """Float32, rounded to the compute type, which is all that a sampler or an export has of most weights."""
            limits = jnp.finfo(x.dtype)
            return jax.lax.reduce_precision(value.astype(jnp.float32), limits.nexp, limits.nmant)

        (*channels, gate, a, b), (norm, project) = self.projections(x), (getattr(self, name) for name in self.outputs)
        log_decay = -jnp.exp(self.A_log[...]) * jax.nn.softplus(wide(a) + wide(self.dt_bias[...]))
        taps = self._by_head([wide(getattr(self, name).weight[...])[:, 0, ::-1].T for name in self.convolutions])
        inputs = Inputs(self._by_head(channels), log_decay, self.sizes.max_beta * jax.nn.sigmoid(wide(b)))
        out, cache = recur(self.sizes, taps, jax.tree.map(lambda y: constrain(y, "batch", "tokens", "heads"), inputs))
        return project((norm(out).reshape(gate.shape) * jax.nn.silu(wide(gate))).astype(x.dtype)), cache

    def _by_head(self, parts: list[Array]) -> Array:
        """Hugging Face has all the queries, then the keys, then the values."""
        keys = self.sizes.key_heads * self.sizes.key_dim
        parts = parts if self.sizes.is_split else jnp.split(parts[0], [keys, 2 * keys], axis=-1)
        return jnp.concatenate([x.reshape(*x.shape[:-1], self.sizes.key_heads, -1) for x in parts], axis=-1)


def packed(positions: Int[Array, "row token"], span_end: Int[Array, "row token"]) -> Recur:
    """The recurrence over packed rows. The convolution and the state follow a token's ancestors in the tree."""

    def of_row(sizes: Delta, taps: Taps, inputs: Inputs, parent: Array, span_end: Array) -> Array:
        earlier, mixed = inputs.channels, inputs.channels * taps[0]
        for tap in taps[1:]:
            rows = take_rows(earlier.reshape(len(parent), -1), jnp.maximum(parent, 0), earlier.dtype)
            earlier = jnp.where(parent[:, None] < 0, 0, rows).reshape(earlier.shape)
            mixed += earlier * tap
        return delta_rule.chunked(*_split(sizes, mixed, earlier.dtype), *inputs[1:], parent, span_end)

    def recur(sizes: Delta, taps: Taps, inputs: Inputs) -> tuple[Heads, None]:
        def local(taps: Taps, *rows: Any) -> Array:
            each = (jax.tree.map(lambda x, n=n: x[n], rows) for n in range(len(rows[1])))
            return jnp.stack([of_row(sizes, taps, *row) for row in each])

        if (mesh := jax.sharding.get_abstract_mesh()).empty:
            return local(taps, inputs, parent, span_end), None
        # A row is whole on a device. Those that split its tokens share out its heads instead, if there are enough.
        axis = "heads" if sizes.key_heads % (mesh.shape["tensor"] * mesh.shape["context"]) else "all_heads"
        heads, whole = spec("batch", None, axis), spec("batch")
        sharded = jax.shard_map(
            local, in_specs=(spec(None, axis), heads, whole, whole), out_specs=heads, check_vma=False
        )
        return constrain(sharded(taps, inputs, parent, span_end), "batch", "tokens", "heads"), None

    parent = jax.vmap(delta_rule.parents)(positions)
    return recur


def empty_states(sizes: Delta, slots: int, dtype: jnp.dtype) -> States:
    matrices = jnp.zeros((slots, sizes.key_dim, sizes.value_heads, sizes.value_dim), jnp.float32)
    return States(matrices, jnp.zeros((slots, sizes.taps - 1, sizes.key_heads, sizes.channels), dtype))


def cached(layout: Layout, states: States, sizes: Delta, taps: Taps, inputs: Inputs) -> tuple[Heads, States]:
    """The recurrence for sampling. It goes token by token, so that results don't depend on where batches were cut."""
    slots, heads = spec(*CACHE_AXES), spec("batch", None, "heads")
    specs = slots, spec(None, "heads"), spec("batch"), heads
    local = functools.partial(_cached_on_a_device, sizes)
    return jax.shard_map(local, in_specs=specs, out_specs=(heads, slots), check_vma=False)(states, taps, layout, inputs)


def _cached_on_a_device(sizes: Delta, states: States, taps: Taps, *shard: Any) -> tuple[Array, States]:
    layout, inputs = jax.tree.map(lambda x: x[0], shard)
    index, is_decoding = jnp.arange(count := len(layout.rows)), len(layout.table) == len(layout.rows)
    each = min(count, 1 if platform() == "cpu" else AT_ONCE if is_decoding else 8)  # sequences at a time
    # A sequence's tokens are side by side. Every sequence's first goes before any one's second.
    turns = index - jax.lax.cummax(jnp.where(jnp.diff(layout.rows, prepend=-1) != 0, index, 0))
    turns, order = jax.lax.sort_key_val(jnp.where(layout.positions < 0, count, turns), index)
    turns, order = (jnp.pad(x, (0, each), constant_values=count) for x in (turns, order))

    def step(carry: tuple[Array, Array, States]) -> tuple[Array, Array, States]:
        done, out, states = carry
        is_taken = jax.lax.dynamic_slice_in_dim(turns, done, each) == turns[done]
        chosen = jnp.where(is_taken, jax.lax.dynamic_slice_in_dim(order, done, each), count)
        own, slots = jax.tree.map(lambda x: x[chosen], inputs), layout.states[layout.rows[chosen]]
        is_first = layout.positions[chosen, None, None, None] == 0  # its slot has another sequence's state
        matrix, tail = (jnp.where(is_first, 0, x[slots]) for x in states)
        window = jnp.concatenate([own.channels[:, None], tail], axis=1)
        read, matrix = delta_rule.step(matrix, *_split(sizes, (window * taps).sum(1), tail.dtype), *own[1:])
        read, matrix, window = jax.lax.optimization_barrier((read, matrix, window))  # or all states would be copied
        slots = jnp.where(is_taken, slots, len(states.tails))
        states = States(
            *(x.at[slots].set(y, mode="drop") for x, y in zip(states, (matrix, window[:, :-1]), strict=True))
        )
        return done + is_taken.sum(), out.at[chosen].set(read, mode="drop"), states

    out = jnp.zeros((*inputs.beta.shape, sizes.value_dim), inputs.channels.dtype)
    _, out, states = jax.lax.while_loop(lambda carry: turns[carry[0]] < count, step, (jnp.int32(0), out, states))
    return out[None], states


def _split(
    sizes: Delta, mixed: Float[Array, "token key_heads channel"], dtype: jnp.dtype
) -> tuple[Array, Array, Array]:
    """The queries, keys and values of each value head, from the convolution's result."""
    q, k, v = jnp.split(jax.nn.silu(mixed), [sizes.key_dim, 2 * sizes.key_dim], axis=-1)
    q, k = (x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat(sizes.value_heads // sizes.key_heads, axis=1) for x in (q * sizes.key_dim**-0.5, k))
    return q, k, v.reshape(len(v), -1, sizes.value_dim).astype(dtype)
