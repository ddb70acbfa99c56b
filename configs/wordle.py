"""Wordle, with a reward for each letter that is placed right."""

from ml_collections import ConfigDict

import jaxrl_llm


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("guess_number")
    config.workdir = "runs/wordle"
    config.data.train = "env:wordle"
    config.env.name = "wordle"
    config.env.max_turns = 6
    config.env.turn_tokens = 8
    config.rollout.max_new_tokens = 192
    return config
