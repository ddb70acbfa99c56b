"""The weighted average of models, on the host. It holds one output file's worth, however many there are."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.export import export_dtype, whole_or_nothing, write_model
from jaxrl_llm.models.model import weight_shapes
from jaxrl_llm.models.names import unstacked
from jaxrl_llm.models.pretrained import Pretrained
from jaxrl_llm.models.weights import reading


def write_average(sources: Sequence[Pretrained], shares: Sequence[float], folder: Path, dtype: str = "auto") -> None:
    """Each source's adapter is merged in first."""
    first, shapes = sources[0], weight_shapes(sources[0].arch)
    for source in sources[1:]:
        if differences := source.arch.differences(first.arch):
            raise UserError(
                f"{source.key}: {source.name} has another shape or architecture than {first.name}, so the two can't be "
                f"averaged: {'; '.join(differences)}."
            )
        source.check_same_tokens(first)

    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(reading(source, first.arch)) for source in sources]

        def average(name: str) -> np.ndarray:
            total = np.zeros(shapes[name], np.float32)
            for source, read, share in zip(sources, readers, shares, strict=True):
                total += share * read(name, (slice(None),) * total.ndim).astype(np.float32)
                if not np.isfinite(total).all():
                    raise UserError(f"{source.key}: {name} of {(source.adapter or source).name} holds NaN or infinity.")
            return total

        tensors = (tensor for name in shapes for tensor in unstacked(name, first.arch, average(name)))
        write_model(
            first, first.arch, tensors, stack.enter_context(whole_or_nothing(folder)), export_dtype(first, dtype)
        )
