"""The task of dpo.py, from replies that are each labelled good or bad."""

from ml_collections import ConfigDict

import jaxrl_llm
from jaxrl_llm.config import set_task_limits


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("dpo")
    config.workdir = "runs/kto"
    config.method = "kto"
    config.data.train = "largest_labels"
    set_task_limits(config, {"batch.micro_tokens": 1024})
    return config
