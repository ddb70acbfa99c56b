"""JAX's splash attention for TPUs, given a prefix tree's mask block by block. A CPU interprets it.

The mask is made on the device from `span_end`, so one program serves every row and skips its invisible blocks. Only
blocks that are partly visible are stored, and of n blocks of tokens at most 4n such patterns differ:

- n are on the diagonal;
- under 2n are where some key's span ends, because spans never cross, and n points have no more chords that don't;
- under n are the stretches between those, over which a block of keys looks the same to every query.

The edges of a sliding window have no such bound, so those layers get views of whole sequences, and a static mask.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jaxtyping import Array, Bool, Int

from jaxrl_llm.models.kernels.flash import Heads, Sinks
from jaxrl_llm.models.kernels.views import Lengths, by_sequences
from jaxrl_llm.models.ops import MASKED_SCORE, pad_to_multiple
from jaxrl_llm.parallel.mesh import platform

_LANES = 128  # a block's size is a multiple of this
_SEQUENCES = 64  # in a view, at most


def attend(q: Heads, k: Heads, v: Heads, sinks: Sinks, span_end: Array, positions: Array | None, window: int) -> Heads:
    size = _LANES * min(1 if platform() == "cpu" else 4, -(-len(q) // _LANES))
    attend_row: Callable[..., Heads] = functools.partial(_tree, size)
    if window:
        attend_row = functools.partial(by_sequences, functools.partial(_sliding, size, window), _SEQUENCES)
    *padded, span_end = (pad_to_multiple(x, size, axis=0) for x in (q, k, v, span_end))
    return attend_row(*padded, sinks, span_end)[: len(q)]


def _tree(size: int, q: Heads, k: Heads, v: Heads, sinks: Sinks, span_end: Int[Array, " token"]) -> Heads:
    by_query, by_key = block_masks(span_end, size)
    options = {"is_mqa": False, "save_residuals": False, "attn_logits_soft_cap": None, "mask_function": None}
    kernel = splash.SplashAttentionKernel(by_query, by_query, by_key, **options, **_options(size))
    return _call(kernel, q, k, v, None, sinks)


def _sliding(
    size: int, window: int, q: Heads, k: Heads, v: Heads, sinks: Sinks, lengths: Lengths, dtype: jnp.dtype
) -> Heads:
    tokens, heads, _ = q.shape
    mask = masks.MultiHeadMask([masks.LocalMask((tokens, tokens), (window - 1, 0), offset=0)] * heads)
    kernel = splash.make_splash_mha_single_device(mask, **_options(size))
    sequence = (jnp.arange(tokens)[:, None] >= lengths.cumsum()).sum(1, jnp.int32)
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    return _call(kernel, q, k, v, splash.SegmentIds(sequence, sequence), sinks)


def _options(size: int) -> dict[str, Any]:
    # Not the fused backward kernel, which holds a gradient of all the queries for each block of keys.
    sizes = splash.BlockSizes(size, size, block_q_dkv=size, block_kv_dkv=size, block_q_dq=size, block_kv_dq=size)
    fixed = {"mask_value": MASKED_SCORE, "residual_checkpoint_name": "attention"}
    return fixed | {"block_sizes": sizes, "interpret": platform() == "cpu"}


def _call(kernel: splash.SplashAttentionKernel, q: Heads, k: Heads, v: Heads, segments: Any, sinks: Sinks) -> Heads:
    scaled = (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)
    inputs = *(x.swapaxes(0, 1) for x in (scaled, k, v)), segments, sinks
    out: Any = _in_float32(kernel, *inputs) if q.dtype == jnp.float32 else kernel(*inputs)
    return out.swapaxes(0, 1)


def block_masks(span_end: Int[Array, " token"], size: int) -> tuple[MaskInfo, MaskInfo]:
    """For the kernels that go along each block of queries, and for the one that goes along each block of keys."""
    index = jnp.arange(len(span_end)).reshape(-1, size)
    last = jnp.maximum(span_end.reshape(-1, size) - 1, index)  # the last query that sees a key; padding sees itself
    blocks = len(index)
    i, j = jnp.indices((blocks, blocks))  # of queries, and of keys
    visible = (j <= i) & (i * size <= last.max(1))
    partial = visible & ((i == j) | (last.min(1) < i * size + size - 1))
    # Comparisons stand in for scatters, which a TPU is slow to compile and to run.
    ends = (i == j) | (last // size == i[..., None]).any(-1)
    new = partial & (ends | jnp.roll(ends, 1, axis=0))  # else it is the same as for the queries before
    pattern = new.T.cumsum().reshape(blocks, blocks).T - 1

    numbers = jnp.arange(min(4 * blocks, blocks * (blocks + 1) // 2))
    first_uses = jnp.searchsorted(pattern.T.ravel()[:-1], numbers, method="compare_all")
    of_keys, of_queries = jnp.divmod(first_uses, blocks)
    query = index[of_queries, :, None]
    patterns = (index[of_keys, None] <= query) & (query <= last[of_keys, None])

    def info(data_next: Array, mask_next: Array, patterns: Array) -> MaskInfo:
        # These tables go in the chip's small scalar memory.
        kinds = (2 * visible - partial).astype(jnp.int8)
        return MaskInfo(
            data_next[None].astype(jnp.int16), mask_next[None].astype(jnp.int16), kinds[None], patterns, None
        )

    return (
        info(_upcoming(j, visible), _upcoming(pattern, partial), patterns),
        info(_upcoming(i.T, visible.T).T, _upcoming(pattern.T, partial.T).T, patterns.swapaxes(1, 2)),
    )


def _upcoming(values: Int[Array, "n n"], wanted: Bool[Array, "n n"]) -> Int[Array, "n n"]:
    """The value at the first wanted place from each place on, which the kernel fetches while it skips the others."""
    places = jnp.where(wanted.ravel(), jnp.arange(wanted.size), wanted.size - 1)
    return values.ravel()[jax.lax.cummin(places, reverse=True)].reshape(values.shape)


@jax.custom_vjp
def _in_float32(kernel: splash.SplashAttentionKernel, *inputs: Any) -> Array:
    """The kernels name no precision, so a TPU would multiply in bfloat16, forward and backward."""
    return _precisely(kernel, *inputs)


def _precisely(function: Callable, *arguments: object) -> Any:
    with jax.default_matmul_precision("highest"):
        return function(*arguments)


_in_float32.defvjp(functools.partial(_precisely, jax.vjp), lambda backward, d_out: (None, *_precisely(backward, d_out)))
