"""Short Python functions. The model may try code out in a sandbox, and its last reply is run against tests."""

from ml_collections import ConfigDict

import jaxrl_llm
from jaxrl_llm.config import set_task_limits


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("grpo")
    config.workdir = "runs/coding"
    config.data.train = "env:coding"
    config.env.tools = "python"
    config.reward.functions = "code_tests"
    set_task_limits(
        config,
        {
            "env.max_turns": 3,
            "env.turn_tokens": 48,
            "env.observation_tokens": 64,
            "rollout.max_new_tokens": 192,
            "batch.micro_tokens": 1280,
        },
    )
    return config
