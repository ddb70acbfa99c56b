"""SFT teaches SmolLM2-135M-Instruct to name the largest of three numbers, from demonstrations."""

from ml_collections import ConfigDict

import jaxrl_llm
from jaxrl_llm.config import set_task_limits


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config()
    config.workdir = "runs/sft"
    config.method = "sft"
    config.steps = 30
    config.data.train = "largest_demonstrations"
    config.batch.size = 16
    config.optimizer.learning_rate = 2e-5
    config.checkpoint.every = 10
    config.eval.every = 10
    # With other data or rewards, these keys have their usual defaults.
    set_task_limits(config, {"batch.micro_tokens": 1024})
    return config
