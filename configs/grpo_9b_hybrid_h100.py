"""GRPO on GSM8K with Qwen3.5-9B on one host of 8 H100s: four train, and the run starts vLLM on the other four."""

from ml_collections import ConfigDict

import jaxrl_llm


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("grpo_8b_h100")  # for its data, reward and servers
    config.workdir = "runs/grpo_9b_hybrid_h100"
    config.model.name = "Qwen/Qwen3.5-9B"
    return config
