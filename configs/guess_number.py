"""A text environment: SmolLM2-135M-Instruct guesses a number, and is told higher or lower."""

from ml_collections import ConfigDict

import jaxrl_llm


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("grpo")
    config.workdir = "runs/guess_number"
    config.data.train = "env:guess_number"
    config.env.name = "guess_number"
    config.env.max_turns = 4
    config.env.turn_tokens = 12
    config.rollout.max_new_tokens = 160
    config.eval.max_rows = 64
    return config
