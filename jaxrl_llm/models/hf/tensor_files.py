"""safetensors files: a header's length in 8 bytes, the header as JSON, and then each tensor's bytes."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.hf import hub
from jaxrl_llm.models.hf.families import FAMILIES, MULTIMODAL
from jaxrl_llm.models.hf.names import as_text_only
from jaxrl_llm.models.hf.pretrained import Pretrained
from jaxrl_llm.models.hf.stored_forms import FP8, Tensors, View, as_ours, dequantized

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}  # of weights
ALL_DTYPES = DTYPES | {"F64": "float64", "I64": "int64", "I32": "int32", "I8": "int8", "U8": "uint8", "BOOL": "bool"}


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextlib.contextmanager
def open_tensors(source: Pretrained, others: bool = False) -> Iterator[Tensors]:
    """The tensors that we compute with, by name, or else the `others`. None is read until it is sliced."""
    kind, stored, tensors = source.config["model_type"], Tensors(), Tensors()
    with contextlib.ExitStack() as stack:
        for path in source.weight_files:
            try:
                file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
            except (safetensors.SafetensorError, OSError) as error:
                raise UserError(f"{source.key}: {path} is not a whole safetensors file: {error}") from error
            own = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            stored |= own | _fp8_tensors(path, own)
        if quantization := source.config.get("quantization_config"):
            with hub.blaming(f"{source.key}: {source.name}"):
                stored = dequantized(stored, quantization)
        for key, tensor in stored.items():
            # A language model that was saved alone may keep the names that it had in the whole.
            name = as_text_only(key) if kind in MULTIMODAL.values() else key
            if not name or FAMILIES[kind].is_unused(source.config, source.stored, name):
                tensors |= {key: tensor} if others else {}
            elif not others:
                tensors[name] = tensor
        yield tensors if others else as_ours(tensors, source.stored)


def _fp8_tensors(path: Path, tensors: Tensors) -> Tensors:
    """Maps the FP8 tensors from the file, since safetensors can't read that type into NumPy."""
    if not (shapes := {name: tuple(x.get_shape()) for name, x in tensors.items() if x.get_dtype() == FP8}):
        return {}
    whole, spans = np.memmap(path, jnp.float8_e4m3fn, "r"), locate_tensors(path)
    arrays = {name: whole[spans[name].start : spans[name].stop].reshape(shape) for name, shape in shapes.items()}
    return {name: View(x.shape, FP8, x.__getitem__) for name, x in arrays.items()}


def locate_tensors(path: Path) -> dict[str, range]:
    """The bytes of each tensor, in a file that `open_tensors` has accepted."""
    with path.open("rb") as file:
        entries, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    entries.pop("__metadata__", None)
    return {name: range(*(start + x for x in entry["data_offsets"])) for name, entry in entries.items()}


def header(tensors: Mapping[str, Stored]) -> tuple[bytes, dict[str, int]]:
    """Returns a file's header and each tensor's offset, so that the tensors can be written one by one."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    codes, end = {name: code for code, name in ALL_DTYPES.items()}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):  # so that each is aligned
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": codes[tensor.dtype.name], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = (len(text) + (padding := -len(text) % 8)).to_bytes(8, "little") + text + b" " * padding
    return text, {name: len(text) + entries[name]["data_offsets"][0] for name in tensors}
