"""Checksums of arrays, computed on their devices. Integer sums have no order, so the mesh never changes one."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32


def checksums(array: jax.Array) -> dict[str, int]:
    """One checksum for each type that the array may be read as, since a frozen model may be loaded in bfloat16.

    Every host calls it, and gets the same result.
    """
    exact, rounded = map(int, jax.device_get(_sums(array, array.sharding.memory_kind == "pinned_host")))
    return {array.dtype.name: exact} | ({"bfloat16": rounded} if array.dtype == jnp.float32 else {})


@jax.jit(static_argnums=1)
def _sums(array: jax.Array, is_offloaded: bool) -> tuple[UInt32[Array, ""], UInt32[Array, ""]]:
    if is_offloaded:
        array = jax.device_put(array, jax.memory.Space.Device)
    bits = array.view(f"uint{8 * array.dtype.itemsize}").astype(jnp.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # by hand, since XLA may drop a cast or flush subnormals
    # Each element's flat index, modulo 2**32. Flattening the array itself would gather its shards.
    index = jnp.zeros(array.shape, jnp.uint32)
    for axis in range(array.ndim):
        stride = np.uint32(math.prod(array.shape[axis + 1 :]) % 2**32)
        index += stride * jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    terms = tuple(_mix(x + index * np.uint32(0x9E3779B9)) for x in (bits, rounded))
    # One reduction of both, which XLA fuses with all of the above, and so needs no memory.
    zeros = (np.uint32(0), np.uint32(0))
    return jax.lax.reduce(terms, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), range(array.ndim))


def _mix(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """One to one, so a change to a single element always changes the sum. The constants are MurmurHash3's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ x >> shift) * np.uint32(factor)
    return x ^ x >> 16
