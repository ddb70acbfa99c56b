"""Paged attention in Pallas's Triton backend, for bfloat16 on GPUs from Ampere on. A CPU interprets it.

A program keeps one segment's queries for one key head, and streams its pages past them. Where that would leave the GPU
idle, several programs take a segment's blocks in turn, as in Flash-Decoding.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as gpu
from jaxtyping import Array

from jaxrl_llm.models.kernels.flash import LEAST_TOTAL
from jaxrl_llm.models.kernels.paged import PAGE_TOKENS, Cache, Parts, Queries, Reads, Table
from jaxrl_llm.models.kernels.triton import TO_BASE_2, product
from jaxrl_llm.models.ops import MASKED_SCORE
from jaxrl_llm.parallel.mesh import platform

_TILING = 64, 4, 2  # a block's keys, the warps, and the blocks in flight
_PROGRAMS, _MOST_PARTS = 1024, 8
_LEAST = 16  # of each side of a product


def stored_head(head: int) -> int:
    return max(pl.next_power_of_2(head), _LEAST)


def attend(q: Queries, cache: Cache, table: Table, levels: Sequence[Reads], scale: float) -> list[Parts]:
    (slots, heads, head), kv_heads, (size, warps, stages) = q.shape, cache.shape[2] // 2, _TILING
    group, size = heads // kv_heads, size // (1 + (head > 128))
    # One for each of a segment's queries and heads.
    lines = max(pl.next_power_of_2(max(reads.slots.shape[1] for reads in levels) * group), _LEAST)
    parts = min(max(_PROGRAMS // (slots * kv_heads), 1), _MOST_PARTS)

    def by_line(x: Array, padding: int) -> Array:
        return jnp.pad(x.repeat(group, axis=1), ((0, 0), (0, lines - x.shape[1] * group)), constant_values=padding)

    def tables(level: int, reads: Reads) -> tuple[Array, Array]:
        owners = by_line(reads.slots, -1)
        owners = jnp.where(owners < 0, slots * heads, owners * heads + jnp.arange(lines) % group)
        place = jnp.where(reads.slots[:, 0] < 0, -1, level * parts)
        of_segments = jnp.stack([place, reads.rows, reads.starts, reads.highest.max(1), *reads.blocks(size)], axis=1)
        return of_segments, jnp.stack([owners, by_line(reads.lowest, 0), by_line(reads.highest, -1)], axis=1)

    # One launch for all levels. The shared prompts come first, since they are the fewest and may be the longest.
    found = [tables(level, reads) for level, reads in enumerate(levels)][::-1]
    of_segments, of_lines = map(jnp.concatenate, zip(*found, strict=True))

    def kernel(of_segments: Any, of_lines: Any, table: Any, q: Any, cache: Any, outs: Any, log_totals: Any) -> None:
        kv_head, segment, part = map(pl.program_id, range(3))
        place, row, start, last, first, end = (of_segments[segment, n] for n in range(6))

        @pl.when(place >= 0)
        def _() -> None:
            owners, lowest, highest = (of_lines[segment, n] for n in range(3))
            is_owned, owners = owners < slots * heads, owners + kv_head * group
            own = q[jnp.where(is_owned, owners, 0), :]

            def block(n: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                out, peak, total = carry
                keys = start + (n * parts + part) * size + jnp.arange(size)
                read = jnp.minimum(keys, last)
                places = table[row, jax.lax.div(read, PAGE_TOKENS)] * PAGE_TOKENS + jax.lax.rem(read, PAGE_TOKENS)
                k, v = (cache[places, 2 * kv_head + side, :] for side in (0, 1))
                is_seen = (lowest[:, None] <= keys[None]) & (keys[None] <= highest[:, None])
                scores = jnp.where(is_seen, product(own, k.T) * (scale * TO_BASE_2), -jnp.inf)
                new_peak = jnp.maximum(peak, scores.max(1))
                weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
                return out * decay[:, None] + product(weights, v), new_peak, total * decay + weights.sum(1)

            begin, stop = (jax.lax.div(x - part + parts - 1, parts) for x in (first, end))
            columns = (jnp.full(lines, x, jnp.float32) for x in (MASKED_SCORE, LEAST_TOTAL))
            out, peak, total = jax.lax.fori_loop(begin, stop, block, (jnp.zeros(own.shape, jnp.float32), *columns))
            cells = place + part, owners[:, None], jnp.arange(head)[None]
            gpu.store(outs.at[cells], out / total[:, None], mask=jnp.broadcast_to(is_owned[:, None], out.shape))
            gpu.store(log_totals.at[place + part, owners], peak / TO_BASE_2 + jnp.log(total), mask=is_owned)

    shape = len(levels) * parts, slots * heads
    out, log_total = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct((*shape, head), jnp.float32), jax.ShapeDtypeStruct(shape, jnp.float32)],
        grid=(kv_heads, len(of_segments), parts),
        compiler_params=gpu.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=platform() == "cpu",
        name="paged_attention",
    )(of_segments, of_lines, table, q.reshape(-1, head), cache.reshape(-1, *cache.shape[2:]))
    return list(zip(out.reshape(-1, parts, *q.shape), log_total.reshape(-1, parts, slots, heads), strict=True))
