"""safetensors files: a header's length in 8 bytes, the header as JSON, and then each tensor's bytes."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.hf.families import FAMILIES
from jaxrl_llm.models.hf.names import as_text_only
from jaxrl_llm.models.hf.pretrained import Pretrained

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}  # of weights
ALL_DTYPES = DTYPES | {"F64": "float64", "I64": "int64", "I32": "int32", "I8": "int8", "U8": "uint8", "BOOL": "bool"}


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextlib.contextmanager
def open_tensors(source: Pretrained, others: bool = False) -> Iterator[dict[str, Any]]:
    """The language model's tensors by name, or else the `others`, unread until they are sliced."""
    # A language model that was saved alone may keep the names that it had in the whole, and its prediction heads.
    may_have_others = source.is_multimodal or FAMILIES[source.config["model_type"]].exports_whole
    with contextlib.ExitStack() as stack:
        tensors: dict[str, Any] = {}
        for path in source.weight_files:
            try:
                file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
            except (safetensors.SafetensorError, OSError) as error:
                raise UserError(f"{source.key}: {path} is not a whole safetensors file: {error}") from error
            for key in file.keys():  # noqa: SIM118
                name = as_text_only(key) if may_have_others else key
                if others != bool(name):
                    tensors |= _by_expert(name, file.get_slice(key)) if name else {key: file.get_slice(key)}
        yield tensors


@dataclasses.dataclass(frozen=True)
class _OfExpert:
    """Some rows of one expert in a tensor of them all."""

    whole: Any
    expert: int
    rows: range

    def get_shape(self) -> list[int]:
        return [len(self.rows), self.whole.get_shape()[2]]

    def get_dtype(self) -> str:
        return self.whole.get_dtype()

    def __getitem__(self, index: Any) -> np.ndarray:
        first, *columns = index if isinstance(index, tuple) else (index,)
        rows: Any = self.rows[first]
        return self.whole[self.expert : self.expert + 1, rows.start : rows.stop, *columns][0]


def _by_expert(name: str, tensor: Any) -> dict[str, Any]:
    """Some checkpoints fuse a layer's experts, and their gate and up matrices."""
    if not (fused := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)) or len(tensor.get_shape()) != 3:
        return {name: tensor}
    parts, (count, rows, _) = fused[2].split("_"), tensor.get_shape()
    each = rows // len(parts)
    return {
        f"{fused[1]}.{expert}.{part}_proj.weight": _OfExpert(tensor, expert, range(n * each, (n + 1) * each))
        for expert in range(count)
        for n, part in enumerate(parts)
    }


def locate_tensors(path: Path) -> dict[str, range]:
    """The bytes of each tensor, in a file that `open_tensors` has accepted."""
    with path.open("rb") as file:
        entries, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    entries.pop("__metadata__", None)
    return {name: range(*(start + x for x in entry["data_offsets"])) for name, entry in entries.items()}


def header(tensors: Mapping[str, Stored]) -> tuple[bytes, dict[str, int]]:
    """What a file of them begins with, and where each starts, so that they can be written one by one."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    codes, end = {name: code for code, name in ALL_DTYPES.items()}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):  # so that each is aligned
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": codes[tensor.dtype.name], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = (len(text) + (padding := -len(text) % 8)).to_bytes(8, "little") + text + b" " * padding
    return text, {name: len(text) + entries[name]["data_offsets"][0] for name in tensors}
