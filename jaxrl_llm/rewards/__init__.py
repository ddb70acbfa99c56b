"""Built-in rewards, as TRL-style functions. The gold answer is the `answer` column."""

from collections.abc import Callable, Sequence
from typing import Any

__all__ = ["get", "gsm8k", "last_number"]


def get(name: str, **settings: Any) -> Callable[..., Any]:
    """`settings` are the config's `reward` keys, its `judge` keys as `judge_url` and so on, and `max_new_tokens`.

    `sandbox` is an `envs.SandboxSettings`.
    """
    from jaxrl_llm.rewards.built_in import BuiltIn  # here, since every worker imports this package

    plain = {"gsm8k": gsm8k, "last_number": last_number}
    return plain[name] if name in plain and not settings else BuiltIn(name, **settings)


def last_number(completions: Sequence[Any], answer: Sequence[Any], **columns: Any) -> list[float | None]:
    """1 if the reply's last number is the answer, else 0. None for a row whose answer is not a number."""
    return get("last_number", after_think="auto")(completions, list(answer), **columns)


def gsm8k(completions: Sequence[Any], answer: Sequence[Any], **columns: Any) -> list[float | None]:
    r"""As `last_number`, but the number after the last `####` or `\boxed{` counts if there is one."""
    return get("gsm8k", after_think="auto")(completions, list(answer), **columns)
