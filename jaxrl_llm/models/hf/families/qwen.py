"""Qwen 2 to 3.5."""

import dataclasses

from jaxrl_llm.models.architecture import override
from jaxrl_llm.models.hf.families import family
from jaxrl_llm.models.hf.families.family import FULL, LINEAR, SLIDING, Family, Features, HfConfig, biases, size


def _slides(config: HfConfig, layer: int) -> bool:
    return bool(config.get("use_sliding_window")) and layer >= config["max_window_layers"]


def _qwen3(config: HfConfig) -> Features:
    return biases(config) | {"qk_norm": "head"}


def _experts(config: HfConfig, normalize: bool) -> Features:
    experts = family.experts(config, "num_experts", normalize)
    return {"experts": experts, "intermediate_size": size(config, "moe_intermediate_size")}


def _qwen3_moe(config: HfConfig) -> Features:
    every = SLIDING if config.get("use_sliding_window") and config["sliding_window"] else FULL
    for kind in set(config["layer_types"]) - {every}:  # which transformers would ignore
        raise family.unsupported("layer_types", kind, [every])
    return _qwen3(config) | _experts(config, bool(config.get("norm_topk_prob")))


def _qwen3_5(config: HfConfig) -> Features:
    own = _qwen3(config) | family.partial_rope(config) | {"norm_offset": 1.0, "output_gate": True}
    hybrid = {"delta": family.delta_net(config), "overrides": override(family.layers_of(config, FULL), delta=None)}
    return own | hybrid if LINEAR in config["layer_types"] else own


def _qwen3_5_moe(config: HfConfig) -> Features:
    shared = {"shared_expert_size": size(config, "shared_expert_intermediate_size"), "shared_expert_gate": True}
    return _qwen3_5(config) | _experts(config, True) | shared


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_QWEN3_5 = Family(
    "Qwen3_5",
    {"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    _qwen3_5,
    recurs=lambda config, layer: (layer + 1) % size(config, "full_attention_interval", 4) > 0,
    hf_scorer_name="Qwen3_5Text",
    is_unused=lambda config, arch, name: name.removeprefix("model.").startswith("mtp."),
)
FAMILIES = {
    "qwen2": Family("Qwen2", _QWEN, lambda config: {"qkv_bias": True}, _slides),
    "qwen3": Family("Qwen3", _QWEN | {"head_dim": 128}, _qwen3, _slides),
    "qwen3_moe": Family(
        "Qwen3Moe",
        _QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        _qwen3_moe,
        slides=lambda config, layer: bool(config.get("use_sliding_window")),
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": dataclasses.replace(
        _QWEN3_5,
        hf_name="Qwen3_5Moe",
        hf_scorer_name="",
        defaults={**_QWEN3_5.defaults, "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}
        | dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 512),
        features=_qwen3_5_moe,
    ),
}
