"""An agent on the `openai` client (the agents extra): SmolLM2-135M-Instruct learns to call its calculator."""

from ml_collections import ConfigDict

import jaxrl_llm
from jaxrl_llm.config import set_task_limits


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("grpo")
    config.workdir = "runs/agent"
    config.steps = 10
    config.data.train = "env:calculator"
    config.agent.function = "jaxrl_llm.envs.calculator_agent:agent"
    set_task_limits(config, {"rollout.max_new_tokens": 48, "batch.micro_tokens": 1280})
    return config
