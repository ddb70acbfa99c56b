"""A function as a tool: SmolLM2-135M-Instruct learns to multiply by calling a calculator."""

from ml_collections import ConfigDict

import jaxrl_llm
from jaxrl_llm.config import set_task_limits


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("grpo")
    config.workdir = "runs/calculator"
    config.steps = 20
    config.data.train = "env:calculator"
    config.env.tools = "calculator"
    set_task_limits(
        config,
        {
            "env.max_turns": 2,
            "env.turn_tokens": 48,
            "rollout.max_new_tokens": 128,
            "batch.micro_tokens": 1280,
        },
    )
    return config
