"""The `multiple_choice` grader."""

import contextlib
import json
import re
import string
from collections.abc import Mapping
from typing import Any

from jaxrl_llm.rewards.interface import RewardConfig, RewardInput, Score

_MARKUP = re.compile(r"\\(?:text|math)\w*\{|[*$_`]")
# A and I are also words. Before another word they are choices only as in "A is" or "A because".
_LETTER = r"(?![AI] (?!(?:is|and|or|because|since|as)\b)[a-z])([A-Z])(?![\w'])"
_CUE = r"(?:answer|(?:correct|right|best) (?:option|choice))[\s\"]{0,3}(?:is\b:?|:|\n)|\\boxed\{|<answer>|####"
# Ways to state a choice, the surest first. The first pattern that matches decides, by its last match.
_STATED = (
    re.compile(rf"(?i:(?:{_CUE})(?:\s*(?:option|choice|I think))?)[\s(\[\"]{{0,6}}(?:{_LETTER}|(?<=\()([a-z])\))"),
    re.compile(rf"\b{_LETTER}\)? is (?:the )?(?:correct|right|best)\b"),
    re.compile(rf"\b(?:So|Thus|Therefore|Hence),? \(?{_LETTER}\)?\.?\Z"),
    re.compile(r"(?:\A|\n)\W{0,4}([A-Za-z])\W{0,4}\Z"),
)
# These count only if they name one choice.
_MENTIONED = re.compile(r"^\W{0,4}([A-Z])[.):]", re.MULTILINE), re.compile(r"\(([A-Z])\)")
_HEDGE = re.compile(rf"\W{{0,4}}(?:or|and|/|,)[\s(]{{0,3}}{_LETTER}(?! is (?:wrong|incorrect|not))")


def multiple_choice(item: RewardInput, _: RewardConfig) -> Score:
    letter, gold = _chosen(_MARKUP.sub("", item.text).strip()), gold_letter(item.columns)
    return Score(None if gold is None else float(letter == gold), letter)


def gold_letter(columns: Mapping[str, Any]) -> str | None:
    """The answer is a letter; or, given the choices, one's text or its index from 0. Text that could be either a
    choice's or a letter that is in range gives None, unless they agree."""
    gold, choices = columns.get("answer"), columns.get("choices") or columns.get("options")
    gold = gold[0] if isinstance(gold, list) and len(gold) == 1 else gold
    if isinstance(choices, str):
        with contextlib.suppress(ValueError, RecursionError):
            choices = json.loads(choices)
    by_letter = dict(zip(string.ascii_uppercase, map(str, choices), strict=False)) if isinstance(choices, list) else {}
    readings = {letter for letter, text in by_letter.items() if text == gold}
    if isinstance(gold, str) and (found := re.fullmatch(r"\W{0,4}([A-Za-z])(?:\W{0,4}|\) .*)", gold)):
        readings |= {letter for letter in found[1].upper() if not readings or letter in by_letter}
    elif not readings and str(gold).isdecimal():
        readings = {letter for index, letter in enumerate(by_letter) if str(index) == str(gold)}
    return readings.pop() if len(readings) == 1 else None


def _chosen(text: str) -> str | None:
    for pattern in _STATED:
        if found := list(pattern.finditer(text)):
            return None if _HEDGE.match(text, found[-1].end()) else "".join(found[-1].groups("")).upper()
    for pattern in _MENTIONED:
        if letters := set(pattern.findall(text)):
            return letters.pop() if len(letters) == 1 else None
    return None
