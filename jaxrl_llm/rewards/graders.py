"""The built-ins that need no server. Each scores one completion."""

import functools
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from jaxrl_llm.rewards.choices import gold_letter, multiple_choice
from jaxrl_llm.rewards.interface import RewardConfig, RewardInput, Score
from jaxrl_llm.rewards.latex import math
from jaxrl_llm.rewards.notation import last_boxed, marked_answer
from jaxrl_llm.rewards.numbers import after_hashes, gold_number, last_number, marked_number

_HASHES = re.compile(r"####[ \t*$\\]{0,9}(?=[-\N{MINUS SIGN}]?\\?\$?\.?\d)")
_WRAPPED = re.compile(r"\\text\w*\{([^{}]*)\}|\*\*([^*]+)\*\*\.?")


def by_value(extract: Callable[[str], Decimal | None], item: RewardInput, _: RewardConfig) -> Score:
    gold, found = gold_number(item.gold), extract(item.text)
    return Score(None if gold is None else float(found == gold), None if found is None else f"{found:f}")


def exact_match(item: RewardInput, _: RewardConfig) -> Score:
    answer = marked_answer(item.text)
    return Score(float(bool(answer) and _folded(answer) in map(_folded, item.golds)) if item.golds else None, answer)


def reasoning_gym(item: RewardInput, _: RewardConfig) -> Score:
    import reasoning_gym

    if not (task := (item.columns.get("metadata") or {}).get("source_dataset")):
        return Score()
    answer = marked_answer(item.text)
    return Score(float(reasoning_gym.get_score_answer_fn(task)(answer, dict(item.columns))), answer)


def boxed_format(item: RewardInput, _: RewardConfig) -> Score:
    return Score(float(bool(last_boxed(item.text))))


def hashes_format(item: RewardInput, _: RewardConfig) -> Score:
    return Score(float(bool(_HASHES.search(item.text))))


def think_format(item: RewardInput, _: RewardConfig) -> Score:
    """One thought at the start, closed, and then an answer. Some chat templates open the thought themselves."""
    text = ("<think>" * item.is_thinking + item.text).strip()
    is_single = text.count("<think>") == text.count("</think>") == 1
    return Score(float(is_single and text.startswith("<think>") and not text.endswith("</think>")))


def length(item: RewardInput, _: RewardConfig) -> Score:
    own = item.transcript or {"loss_mask": [1] * len(item.ids)}
    return Score(-(sum(own["loss_mask"]) + own.get("branch_tokens", 0)) / item.max_tokens)


def overlong(item: RewardInput, config: RewardConfig) -> Score:
    """DAPO's penalty (arXiv:2503.14476): from 0 to -1 over the last tokens before the cap."""
    if item.transcript and item.transcript["ending"] == "tokens":  # its last observation didn't fit
        return Score(-1.0)
    span = min(config.overlong_tokens or max(1, item.max_tokens // 4), item.max_tokens)
    return Score(max(-1.0, min(0.0, (item.max_tokens - span - len(item.ids)) / span)))


def unfinished(item: RewardInput, _: RewardConfig) -> Score:
    return Score(0.0 if item.is_finished else -1.0)


def _folded(text: Any) -> str:
    text = str(int(text) if isinstance(text, float) and text.is_integer() else text).strip()
    if wrapped := _WRAPPED.fullmatch(text):
        text = "".join(wrapped.groups(""))
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")


class Grader(NamedTuple):
    grade: Callable[[RewardInput, RewardConfig], Score]
    has_gold: Callable[[RewardInput], bool] | None = None  # whether it can read a row's answer, if it needs one
    library: str = ""  # one that it imports. That may hang, so it runs in worker processes
    extra: str = ""  # which installs that library
    reads_thought: bool = False  # it gets the whole completion, and not just what follows the thought


def _has_number(item: RewardInput) -> bool:
    return gold_number(item.gold) is not None


def _has_text(item: RewardInput) -> bool:
    return bool(item.golds)


GRADERS = {
    "gsm8k": Grader(functools.partial(by_value, marked_number), _has_number),
    "gsm8k_strict": Grader(functools.partial(by_value, after_hashes), _has_number),
    "last_number": Grader(functools.partial(by_value, last_number), _has_number),
    "math": Grader(math, _has_text, library="math_verify", extra="math"),
    "multiple_choice": Grader(multiple_choice, lambda item: bool(gold_letter(item.columns))),
    "exact_match": Grader(exact_match, _has_text),
    # Some of its tasks have no single answer.
    "reasoning_gym": Grader(reasoning_gym, library="reasoning_gym", extra="reasoning-gym"),
    "think_format": Grader(think_format, reads_thought=True),
    **{grade.__name__: Grader(grade) for grade in (boxed_format, hashes_format, length, overlong, unfinished)},
}
