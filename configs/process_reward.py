"""A process reward model, from replies whose steps are each labelled right or wrong."""

from ml_collections import ConfigDict

import jaxrl_llm
from jaxrl_llm.config import set_task_limits


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("classifier")
    config.workdir = "runs/process_reward"
    config.loss.type = "process"
    config.data.train = "largest_steps"
    set_task_limits(config, {"data.shuffle": False, "batch.micro_tokens": 1024, "eval.max_rows": 200})
    return config
