"""The task of grpo.py, learned with PPO and a critic."""

from ml_collections import ConfigDict

import jaxrl_llm


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("grpo")
    config.workdir = "runs/ppo"
    config.loss.type = "ppo"
    config.critic.learning_rate = 1e-4
    return config
