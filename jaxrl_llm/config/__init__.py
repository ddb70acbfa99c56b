"""The one schema, and the ways a config is loaded, overridden and checked."""

from jaxrl_llm.config.defaults import set_task_limits
from jaxrl_llm.config.loading import get_config

__all__ = ["get_config", "set_task_limits"]
