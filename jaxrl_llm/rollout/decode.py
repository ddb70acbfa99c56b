"""The sampler's two compiled programs. A prompt's keys and values are stored once, for all its samples."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, UInt32

from jaxrl_llm.models import head
from jaxrl_llm.models.attention import packed_attention
from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.models.layers import Heads
from jaxrl_llm.models.ops import MASKED_SCORE, contract
from jaxrl_llm.parallel.mesh import constrain
from jaxrl_llm.rollout.draw import draw
from jaxrl_llm.rollout.sampler import Sampling

PromptCache = tuple[
    Float[Array, "shard kv_heads prompt head length"], Float[Array, "shard kv_heads prompt length head"]
]
# `reply` is shard x kv_heads x prompt x sample. Were these apart, XLA would copy the cache to merge them for a matmul.
ReplyCache = tuple[Float[Array, "reply new head"], Float[Array, "reply new head"]]


class Prompts(NamedTuple):
    """Packed as in training, so a system prompt is computed once for each shard."""

    tokens: Int[ArrayLike, "shard size"]
    positions: Int[ArrayLike, "shard size"]
    span_end: Int[ArrayLike, "shard size"]
    slots: Int[ArrayLike, "shard prompt length"]  # where each prompt's tokens are
    lengths: Int[ArrayLike, "shard prompt"]  # 0 for padding
    keys: UInt32[ArrayLike, "shard prompt 5"]  # a DrawKey, and the number of the first sample


class Context(NamedTuple):
    """What decoding reads and never changes."""

    caches: list[PromptCache]  # by layer
    lengths: Int[Array, "shard prompt"]
    keys: Key[Array, "shard prompt sample"]


class Replies(NamedTuple):
    drawn: Int[Array, ""]
    tokens: Int[Array, "shard prompt sample new"]
    logprobs: Float[Array, "shard prompt sample new"]
    lengths: Int[Array, "shard prompt sample"]
    stopped: Bool[Array, "shard prompt sample"]
    caches: list[ReplyCache]  # by layer


def prefill(decoder: Decoder, prompts: Prompts, sampling: Sampling) -> tuple[Context, Replies]:
    """Reads the prompts and draws each reply's first token."""
    arch, lengths, positions = decoder.arch, jnp.asarray(prompts.lengths), jnp.asarray(prompts.positions)
    take = jax.vmap(lambda row, slots: row[slots])

    def attend(q: Heads, k: Heads, v: Heads, window: int) -> tuple[Heads, PromptCache]:
        keys, values = (constrain(jnp.moveaxis(take(x, prompts.slots), 3, 1), "batch", "heads") for x in (k, v))
        mixed = packed_attention(q, k, v, jnp.asarray(prompts.span_end), decoder.attention, window, positions)
        return mixed, (keys.swapaxes(-1, -2), values)

    hidden, (keys, values), _ = decoder(jnp.asarray(prompts.tokens), positions, attend)
    last = jnp.take_along_axis(prompts.slots, jnp.maximum(lengths - 1, 0)[..., None], axis=-1)[..., 0]
    logits = head.logits(take(hidden, last), decoder.head().astype(decoder.dtype))

    sample_keys = jax.vmap(jax.vmap(functools.partial(_sample_keys, samples=sampling.samples)))(
        jnp.asarray(prompts.keys)
    )
    context = Context(list(zip(keys, values, strict=True)), lengths, sample_keys)
    shape, new = sample_keys.shape, sampling.max_new_tokens
    cache = jnp.zeros((sample_keys.size * arch.num_kv_heads, new, arch.head_dim), decoder.dtype)
    replies = Replies(
        drawn=jnp.int32(0),
        tokens=jnp.zeros((*shape, new), jnp.int32),
        logprobs=jnp.zeros((*shape, new), jnp.float32),
        lengths=jnp.zeros(shape, jnp.int32),
        stopped=jnp.broadcast_to((lengths == 0)[..., None], shape),
        caches=[(cache, cache)] * arch.num_layers,
    )
    logits = jnp.broadcast_to(logits[:, :, None], (*shape, arch.vocab_size))
    return context, _laid_out(_append(replies, logits, context, sampling))


def decode(decoder: Decoder, context: Context, replies: Replies, until: Int[Array, ""], sampling: Sampling) -> Replies:
    """Draws until every reply has stopped or has `until` tokens."""
    layers, head_weight = decoder.unstack(), decoder.head()
    shape = replies.stopped.shape
    # Made before the loop. Inside it, XLA computes the sines again for every head of every layer.
    tables = decoder.rotations(context.lengths[..., None] + jnp.arange(sampling.max_new_tokens))

    def step(replies: Replies) -> Replies:
        index = replies.drawn - 1
        tokens = replies.tokens[..., index].reshape(shape[0], -1)
        rotations = {
            rope: jax.tree.map(lambda x: x[:, :, index].repeat(sampling.samples, 1), table)
            for rope, table in tables.items()
        }
        attends = [
            functools.partial(_attend, prompt=prompt, reply=reply, lengths=context.lengths, index=index)
            for prompt, reply in zip(context.caches, replies.caches, strict=True)
        ]
        hidden, caches = decoder.unrolled(layers, tokens, rotations, attends)
        logits = head.logits(hidden, head_weight).reshape(*shape, -1)
        return _append(replies._replace(caches=caches), logits, context, sampling)

    return _laid_out(
        jax.lax.while_loop(lambda replies: (replies.drawn < until) & ~replies.stopped.all(), step, replies)
    )


def _sample_keys(key: UInt32[Array, "5"], samples: int) -> Key[Array, " sample"]:
    prompt_key = functools.reduce(jax.random.fold_in, key[1:4], jax.random.key(key[0], impl="threefry2x32"))
    return jax.vmap(jax.random.fold_in, (None, 0))(prompt_key, key[4] + jnp.arange(samples, dtype=key.dtype))


def _append(
    replies: Replies, logits: Float[Array, "shard prompt sample vocab"], context: Context, sampling: Sampling
) -> Replies:
    def draw_one(key: Array, logits: Array) -> tuple[Array, Array]:
        return draw(jax.random.fold_in(key, replies.drawn), logits, sampling)

    tokens, logprobs = jax.vmap(jax.vmap(jax.vmap(draw_one)))(context.keys, logits)
    return replies._replace(
        drawn=replies.drawn + 1,
        tokens=jax.lax.dynamic_update_index_in_dim(replies.tokens, tokens, replies.drawn, axis=-1),
        logprobs=jax.lax.dynamic_update_index_in_dim(replies.logprobs, logprobs, replies.drawn, axis=-1),
        lengths=replies.lengths + ~replies.stopped,
        stopped=replies.stopped | (tokens[..., None] == jnp.array(sampling.stop_ids, jnp.int32)).any(-1),
    )


def _attend(
    q: Heads, k: Heads, v: Heads, window: int, *, prompt: PromptCache, reply: ReplyCache, lengths: Array, index: Array
) -> tuple[Heads, ReplyCache]:
    """One token's attention over its prompt and its own reply, under one softmax."""
    shards, kv_heads, prompts, length, head_dim = prompt[1].shape
    rows, new, _ = reply[0].shape
    by_prompt = shards, kv_heads, prompts, -1

    def by_reply(x: Heads) -> Float[Array, "reply query head"]:
        x = x.reshape(*x.shape[:2], kv_heads, -1, head_dim).swapaxes(1, 2)
        return constrain(x.reshape(rows, -1, head_dim), "batch_heads")

    keys, values = (
        jax.lax.dynamic_update_slice_in_dim(cache, by_reply(x), index, axis=1)
        for cache, x in zip(reply, (k, v), strict=True)
    )
    queries = by_reply(q)
    prompt_scores = contract("shpqd,shpdt->shpqt", queries.reshape(*by_prompt, head_dim), prompt[0], jnp.float32)
    # Keys' places, from the reply's first token.
    in_prompt, in_reply = jnp.arange(length) - lengths[:, None, :, None, None], jnp.arange(new)
    sees_prompt, sees_reply = in_prompt < 0, in_reply <= index
    if window:
        sees_prompt, sees_reply = sees_prompt & (index - in_prompt < window), sees_reply & (index - in_reply < window)
    prompt_scores = jnp.where(sees_prompt, prompt_scores, MASKED_SCORE)
    reply_scores = jnp.where(sees_reply, contract("rqd,rtd->rqt", queries, keys, jnp.float32), MASKED_SCORE)
    scores = jnp.concatenate([prompt_scores.reshape(rows, -1, length), reply_scores], axis=-1)
    weights = jax.nn.softmax(scores * head_dim**-0.5).astype(v.dtype)
    out = contract("shpqt,shptd->shpqd", weights[..., :length].reshape(*by_prompt, length), prompt[1], jnp.float32)
    out += contract("rqt,rtd->rqd", weights[..., length:], values, jnp.float32).reshape(out.shape)
    out = out.astype(q.dtype).reshape(shards, kv_heads, q.shape[1], -1).swapaxes(1, 2)
    return out.reshape(q.shape), (keys, values)


def _laid_out(replies: Replies) -> Replies:
    """One layout going in and coming out, so that decoding compiles once and updates its caches in place."""
    rows = {name: constrain(getattr(replies, name), "batch") for name in ("tokens", "logprobs", "lengths", "stopped")}
    caches = jax.tree.map(lambda cache: constrain(cache, "batch_heads"), replies.caches)
    return Replies(drawn=constrain(replies.drawn), caches=caches, **rows)
