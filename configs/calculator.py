"""A function as a tool: SmolLM2-135M-Instruct learns to multiply by calling a calculator."""

from ml_collections import ConfigDict

import jaxrl_llm


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("grpo")
    config.workdir = "runs/calculator"
    config.steps = 20
    config.data.train = "env:calculator"
    config.env.tools = "calculator"
    config.env.max_turns = 2
    config.env.turn_tokens = 48
    config.rollout.max_new_tokens = 128
    return config
