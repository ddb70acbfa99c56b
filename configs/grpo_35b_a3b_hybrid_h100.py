"""GRPO on GSM8K with Qwen3.5-35B-A3B on three hosts of 8 H100s. Launch it with --vllm-nodes=1, so that two train."""

from ml_collections import ConfigDict

import jaxrl_llm


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("grpo_30b_a3b_h100")  # for its data, reward, servers and checkpoints
    config.workdir = "runs/grpo_35b_a3b_hybrid_h100"  # a folder that every host sees
    config.model.name = "Qwen/Qwen3.5-35B-A3B"
    return config
