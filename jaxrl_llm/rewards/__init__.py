"""Built-in rewards, as TRL-style functions. The gold answer is the `answer` column."""

from collections.abc import Callable
from typing import Any

from jaxrl_llm.rewards.numbers import gsm8k, last_number

__all__ = ["get", "gsm8k", "last_number"]


def get(name: str, **settings: Any) -> Callable[..., Any]:
    """`settings` are the config's `reward` keys, its `judge` keys as `judge_url` and so on, and `max_new_tokens`.

    `sandbox` is an `envs.SandboxSettings`.
    """
    from jaxrl_llm.rewards.built_in import BuiltIn  # here, since every worker imports this package

    plain = {"gsm8k": gsm8k, "last_number": last_number}
    return plain[name] if name in plain and not settings else BuiltIn(name, **settings)
