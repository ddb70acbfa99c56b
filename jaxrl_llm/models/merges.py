"""Ways to merge one Hugging Face tensor of several models, with the results of mergekit's.

A tensor is a function that returns its flat pieces, and can be called again. So none has to fit in memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

Piece = Float[np.ndarray, " size"]
Tensor = Callable[[], Iterator[Piece]]

_PARALLEL, _TINY = 0.9995, 1e-7  # a cosine, and a norm


def linear(tensors: Sequence[Tensor], weights: Sequence[float]) -> Iterator[Piece]:
    for pieces in _together(tensors):
        yield sum((weight * piece for weight, piece in zip(weights, pieces, strict=True)), np.zeros((), np.float32))


def slerp(start: Tensor, end: Tensor, t: float) -> Iterator[Piece]:
    """Interpolates along the arc between the two, or along the line if they are nearly parallel."""
    products = sum(np.inner(pair := np.array(pieces, float), pair) for pieces in _together([start, end]))
    norms = np.sqrt(np.diag(products))
    cosine = np.asarray(products)[0, 1] / np.prod(np.where(norms > _TINY, norms, 1))
    if abs(cosine) > _PARALLEL:
        return linear([start, end], [1 - t, t])
    angle = math.acos(cosine)
    return linear([start, end], [math.sin(part * angle) / math.sin(angle) for part in (1 - t, t)])


def trimmed(change: Tensor, density: float) -> Iterator[Piece]:
    """TIES (arXiv:2306.01708) keeps the largest values. Of equal ones, these are the first.

    Magnitudes sort as their bits do, so two counts, of the high half and then the low, find the last one that is kept.
    """

    def bits(piece: Piece) -> np.ndarray:
        return np.abs(piece).view(np.uint32)

    def last_kept(halves: Iterable[np.ndarray], wanted: int = 0) -> tuple[int, int]:
        """Returns that half of the last kept value's bits, and how many values with the same half are kept."""
        counts = sum((np.bincount(half, minlength=2**16) for half in halves), np.zeros(2**16, int))
        wanted, at_least = wanted or max(int(density * counts.sum()), 1), np.cumsum(counts[::-1])[::-1]
        half = np.flatnonzero(at_least >= wanted)[-1]
        return int(half), int(wanted - at_least[half] + counts[half])

    high, room = last_kept(bits(piece) >> 16 for piece in change())
    low, room = last_kept((x[x >> 16 == high] & 0xFFFF for x in map(bits, change())), room)
    for piece in change():
        is_kept, equal = bits(piece) > (least := high << 16 | low), np.flatnonzero(bits(piece) == least)[:room]
        is_kept[equal], room = True, room - len(equal)
        yield piece * is_kept


def dropped(change: Tensor, density: float, seed: Sequence[int]) -> Iterator[Piece]:
    """DARE (arXiv:2311.03099) keeps random values, and scales them to the L1 norm that all had."""

    def kept() -> Iterator[Piece]:
        random = np.random.RandomState(seed)  # whose stream is the same in every NumPy, and for pieces of any size
        return (piece * (random.random_sample(len(piece)) < density) for piece in change())

    before, after = (sum(float(np.abs(piece).sum(dtype=float)) for piece in pieces) for pieces in (change(), kept()))
    return linear([kept], [before / after if after >= _TINY else 1.0])


def elected(changes: Sequence[Tensor], weights: Sequence[float], is_mean: bool) -> Iterator[Piece]:
    """At each place, the weighted sum or mean of only the changes that have the sign of the whole sum."""
    column = np.array(weights, np.float32)[:, None]
    for pieces in _together(changes):
        weighted = column * pieces
        agrees = np.where(weighted.sum(0) >= 0, weighted > 0, weighted < 0)
        total, weight = (weighted * agrees).sum(0), (column * agrees).sum(0)
        yield total / np.where(weight == 0, 1, weight) if is_mean else total


def _together(tensors: Sequence[Tensor]) -> Iterator[tuple[Piece, ...]]:
    return zip(*(tensor() for tensor in tensors), strict=True)
