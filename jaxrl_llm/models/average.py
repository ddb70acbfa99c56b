"""Merges models on the host, a piece at a time."""

import contextlib
import functools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrl_llm.errors import UserError
from jaxrl_llm.models import merges
from jaxrl_llm.models.export import write_model
from jaxrl_llm.models.export_folder import whole_or_nothing
from jaxrl_llm.models.hf.names import hf_names
from jaxrl_llm.models.hf.pretrained import Pretrained
from jaxrl_llm.models.hf.tensor_files import DTYPES, open_tensors
from jaxrl_llm.models.merges import Piece, Tensor
from jaxrl_llm.models.model import weight_shapes
from jaxrl_llm.models.weights import Read, reading

_PIECE_SIZE = 2**22


class Recipe(NamedTuple):
    """How to merge. `density`, `scale` and `seed` are for the methods that merge changes from a base."""

    method: str
    shares: Sequence[float]
    density: float
    scale: float
    seed: int

    def merge(self, name: str, tensors: Sequence[Tensor]) -> Iterator[Piece]:
        """For a method that needs a base model, its tensor comes last."""
        if self.method == "linear":
            return merges.linear(tensors, self.shares)
        if self.method == "slerp":
            return merges.slerp(tensors[0], tensors[1], self.shares[1])
        *tuned, base = tensors

        def sparse(number: int) -> Iterator[Piece]:
            change = functools.partial(merges.linear, [tuned[number], base], [1, -1])
            if self.method == "ties":
                return merges.trimmed(change, self.density)
            return merges.dropped(change, self.density, [self.seed, number, zlib.crc32(name.encode())])

        def merged() -> Iterator[Piece]:
            changes = [functools.partial(sparse, number) for number in range(len(tuned))]
            if self.method == "dare_linear":
                return merges.linear(changes, self.shares)
            return merges.elected(changes, self.shares, is_mean=self.method == "ties")

        return merges.linear([base, merged], [1, self.scale])


def write_merged(sources: Sequence[Pretrained], recipe: Recipe, folder: Path, dtype: str = "auto") -> None:
    """Each source's adapter is merged in first. `auto` is float32, since bfloat16 rounds small changes away."""
    first = sources[0]
    for source in sources[1:]:
        if differences := source.arch.differences(first.arch):
            raise UserError(
                f"{source.key}: {source.name} has another shape or architecture than {first.name}, so the two can't be "
                f"merged: {'; '.join(differences)}."
            )
        source.check_same_tokens(first)

    with contextlib.ExitStack() as stack:
        readers = [(source, stack.enter_context(reading(source, first.arch))) for source in sources]

        def pieces() -> Iterator[Piece]:
            for name, shape in weight_shapes(first.arch).items():
                for place, hf_name in np.ndenumerate(hf_names(name, first.arch)):
                    yield from recipe.merge(hf_name, [_tensor(*reader, name, shape, place) for reader in readers])

        others = [stack.enter_context(open_tensors(source, others=True)) for source in sources]

        def merged_other(name: str) -> np.ndarray:
            found = [_finite(own[name][...], x, name) for x, own in zip(sources, others, strict=True)]
            return np.concatenate([*recipe.merge(name, [functools.partial(iter, [x]) for x in found])])

        replaced = {name: functools.partial(merged_other, name) for name in others[0] if _is_to_merge(name, others)}
        chosen = jnp.dtype("float32" if dtype == "auto" else dtype)
        output = stack.enter_context(whole_or_nothing(folder))
        write_model(first, first.arch, pieces(), output, chosen, replaced=replaced)


def _is_to_merge(name: str, others: Sequence[Mapping[str, Any]]) -> bool:
    """A tower's tensor stays the first model's if some model lacks it, it holds integers, or all have the same."""
    found: list[Any] = [own.get(name) for own in others]
    first, *rest = found
    if not all(x is not None and x.get_shape() == first.get_shape() and x.get_dtype() in DTYPES for x in found):
        return False
    values = first[...]
    return not all(np.array_equal(x[...], values) for x in rest)


def _finite(values: np.ndarray, source: Pretrained, name: str) -> Piece:
    if not np.isfinite(values := values.astype(np.float32, copy=False)).all():
        raise UserError(f"{source.key}: {name} of {(source.adapter or source).name} holds NaN or infinity.")
    return values.reshape(-1)


def _tensor(source: Pretrained, read: Read, name: str, shape: tuple[int, ...], place: tuple[int, ...]) -> Tensor:
    """The tensor at `place` in one of our stacked weights."""
    length, *others = shape[len(place) :]
    step = max(1, _PIECE_SIZE // math.prod(others))

    @functools.lru_cache(1)  # so a small tensor is read once
    def piece(start: int) -> Piece:
        rows = slice(start, min(start + step, length))
        values = read(name, (*(slice(n, n + 1) for n in place), rows, *[slice(None)] * len(others)), np.float32)
        return _finite(values, source, name)

    return lambda: map(piece, range(0, length, step))
