"""Llama and Mistral."""

import dataclasses

from jaxrl_llm.models.hf.families.family import Family, biases

_MISTRAL = Family(
    "Mistral",
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    lambda config: {},
    slides=lambda config, layer: True,
    hf_alias="Ministral",
)
FAMILIES = {
    "llama": Family(
        "Llama",
        {"max_position_embeddings": 2048},
        lambda config: biases(config) | {"mlp_bias": bool(config.get("mlp_bias"))},
    ),
    "mistral": _MISTRAL,
    # transformers takes a Mistral config with layer_types for this, and keeps its `architectures`.
    "ministral": dataclasses.replace(_MISTRAL, hf_name="Ministral", hf_alias="Mistral"),
}
