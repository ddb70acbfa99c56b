"""Built-in rewards, as TRL-style functions. The gold answer is the `answer` column."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from jaxrl_llm.rewards import numbers
from jaxrl_llm.rewards.notation import after_thought, opens_thought

__all__ = ["get", "gsm8k", "last_number"]


def get(name: str, **settings: Any) -> Callable[..., Any]:
    """`settings` are the config's `reward` keys, its `judge` keys as `judge_url` and so on, and `max_new_tokens`.

    `sandbox` is an `envs.SandboxSettings`.
    """
    from jaxrl_llm.rewards.built_in import BuiltIn  # here, since every worker imports this package

    plain = {"gsm8k": gsm8k, "last_number": last_number}
    return plain[name] if name in plain and not settings else BuiltIn(name, **settings)


def last_number(completions: Sequence[Any], answer: Sequence[Any], **others: Any) -> list[float | None]:
    """1 if the reply's last number is the answer, else 0. None for a row whose answer is not a number."""
    return _grade(completions, answer, others.get("prompts"), numbers.last_number)


def gsm8k(completions: Sequence[Any], answer: Sequence[Any], **others: Any) -> list[float | None]:
    r"""As `last_number`, but the number after the last `####` or `\boxed{` counts if there is one."""
    return _grade(completions, answer, others.get("prompts"), numbers.marked_number)


def _grade(
    completions: Sequence[Any], answers: Sequence[Any], prompts: Any, read: Callable[[str], Decimal | None]
) -> list[float | None]:
    replies = [x if isinstance(x, str) else x[-1]["content"] for x in completions]
    opened = [False] * len(replies) if prompts is None else [isinstance(x, str) and opens_thought(x) for x in prompts]
    texts = (after_thought(*pair) or "" for pair in zip(replies, opened, strict=True))
    pairs = zip(texts, map(numbers.gold_number, answers), strict=True)
    return [None if gold is None else float(read(text) == gold) for text, gold in pairs]
