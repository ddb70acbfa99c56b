"""DeepSeek-V3, and GLM's mixtures, which have its router."""

import math
import re

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import Latent, ModelConfig, SigmoidRouter, override
from jaxrl_llm.models.hf.families import family
from jaxrl_llm.models.hf.families.family import Family, Features, HfConfig, biases, number, size


def _mixture(config: HfConfig, dense: list[int]) -> Features:
    if len(dense) == config["num_hidden_layers"]:
        return {}
    experts = family.experts(config, "n_routed_experts", bool(config["norm_topk_prob"]))
    width = size(config, "moe_intermediate_size")
    router = SigmoidRouter(size(config, "n_group"), size(config, "topk_group"), number(config, "routed_scaling_factor"))
    each, rest = divmod(experts.count, router.groups)
    if rest or each < 2 or not experts.active <= each * router.kept_groups <= experts.count:
        raise UserError("config.json: n_group and topk_group should make even groups, and keep enough experts.")
    return {
        "experts": experts,
        "sigmoid_router": router,
        "intermediate_size": width,
        "shared_expert_size": width * size(config, "n_shared_experts"),
        "overrides": override(dense, experts=None, shared_expert_size=0, intermediate_size=config["intermediate_size"]),
    }


def _first_layers(config: HfConfig) -> list[int]:
    return list(range(config["num_hidden_layers"]))[: size(config, "first_k_dense_replace", least=0)]


def _latent(config: HfConfig) -> Features:
    family.require(config, "num_key_value_heads", config["num_attention_heads"])
    rank, plain, rotary, value = (
        size(config, x) for x in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    )
    rope, head = family.rope_fields(config), max(plain + rotary, value)
    is_stretched = rope.get("rope_type", rope.get("type", "default")) != "default"
    growth = 0.1 * math.log(max(rope.get("factor") or 1, 1)) * (rope.get("mscale_all_dim") or 0) * is_stretched
    return biases(config) | {
        "latent": Latent(
            size(config, "q_lora_rank", 0, 0), rank, plain, rotary, value, bool(config["rope_interleave"])
        ),
        "head_dim": head,
        "query_scale": (head / (plain + rotary)) ** 0.5 * (1 + growth) ** 2,
    }


def _glm(config: HfConfig) -> Features:
    own = {"qkv_bias": bool(config.get("attention_bias")), "qk_norm": "head" if config.get("use_qk_norm") else ""}
    return own | family.partial_rope(config) | _mixture(config, _first_layers(config))


def _glm_lite(config: HfConfig) -> Features:
    layers = config["num_hidden_layers"]
    if (types := config.get("mlp_layer_types")) is None:
        family.require(config, "first_k_dense_replace", 1)  # which transformers would ignore
        types = ["dense"] + ["sparse"] * (layers - 1)
    if not isinstance(types, list) or types.count("dense") + types.count("sparse") != layers:
        raise UserError(f"config.json: mlp_layer_types should be a list of {layers}, each dense or sparse.")
    return _latent(config) | _mixture(config, [n for n, kind in enumerate(types) if kind == "dense"])


def _is_prediction_head(config: HfConfig, arch: ModelConfig, name: str) -> bool:
    """The heads for multi-token prediction are stored as extra layers."""
    layer, heads = re.match(r"model\.layers\.(\d+)\.", name), size(config, "num_nextn_predict_layers", 1, least=0)
    return bool(layer and 0 <= int(layer[1]) - arch.num_layers < heads)


_EXPERTS = {"n_shared_experts": 1, "norm_topk_prob": True, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": True}
FAMILIES = {
    "deepseek_v3": Family(
        "DeepseekV3",
        _EXPERTS
        | _LATENT
        | {"max_position_embeddings": 4096, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128}
        | {"n_routed_experts": 256, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}
        | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
        lambda config: _latent(config) | _mixture(config, _first_layers(config)),
        is_unused=_is_prediction_head,
    ),
    "glm4_moe": Family(
        "Glm4Moe",
        _EXPERTS
        | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_key_value_heads": 8}
        | {"n_routed_experts": 128, "moe_intermediate_size": 1408, "first_k_dense_replace": 1}
        | {"routed_scaling_factor": 1.0, "partial_rotary_factor": 0.5},
        _glm,
        is_unused=_is_prediction_head,
    ),
    "glm4_moe_lite": Family(
        "Glm4MoeLite",
        _EXPERTS
        | _LATENT
        | {"max_position_embeddings": 202752, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
        | {"n_routed_experts": 64, "moe_intermediate_size": 1536, "num_experts_per_tok": 4}
        | {"routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5},
        _glm_lite,
        is_unused=_is_prediction_head,
    ),
}
