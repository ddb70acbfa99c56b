"""gpt-oss."""

from jaxrl_llm.models.hf.families import family
from jaxrl_llm.models.hf.families.family import Family, Features, HfConfig, biases, number


def _gpt_oss(config: HfConfig) -> Features:
    family.require(config, "hidden_act", "silu")
    return biases(config) | {
        "sinks": True,
        "experts": family.experts(config, "num_experts", normalize=True),
        "clamped_experts": (number(config, "swiglu_alpha"), number(config, "swiglu_limit")),
    }


_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
FAMILIES = {
    "gpt_oss": Family(
        "GptOss",
        {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5, "rope_parameters": _YARN}
        | {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "attention_bias": True}
        | {"num_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        _gpt_oss,
        slides=lambda config, layer: layer % 2 == 0,
    )
}
