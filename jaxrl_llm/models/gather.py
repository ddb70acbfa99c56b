"""Brings a sharded model to the host a piece at a time, as Hugging Face's weights: merged, and cast."""

import functools
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm.models.hf.names import kept_dtype
from jaxrl_llm.models.lora import Parts, merge
from jaxrl_llm.models.model import Model, ModelSpec
from jaxrl_llm.parallel.arrays import readable

_PIECE_BYTES = 2**23


class Piece(NamedTuple):
    name: str
    first: int  # along the leading axis
    length: int
    nbytes: int
    dtype: jnp.dtype


def cut(spec: ModelSpec, dtype: jnp.dtype) -> list[Piece]:
    """Cuts each weight along its leading axis, unless that is sharded.

    So the largest piece is one layer's matrix, or the embedding.
    """
    pieces = []
    for name, leaf in spec.plain.abstract.items():
        own = kept_dtype(name, dtype)
        length, row_bytes = leaf.shape[0], math.prod(leaf.shape[1:]) * own.itemsize
        step = max(1, _PIECE_BYTES // row_bytes) if leaf.sharding.shard_shape(leaf.shape)[0] == length else length
        for first in range(0, length, step):
            count = min(step, length - first)
            pieces.append(Piece(name, first, count, count * row_bytes, own))
    return pieces


def gather(model: Model, pieces: Sequence[Piece], own: Container[Piece]) -> Iterator[np.ndarray]:
    """Yields each piece on the host. The devices convert the next piece while one is being copied.

    Every host takes part, but gets zeros for the pieces that are not its `own`.
    """
    spec = model.spec
    scale = spec.lora.scale if spec.lora else 0.0

    def convert(piece: Piece) -> jax.Array:
        parts = spec.parts(model.params, piece.name)
        converted = readable(_convert(parts, piece.first, piece.length, scale, piece.dtype))
        if piece in own:
            converted.copy_to_host_async()
        return converted

    ahead = convert(pieces[0])
    for piece, following in zip(pieces, (*pieces[1:], None), strict=True):
        current = ahead.block_until_ready()
        if following:
            ahead = convert(following)
        yield np.ascontiguousarray(current) if piece in own else np.broadcast_to(piece.dtype.type(0), current.shape)


@functools.partial(jax.jit, static_argnames=("count", "scale", "dtype"))
def _convert(parts: Parts, first: int, count: int, scale: float, dtype: jnp.dtype) -> jax.Array:
    """Always makes a new buffer. On a CPU the host would otherwise read memory that the next update overwrites."""
    if count < len(parts.weight):
        parts = jax.tree.map(lambda part: jax.lax.dynamic_slice_in_dim(part, first, count), parts)
    return jnp.array(merge(parts, scale, dtype), copy=True)
