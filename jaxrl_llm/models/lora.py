"""Low-rank adapters (arXiv:2106.09685) on frozen weights, which may be quantised (arXiv:2305.14314).

A projection always multiplies by the merged weight, rounded to the compute type, and gradients pass straight through
that rounding. So the trainer, either sampler and the export all compute with the same numbers.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from jaxrl_llm.choices import PROJECTIONS
from jaxrl_llm.models.ops import contract, project
from jaxrl_llm.models.quantization import dequantize


@dataclasses.dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...] = PROJECTIONS
    base_bits: int = 0  # the bits that frozen projections are quantised to; 0 leaves them as they are

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Parts(NamedTuple):
    """What one projection's weight is made of. The names are those of the decoder's attributes."""

    weight: Shaped[Array, "*layers out stored"]
    scales: Float[Array, "*layers out blocks"] | None = None
    lora_A: Float[Array, "*layers rank in"] | None = None
    lora_B: Float[Array, "*layers out rank"] | None = None


def merge(parts: Parts, scale: float, dtype: jnp.dtype) -> Float[Array, "*layers out in"]:
    if parts.scales is None and parts.lora_A is None:
        return parts.weight.astype(dtype)
    weight = parts.weight.astype(jnp.float32) if parts.scales is None else dequantize(parts.weight, parts.scales)
    if parts.lora_A is not None and parts.lora_B is not None:
        weight += scale * contract("...or,...ri->...oi", parts.lora_B, parts.lora_A)
    limits = jnp.finfo(dtype)  # XLA may skip the rounding of a mere cast
    return jax.lax.reduce_precision(weight, limits.nexp, limits.nmant).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def project_merged(x: Float[Array, "*tokens in"], parts: Parts, scale: float) -> Float[Array, "*tokens out"]:
    """Projects by the merged weight. The backward pass merges it again, and never forms its gradient."""
    return project(x, merge(parts, scale, x.dtype))


def _forward(x: Array, parts: Parts, scale: float) -> tuple[Array, tuple[Array, Parts]]:
    """It doesn't call `project_merged`, which would hide the matmul from a remat policy."""
    return project(x, merge(parts, scale, x.dtype)), (x, parts)


def _backward(scale: float, saved: tuple[Array, Parts], d_y: Array) -> tuple[Array, tuple]:
    x, parts = saved
    rows, d_rows = x.reshape(-1, x.shape[-1]), d_y.reshape(-1, d_y.shape[-1])
    d_x = contract("to,oi->ti", d_rows, merge(parts, scale, x.dtype)).reshape(x.shape)
    d_a = d_b = None
    if parts.lora_A is not None and parts.lora_B is not None:
        a, b = parts.lora_A.astype(x.dtype), parts.lora_B.astype(x.dtype)
        d_a = scale * contract("tr,ti->ri", contract("to,or->tr", d_rows, b), rows, jnp.float32)
        d_b = scale * contract("to,tr->or", d_rows, contract("ti,ri->tr", rows, a), jnp.float32)
    return d_x, parts._replace(weight=None, scales=None, lora_A=d_a, lora_B=d_b)  # type: ignore[arg-type]


project_merged.defvjp(_forward, _backward)
