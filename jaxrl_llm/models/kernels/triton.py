"""Flash attention in Pallas's Triton backend, for bfloat16 on GPUs from Ampere on. A CPU interprets it.

The output, the queries' gradient and the keys' and values' gradients are each one sweep, as in FlashAttention-2
(arXiv:2307.08691). A program keeps a tile of one head's tokens, and streams past it only the tiles that it sees or is
seen by. Nothing is summed with atomics, so the gradients are the same in every run.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as gpu
from jaxtyping import Array

from jaxrl_llm.models.kernels.flash import LEAST_TOTAL, Heads, Sums
from jaxrl_llm.models.kernels.mask import Mask
from jaxrl_llm.models.ops import MASKED_SCORE, contract, pad_to_multiple
from jaxrl_llm.parallel.mesh import platform

# By head size: the tokens of the kept tile and of a streamed one, the warps, and the streamed tiles in flight.
# None spills a register, and all fit the 99 KiB of shared memory that an L4, an A10 or an RTX card has.
_FORWARD = {64: (128, 64, 8, 3), 128: (128, 64, 8, 2), 256: (64, 32, 8, 3)}
_BACKWARD = {64: (64, 32, 4, 3), 128: (64, 32, 4, 3), 256: (32, 32, 4, 2)}
TO_BASE_2 = math.log2(math.e)


def tile(tokens: int) -> int:
    return 128


def forward(q: Heads, k: Heads, v: Heads, mask: Mask) -> tuple[Heads, Sums]:
    factor = q.shape[-1] ** -0.5 * TO_BASE_2

    def sweep(fold: Callable, q: Array) -> tuple[Array, Array]:
        def step(carry: tuple, masked: Callable[[Array], Array], k: Array, v: Array) -> tuple:
            out, peak, total = carry
            scores = masked(product(q, k.T)) * factor
            new_peak = jnp.maximum(peak, scores.max(1))
            weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
            return out * decay[:, None] + product(weights, v), new_peak, total * decay + weights.sum(1)

        start = (jnp.full(len(q), x, jnp.float32) for x in (MASKED_SCORE, LEAST_TOTAL))
        out, peak, total = fold(step, (jnp.zeros(q.shape, jnp.float32), *start))
        return out / total[:, None], peak / TO_BASE_2 + jnp.log(total)

    sums = jax.ShapeDtypeStruct(q.shape[1::-1], jnp.float32)
    out, log_total = _sweep("attention_forward", sweep, [q], [k, v], [q, sums], mask, _FORWARD)
    return out, log_total


def backward(
    q: Heads, k: Heads, v: Heads, mask: Mask, d_out: Heads, log_total: Sums, baseline: Sums
) -> tuple[Heads, Heads, Heads]:
    scale, of_queries = q.shape[-1] ** -0.5, [q, d_out, log_total * TO_BASE_2, baseline]

    def query_sweep(fold: Callable, q: Array, d_out: Array, log_total: Array, baseline: Array) -> list[Array]:
        def step(dq: Array, masked: Callable[[Array], Array], k: Array, v: Array) -> Array:
            weights = jnp.exp2(masked(product(q, k.T)) * (scale * TO_BASE_2) - log_total[:, None])
            return dq + product(weights * (product(d_out, v.T) - baseline[:, None]), k)

        return [fold(step, jnp.zeros(q.shape, jnp.float32)) * scale]

    def key_sweep(fold: Callable, k: Array, v: Array) -> list[Array]:
        def step(sums: tuple, masked: Callable, q: Array, d_out: Array, log_total: Array, baseline: Array) -> tuple:
            weights = jnp.exp2(masked(product(k, q.T)) * (scale * TO_BASE_2) - log_total[None])
            d_scores = weights * (product(v, d_out.T) - baseline[None])
            return sums[0] + product(d_scores, q), sums[1] + product(weights, d_out)

        dk, dv = fold(step, (jnp.zeros(k.shape, jnp.float32),) * 2)
        return [dk * scale, dv]

    (dq,) = _sweep("attention_queries", query_sweep, of_queries, [k, v], [q], mask, _BACKWARD)
    # By query head, since a few key heads would leave most of the GPU idle.
    by_head = _sweep("attention_keys", key_sweep, [k, v], of_queries, [q, q], mask, _BACKWARD, keeps_keys=True)
    dk, dv = (x.reshape(*k.shape[:2], -1, k.shape[2]).sum(2) for x in by_head)
    return dq, dk, dv


def _sweep(
    name: str,
    work: Callable[..., Sequence[Array]],
    kept: list[Array],
    streamed: list[Array],
    results: list[Any],
    mask: Mask,
    tilings: dict[int, tuple[int, int, int, int]],
    keeps_keys: bool = False,
) -> list[Array]:
    """Arrays are [token, heads, head] or [heads, token]. A tile of `results` is `work(fold, *kept tiles)`, where
    `fold(step, carry)` calls `step(carry, masked, *streamed tiles)` for each of those that it needs.
    """
    _, heads, head = results[0].shape
    width = min(size for size in tilings if size >= head)
    kept_size, streamed_size, warps, stages = tilings[width]
    table = mask.schedule(kept_size, streamed_size, keeps_keys)

    def kernel(table: Any, mask: Mask, kept: list[Any], streamed: list[Any], *results: Any) -> None:
        entry, own_head = jax.lax.div(pl.program_id(0), heads), jax.lax.rem(pl.program_id(0), heads)
        own = pl.ds(pl.multiple_of(table[entry, 0] * kept_size, kept_size), kept_size)

        def place(array: Any, tokens: Any) -> tuple:
            its_head = jax.lax.div(own_head, heads // array.shape[array.ndim - 2])
            return (its_head, tokens) if array.ndim == 2 else (tokens, its_head)

        def visit(step: Callable, needs_mask: bool, n: Array, carry: Any) -> Any:
            other = pl.ds(pl.multiple_of(table[entry, 3 + n] * streamed_size, streamed_size), streamed_size)
            masked = functools.partial(_masked, mask, own, other, keeps_keys) if needs_mask else lambda x: x
            return step(carry, masked, *(x[place(x, other)] for x in streamed))

        def fold(step: Callable, carry: Any) -> Any:
            unmasked, needed = table[entry, 1], table[entry, 2]
            carry = jax.lax.fori_loop(0, unmasked, functools.partial(visit, step, False), carry)
            return jax.lax.fori_loop(unmasked, needed, functools.partial(visit, step, True), carry)

        for array, values in zip(results, work(fold, *(x[place(x, own)] for x in kept)), strict=True):
            array[place(array, own)] = values.astype(array.dtype)

    found = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct((*x.shape[:2], width)[: x.ndim], x.dtype) for x in results],
        grid=(len(table) * heads,),
        compiler_params=gpu.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=platform() == "cpu",
        name=name,
    )(table, mask, *([pad_to_multiple(x, width, axis=2) for x in arrays] for arrays in (kept, streamed)))
    return [x if x.ndim == 2 else x[..., :head] for x in found]


def _masked(mask: Any, own: Any, other: Any, keeps_keys: bool, scores: Array) -> Array:
    """`scores` has a row for each of the `own` tokens, and a column for each `other`."""
    (queries, keys), query_axis = (other, own) if keeps_keys else (own, other), int(keeps_keys)
    query = queries.start + jax.lax.broadcasted_iota(jnp.int32, scores.shape, query_axis)
    first, last = (jnp.expand_dims(x[keys], query_axis) for x in mask[:2])
    visible = (first <= query) & (query <= last)
    if mask.positions is not None:
        horizons = jnp.expand_dims(mask.horizons[queries], 1 - query_axis)
        visible &= horizons <= jnp.expand_dims(mask.positions[keys], query_axis)
    return jnp.where(visible, scores, -jnp.inf)


def product(a: Array, b: Array) -> Array:
    return contract("ik,kj->ij", a.astype(b.dtype), b, jnp.float32)
