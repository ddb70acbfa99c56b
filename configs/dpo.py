"""DPO teaches SmolLM2-135M-Instruct to prefer the largest of three numbers, in minutes on a laptop."""

from ml_collections import ConfigDict

import jaxrl_llm
from jaxrl_llm.config import set_task_limits


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("sft")
    config.workdir = "runs/dpo"
    config.method = "dpo"
    config.data.train = "largest_pairs"
    set_task_limits(config, {"batch.micro_tokens": 1024})
    return config
