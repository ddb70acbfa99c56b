"""The task of grpo.py, learned from each group's best and worst reply."""

from ml_collections import ConfigDict

import jaxrl_llm


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("grpo")
    config.workdir = "runs/online_dpo"
    config.loss.type = "online_dpo"
    return config
