"""Tensors as checkpoints store them, seen as the tensors that we compute with. Nothing is read until it is sliced."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import Delta, ModelConfig

Tensors = dict[str, Any]  # slices of safetensors, or Views
Index = tuple[slice, ...]
FP8 = "F8_E4M3"
_FP4 = np.array([sign * x for sign in (1.0, -1.0) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), _FP4.repeat(16)], axis=1)  # of each byte, its low half first
_FP4_BLOCK = 32
_OLMO_NORMS = {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"}


@dataclasses.dataclass(frozen=True)
class View:
    """It acts as a slice of safetensors does."""

    shape: tuple[int, ...]
    dtype: str  # safetensors' name for it
    read: Callable[[Index], np.ndarray]  # which gets a slice with both its ends for each axis

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return self.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        given = () if index is ... else index if isinstance(index, tuple) else (index,)
        slices = zip((*given, *[slice(None)] * len(self.shape)), self.shape, strict=False)
        return self.read(tuple(slice(*part.indices(size)[:2]) for part, size in slices))


def dequantized(tensors: Tensors, quantization: Mapping[str, Any]) -> Tensors:
    """Reads them as bfloat16, which holds MXFP4 exactly. A tensor with no scales is later refused for its type."""
    tensors = {name: x for name, x in tensors.items() if not name.endswith(".activation_scale")}
    for name, codes in list(tensors.items()):
        if codes.get_dtype() == FP8 and f"{name}_scale_inv" in tensors:
            tensors[name] = _from_fp8(name, codes, tensors.pop(f"{name}_scale_inv"), quantization)
        elif name.endswith("_blocks") and (scales := f"{name.removesuffix('_blocks')}_scales") in tensors:
            tensors[name.removesuffix("_blocks")] = _from_mxfp4(name, tensors.pop(name), tensors.pop(scales))
    return tensors


def _from_fp8(name: str, codes: Any, scales: Any, quantization: Mapping[str, Any]) -> View:
    """A scale is for a block of a matrix, of which the last may be cut short, or for all of it."""
    shape = tuple(codes.get_shape())
    block = (*[1] * (len(shape) - 2), *(quantization.get("weight_block_size", (128, 128)) or shape[-2:]))
    grid = [-(-size // each) for size, each in zip(shape, block, strict=False)]
    if [x for x in scales.get_shape() if x > 1] != [x for x in grid if x > 1] or "F" not in scales.get_dtype():
        raise UserError(f"{name}_scale_inv should hold floats of shape {tuple(grid)}, one for each block.")

    def read(index: Index) -> np.ndarray:
        factors = scales[...].astype(np.float32).reshape(grid)
        for axis, (part, each) in enumerate(zip(index, block, strict=True)):
            factors = factors.take(np.arange(part.start, part.stop) // each, axis)
        return (codes[index].astype(np.float32) * factors).astype(jnp.bfloat16)

    return View(shape, "BF16", read)


def _from_mxfp4(name: str, blocks: Any, exponents: Any) -> View:
    """gpt-oss's experts: `[expert, out, block, byte]` with a power of two for each block, as `[expert, in, out]`."""
    shape, types = blocks.get_shape(), {blocks.get_dtype(), exponents.get_dtype()}
    if len(shape) != 4 or shape != [*exponents.get_shape(), _FP4_BLOCK // 2] or types != {"U8"}:
        raise UserError(f"{name} should hold {_FP4_BLOCK // 2} bytes for each of its scales, which are bytes too.")

    def read(index: Index) -> np.ndarray:
        experts, inputs, outputs = index
        own = experts, outputs, slice(inputs.start // _FP4_BLOCK, -(-inputs.stop // _FP4_BLOCK))
        codes, factors = blocks[own], np.exp2(exponents[own].astype(np.float32) - 127)
        values = np.stack(  # an expert at a time, which bounds the floats
            [(_FP4_PAIRS[x] * y[..., None, None]).astype(jnp.bfloat16) for x, y in zip(codes, factors, strict=True)]
        )
        rows = values.reshape(*codes.shape[:2], -1)[..., inputs.start % _FP4_BLOCK :]
        return rows[..., : inputs.stop - inputs.start].swapaxes(1, 2)

    return View((shape[0], shape[2] * _FP4_BLOCK, shape[1]), "BF16", read)


def as_ours(tensors: Tensors, arch: ModelConfig) -> Tensors:
    """transformers saves some tensors under two names, or both apart and joined."""
    if arch.delta and arch.delta.is_split:
        tensors = {re.sub("|".join(_OLMO_NORMS), lambda x: _OLMO_NORMS[x[0]], name): x for name, x in tensors.items()}
        return _with_three_convolutions(tensors, arch.delta)
    if arch.fuses_experts:
        return tensors
    return {name: x for each in tensors.items() for name, x in _by_expert(*each).items()}


def _by_expert(name: str, tensor: Any) -> Tensors:
    if not (fused := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)) or len(tensor.get_shape()) != 3:
        return {name: tensor}
    parts, (count, rows, columns) = fused[2].split("_"), tensor.get_shape()
    each = rows // len(parts)

    def read(expert: int, start: int, index: Index) -> np.ndarray:
        return tensor[expert : expert + 1, start + index[0].start : start + index[0].stop, index[1]][0]

    return {
        f"{fused[1]}.{expert}.{part}_proj.weight": View(
            (each, columns), tensor.get_dtype(), functools.partial(read, expert, n * each)
        )
        for expert in range(count)
        for n, part in enumerate(parts)
    }


def _with_three_convolutions(tensors: Tensors, delta: Delta) -> Tensors:
    """transformers holds them as one. It saves that whole, or cut into equal thirds, whatever their real sizes."""
    keys, channels = delta.key_heads * delta.key_dim, delta.key_heads * delta.channels

    def read(parts: list[Any], start: int, index: Index) -> np.ndarray:
        return np.concatenate([x[...] for x in parts])[start:][index]

    for module in {name.rsplit(".", 2)[0] for name in tensors if name.endswith("conv1d.weight")}:
        names = [name for x in ("", "q_", "k_", "v_") if (name := f"{module}.{x}conv1d.weight") in tensors]
        shapes = [tensors[name].get_shape() for name in names]
        if all(x[1:] == [1, delta.taps] for x in shapes) and sum(x[0] for x in shapes) == channels:
            parts = [tensors.pop(name) for name in names]
            for x, start, end in ("q", 0, keys), ("k", keys, 2 * keys), ("v", 2 * keys, channels):
                view = View((end - start, 1, delta.taps), parts[0].get_dtype(), functools.partial(read, parts, start))
                tensors[f"{module}.{x}_conv1d.weight"] = view
    return tensors
