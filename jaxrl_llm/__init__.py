"""A functional RL trainer for language models in JAX.

Names load on first use, so that importing the package does not import JAX.
"""

import importlib
import os
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_NAMES = {
    "config": ["get_config"],
    "run.fit": ["fit", "Result"],
    "parallel.mesh": ["make_mesh"],
    "run.model_source": ["load_model"],
    "models.model": ["Model"],
    "models.export": ["export"],
    "training.state": ["TrainState"],
    "training.optimizer": ["muon", "per_layer"],
    "training.grad_fn": ["make_grad_fn"],
    "training.outputs": ["Outputs", "Forward"],
    "training.logprobs": ["logprobs"],
    "data.loading": ["load_prompts", "load_examples"],
    "data.batch": ["Example", "with_values", "Batch", "Counts", "Groups"],
    "sampling.jax.sampler": ["JaxSampler"],
    "sampling.vllm.sampler": ["VllmSampler"],
    "sampling.vllm.local": ["ServerConfig"],
    "rollouts.rollouts": ["Rollouts", "reward_metrics"],
    "rollouts.episodes": ["Episode"],
    "rollouts.user_agent": ["Client"],
    "rollouts.examples": ["to_examples"],
    "run.run": ["Run"],
    "methods.method": ["Method", "Context"],
    "report.loggers": ["Logger"],
    "errors": ["UserError", "ServerError"],
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
__all__ = [*_HOMES, "envs", "losses", "rewards"]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
