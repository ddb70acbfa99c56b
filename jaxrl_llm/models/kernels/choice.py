"""Which kernels a device can run, and which it gets by default."""

import jax
import jax.numpy as jnp

from jaxrl_llm.models.architecture import ModelConfig

_LARGEST_HEAD = {"triton": 256, "mosaic": 128}


def best_attention(device: jax.Device, dtype: jnp.dtype, head_dim: int, after: str = "") -> str:
    """The fastest that can run, of all or of those that are slower than the kernel `after`."""
    fused = {"tpu": ["splash"], "gpu": ["mosaic", "triton"]}.get(device.platform, [])
    if after:
        fused = fused[fused.index(after) + 1 :] if after in fused else []
    return next((kernel for kernel in fused if not unmet_need(kernel, device, dtype, head_dim)), "xla")


def best_experts(device: jax.Device, dtype: jnp.dtype) -> str:
    return "ragged" if device.platform == "tpu" else "triton" if _generation(device, dtype) >= 8 else "xla"


def for_head(attention: str, head_dim: int) -> str:
    """A model's kernel goes by its usual heads, and some of its layers may have larger ones."""
    return attention if head_dim <= _LARGEST_HEAD.get(attention, head_dim) else "xla"


def best_paged(attention: str, dtype: jnp.dtype, layer: ModelConfig, tensor: int) -> str:
    """The sampler's kernel for such a layer, split over `tensor` devices, that goes with the trainer's."""
    if attention == "xla" or layer.latent:
        return "xla"
    if attention == "splash":  # its kernel gives no totals, which sinks need
        words = layer.num_kv_heads // tensor * dtype.itemsize // 2  # of 32 bits, for a number of each key and value
        return "tpu" if (words in (1, 2, 4) or words % 8 == 0) and not layer.sinks else "xla"
    return for_head("triton", layer.head_dim)


def unmet_need(attention: str, device: jax.Device, dtype: jnp.dtype, head_dim: int) -> str:
    generation, is_interpreted = _generation(device, dtype), device.platform == "cpu"
    is_met, need = {
        "xla": (True, ""),
        "splash": (device.platform == "tpu" or is_interpreted, "a TPU"),
        "triton": (generation >= 8 or is_interpreted, "bfloat16 on an NVIDIA GPU from Ampere on"),
        "mosaic": (generation == 9, "bfloat16 on a Hopper GPU"),
    }[attention]
    if largest := _LARGEST_HEAD.get(attention):
        is_met, need = is_met and head_dim <= largest, f"{need}, and heads of at most {largest}"
    return "" if is_met else need


def _generation(device: jax.Device, dtype: jnp.dtype) -> int:
    """An NVIDIA GPU's major compute capability, if it computes in bfloat16, and else 0."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() and dtype == jnp.bfloat16 else 0
