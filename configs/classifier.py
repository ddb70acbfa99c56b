"""A reward model with no new head: the EOS token's logit learns whether a reply is good."""

from ml_collections import ConfigDict

import jaxrl_llm
from jaxrl_llm.config import set_task_limits


def get_config() -> ConfigDict:
    config = jaxrl_llm.get_config("reward_model")
    config.workdir = "runs/classifier"
    config.loss.type = "classifier"
    config.data.train = "largest_labels"
    config.batch.size = 32
    config.optimizer.learning_rate = 5e-5
    config.optimizer.schedule = "linear"
    config.steps = 40
    # A prompt's good and bad reply are neighbours, and in one batch teach their difference much sooner.
    set_task_limits(config, {"data.shuffle": False, "batch.micro_tokens": 1024, "eval.max_rows": 200})
    return config
