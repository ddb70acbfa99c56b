"""Adapters on fused experts, which PEFT keeps as two matrices for all the experts, where we have a pair for each.

It wraps the experts' module once for each adapted weight, `gate_up_proj` first. So the names say only which is inside.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.hf.names import as_text_only

_WEIGHTS = "gate_up_proj", "down_proj"
Tensors = dict[str, np.ndarray]


def to_peft(tensors: Mapping[str, np.ndarray], arch: ModelConfig) -> tuple[Tensors, list[str]]:
    """Returns the tensors in PEFT's layout, and the `target_parameters` for its config."""
    tensors, targets = dict(tensors), set()
    for module in _modules(tensors, arch):
        own = [x for x in _WEIGHTS if f"{module}.{x}.lora_A" in tensors]
        for weight, wrapper in zip(own, _wrappers(module, len(own)), strict=True):
            a, b = _as_out_by_in(arch, *(tensors.pop(f"{module}.{weight}.lora_{x}") for x in "AB"))
            tensors[f"{wrapper}.lora_A"] = np.ascontiguousarray(a.reshape(-1, a.shape[2]))
            tensors[f"{wrapper}.lora_B"] = np.ascontiguousarray(b.transpose(1, 2, 0).reshape(b.shape[1], -1))
        targets |= {f"experts.{weight}" for weight in own}
    return tensors, sorted(targets)


def from_peft(tensors: Mapping[str, np.ndarray], targets: Sequence[str], arch: ModelConfig) -> Tensors:
    tensors, count = dict(tensors), arch.experts.count if arch.experts else 1
    for module in _modules(tensors, arch):
        own = [x for x in _WEIGHTS if any(f".{module}.{x}".endswith(f".{as_text_only(end)}") for end in targets)]
        for weight, wrapper in zip(own, _wrappers(module, len(own)), strict=True):
            try:
                a, b = (tensors.pop(f"{wrapper}.lora_{x}") for x in "AB")
                pair = a.reshape(count, -1, a.shape[1]), b.reshape(len(b), -1, count).transpose(2, 0, 1)
            except (LookupError, ValueError):
                message = f"it lacks a lora_A and a lora_B for the {count} experts of {module}.{weight}."
                raise UserError(message) from None
            tensors[f"{module}.{weight}.lora_A"], tensors[f"{module}.{weight}.lora_B"] = _as_out_by_in(arch, *pair)
    return tensors


def _modules(tensors: Tensors, arch: ModelConfig) -> set[str]:
    found = (re.match(r".*\.experts(?=\.)", name) for name in tensors if arch.fuses_experts)
    return {x[0] for x in found if x}


def _wrappers(module: str, count: int) -> list[str]:
    return [module + ".base_layer" * depth for depth in reversed(range(count))]


def _as_out_by_in(arch: ModelConfig, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Our `B @ A` has the weight's own layout, which for gpt-oss is `[in, out]`. This is its own inverse."""
    return (b.swapaxes(1, 2), a.swapaxes(1, 2)) if arch.clamped_experts else (a, b)
