"""The built-ins that need no server. Each scores one sample."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from jaxrl_llm.rewards import numbers
from jaxrl_llm.rewards.notation import last_boxed, plain_digits, plain_marks
from jaxrl_llm.rewards.samples import Options, Sample, Score

_HASHES = re.compile(r"####[ \t*$\\]{0,9}(?=[-\N{MINUS SIGN}]?\\?\$?\.?\d)")
_WRAPPED = re.compile(r"\\text\w*\{([^{}]*)\}|\*\*([^*]+)\*\*\.?")


def last_number(sample: Sample, _: Options) -> Score:
    return _by_value(sample, numbers._last_number, plain_digits)


def gsm8k(sample: Sample, _: Options) -> Score:
    return _by_value(sample, numbers._marked_number, plain_marks)


def gsm8k_strict(sample: Sample, _: Options) -> Score:
    def after_the_hashes(text: str) -> Decimal | None:
        marks = list(_HASHES.finditer(text))
        return next(iter(numbers._numbers(text[marks[-1].end() :])), None) if marks else None

    return _by_value(sample, after_the_hashes, lambda text: plain_marks(text.replace("\\boxed", "")))


def exact_match(sample: Sample, _: Options) -> Score:
    golds = [gold for gold in (sample.gold if isinstance(sample.gold, list) else [sample.gold]) if gold is not None]
    answer = marked_answer(sample.text)
    return Score(float(_folded(answer) in map(_folded, golds)) if golds else None, answer)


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
    is_opened = bool(sample.decode) and sample.decode()[0].rstrip().endswith("<think>")  # type: ignore[misc]
    text = ("<think>" * is_opened + sample.text).strip()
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


def marked_answer(text: str) -> str:
    """What the last answer tags or box hold; with neither, all of it."""
    inside, is_closed, _ = text.rpartition("<answer>")[2].partition("</answer>")
    text = inside if is_closed and "<answer>" in text else text
    return last_boxed(text) or text.strip()


def _by_value(sample: Sample, extract: Callable[[str], Decimal | None], rewrite: Callable[[str], str]) -> Score:
    gold, found = numbers._gold(sample.gold), extract(rewrite(sample.text))
    return Score(None if gold is None else float(found == gold), None if found is None else f"{found:f}")


def _folded(text: Any) -> str:
    text = str(int(text) if isinstance(text, float) and text.is_integer() else text).strip()
    if wrapped := _WRAPPED.fullmatch(text):
        text = "".join(wrapped.groups(""))
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")
