"""DPO teaches SmolLM2-135M-Instruct to prefer the largest of three numbers, in minutes on a laptop."""

from ml_collections import ConfigDict

import jaxrl_llm


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("sft")
    config.workdir = "runs/dpo"
    config.method = "dpo"
    config.data.train = "largest_pairs"
    return config
