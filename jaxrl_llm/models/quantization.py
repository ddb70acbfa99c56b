"""Frozen weights in int8 or NF4, with a float32 scale for each block of a row. qwix does the arithmetic."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

_BLOCK = 64
Codes = Integer[Array, "*rows stored"]  # int8, or two NF4 codes in each uint8: not every backend packs 4-bit types
Scales = Float[Array, "*rows blocks"]


def placeholders(shape: tuple[int, ...], bits: int) -> tuple[Codes, Scales]:
    *rows, size = shape
    codes = jnp.zeros((*rows, size * bits // 8), jnp.int8 if bits == 8 else jnp.uint8)
    return codes, jnp.zeros((*rows, size // math.gcd(size, _BLOCK)))


def quantize(weight: Float[Array, "layers *rows in"], bits: int) -> tuple[Codes, Scales]:
    """Quantises one layer at a time, which bounds the temporary memory."""
    import qwix  # imported late, since it takes half a second

    def block(values: Array) -> tuple[Array, Array]:
        quantized = qwix.quantize(values.astype(jnp.float32), jnp.int8 if bits == 8 else "nf4")
        return quantized.qvalue, quantized.scale[0]

    def layer(matrix: Array) -> tuple[Array, Array]:
        *rows, size = matrix.shape
        codes, scales = jnp.vectorize(block, signature="(n)->(n),()")(matrix.reshape(*rows, -1, math.gcd(size, _BLOCK)))
        if bits == 8:
            return codes.reshape(*rows, size), scales
        pairs = codes.astype(jnp.uint8).reshape(*rows, -1, 2)
        return pairs[..., 0] | pairs[..., 1] << 4, scales

    return jax.lax.map(layer, weight)


def dequantize(codes: Codes, scales: Scales) -> Float[Array, "*rows in"]:
    import qwix

    qtype = jnp.int8 if codes.dtype == jnp.int8 else "nf4"
    if qtype == "nf4":
        codes = jnp.stack([codes & 15, codes >> 4], axis=-1)
    # Block by block, since qwix flattens its argument, which would undo the sharding.
    block = jnp.vectorize(
        lambda values, scale: qwix.dequantize(qwix.QArray(values, scale[None], qtype=qtype)), signature="(n),()->(n)"
    )
    return block(codes.reshape(*scales.shape, -1), scales).reshape(*scales.shape[:-1], -1)
