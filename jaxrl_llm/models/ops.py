"""Array functions that the decoder, its attention and its head share."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_llm.parallel.mesh import platform

# Finite, unlike -inf, so that a block of scores with nothing visible gives no NaN.
MASKED_SCORE = -1e30
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def contract(subscripts: str, a: Array, b: Array, dtype: jnp.dtype | type | None = None) -> Array:
    """`einsum`, but float32 means float32: by default accelerators multiply it in a narrower type."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype or a.dtype)


def pad_to_multiple(x: Array, multiple: int, axis: int) -> Array:
    """With zeros, at the end."""
    return jnp.pad(x, [(0, -size % multiple if n == axis else 0) for n, size in enumerate(x.shape)])


def project(
    x: Float[Array, "*tokens in"], weight: Float[Array, "out in"], dtype: jnp.dtype | type | None = None
) -> Float[Array, "*tokens out"]:
    """`x @ weight.T`."""
    rows = x.reshape(-1, x.shape[-1])  # with more axes, XLA transposes activations to make the weight's gradient
    if platform() == "cpu" and len(rows) < 128:
        # XLA's CPU matmul repacks its right operand on every call. When decoding, that had better not be the weight.
        keep = jax.lax.optimization_barrier  # or XLA would swap the operands back
        y = keep(contract("oi,it->ot", weight, keep(rows.T), dtype)).T
    else:
        y = contract("ti,oi->to", rows, weight, dtype)
    return y.reshape(*x.shape[:-1], -1)
