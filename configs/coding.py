"""Short Python functions. The model may try code out in a sandbox, and its last reply is run against tests."""

from ml_collections import ConfigDict

import jaxrl_llm


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("grpo")
    config.workdir = "runs/coding"
    config.data.train = "env:coding"
    config.env.tools = "python"
    config.env.max_turns = 3
    config.env.turn_tokens = 48
    config.env.observation_tokens = 64
    config.rollout.max_new_tokens = 192
    config.reward.functions = "code_tests"
    return config
