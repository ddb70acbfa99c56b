"""The `math` grader. sympy can take for ever, so it runs in a worker, and its own alarms are off."""

import logging
import re
from decimal import Decimal
from typing import Any

from jaxrl_llm.rewards.interface import RewardConfig, RewardInput, Score
from jaxrl_llm.rewards.notation import last_boxed
from jaxrl_llm.rewards.numbers import lone_number

_TOLERANCE = 1e-4
# Where math-verify would read only the first number: after a box without braces, or an answer that is bare LaTeX.
_UNBRACED = re.compile(r"(?:\\boxed +|(?i:answer)(?: is:?|:) *(?=\S*\\[a-z])|\A(?=\S*\\[a-z]))([^\s$]+?)\$?\.?\s*\Z")
_STATED = re.compile(r"(?i:answer)(?: is:?|:)(.*)")
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2}")


def math(item: RewardInput, _: RewardConfig) -> Score:
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its alarms are off

    def parse(text: str) -> list[Any]:
        return math_verify.parse(text, parsing_timeout=None)

    written = [f"{Decimal(str(gold)):f}" if type(gold) is float else str(gold) for gold in item.golds]
    written = [last_boxed(gold) or gold.rpartition("####")[2].strip().strip("$") for gold in written]
    golds = [(gold, parsed) for gold in written if gold and (parsed := parse(f"\\boxed{{{gold}}}"))]
    # Only the last box counts: math-verify would join several into a set.
    box = last_boxed(item.text)
    boxed = box or _bare_answer(item.text[-1000:])
    answer = parse(f"\\boxed{{{boxed}}}") if boxed else [] if "\\boxed" in item.text else parse(item.text)
    # Outside LaTeX, what follows a number may be its unit, which math-verify would take for a factor.
    number = lone_number(boxed) if boxed and not box else None
    readings = [answer] if number is None else [answer, parse(f"\\boxed{{{number:f}}}")]
    is_right = any(
        math_verify.verify(gold, reading, timeout_seconds=None)
        and not _are_other_words(text, boxed or "")
        and not _differ_in_ratio(gold[0], reading[0], "%" in text + str(reading[-1]))
        for text, gold in golds
        for reading in readings
    )
    return Score(float(is_right) if golds else None, boxed or (str(answer[-1]) if answer else None))


def _bare_answer(text: str) -> str | None:
    """Bare LaTeX, or a last line such as "Answer: 2x + 1". math-verify would read only its first number."""
    if (unbraced := _UNBRACED.search(text)) and "\\boxed" not in unbraced[1]:
        return unbraced[1]
    stated = _STATED.search(text.rstrip().rpartition("\n")[2])
    answer = stated[1].replace("\\$", "").lstrip("*$ ").rstrip("*$.! ") if stated else ""
    return answer if answer and not (_WORD.search(answer) or "\\boxed" in answer or "$" in answer) else None


def _are_other_words(a: str, b: str) -> bool:
    """As products of letters, `east` and `seat` are equal."""
    return min(len(a), len(b)) > 3 and (a + b).isalpha() and a.lower() != b.lower()


def _differ_in_ratio(a: Any, b: Any, has_percent: bool) -> bool:
    """math-verify rounds, so to it any two very small numbers are equal."""
    a, b = (x.rhs if getattr(x, "is_Equality", False) and x.lhs.is_Symbol else x for x in (a, b))
    if all(type(x).__name__ in ("Tuple", "Interval") for x in (a, b)):
        return any(_differ_in_ratio(x, y, has_percent) for x, y in zip(a.args, b.args, strict=False))
    try:
        x, y = a.doit().evalf(30), b.doit().evalf(30)
        if not (x.is_number and y.is_number and x.is_finite and y.is_finite) or a.equals(b):
            return False
        scales = (1, 100, 0.01) if has_percent else (1,)
        return all(abs(x - scale * y) > _TOLERANCE * abs(x) for scale in scales)
    except (AttributeError, TypeError, ValueError):  # a set, a relation or text
        return False
