"""The forward pass over a paged cache, and the loop that draws tokens, as pure functions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Key, UInt32

from jaxrl_llm.models import head
from jaxrl_llm.models.architecture import LayerSpec
from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.models.experts import Chosen
from jaxrl_llm.models.layers import Layer, LayerEmbeddings
from jaxrl_llm.models.mixers import delta_net
from jaxrl_llm.models.mixers.attention import rotated
from jaxrl_llm.models.modules import Hidden
from jaxrl_llm.models.paged_attention import Layout, paged_attention, record
from jaxrl_llm.models.rope import Rotation
from jaxrl_llm.parallel.arrays import Packed
from jaxrl_llm.parallel.mesh import constrain
from jaxrl_llm.sampling.jax.draw import Drawn, draw
from jaxrl_llm.sampling.jax.scheduler import Batch
from jaxrl_llm.sampling.jax.weights import Weights
from jaxrl_llm.sampling.sampler import SamplingParams

Cache = Any  # one layer's pages, or its `delta_net.States`
Caches = dict[int, Cache]  # by the number of the layer that writes it
EXPERTS = -1  # router replay keeps each token's experts under this key, in pages that are shared like the others


class LoopConstants(NamedTuple):
    """Computed before the loop. Inside it, XLA would compute RoPE's sines again for every head of every layer."""

    batch: Batch
    rotations: list[Rotation | None]  # for each kind of layer, at each step
    keys: Key[Array, "shard slot"]


class LoopState(NamedTuple):
    step: Int[Array, ""]
    is_running: Bool[Array, ""]
    tokens: Int[Array, "shard slot"]
    is_live: Bool[Array, "shard slot"]
    counts: Int[Array, "shard slot"]  # how many tokens each has drawn
    drawn: Drawn | None  # [shard, slot, step]


class Stages:
    """Prefill and decoding, in stages that are each wrapped in `jit`, so that a layer is traced only once.

    Under an outer jit, the stages become one program.
    """

    def __init__(self, kernels: Mapping[str, str], jit: Callable[..., Any], while_loop: Callable[..., Any]) -> None:
        """`kernels` names the paged attention kernel of each stack of layers."""
        # JAX caches programs by function. A partial is a new one, whose programs are freed with the sampler.
        self._begin = jit(functools.partial(_begin), static_argnums=(0, 1))
        self._embed, self._draw = jit(functools.partial(_embed)), jit(functools.partial(_draw), static_argnums=0)
        self._layer = jit(functools.partial(_layer, kernels), static_argnums=0, donate_argnames="cache")
        self._record, self._while_loop = jit(functools.partial(_record), donate_argnums=1), while_loop

    def prefill(self, weights: Weights, caches: Caches, packed: Packed) -> Caches:
        return self._forward(weights, caches, *self._begin(None, 1, weights.decoder, packed))[1]

    def decode(
        self, sampling: SamplingParams, steps: int, weights: Weights, caches: Caches, min_live: Any, packed: Packed
    ) -> tuple[Caches, tuple[Drawn, Array]]:
        """Runs the batch's tokens, then draws up to `steps` tokens while at least `min_live` sequences are running."""
        constants, state = self._begin(sampling, steps, weights.decoder, packed)

        def step(carry: tuple[Caches, LoopState]) -> tuple[Caches, LoopState]:
            hidden, caches = self._forward(weights, carry[0], constants, carry[1])
            return caches, self._draw(sampling, weights.decoder, constants, carry[1], hidden, min_live)

        caches, state = self._while_loop(lambda carry: carry[1].is_running, step, (caches, state))
        return caches, (state.drawn, state.counts)

    def _forward(
        self, weights: Weights, caches: Caches, constants: LoopConstants, state: LoopState
    ) -> tuple[Hidden, Caches]:
        arch = weights.decoder.arch
        x, embeddings, rotations, layout = self._embed(weights.decoder, constants, state)
        by_kind, caches = dict(zip(dict.fromkeys(arch.layers), rotations, strict=True)), dict(caches)
        chosen = [None] * arch.num_layers
        for n, (spec, layer, owner) in enumerate(zip(arch.layers, weights.layers, arch.cache_owners, strict=True)):
            x, caches[owner], chosen[n] = self._layer(
                spec, layer, by_kind[spec], layout, x, embeddings[n], caches[owner]
            )
        if EXPERTS in caches:
            caches[EXPERTS] = self._record(layout, caches[EXPERTS], chosen)
        return x, caches


def _begin(
    sampling: SamplingParams | None, steps: int, decoder: Decoder, packed: Packed
) -> tuple[LoopConstants, LoopState]:
    batch, drawn = packed.unpacked(), None
    starts, keys = batch.layout.positions, jax.vmap(jax.vmap(_sample_key))(batch.keys)
    rotations = decoder.rotations(starts + jnp.arange(steps)[:, None, None])
    if sampling:
        logits = jax.ShapeDtypeStruct((*starts.shape, decoder.arch.vocab_size), jnp.float32)
        one = jax.eval_shape(functools.partial(_draw_each, sampling), keys, logits, starts, starts)
        drawn = jax.tree.map(lambda x: jnp.zeros((*x.shape[:2], steps, *x.shape[2:]), x.dtype), one)
    state = LoopState(jnp.int32(0), jnp.bool(True), batch.tokens, starts >= 0, jnp.zeros_like(starts), drawn)
    return LoopConstants(batch, list(rotations.values()), keys), state


def _embed(
    decoder: Decoder, constants: LoopConstants, state: LoopState
) -> tuple[Hidden, list[LayerEmbeddings], list[Rotation], Layout]:
    positions = jnp.where(state.is_live, constants.batch.layout.positions + state.step, -1)
    x, per_layer = decoder.embed(state.tokens, lambda table, ids, dtype: constrain(table[ids].astype(dtype), "batch"))
    own = [None if per_layer is None else per_layer[n] for n in range(decoder.arch.num_layers)]
    rotations = jax.tree.map(lambda x: x[state.step], constants.rotations)
    return x, own, rotations, constants.batch.layout._replace(positions=positions)


def _layer(
    kernels: Mapping[str, str],
    spec: LayerSpec,
    layer: Layer,
    rotation: Rotation | None,
    layout: Layout,
    x: Hidden,
    own: LayerEmbeddings,
    cache: Cache,
) -> tuple[Hidden, Cache, Chosen]:
    attend = rotated(functools.partial(paged_attention, kernels[spec.stack], layout, cache), spec, rotation)
    x, cache, routing = layer(
        x, functools.partial(delta_net.cached, layout, cache) if spec.config.delta else attend, own
    )
    return x, cache, routing.chosen if routing else None


def _record(layout: Layout, cache: Cache, by_layer: list[Chosen]) -> Cache:
    none = jnp.zeros_like(next(x for x in by_layer if x is not None))
    return record(layout, cache, jnp.concatenate([none if x is None else x for x in by_layer], axis=-1))


def _draw(
    sampling: SamplingParams, decoder: Decoder, constants: LoopConstants, state: LoopState, x: Hidden, min_live: Array
) -> LoopState:
    n, logits = state.step, head.capped(head.logits(decoder.norm(x), decoder.head()), decoder.arch.logit_cap)
    new = _draw_each(sampling, constants.keys, logits, state.tokens, constants.batch.drawn + n)
    drawn = jax.tree.map(lambda whole, one: jax.lax.dynamic_update_index_in_dim(whole, one, n, 2), state.drawn, new)
    has_stopped = (new.tokens[..., None] == jnp.array(sampling.stop_ids, jnp.int32)).any(-1)
    is_live = state.is_live & (n + 1 < constants.batch.budgets) & ~has_stopped
    return LoopState(n + 1, is_live.sum() >= min_live, new.tokens, is_live, state.counts + state.is_live, drawn)


def _draw_each(sampling: SamplingParams, *by_slot: Any) -> Drawn:
    def one(key: Key[Array, ""], logits: Array, previous: Array, position: Array) -> Drawn:
        return draw(jax.random.fold_in(key, position), logits, previous, position, sampling)

    return jax.vmap(jax.vmap(one))(*by_slot)


def _sample_key(key: UInt32[Array, "5"]) -> Key[Array, ""]:
    return functools.reduce(jax.random.fold_in, key[1:], jax.random.key(key[0], impl="threefry2x32"))
