"""OLMo 2, OLMo 3 and OLMo hybrid."""

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import override
from jaxrl_llm.models.hf.families import family
from jaxrl_llm.models.hf.families.family import FULL, LINEAR, Family, Features, HfConfig, biases, size


def _olmo(config: HfConfig) -> Features:
    return biases(config) | {"qk_norm": "whole", "norms": "after"}


def _olmo3_theta(config: HfConfig) -> float:
    if (theta := config["rope_theta"]) != 5e5:  # releases of transformers differ on whether sliding layers use it
        raise UserError(f"config.json: rope_theta {theta!r} is not supported. Supported: 500000, or rope_parameters.")
    return theta


def _hybrid(config: HfConfig) -> Features:
    if LINEAR not in config["layer_types"]:
        raise UserError(f"config.json: layer_types should have at least one {LINEAR}.")
    sizes = {
        x: size(config, x, config["num_attention_heads"]) for x in ("linear_num_key_heads", "linear_num_value_heads")
    }
    key_dim = size(config, "linear_key_head_dim", 3 * config["hidden_size"] // 4 // sizes["linear_num_key_heads"])
    sizes |= {
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": size(config, "linear_value_head_dim", 2 * key_dim),
    }
    delta = family.delta_net({**config, **sizes}, max_beta=1.0 + bool(config["linear_allow_neg_eigval"]), is_split=True)
    attending = override(family.layers_of(config, FULL), delta=None, norms="after")
    no_rope = {"rope": None} if family.rope_fields(config)["rope_theta"] is None else {}
    return _olmo(config) | no_rope | {"delta": delta, "norms": "before", "overrides": attending}


_OLMO = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "pad_token_id": 1}
FAMILIES = {
    "olmo2": Family("Olmo2", _OLMO, _olmo),
    "olmo3": Family(
        "Olmo3",
        _OLMO | {"rope_theta": 5e5, "sliding_window": 4096},
        _olmo,
        slides=lambda config, layer: (layer + 1) % 4 > 0,
        sliding_theta=_olmo3_theta,
    ),
    "olmo_hybrid": Family(
        "OlmoHybrid",
        {"max_position_embeddings": 65536, "rope_theta": 1e4, "pad_token_id": 100277}
        | {"linear_conv_kernel_dim": 4, "linear_allow_neg_eigval": True},
        _hybrid,
        recurs=lambda config, layer: (layer + 1) % min(config["num_hidden_layers"], 4) > 0,
    ),
}
