"""From our weights, which are stacks, to the tensors in Hugging Face's files."""

import re
from collections.abc import Iterator

import numpy as np

from jaxrl_llm.models.architecture import ModelConfig

_EXPERTS = ".experts."


def stacked_axes(name: str) -> int:
    """The leading axes that tell a weight's tensors apart: none, the layer, or the layer and the expert."""
    return name.startswith("layers.") + (_EXPERTS in name)


def hf_names(name: str, arch: ModelConfig) -> np.ndarray:
    """The tensors that one of our weights holds, in an array with those axes."""
    if not stacked_axes(name):
        return np.array(name if name.startswith(("lm_head.", "score.")) else f"model.{name}", object)
    layers = [f"model.layers.{layer}.{name.removeprefix('layers.')}" for layer in arch.holders(name.split(".")[1])]
    if not (arch.experts and _EXPERTS in name):
        return np.array(layers, object)
    return np.array(
        [[x.replace(_EXPERTS, f"{_EXPERTS}{n}.") for n in range(arch.experts.count)] for x in layers], object
    )


def unstacked(name: str, arch: ModelConfig, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    names, values = hf_names(name, arch), np.ascontiguousarray(values)
    return zip(names.flat, values.reshape(-1, *values.shape[names.ndim :]), strict=True)


def as_text_only(name: str) -> str | None:
    """What a tensor would be called in the language model alone. None for a vision tower's or a prediction head's."""
    if re.match(r"(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\.", name):
        return None
    return re.sub(r"^model\.language_model\.", "model.", name.removeprefix("language_model."))


def as_multimodal(name: str) -> str:
    return re.sub(r"^model\.", "model.language_model.", name)


def is_float32(name: str) -> bool:
    """Whether a weight or tensor is one of the few that are kept wide beside bfloat16 ones."""
    return name.endswith(("A_log", "dt_bias", "linear_attn.norm.weight", "e_score_correction_bias"))


def kept_dtype(name: str, dtype: np.dtype) -> np.dtype:
    """Of a weight or tensor, where the others have `dtype`."""
    return np.dtype(np.float32) if is_float32(name) else dtype
