"""Wordle, with a reward for each letter that is placed right."""

from ml_collections import ConfigDict

import jaxrl_llm
from jaxrl_llm.config import set_task_limits


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("guess_number")
    config.workdir = "runs/wordle"
    config.data.train = "env:wordle"
    config.env.name = "wordle"
    config.env.max_turns = 6  # the game's rule, whatever the words
    set_task_limits(
        config,
        {
            "env.turn_tokens": 8,
            "rollout.max_new_tokens": 192,
            "batch.micro_tokens": 1280,
            "eval.max_rows": 64,
        },
    )
    return config
