"""From our weights, which are stacks, to the tensors in Hugging Face's files."""

import re
from collections.abc import Iterator

import numpy as np

from jaxrl_llm.models.architecture import ModelConfig

_EXPERTS = ".experts."
_GROUPS = re.compile(r"\b(mixture|per_layer)\.")  # modules of ours, whose parts Hugging Face keeps loose


def stack_of(name: str) -> str:
    """The key in `ModelConfig.stacks` of the stack that a weight is in, or an empty string."""
    found = re.match(r"layers(\.like_\d+)?", name)
    return found[0] if found else ""


def stacked_axes(name: str) -> int:
    """The leading axes that tell a weight's matrices apart: none, the layer, or the layer and the expert."""
    return name.startswith("layers.") + (_EXPERTS in name)


def hf_names(name: str, arch: ModelConfig) -> np.ndarray:
    """The tensors that one of our weights holds, in an array with the leading axes that tell them apart."""
    stack = stack_of(name)
    own = _GROUPS.sub("", name.removeprefix(stack))
    if not stack:
        return np.array(own if own.startswith(("lm_head.", "score.")) else f"model.{own}", object)
    layers = [f"model.layers.{layer}{own}" for layer in arch.stacks[stack].layers]
    if not (arch.experts and _EXPERTS in name):
        return np.array(layers, object)
    if arch.fuses_experts:
        return np.array([x.removesuffix(".weight") for x in layers], object)
    return np.array(
        [[x.replace(_EXPERTS, f"{_EXPERTS}{n}.") for n in range(arch.experts.count)] for x in layers], object
    )


def unstacked(name: str, arch: ModelConfig, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    names, values = hf_names(name, arch), np.ascontiguousarray(values)
    return zip(names.flat, values.reshape(-1, *values.shape[names.ndim :]), strict=True)


def as_text_only(name: str) -> str | None:
    """What a tensor would be called in the language model alone. None for a tower's."""
    if re.match(r"(model\.)?((vision|audio)_tower|embed_(vision|audio)|multi_modal_projector|visual)\.", name):
        return None
    return re.sub(r"^model\.language_model\.", "model.", name.removeprefix("language_model."))


def as_multimodal(name: str) -> str:
    return re.sub(r"^model\.", "model.language_model.", name)


def is_norm(name: str) -> bool:
    return bool(re.search(r"norm(_\d)?\.weight$", name))


def is_buffer(name: str) -> bool:
    """Whether the weight is a buffer, which no optimizer may change."""
    return name.endswith(("e_score_correction_bias", "layer_scalar"))


def is_float32(name: str) -> bool:
    """Whether a weight or tensor is one of the few that are kept wide beside bfloat16 ones."""
    return name.endswith(("A_log", "dt_bias", "linear_attn.norm.weight", "e_score_correction_bias"))


def may_be_float32(name: str) -> bool:
    """transformers also saves some routers in float32, though we compute with them in the usual type."""
    return is_float32(name) or name.endswith("mlp.gate.weight")


def kept_dtype(name: str, dtype: np.dtype) -> np.dtype:
    """The type of a weight or tensor, in a model whose other weights have `dtype`."""
    return np.dtype(np.float32) if is_float32(name) else dtype
