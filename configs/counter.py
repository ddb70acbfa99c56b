"""An environment of three tools that share a state."""

from ml_collections import ConfigDict

import jaxrl_llm
from jaxrl_llm.config import set_task_limits


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("guess_number")
    config.workdir = "runs/counter"
    config.data.train = "env:counter"
    config.env.name = "counter"
    config.env.error_reward = -0.1
    set_task_limits(
        config,
        {
            "env.max_turns": 4,
            "env.turn_tokens": 32,
            "rollout.max_new_tokens": 192,
            "batch.micro_tokens": 1280,
            "eval.max_rows": 64,
        },
    )
    return config
