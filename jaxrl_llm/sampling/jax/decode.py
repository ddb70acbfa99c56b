"""The sampler's compiled programs, over slots that each hold a prompt and some sequences that complete it.

A prompt's keys and values are stored once for all its sequences. Slots begin at different times, but their
caches are rings that all turn together, so a step writes one column.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from jaxrl_llm.models import head
from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.attention import packed_attention
from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.models.layers import Heads, Layer
from jaxrl_llm.models.ops import MASKED_SCORE, contract
from jaxrl_llm.parallel.mesh import constrain
from jaxrl_llm.sampling.jax.draw import Drawn, draw
from jaxrl_llm.sampling.sampler import SamplingParams

PromptCache = tuple[Float[Array, "shard kv_heads slot head length"], Float[Array, "shard kv_heads slot length head"]]
# `sequence` is shard x kv_heads x slot x sample. Were these apart, XLA would copy the cache to merge them for a matmul.
CompletionCache = tuple[Float[Array, "sequence head new"], Float[Array, "sequence new head"]]
Packed = tuple[Float[Array, "layer shard size kv_heads head"], ...]  # keys and values
_GENERATOR = "threefry2x32"
_take = jax.vmap(lambda row, places: row[places])


class Prompts(NamedTuple):
    """For some of the slots. Packed as in training, so a system prompt is computed once for each shard."""

    tokens: Int[ArrayLike, "shard size"]
    positions: Int[ArrayLike, "shard size"]
    span_end: Int[ArrayLike, "shard size"]
    places: Int[ArrayLike, "shard slot length"]  # where each prompt's tokens are
    lengths: Int[ArrayLike, "shard slot"]  # 0 leaves a slot as it is


class Starts(NamedTuple):
    """Apart from `Prompts`, so that drawing isn't compiled again for each size of those."""

    lengths: Int[ArrayLike, "shard slot"]
    limits: Int[ArrayLike, "shard slot"]  # of its completions
    keys: UInt32[ArrayLike, "shard slot 5"]  # a DrawKey
    last_tokens: Int[ArrayLike, "shard slot"]


class Sequences(NamedTuple):
    prompt_lengths: Int[Array, "shard slot"]
    limits: Int[Array, "shard slot"]
    keys: UInt32[Array, "shard slot sample 2"]
    tokens: Int[Array, "shard slot sample new"]
    logprobs: Float[Array, "shard slot sample new"]
    kept: Int[Array, "shard slot sample new"]
    lengths: Int[Array, "shard slot sample"]
    is_live: Bool[Array, "shard slot sample"]


class Recent(NamedTuple):
    """The end of each sequence: all that the hosts need to fetch."""

    columns: Int[ArrayLike, "shard slot sample recent"]
    tokens: Int[ArrayLike, "shard slot sample recent"]
    logprobs: Float[ArrayLike, "shard slot sample recent"]
    kept: Int[ArrayLike, "shard slot sample recent"]
    lengths: Int[ArrayLike, "shard slot sample"]
    limits: Int[ArrayLike, "shard slot"]
    is_live: Bool[ArrayLike, "shard slot sample"]


class State(NamedTuple):
    sequences: Sequences
    prompts: list[PromptCache]  # by layer
    completions: list[CompletionCache]
    column: Int[Array, ""]  # of the rings, to be written next


class Move(NamedTuple):
    """Where each slot and sequence of a smaller state comes from, within its shard."""

    slots: Int[ArrayLike, "shard slot"]
    sequences: Int[ArrayLike, "shard slot sample"]
    is_live: Bool[ArrayLike, "shard slot sample"]


def empty(arch: ModelConfig, dtype: jnp.dtype, shape: tuple[int, int, int], length: int, new: int) -> State:
    """`shape` is of the shards, slots and sequences."""
    (shards, slots, sequences), kv_heads, size = shape, arch.num_kv_heads, arch.head_dim

    def caches(*rows: int, tokens: int) -> list[tuple[Array, Array]]:
        return [(jnp.zeros((*rows, size, tokens), dtype), jnp.zeros((*rows, tokens, size), dtype))] * arch.num_layers

    idle = Sequences(
        prompt_lengths=jnp.zeros(shape[:2], jnp.int32),
        limits=jnp.zeros(shape[:2], jnp.int32),
        keys=jnp.zeros((*shape, 2), jnp.uint32),
        tokens=jnp.zeros((*shape, new), jnp.int32),
        logprobs=jnp.zeros((*shape, new), jnp.float32),
        kept=jnp.zeros((*shape, new), jnp.int32),
        lengths=jnp.zeros(shape, jnp.int32),
        is_live=jnp.zeros(shape, bool),
    )
    prompts = caches(shards, kv_heads, slots, tokens=length)
    return _laid_out(State(idle, prompts, caches(shards * kv_heads * slots * sequences, tokens=new), jnp.int32(0)))


def prefill(decoder: Decoder, prompts: Prompts) -> tuple[Float[Array, "shard slot hidden"], Packed]:
    """The state that predicts each prompt's next token, and the keys and values of all."""
    tokens, positions, span_end, places, lengths = map(jnp.asarray, prompts)

    def attend(q: Heads, k: Heads, v: Heads, window: int) -> tuple[Heads, tuple[Heads, Heads]]:
        return packed_attention(q, k, v, span_end, decoder.attention, window, positions), (k, v)

    hidden, packed, _ = decoder(tokens, positions, attend)
    last = jnp.take_along_axis(places, jnp.maximum(lengths - 1, 0)[..., None], axis=-1)[..., 0]
    return constrain(_take(hidden, last), "batch"), tuple(constrain(x, None, "batch", None, "heads") for x in packed)


def stored_layer(cache: PromptCache, packed: Packed, layer: Int[Array, ""], prompts: Prompts) -> PromptCache:
    k, v = (jnp.moveaxis(_take(x[layer], prompts.places), 3, 1) for x in packed)
    is_new = jnp.asarray(prompts.lengths)[:, None, :, None, None] > 0
    stored = jnp.where(is_new, k.swapaxes(-1, -2), cache[0]), jnp.where(is_new, v, cache[1])
    return jax.tree.map(lambda x: constrain(x, "batch", "heads"), stored)


def begin(
    decoder: Decoder,
    old: Sequences,
    hidden: Float[Array, "shard slot hidden"],
    starts: Starts,
    sampling: SamplingParams,
) -> Sequences:
    """Draws the first token of each completion to a new prompt."""
    (lengths, limits, keys, last), shape = map(jnp.asarray, starts), old.is_live.shape
    keys = jax.vmap(jax.vmap(functools.partial(_sequence_keys, sequences=shape[-1])))(keys)
    new = Sequences(lengths, limits, keys, *old[3:6], jnp.zeros(shape, jnp.int32), jnp.ones(shape, bool))
    logits = head.logits(hidden, decoder.head())
    new = _append(
        new,
        jnp.broadcast_to(logits[:, :, None], (*shape, logits.shape[-1])),
        jnp.broadcast_to(last[..., None], shape),
        sampling,
    )

    def choose(x: Array, y: Array) -> Array:
        return constrain(jnp.where(jnp.expand_dims(lengths > 0, range(2, x.ndim)), x, y), "batch")

    return jax.tree.map(choose, new, old)


def decode(
    decoder: Decoder, layers: Sequence[Layer], state: State, steps: Int[Array, ""], sampling: SamplingParams
) -> State:
    """Draws up to `steps` more tokens for every live sequence. `layers` stand in for the decoder's stack."""
    shape, new = state.sequences.is_live.shape, sampling.max_new_tokens
    # Made before the loop. Inside it, XLA computes the sines again for every head of every layer.
    tables = decoder.rotations(state.sequences.prompt_lengths[..., None] + jnp.arange(new))

    def step(carry: tuple[Sequences, list[CompletionCache], Array]) -> tuple[Sequences, list[CompletionCache], Array]:
        sequences, caches, clock = carry
        index = jnp.maximum(sequences.lengths.max(-1) - 1, 0)  # a slot's live sequences are equally long

        def current(table: Array) -> Array:
            return jnp.take_along_axis(table, index[..., None, None, None], axis=2)[:, :, 0].repeat(shape[-1], 1)

        tokens = jnp.take_along_axis(sequences.tokens, index[..., None, None], axis=-1).reshape(shape[0], -1)
        attend = functools.partial(_attend, lengths=sequences.prompt_lengths, index=index, column=clock % new)
        rotations = {rope: jax.tree.map(current, table) for rope, table in tables.items()}
        hidden, caches = decoder.unrolled(layers, tokens, rotations, attend, [*zip(state.prompts, caches, strict=True)])
        logits = head.logits(hidden, decoder.head()).reshape(*shape, -1)
        return _append(sequences, logits, tokens.reshape(shape), sampling), caches, clock + 1

    sequences, caches, clock = jax.lax.while_loop(
        lambda carry: (carry[2] < state.column + steps) & carry[0].is_live.any(),
        step,
        (state.sequences, state.completions, state.column),
    )
    return _laid_out(State(sequences, state.prompts, caches, clock % new))


def recent(sequences: Sequences, count: int) -> Recent:
    columns = jnp.maximum(sequences.lengths[..., None] - 1 - jnp.arange(count), 0)
    tokens, logprobs, kept = (jnp.take_along_axis(x, columns, axis=-1) for x in sequences[3:6])
    return Recent(columns, tokens, logprobs, kept, sequences.lengths, sequences.limits, sequences.is_live)


def moved_sequences(sequences: Sequences, move: Move) -> Sequences:
    def take(x: Array) -> Array:
        return constrain(jax.vmap(_pick if x.ndim > 2 else lambda x, move: x[move.slots])(x, move), "batch")

    moved, is_live = jax.tree.map(take, sequences), constrain(jnp.asarray(move.is_live), "batch")
    return moved._replace(is_live=is_live, lengths=moved.lengths * is_live)


def moved_layer(prompt: PromptCache, completion: CompletionCache, move: Move) -> tuple[PromptCache, CompletionCache]:
    def take_slots(x: Array) -> Array:
        return constrain(jax.vmap(lambda x, slots: x[:, slots])(x, move.slots), "batch", "heads")

    def take_sequences(x: Array) -> Array:
        by_sequence = x.reshape(*prompt[0].shape[:3], -1, *x.shape[1:])
        return constrain(
            jax.vmap(jax.vmap(_pick, (0, None)))(by_sequence, move).reshape(-1, *x.shape[1:]), "batch_heads"
        )

    return jax.tree.map(take_slots, prompt), jax.tree.map(take_sequences, completion)


def _pick(x: Array, move: Move) -> Array:
    return x[jnp.asarray(move.slots)[:, None], move.sequences]


def _sequence_keys(key: UInt32[Array, "5"], sequences: int) -> UInt32[Array, "sequence 2"]:
    prompt_key = functools.reduce(jax.random.fold_in, key[1:4], jax.random.key(key[0], impl=_GENERATOR))
    keys = jax.vmap(jax.random.fold_in, (None, 0))(prompt_key, key[4] + jnp.arange(sequences, dtype=key.dtype))
    return jax.random.key_data(keys)


def _append(
    sequences: Sequences, logits: Float[Array, "shard slot sample vocab"], previous: Array, sampling: SamplingParams
) -> Sequences:
    def draw_one(key: Array, drawn: Array, logits: Array, previous: Array) -> Drawn:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl=_GENERATOR), drawn)
        return draw(key, logits, previous, drawn, sampling)

    tokens, logprobs, kept = jax.vmap(jax.vmap(jax.vmap(draw_one)))(sequences.keys, sequences.lengths, logits, previous)
    is_next = sequences.is_live[..., None] & (jnp.arange(sampling.max_new_tokens) == sequences.lengths[..., None])
    lengths, stops = sequences.lengths + sequences.is_live, jnp.array(sampling.stop_ids, jnp.int32)
    return sequences._replace(
        tokens=jnp.where(is_next, tokens[..., None], sequences.tokens),
        logprobs=jnp.where(is_next, logprobs[..., None], sequences.logprobs),
        kept=sequences.kept if kept is None else jnp.where(is_next, kept[..., None], sequences.kept),
        lengths=lengths,
        is_live=sequences.is_live & (lengths < sequences.limits[..., None]) & (tokens[..., None] != stops).all(-1),
    )


def _attend(
    caches: tuple[PromptCache, CompletionCache],
    q: Heads,
    k: Heads,
    v: Heads,
    window: int,
    *,
    lengths: Int[Array, "shard slot"],
    index: Int[Array, "shard slot"],
    column: Int[Array, ""],
) -> tuple[Heads, CompletionCache]:
    """The attention of a completion's token `index` over its prompt and its own completion, under one softmax."""
    prompt, completion = caches
    shards, kv_heads, slots, length, head_dim = prompt[1].shape
    rows, new, _ = completion[1].shape
    by_slot = shards, kv_heads, slots, -1

    def as_rows(x: Heads) -> Float[Array, "sequence query head"]:
        x = x.reshape(*x.shape[:2], kv_heads, -1, head_dim).swapaxes(1, 2)
        return constrain(x.reshape(rows, -1, head_dim), "batch_heads")

    keys = jax.lax.dynamic_update_slice_in_dim(completion[0], as_rows(k).swapaxes(1, 2), column, axis=2)
    values = jax.lax.dynamic_update_slice_in_dim(completion[1], as_rows(v), column, axis=1)
    queries, lengths, index = as_rows(q), lengths[:, None, :, None, None], index[:, None, :, None, None]
    # How far back each key is.
    in_prompt, in_completion = index + lengths - jnp.arange(length), (column - jnp.arange(new)) % new
    sees_prompt, sees_completion = in_prompt > index, in_completion <= index
    if window:
        sees_prompt, sees_completion = sees_prompt & (in_prompt < window), sees_completion & (in_completion < window)
    prompt_scores = contract("shpqd,shpdt->shpqt", queries.reshape(*by_slot, head_dim), prompt[0], jnp.float32)
    completion_scores = contract("rqd,rdt->rqt", queries, keys, jnp.float32).reshape(*by_slot, new)
    scores = jnp.concatenate(
        [
            jnp.where(sees_prompt, prompt_scores, MASKED_SCORE),
            jnp.where(sees_completion, completion_scores, MASKED_SCORE),
        ],
        -1,
    )
    weights = jax.nn.softmax(scores * head_dim**-0.5).astype(v.dtype)
    out = contract("shpqt,shptd->shpqd", weights[..., :length], prompt[1], jnp.float32)
    own = contract("rqt,rtd->rqd", weights[..., length:].reshape(rows, -1, new), values, jnp.float32)
    out = (out + own.reshape(out.shape)).astype(q.dtype).reshape(shards, kv_heads, q.shape[1], -1).swapaxes(1, 2)
    return out.reshape(q.shape), (keys, values)


def _laid_out(state: State) -> State:
    """One layout going in and coming out, so that each program compiles once and updates the caches in place."""
    return State(
        jax.tree.map(lambda x: constrain(x, "batch"), state.sequences),
        jax.tree.map(lambda x: constrain(x, "batch", "heads"), state.prompts),
        jax.tree.map(lambda x: constrain(x, "batch_heads"), state.completions),
        constrain(state.column),
    )
