"""Gemma 3 and 4."""

import re

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import ModelConfig, Override, override
from jaxrl_llm.models.hf.families import family
from jaxrl_llm.models.hf.families.family import FULL, SLIDING, Family, Features, HfConfig, biases, layers_of, size


def _gemma(config: HfConfig) -> Features:
    return biases(config) | {"qk_norm": "head", "norms": "both", "embedding_scale": config["hidden_size"] ** 0.5}


def _gemma3(config: HfConfig) -> Features:
    query_scale = (config["head_dim"] / size(config, "query_pre_attn_scalar")) ** 0.5
    return _gemma(config) | {"norm_offset": 1.0, "query_scale": query_scale}


def _gemma4(config: HfConfig) -> Features:
    family.require(config, "use_bidirectional_attention", False, "vision")
    family.require(config, "rope_scaling", {})
    if config["layer_types"][-1] != FULL:
        raise UserError(f"config.json: layer_types should end with {FULL}.")
    if per_layer_size := size(config, "hidden_size_per_layer_input", 0, least=0):
        family.require(config, "vocab_size_per_layer_input", config["vocab_size"])
    is_capped = config["final_logit_softcapping"] is not None
    own = _gemma(config) | {
        "query_scale": config["head_dim"] ** 0.5,  # so its scores aren't scaled
        "value_norm": True,
        "per_layer_size": per_layer_size,
        "layer_scalar": True,
        "logit_cap": family.number(config, "final_logit_softcapping") if is_capped else 0.0,
        "overrides": _global_heads(config) + _shared_kv(config),
    }
    if config.get("enable_moe_block"):
        own["experts"] = family.experts(config, "num_experts", normalize=True, active_in="top_k_experts")
        own |= {
            "intermediate_size": size(config, "moe_intermediate_size"),
            "parallel_mlp_size": config["intermediate_size"],
        }
    return own


def _global_heads(config: HfConfig) -> tuple[Override, ...]:
    """Google's files have fields for all the global layers. transformers writes them out for each."""
    layers, is_one = layers_of(config, FULL), bool(config.get("attention_k_eq_v"))
    sizes = {"head_dim": size(config, "global_head_dim", 512)}
    if is_one and config.get("num_global_key_value_heads") is not None:
        sizes["num_key_value_heads"] = size(config, "num_global_key_value_heads")
    if (given := config["per_layer_config"]) is not None:
        sizes = next(iter(given.values()), {}) if isinstance(given, dict) else {"": 0}
        expected = dict.fromkeys(map(str, layers), sizes) if sizes else {}
        is_plain = isinstance(sizes, dict) and sizes.keys() <= {"head_dim", "num_key_value_heads"}
        if not is_plain or {n.lstrip("0") or "0": x for n, x in given.items()} != expected:
            raise family.unsupported(
                "per_layer_config", given, ["one head_dim and num_key_value_heads for global layers"]
            )
    head, kv_heads = (size({**config, **sizes}, field) for field in ("head_dim", "num_key_value_heads"))
    if config["num_attention_heads"] % kv_heads:
        raise UserError("config.json: num_attention_heads should be a multiple of num_global_key_value_heads.")
    return override(layers, head_dim=head, num_kv_heads=kv_heads, query_scale=head**0.5, keys_as_values=is_one)


def _shared_kv(config: HfConfig) -> tuple[Override, ...]:
    if not (count := size(config, "num_kv_shared_layers", 0, least=0)):
        return ()
    types = config["layer_types"]
    if set(types[:-count]) != set(types):
        raise UserError(f"config.json: num_kv_shared_layers is {count}, which leaves some layers none to share with.")
    width = "parallel_mlp_size" if config.get("enable_moe_block") else "intermediate_size"
    wider = {width: 2 * config["intermediate_size"]} if config.get("use_double_wide_mlp") else {}
    groups = (each for kind in (SLIDING, FULL) for each in override(layers_of(config, kind), kv_group=kind))
    return *groups, *override(range(len(types) - count, len(types)), borrows_kv=True, **wider)


def _is_of_a_borrower(config: HfConfig, arch: ModelConfig, name: str) -> bool:
    """Google's files have keys and values for the layers that read another's too."""
    layer = re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", name)
    return bool(layer and int(layer[1]) < arch.num_layers and arch.layers[int(layer[1])].config.borrows_kv)


_GEMMA = (  # Google's multimodal checkpoints leave out most sizes
    {"hidden_size": 2304, "intermediate_size": 9216, "max_position_embeddings": 131072}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    | {"pad_token_id": 0, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}
)
_ROPES = {SLIDING: {}, FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}
FAMILIES = {
    "gemma3_text": Family(
        "Gemma3",
        _GEMMA
        | {"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096}
        | {"query_pre_attn_scalar": 256, "rope_theta": 1e6},
        _gemma3,
        slides=lambda config, layer: (layer + 1) % size(config, "sliding_window_pattern", 6) > 0,
        sliding_theta=lambda config: config.get("rope_local_base_freq", 1e4),
        hf_scorer_name="Gemma3Text",
    ),
    "gemma4_text": Family(
        "Gemma4",
        _GEMMA
        | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512, "rope_parameters": _ROPES}
        | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144}
        | dict.fromkeys(("final_logit_softcapping", "use_bidirectional_attention", "per_layer_config")),
        _gemma4,
        slides=lambda config, layer: (layer + 1) % 6 > 0 and layer + 1 < config["num_hidden_layers"],
        sliding_theta=lambda config: 1e4,
        is_unused=_is_of_a_borrower,
    ),
}
