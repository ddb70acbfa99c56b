"""A functional RL trainer for language models in JAX.

Names load on first use, so that importing the package does not import JAX.
"""

import importlib
import os
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_HOMES = {
    "get_config": "jaxrl_llm.config",
    "fit": "jaxrl_llm.learner.fit",
    "Result": "jaxrl_llm.learner.fit",
    "Logger": "jaxrl_llm.report.loggers",
    "ServerError": "jaxrl_llm.errors",
    "UserError": "jaxrl_llm.errors",
}
__all__ = ["Logger", "Result", "ServerError", "UserError", "envs", "fit", "get_config", "losses", "rewards"]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
