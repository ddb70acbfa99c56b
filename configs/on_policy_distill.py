"""SmolLM2-135M-Instruct samples, and learns at each token what its larger sibling would have written."""

from ml_collections import ConfigDict

import jaxrl_llm


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("grpo")
    config.workdir = "runs/on_policy_distill"
    config.teacher.name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    config.loss.advantage = "none"  # rewards are only watched
    config.batch.size = 16
    config.rollout.group_size = 1
    config.optimizer.learning_rate = 3e-5
    return config
