"""Paged attention in plain XLA, for any device: loops that gather a block of pages for a few segments at a time."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_llm.models.kernels.flash import LEAST_TOTAL
from jaxrl_llm.models.kernels.paged import PAGE_TOKENS, Cache, Parts, Queries, Reads, Table
from jaxrl_llm.models.ops import MASKED_SCORE, contract
from jaxrl_llm.parallel.mesh import platform


def stored_head(head: int) -> int:
    return head


def attend(q: Queries, cache: Cache, table: Table, levels: Sequence[Reads], scale: float) -> list[Parts]:
    return [_attend(q, cache, table, reads, scale) for reads in levels]


def _tile(segments: int, width: int) -> tuple[int, int]:
    """The segments and keys of one product. Small ones stay in a core's cache; an accelerator needs more to be busy."""
    if platform() == "cpu":
        return (min(8 if width == 1 else 4, segments), 64) if width <= 4 else (1, 128)
    return min(max(128 // width, 8), segments), 256


def _scores(q: Array, k: Array, width: int) -> Float[Array, "segment kv_heads query key"]:
    if platform() == "cpu" and width == 1:  # its matmul would share out so small a transposition between threads
        return contract("shqd,shdk->shqk", q, jax.lax.optimization_barrier(k.swapaxes(2, 3)), jnp.float32)
    return contract("shqd,shkd->shqk", q, k, jnp.float32)


def _attend(q: Queries, cache: Cache, table: Table, reads: Reads, scale: float) -> Parts:
    (segments, width), kv_heads, head = reads.slots.shape, max(cache.shape[2] // 2, 1), q.shape[2]
    (each, size), group = _tile(segments, width), q.shape[1] // kv_heads
    firsts, ends = reads.blocks(size)
    order = jnp.argsort(firsts - ends)  # those that are about as long go together, and idle ones last

    def gathered(pages: Array) -> list[Float[Array, "segment kv_heads key head"]]:
        # Whole pages first, so that the cache is read in order. XLA would pick each head out of it in turn.
        whole = jax.lax.optimization_barrier(cache.at[pages].get(mode="promise_in_bounds"))
        return [whole.reshape(each, size, kv_heads, -1, head)[:, :, :, side].swapaxes(1, 2) for side in (0, -1)]

    def some_segments(n: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen = jax.lax.dynamic_slice_in_dim(order, n * each, each)
        (slots, lowest, highest, rows, starts), first = (x[chosen] for x in reads[:5]), firsts[chosen]
        own = q[slots].reshape(each, width, kv_heads, group, head).swapaxes(1, 2).reshape(each, kv_heads, -1, head)
        last = jnp.maximum(highest.max(1, keepdims=True), 0)
        lowest, highest = (x.repeat(group, axis=1)[:, None, :, None] for x in (lowest, highest))

        def block(j: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            out, peak, total = carry
            keys = (starts + (first + j) * size)[:, None] + jnp.arange(size)
            pages = table[rows[:, None], jnp.minimum(keys[:, ::PAGE_TOKENS], last) // PAGE_TOKENS]
            k, v = gathered(pages)
            is_seen = (lowest <= keys[:, None, None]) & (keys[:, None, None] <= highest)
            scores = jnp.where(is_seen, _scores(own, k, width) * scale, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            mixed = contract("shqk,shkd->shqd", weights.astype(v.dtype), v, jnp.float32)
            return out * decay + mixed, new_peak, total * decay + weights.sum(-1, keepdims=True)

        columns = (jnp.full((*own.shape[:-1], 1), x, jnp.float32) for x in (MASKED_SCORE, LEAST_TOTAL))
        start = jnp.zeros(own.shape, jnp.float32), *columns
        out, peak, total = jax.lax.fori_loop(0, (ends[chosen] - first).max(), block, start)

        def put(whole: Array, x: Array) -> Array:
            x = x.reshape(each, kv_heads, width, -1).swapaxes(1, 2).reshape(each, width, *whole.shape[1:])
            return whole.at[slots].set(x, mode="drop", wrap_negative_indices=False)

        return put(results[0], out / total), put(results[1], peak + jnp.log(total))

    empty = jnp.zeros(q.shape, jnp.float32), jnp.full(q.shape[:2], MASKED_SCORE, jnp.float32)
    out, log_total = jax.lax.fori_loop(0, -(-jnp.sum(ends > firsts) // each), some_segments, empty)
    return out[None], log_total[None]
