"""Causal attention over packed rows in which sequences share their prefixes.

A row is a forest in depth-first order, and `span_end[k]` is where the tokens that descend from token k end. So query
q sees key k exactly when `k <= q < span_end[k]`. Padding has a `span_end` of 0, and an output that is merely finite.
In a layer with a sliding window, the key's position must also be near enough to the query's.

Under context parallelism the devices trade their part of the tokens for a part of the heads, and back again, as in
DeepSpeed-Ulysses (arXiv:2309.14509). So a kernel always sees whole rows, and every device has the same work.
"""

import functools
import importlib
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_llm.models.ops import pad_to_multiple
from jaxrl_llm.parallel.mesh import MESH_AXES, spec


def best_kernel(device: jax.Device, dtype: jnp.dtype, head_dim: int) -> str:
    fused = "splash" if device.platform == "tpu" else "cudnn"  # not mosaic, until a GPU has shown it to be faster
    return "xla" if unmet_need(fused, device, dtype, head_dim) else fused


def unmet_need(kernel: str, device: jax.Device, dtype: jnp.dtype, head_dim: int) -> str:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    generation = int(major) if major.isdigit() and dtype == jnp.bfloat16 else 0
    is_met, need = {
        "xla": (True, ""),
        "splash": (device.platform in ("tpu", "cpu"), "a TPU"),
        "mosaic": (generation == 9 and head_dim <= 128, "bfloat16 on a Hopper GPU, and heads of at most 128"),
        "cudnn": (generation >= 9, "bfloat16 on an NVIDIA GPU from Hopper on"),
    }[kernel]
    return "" if is_met else need


def packed_attention(
    q: Float[Array, "row token heads head"],
    k: Float[Array, "row token kv_heads head"],
    v: Float[Array, "row token kv_heads head"],
    span_end: Int[Array, "row token"],
    kernel: str = "xla",
    window: int = 0,
    positions: Int[Array, "row token"] | None = None,
) -> Float[Array, "row token heads head"]:
    attend = importlib.import_module(f"jaxrl_llm.models.kernels.{kernel}").attend  # Pallas is slow to import
    layout = [span_end]
    if 0 < window < q.shape[1]:
        assert positions is not None
        attend, layout = functools.partial(attend, window=window), [span_end, positions]
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return attend(q, k, v, *layout)
    if (parts := mesh.shape["context"]) > 1:
        attend = functools.partial(_by_heads, attend, parts)
    heads = spec("batch", "tokens", "heads")
    specs = heads, heads, heads, *[spec("batch")] * len(layout)
    local = jax.shard_map(attend, in_specs=specs, out_specs=heads, check_vma=False)
    return local(*(pad_to_multiple(x, parts, axis=1) for x in (q, k, v, *layout)))[:, : q.shape[1]]


def _by_heads(attend: Callable[..., Array], parts: int, q: Array, k: Array, v: Array, *layout: Array) -> Array:
    """Key heads are repeated until they divide. The copies share out their query heads, which are padded to divide."""
    rows, tokens, kv_heads, head = k.shape
    copies, group = parts // math.gcd(parts, kv_heads), q.shape[2] // kv_heads
    by_key_head = rows, tokens, kv_heads, -1, head
    padded = pad_to_multiple(q.reshape(by_key_head), copies, axis=3).reshape(rows, tokens, -1, head)
    trade = functools.partial(jax.lax.all_to_all, axis_name=MESH_AXES["tokens"], tiled=True)
    whole = (trade(x, split_axis=2, concat_axis=1) for x in (padded, k.repeat(copies, 2), v.repeat(copies, 2)))
    out = trade(attend(*whole, *layout), split_axis=1, concat_axis=2)
    return out.reshape(by_key_head)[:, :, :, :group].reshape(q.shape)
