"""A text environment: SmolLM2-135M-Instruct guesses a number, and is told higher or lower."""

from ml_collections import ConfigDict

import jaxrl_llm
from jaxrl_llm.config import set_task_limits


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("grpo")
    config.workdir = "runs/guess_number"
    config.data.train = "env:guess_number"
    config.env.name = "guess_number"
    set_task_limits(
        config,
        {
            "env.max_turns": 4,
            "env.turn_tokens": 12,
            "rollout.max_new_tokens": 160,
            "batch.micro_tokens": 1280,
            "eval.max_rows": 64,
        },
    )
    return config
