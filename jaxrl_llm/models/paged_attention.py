"""Attention for sampling, over a KV cache in pages (arXiv:2309.06180).

A query may be in two segments: one that reads the prompt for its whole group, and one for the rest of its keys. Their
results are merged, as in Hydragen (arXiv:2402.05099).
"""

import functools
import importlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, Shaped

from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.kernels.flash import Sinks
from jaxrl_llm.models.kernels.paged import PAGE_TOKENS, Cache, Kernel, Reads, Segments
from jaxrl_llm.models.modules import Heads
from jaxrl_llm.models.ops import MASKED_SCORE, pad_to_multiple
from jaxrl_llm.parallel.mesh import spec

CACHE_AXES = "batch", None, "heads"  # each data shard has a run of the pages, and numbers them from 0


class Layout(NamedTuple):
    """Where a batch's tokens are in the cache."""

    positions: Int[ArrayLike, "*shard slot"]  # -1 where a slot is idle
    rows: Int[ArrayLike, "*shard slot"]  # each slot's row in the table
    table: Int[ArrayLike, "*shard row column"]  # each sequence's pages
    segments: tuple[Segments, ...]  # a slot is at most once in each
    states: Int[ArrayLike, "*shard row"] | None = None  # each sequence's slot in the recurrent layers' caches


def paged_kernel(name: str) -> Kernel:
    module: Any = importlib.import_module(f"jaxrl_llm.models.kernels.paged_{name}")  # Pallas is slow to import
    return module


def cache_shape(kernel: str, pages: int, layer: ModelConfig, tensor: int) -> tuple[int, ...]:
    """Latent attention has one head, which is its key and its value. Each device of `tensor` holds a copy."""
    if layer.latent:
        return pages, PAGE_TOKENS, tensor, layer.latent.rotary_dim + layer.latent.kv_rank
    return pages, PAGE_TOKENS, 2 * layer.num_kv_heads, paged_kernel(kernel).stored_head(layer.head_dim)


def paged_attention(
    kernel: str,
    layout: Layout,
    cache: Cache,
    q: Heads,
    k: Heads | None,
    v: Heads | None,
    window: int,
    sinks: Sinks = None,
) -> tuple[Heads, Cache]:
    """Stores the keys and values that are given, and then attends. So a query sees those of its own batch too."""

    def on_a_device(cache: Cache, sinks: Sinks, *inputs: Any) -> tuple[Array, Cache]:
        layout, q, *new = jax.tree.map(lambda x: x[0], inputs)
        head, (q, *new) = q.shape[-1], (pad_to_multiple(x, cache.shape[-1], axis=2) for x in (q, *new))
        cache = _stored(cache, layout, new) if new else cache
        outs, log_totals = ([], []) if sinks is None else ([jnp.zeros(())], [sinks])
        levels = [Reads.of(segments, layout.positions, window) for segments in layout.segments]
        results = paged_kernel(kernel).attend(q, cache, layout.table, levels, head**-0.5)
        for reads, (out, log_total) in zip(levels, results, strict=True):
            is_seeing = (reads.highest >= 0).reshape(-1, 1) & (reads.slots.reshape(-1, 1) == jnp.arange(len(q)))
            has_keys = is_seeing.any(0)[:, None]
            outs += list(jnp.where(has_keys[..., None], out[..., :head], 0))
            log_totals += list(jnp.where(has_keys, log_total, MASKED_SCORE))
        return _merged(outs, log_totals).astype(q.dtype)[None], cache

    pages, heads, new = spec(*CACHE_AXES), spec("batch", None, "heads"), [x for x in (k, v) if x is not None]
    in_specs = pages, spec("heads"), spec("batch"), heads, *[spec("batch") if v is None else heads] * len(new)
    return jax.shard_map(on_a_device, in_specs=in_specs, out_specs=(heads, pages), check_vma=False)(
        cache, sinks, layout, q, *new
    )


def record(layout: Layout, cache: Cache, values: Shaped[Array, "shard slot size"]) -> Cache:
    """Stores other data about each token in pages. The cache has one head for each tensor-parallel device."""

    def on_a_device(cache: Cache, *inputs: Any) -> Cache:
        layout, values = jax.tree.map(lambda x: x[0], inputs)
        return _stored(cache, layout, [values[:, None].astype(cache.dtype)])

    pages, rows = spec(*CACHE_AXES), spec("batch")
    local = jax.shard_map(on_a_device, in_specs=(pages, rows, rows), out_specs=pages, check_vma=False)
    return local(cache, layout, values)


def recorded(cache: Cache, pages: Int[Array, "shard column"]) -> Shaped[Array, "shard token size"]:
    """Reads what `record` stored, for one sequence of each shard."""

    def on_a_device(cache: Cache, pages: Array) -> Array:
        return cache[pages[0]].reshape(1, -1, cache.shape[-1])

    rows = spec("batch")
    return jax.shard_map(on_a_device, in_specs=(spec(*CACHE_AXES), rows), out_specs=rows, check_vma=False)(cache, pages)


def copy_pages(caches: Any, copies: Int[Array, "shard copy 2"]) -> Any:
    """Each copy is a (source, target) pair of pages, or -1 for none. Recurrent layers' slots are copied alike."""

    def on_a_device(cache: Cache, copies: Array) -> Cache:
        return cache.at[copies[0, :, 1]].set(cache[copies[0, :, 0]], mode="drop", wrap_negative_indices=False)

    pages = spec(*CACHE_AXES)
    copied = jax.shard_map(on_a_device, in_specs=(pages, spec("batch")), out_specs=pages, check_vma=False)
    return jax.tree.map(lambda cache: copied(cache, copies), caches)


def _stored(cache: Cache, layout: Any, parts: list[Array]) -> Cache:
    column, offset = jnp.divmod(layout.positions, PAGE_TOKENS)
    places = jnp.where(column < 0, -1, layout.table[layout.rows, column] * PAGE_TOKENS + offset)
    by_token, new = cache.reshape(-1, *cache.shape[2:]), jnp.stack(parts, axis=2).reshape(-1, *cache.shape[2:])
    by_token = by_token.at[places].set(new, mode="drop", wrap_negative_indices=False, unique_indices=True)
    return by_token.reshape(cache.shape)


def _merged(outs: list[Array], log_totals: list[Array]) -> Array:
    """Merges attention over separate sets of keys. It is written out so that it compiles to one elementwise kernel."""
    peak = functools.reduce(jnp.maximum, log_totals)
    weights = [jnp.exp(x - peak)[..., None] for x in log_totals]
    return functools.reduce(jnp.add, map(jnp.multiply, weights, outs)) / functools.reduce(jnp.add, weights)
