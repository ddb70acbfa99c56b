"""A short entry for each family: what sets it apart from Llama, given its `config.json`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import Delta, Experts

HfConfig = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Family:
    hf_name: str  # how its classes in transformers begin
    defaults: HfConfig  # what transformers assumes for fields that a config.json leaves out
    features: Callable[[HfConfig], dict[str, Any]]  # fields of the Architecture
    slides: Callable[[HfConfig, int], bool] | None = None  # whether a layer does, unless `layer_types` says
    sliding_theta: Callable[[HfConfig], float] | None = None  # if sliding layers have a RoPE of their own
    hf_scorer_name: str = ""  # where its reward models' classes begin otherwise
    hf_alias: str = ""  # how a config may name its classes too
    recurs: Callable[[HfConfig, int], bool] | None = None  # whether a layer is a delta net, unless `layer_types` says
    exports_whole: bool = False  # a multimodal checkpoint's export keeps its other tensors, and its config


def size(config: HfConfig, field: str, default: int | None = None) -> int:
    value = default if config.get(field) is None else config[field]
    if not isinstance(value, int) or value < 1:
        raise UserError(f"config.json: {field} should be a positive integer, not {value!r}.")
    return value


def _biases(config: HfConfig) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), bool(config.get("attention_bias")))


def _qwen_slides(config: HfConfig, layer: int) -> bool:
    return bool(config.get("use_sliding_window")) and layer >= config["max_window_layers"]


def _qwen3_moe(config: HfConfig) -> dict[str, Any]:
    count, active = size(config, "num_local_experts", config["num_experts"]), size(config, "num_experts_per_tok")
    if "sliding_attention" in (config.get("layer_types") or ()):  # transformers would ignore it
        raise UserError("config.json: layer_types 'sliding_attention' is not supported. Supported: full_attention.")
    if active > count:
        raise UserError(f"config.json: num_experts_per_tok is {active}, and there are only {count} experts.")
    return _biases(config) | {
        "qk_norm": "head",
        "experts": Experts(count, active, bool(config.get("norm_topk_prob"))),
        "intermediate_size": size(config, "moe_intermediate_size"),
    }


def _qwen3_5(config: HfConfig) -> dict[str, Any]:
    layers = tuple(n for n, kind in enumerate(config["layer_types"]) if kind == "linear_attention")
    fields = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    delta = Delta(layers, *(size(config, f"linear_{field}") for field in fields))
    if delta.value_heads % delta.key_heads:
        raise UserError("config.json: linear_num_value_heads should be a multiple of linear_num_key_heads.")
    for field in ("hidden_act", "output_gate_type"):  # of the convolution, and of the delta net's norm
        if config.get(field) not in (None, "silu", "swish"):
            raise UserError(f"config.json: {field} {config[field]!r} is not supported. Supported: silu.")
    field = "partial_rotary_factor"
    share = (config.get("rope_scaling") or config.get("rope_parameters") or {}).get(field) or config[field] or 1.0
    if not (isinstance(share, int | float) and 0 < share <= 1 and int(share * size(config, "head_dim")) % 2 == 0):
        raise UserError(f"config.json: {field} {share!r} should leave an even part of a head.")
    own = {"qk_norm": "head", "norm_offset": 1.0, "output_gate": True, "rotary_share": float(share)}
    return _biases(config) | own | {"delta": delta if layers else None}


def _qwen3_5_moe(config: HfConfig) -> dict[str, Any]:
    shared = {"shared_expert_size": size(config, "shared_expert_intermediate_size")}
    return _qwen3_moe({**config, "norm_topk_prob": True}) | _qwen3_5(config) | shared


def _gemma3(config: HfConfig) -> dict[str, Any]:
    return _biases(config) | {
        "qk_norm": "head",
        "norms": "both",
        "norm_offset": 1.0,
        "embedding_scale": size(config, "hidden_size") ** 0.5,
        "query_scale": (size(config, "head_dim") / size(config, "query_pre_attn_scalar")) ** 0.5,
    }


def _olmo(config: HfConfig) -> dict[str, Any]:
    return _biases(config) | {"qk_norm": "whole", "norms": "after"}


def _olmo3_theta(config: HfConfig) -> float:
    if (theta := config["rope_theta"]) != 5e5:  # releases of transformers differ on whether sliding layers use it
        raise UserError(f"config.json: rope_theta {theta!r} is not supported. Supported: 500000, or rope_parameters.")
    return theta


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_OLMO = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "pad_token_id": 1}
_QWEN3_5 = Family(
    "Qwen3_5",
    {"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    _qwen3_5,
    hf_scorer_name="Qwen3_5Text",
    recurs=lambda config, layer: (layer + 1) % size(config, "full_attention_interval", 4) > 0,
    exports_whole=True,
)
_MISTRAL = Family(
    "Mistral",
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    lambda config: {},
    lambda config, layer: True,
    hf_alias="Ministral",
)

FAMILIES = {
    "llama": Family(
        "Llama",
        {"max_position_embeddings": 2048},
        lambda config: _biases(config) | {"mlp_bias": bool(config.get("mlp_bias"))},
    ),
    "qwen2": Family("Qwen2", _QWEN, lambda config: {"qkv_bias": True}, _qwen_slides),
    "qwen3": Family(
        "Qwen3", _QWEN | {"head_dim": 128}, lambda config: _biases(config) | {"qk_norm": "head"}, _qwen_slides
    ),
    "qwen3_moe": Family(
        "Qwen3Moe",
        _QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        _qwen3_moe,
        lambda config, layer: bool(config.get("use_sliding_window")),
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
    "mistral": _MISTRAL,
    # transformers takes a Mistral config with layer_types for this, and keeps its `architectures`.
    "ministral": dataclasses.replace(_MISTRAL, hf_name="Ministral", hf_alias="Mistral"),
    "gemma3_text": Family(
        "Gemma3",
        {  # Google's multimodal checkpoints leave out most sizes
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "max_position_embeddings": 131072,
            "rope_theta": 1e6,
            "sliding_window": 4096,
            "pad_token_id": 0,
            "hidden_activation": "gelu_pytorch_tanh",
            "tie_word_embeddings": True,
        },
        _gemma3,
        lambda config, layer: (layer + 1) % size(config, "sliding_window_pattern", 6) > 0,
        sliding_theta=lambda config: config.get("rope_local_base_freq", 1e4),
        hf_scorer_name="Gemma3Text",
    ),
    "olmo2": Family("Olmo2", _OLMO, _olmo),
    "olmo3": Family(
        "Olmo3",
        _OLMO | {"rope_theta": 5e5, "sliding_window": 4096},
        _olmo,
        lambda config, layer: (layer + 1) % 4 > 0,
        sliding_theta=_olmo3_theta,
    ),
}
MULTIMODAL = {
    name: f"{name}_text" for name in ("gemma3", "qwen3_5", "qwen3_5_moe")
}  # of which only the language model is read
