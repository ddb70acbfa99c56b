"""An environment of three tools that share a state."""

from ml_collections import ConfigDict

import jaxrl_llm


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("guess_number")
    config.workdir = "runs/counter"
    config.data.train = "env:counter"
    config.env.name = "counter"
    config.env.error_reward = -0.1
    config.env.turn_tokens = 32
    config.rollout.max_new_tokens = 192
    return config
