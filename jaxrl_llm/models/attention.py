"""Causal attention over packed rows in which sequences share their prefixes.

A row is a forest in depth-first order, and `span_end[k]` is where the tokens that descend from token k end. So query
q sees key k exactly when `k <= q < span_end[k]`. Padding has a `span_end` of 0, and an output that is merely finite.
In a layer with a sliding window, the key's position must also be near enough to the query's.

Under context parallelism the devices trade their part of the tokens for a part of the heads, and back again, as in
DeepSpeed-Ulysses (arXiv:2309.14509). Where there are more devices than key heads to share out, those that get the same
heads each take a stripe of the row, and form a ring. Either way every device has the same work.
"""

import functools
import importlib
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_llm.models.kernels import flash
from jaxrl_llm.models.kernels.choice import for_head
from jaxrl_llm.models.kernels.flash import Heads, Ring, Sinks
from jaxrl_llm.models.ops import pad_to_multiple
from jaxrl_llm.parallel.mesh import MESH_AXES, spec


def packed_attention(
    q: Float[Array, "row token heads head"],
    k: Float[Array, "row token kv_heads head"],
    v: Float[Array, "row token kv_heads head"],
    span_end: Int[Array, "row token"],
    kernel: str = "xla",
    window: int = 0,
    positions: Int[Array, "row token"] | None = None,
    sinks: Sinks = None,
) -> Float[Array, "row token heads head"]:
    kernel = for_head(kernel, q.shape[-1])
    module: Any = importlib.import_module(f"jaxrl_llm.models.kernels.{kernel}")  # Pallas is slow to import
    window, mesh = window if window < q.shape[1] else 0, jax.sharding.get_abstract_mesh()
    parts, tensor = (1, 1) if mesh.empty else (mesh.shape["context"], mesh.shape["tensor"])
    needs_whole_rows = kernel == "splash"  # so it can't form a ring
    stride = parts if needs_whole_rows else math.gcd(parts, k.shape[2] // tensor)
    ring = Ring(MESH_AXES["tokens"], parts // stride, stride)

    def attend_row(sinks: Sinks, q: Heads, k: Heads, v: Heads, span_end: Array, positions: Array | None) -> Heads:
        attend = module.attend if needs_whole_rows else functools.partial(flash.attend, module, ring)
        attend = functools.partial(attend, span_end=span_end, positions=positions, window=window)
        return attend(q, k, v, sinks) if parts == 1 else _by_heads(attend, ring, q, k, v, sinks)

    def attend(sinks: Sinks, *rows: Any) -> Array:
        return jnp.stack([attend_row(sinks, *jax.tree.map(operator.itemgetter(n), rows)) for n in range(len(rows[0]))])

    inputs = q, k, v, span_end, positions if window else None
    if mesh.empty:
        return attend(sinks, *inputs)
    heads, whole = spec("batch", "tokens", "heads"), spec("batch")
    in_specs = spec("heads"), heads, heads, heads, whole, whole
    padded = jax.tree.map(lambda x: pad_to_multiple(x, parts * ring.size, axis=1), inputs)
    return jax.shard_map(attend, in_specs=in_specs, out_specs=heads, check_vma=False)(sinks, *padded)[:, : q.shape[1]]


def _by_heads(attend: Callable[..., Heads], ring: Ring, q: Heads, k: Heads, v: Heads, sinks: Sinks) -> Heads:
    """An all-to-all gives each device a stripe of the row, for one of `ring.stride` blocks of heads.

    For splash, key heads are repeated until the devices divide them. The copies share out their query heads, which are
    padded to divide too.
    """
    tokens, kv_heads, head = k.shape
    copies, by_key_head = ring.stride // math.gcd(ring.stride, kv_heads), (tokens, kv_heads, -1, head)
    inputs = pad_to_multiple(q.reshape(by_key_head), copies, axis=2), k.repeat(copies, 1), v.repeat(copies, 1)
    by_device = (x.reshape(tokens // ring.size, ring.size * ring.stride, -1, head) for x in inputs)
    trade = functools.partial(jax.lax.all_to_all, axis_name=ring.axis, tiled=True)
    if sinks is not None:
        by_run = pad_to_multiple(sinks.reshape(kv_heads, -1), copies, axis=1).reshape(ring.stride, -1)
        sinks = by_run[jax.lax.axis_index(ring.axis) % ring.stride]
    out = attend(*(trade(x, split_axis=1, concat_axis=0)[:, 0] for x in by_device), sinks)
    out = trade(out[:, None], split_axis=0, concat_axis=1).reshape(by_key_head)
    return out[:, :, : q.shape[1] // kv_heads].reshape(q.shape)
