"""Which kernels a device can run, and which it gets by default."""

import jax
import jax.numpy as jnp


def best_attention(device: jax.Device, dtype: jnp.dtype, head_dim: int, after: str = "") -> str:
    """The fastest that can run, of all or of those that are slower than the kernel `after`."""
    fused = {"tpu": ["splash"], "gpu": ["mosaic", "triton"]}.get(device.platform, [])
    if after:
        fused = fused[fused.index(after) + 1 :] if after in fused else []
    return next((kernel for kernel in fused if not unmet_need(kernel, device, dtype, head_dim)), "xla")


def best_experts(device: jax.Device, dtype: jnp.dtype) -> str:
    return "ragged" if device.platform == "tpu" else "triton" if _generation(device, dtype) >= 8 else "xla"


def best_paged(attention: str, dtype: jnp.dtype, kv_heads: int) -> str:
    """The sampler's kernel that goes with the trainer's. `kv_heads` are one device's."""
    if attention == "splash":
        words = kv_heads * dtype.itemsize // 2  # of 32 bits, for a number of each key head and value head
        return "tpu" if words in (1, 2, 4) or words % 8 == 0 else "xla"
    return "xla" if attention == "xla" else "triton"


def unmet_need(attention: str, device: jax.Device, dtype: jnp.dtype, head_dim: int) -> str:
    generation, is_interpreted = _generation(device, dtype), device.platform == "cpu"
    is_met, need = {
        "xla": (True, ""),
        "splash": (device.platform == "tpu" or is_interpreted, "a TPU"),
        "triton": (
            (generation >= 8 or is_interpreted) and head_dim <= 256,
            "bfloat16 on an NVIDIA GPU from Ampere on, and heads of at most 256",
        ),
        "mosaic": (generation == 9 and head_dim <= 128, "bfloat16 on a Hopper GPU, and heads of at most 128"),
    }[attention]
    return "" if is_met else need


def _generation(device: jax.Device, dtype: jnp.dtype) -> int:
    """An NVIDIA GPU's major compute capability, if it computes in bfloat16, and else 0."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() and dtype == jnp.bfloat16 else 0
