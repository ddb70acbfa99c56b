"""The built-ins that need no server. Each scores one sample."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from jaxrl_llm.rewards import numbers
from jaxrl_llm.rewards.notation import last_boxed, marked_answer
from jaxrl_llm.rewards.samples import Options, Sample, Score

_HASHES = re.compile(r"####[ \t*$\\]{0,9}(?=[-\N{MINUS SIGN}]?\\?\$?\.?\d)")
_WRAPPED = re.compile(r"\\text\w*\{([^{}]*)\}|\*\*([^*]+)\*\*\.?")


def last_number(sample: Sample, _: Options) -> Score:
    return _by_value(sample, numbers.last_number)


def gsm8k(sample: Sample, _: Options) -> Score:
    return _by_value(sample, numbers.marked_number)


def gsm8k_strict(sample: Sample, _: Options) -> Score:
    return _by_value(sample, numbers.after_hashes)


def exact_match(sample: Sample, _: Options) -> Score:
    answer = marked_answer(sample.text)
    return Score(
        float(bool(answer) and _folded(answer) in map(_folded, sample.golds)) if sample.golds else None, answer
    )


def reasoning_gym(sample: Sample, _: Options) -> Score:
    import reasoning_gym

    if not (task := (sample.columns.get("metadata") or {}).get("source_dataset")):
        return Score()
    answer = marked_answer(sample.text)
    return Score(float(reasoning_gym.get_score_answer_fn(task)(answer, dict(sample.columns))), answer)


def boxed_format(sample: Sample, _: Options) -> Score:
    return Score(float(bool(last_boxed(sample.text))))


def hashes_format(sample: Sample, _: Options) -> Score:
    return Score(float(bool(_HASHES.search(sample.text))))


def think_format(sample: Sample, _: Options) -> Score:
    """One thought at the start, closed, and then an answer. Some chat templates open the thought themselves."""
    text = ("<think>" * sample.is_thinking + sample.text).strip()
    is_single = text.count("<think>") == text.count("</think>") == 1
    return Score(float(is_single and text.startswith("<think>") and not text.endswith("</think>")))


def length(sample: Sample, _: Options) -> Score:
    return Score(-(sum(sample.played["loss_mask"]) if sample.played else len(sample.ids)) / sample.max_tokens)


def overlong(sample: Sample, options: Options) -> Score:
    """DAPO's (arXiv:2503.14476): from 0 to -1 over the last tokens before the cap."""
    if sample.played and sample.played["ending"] == "tokens":  # its last observation didn't fit
        return Score(-1.0)
    span = min(options.overlong_tokens or max(1, sample.max_tokens // 4), sample.max_tokens)
    return Score(max(-1.0, min(0.0, (sample.max_tokens - span - len(sample.ids)) / span)))


def unfinished(sample: Sample, _: Options) -> Score:
    return Score(0.0 if sample.is_finished else -1.0)


def _by_value(sample: Sample, extract: Callable[[str], Decimal | None]) -> Score:
    gold, found = numbers.gold_number(sample.gold), extract(sample.text)
    return Score(None if gold is None else float(found == gold), None if found is None else f"{found:f}")


def _folded(text: Any) -> str:
    text = str(int(text) if isinstance(text, float) and text.is_integer() else text).strip()
    if wrapped := _WRAPPED.fullmatch(text):
        text = "".join(wrapped.groups(""))
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")
