"""DPO with OLMo hybrid on 8 H100s. Give --config.data.train: your own file of `prompt`, `chosen` and `rejected`."""

from ml_collections import ConfigDict

import jaxrl_llm


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("dpo_8b_h100")  # for its batch and schedule
    config.workdir = "runs/dpo_7b_hybrid_h100"
    config.model.name = "allenai/Olmo-Hybrid-Instruct-SFT-7B"
    return config
