"""GRPO teaches SmolLM2-135M-Instruct to name the largest of three numbers, in minutes on a laptop."""

from ml_collections import ConfigDict

import jaxrl_llm
from jaxrl_llm.config import set_task_limits


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config()
    config.workdir = "runs/grpo"
    config.steps = 30
    config.rollout.cache_tokens = 8192
    config.optimizer.learning_rate = 1e-5
    config.checkpoint.every = 10
    config.eval.every = 10
    # With other data or rewards, these keys have their usual defaults.
    set_task_limits(config, {"rollout.max_new_tokens": 12, "batch.micro_tokens": 1280})
    return config
