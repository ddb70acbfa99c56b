"""Attention in plain XLA, for any device.

Scores exist one block at a time, forward and backward, with the running softmax of FlashAttention (arXiv:2205.14135),
and blocks in which nothing is visible are never computed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxrl_llm.models.ops import MASKED_SCORE, contract, pad_to_multiple
from jaxrl_llm.parallel.mesh import platform

Carry = TypeVar("Carry")
# The query heads that share a key head are folded into the block's rows, which makes one larger matmul.
QueryBlocks = Float[Array, "block row kv_heads query head"]
KeyBlocks = Float[Array, "block row kv_heads key head"]


class _Layout(NamedTuple):
    span_end: Int[Array, "block row token"]
    # With a window, each token's position, and the first that it sees.
    positions: Int[Array, "block row token"] | None = None
    horizons: Int[Array, "block row token"] | None = None


def attend(
    q: Array, k: Array, v: Array, span_end: Array, positions: Array | None = None, window: int = 0, block_size: int = 0
) -> Array:
    # Small blocks stay in a CPU's cache and skip more; an accelerator needs large ones to be kept busy.
    block_size = min(block_size or (64 if platform() == "cpu" else 1024), q.shape[1])
    rows, tokens, kv_heads, head = k.shape
    blocks = math.ceil(tokens / block_size)

    def split(x: Array) -> Array:
        return pad_to_multiple(x, block_size, axis=1).reshape(rows, blocks, block_size, *x.shape[2:]).swapaxes(0, 1)

    def by_key_head(x: Array) -> Array:
        x = split(x).reshape(blocks, rows, block_size, kv_heads, -1, head)
        return x.transpose(0, 1, 3, 4, 2, 5).reshape(blocks, rows, kv_heads, -1, head)

    sliding = () if positions is None else (positions, positions - window + 1)
    out = _blockwise(by_key_head(q), by_key_head(k), by_key_head(v), _Layout(*map(split, (span_end, *sliding))))
    out = out.reshape(blocks, rows, -1, block_size, head).transpose(1, 0, 3, 2, 4)
    return out.reshape(rows, blocks * block_size, -1, head)[:, :tokens]


def _for_visible_blocks(layout: _Layout, body: Callable[[Array, Array, Carry], Carry], carry: Carry) -> Carry:
    """Folds `body(query block, key block, carry)` over the pairs of blocks in which some key is visible."""
    (span_end, positions, horizons), (blocks, _, size) = layout, layout.span_end.shape
    index = jnp.arange(blocks)
    needed = (index <= index[:, None]) & (index[:, None] * size < span_end.max(axis=(1, 2)))
    if positions is not None and horizons is not None:
        needed &= horizons.min(axis=(1, 2))[:, None] <= positions.max(axis=(1, 2))
    needed |= jnp.eye(blocks, dtype=bool)
    queries, keys = jnp.nonzero(needed, size=blocks * (blocks + 1) // 2)
    return jax.lax.fori_loop(0, needed.sum(), lambda n, carry: body(queries[n], keys[n], carry), carry)


def _scores(q: QueryBlocks, k: KeyBlocks, layout: _Layout, i: Array, j: Array) -> Float[Array, "row kv query key"]:
    (span_end, positions, horizons), size = layout, layout.span_end.shape[-1]
    query = (i * size + jnp.arange(q.shape[-2]) % size)[:, None]
    key = j * size + jnp.arange(size)
    visible = (key < query) & (query < span_end[j][:, None, None, :])
    if positions is not None and horizons is not None:
        visible &= jnp.tile(horizons[i], q.shape[-2] // size)[:, None, :, None] <= positions[j][:, None, None, :]
    visible |= key == query  # padding sees itself
    scores = contract("rhqd,rhkd->rhqk", q[i], k[j], jnp.float32) * q.shape[-1] ** -0.5
    return jnp.where(visible, scores, MASKED_SCORE)


def _add_to(blocks: Array, index: Array, value: Array) -> Array:
    return _set(blocks, index, blocks[index] + value)


def _set(blocks: Array, index: Array, value: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, value, index, axis=0)


@jax.custom_vjp
def _blockwise(q: QueryBlocks, k: KeyBlocks, v: KeyBlocks, layout: _Layout) -> QueryBlocks:
    return _forward(q, k, v, layout)[0]


def _forward(q: QueryBlocks, k: KeyBlocks, v: KeyBlocks, layout: _Layout) -> tuple[QueryBlocks, tuple]:
    def merge(i: Array, j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, peak, total = carry
        scores = _scores(q, k, layout, i, j)
        new_peak = jnp.maximum(peak[i], scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak[i] - new_peak)
        mixed = contract("rhqk,rhkd->rhqd", weights.astype(v.dtype), v[j], jnp.float32)
        return (
            _set(out, i, out[i] * decay + mixed),
            _set(peak, i, new_peak),
            _set(total, i, total[i] * decay + weights.sum(-1, keepdims=True)),
        )

    column = (*q.shape[:-1], 1)
    start = jnp.zeros(q.shape, jnp.float32), jnp.full(column, MASKED_SCORE, jnp.float32), jnp.zeros(column, jnp.float32)
    out, peak, total = _for_visible_blocks(layout, merge, start)
    out = checkpoint_name((out / total).astype(q.dtype), "attention")
    return out, (q, k, v, layout, out, checkpoint_name(peak + jnp.log(total), "attention"))


def _backward(saved: tuple, d_out: QueryBlocks) -> tuple[QueryBlocks, KeyBlocks, KeyBlocks, None]:
    q, k, v, layout, out, log_total = saved
    baseline = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)

    def accumulate(i: Array, j: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        dq, dk, dv = carry
        weights = jnp.exp(_scores(q, k, layout, i, j) - log_total[i])
        d_weights = contract("rhqd,rhkd->rhqk", d_out[i], v[j], jnp.float32)
        d_scores = (weights * (d_weights - baseline[i]) * q.shape[-1] ** -0.5).astype(q.dtype)
        return (
            _add_to(dq, i, contract("rhqk,rhkd->rhqd", d_scores, k[j], jnp.float32)),
            _add_to(dk, j, contract("rhqk,rhqd->rhkd", d_scores, q[i], jnp.float32)),
            _add_to(dv, j, contract("rhqk,rhqd->rhkd", weights.astype(v.dtype), d_out[i], jnp.float32)),
        )

    dq, dk, dv = _for_visible_blocks(layout, accumulate, tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k, v)))
    return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None


_blockwise.defvjp(_forward, _backward)
