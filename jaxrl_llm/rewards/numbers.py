"""Reads the number that a reply or a gold answer gives. They are compared by value: 1,250 equals 1250.0."""

import numbers
import re
from decimal import Decimal
from typing import Any

from jaxrl_llm.rewards.notation import last_boxed

_THOUSANDS = re.compile(r"(?<=\d)(?:\\,|,\\!|\{,\})(?=\d{3})")
_SPACE = "[ \N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}]"
_SPACED = re.compile(rf"(?<![\d.,])[1-9]\d{{0,2}}(?:{_SPACE}\d{{3}})+(?!\d)")
_DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2212\uff0d", "-"))
_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)]) - \\? [$€£]? )?  # a sign, not a subtraction or a range
    (?P<digits> (?: \d{1,3} (?: ,\d{3} )+ (?!\d) | \d+ ) (?: \.\d+ )? | (?<![\w.]) \.\d+ )
    (?P<exponent> [eE] [-+]? \d{1,3} (?!\d) )?
    """,
    re.VERBOSE,
)
# Beside these, a number is only a part of a power, a root, a fraction or a product.
_BEFORE_A_PART = re.compile(r"(?:\^|sqrt|√|\\(?:log|ln|sin|cos|tan)|\\[dt]?frac|\}\{|[\d)}]/|\\pi ?/)[{(]?\Z")
_AFTER_A_PART = re.compile(r"\^(?!\{?\\circ)|[²³]|/\d|[xyzi]\b| ?(?:\\pi|π|\\sqrt|√|\\[dt]?frac)")
# A number must follow directly: in Markdown, "#### Step 2" is a heading, and so is "#### 2. Sell" with more below.
_HASHES = re.compile(r"####(?=[ \t*$\\-]{0,9}\.?\d)")
_HEADING = re.compile(r"^#+ *(?=\**\d+[.):]\**[ \t]+\S.*\n\s*\S)", re.MULTILINE)
_FRACTION = re.compile(r"\W*?(-?)(?:\\[dt]?frac\{(\d{1,30})\}\{(\d{1,30})\}|(\d{1,30})/(\d{1,30}))\W*")
_TEXT = re.compile(r"\\(?:text|math|mbox)\w*\{([^{}]*)\}")
# What may stand around a number that is a whole answer. A word that would change its value is no unit.
_LEAD = re.compile(
    r".*(?:\b(?:is|are|was|were)\b:?|[A-Za-z]:)|\W*(?:[A-Za-z]\w*|[-+*/\N{MULTIPLICATION SIGN}÷$().,\d\s]+) *="
)
_SIGNS = re.compile(r"(?:[\s*$€£¥+~'\"]|\\[$(!,; ])*")
_UNIT = re.compile(
    r"(?:[\s*$€£¥%°.'\"/~]|\\[%)!,; ]|\^\{?\\circ\}?|(?<=[a-z])(?:\^\{?[23]\}?|[²³])"
    r"|(?!(?:pi|hundred|thousand|[mb]illion|trillion|dozen|squared|cubed|half|halves|or|and)s?\b)"
    r"(?:(?<!\d)[A-Za-z]{2,}|(?<=[ /°])[gmshlLCF]|a(?= [a-z]{2})|[kcm][mglL]|st|nd|rd|th|[ap]m|mph|lbs?|ft|oz)\b)*"
)


def last_number(text: str) -> Decimal | None:
    text = _plain(text)
    return _value(found[-1]) if (found := list(_NUMBER.finditer(text))) else None


def after_hashes(text: str) -> Decimal | None:
    text = _plain(text)
    marks = list(_HASHES.finditer(text))
    return _value(found) if marks and (found := _NUMBER.search(text, marks[-1].end())) else None


def marked_number(text: str) -> Decimal | None:
    """By the last hashes or box, or else the last number."""
    text = _plain(text)
    hashes = max((mark.start() for mark in _HASHES.finditer(text)), default=-1)
    if (box := text.rfind("\\boxed{")) <= hashes:
        return last_number(text) if hashes < 0 else after_hashes(text)
    value = (last_boxed(text) or text[box:].partition("{")[2]).rpartition("=")[2]
    if fraction := _FRACTION.fullmatch(_TEXT.sub("", value)):
        above, below = (Decimal(digits) for digits in fraction.groups()[1:] if digits)
        return (-above if fraction[1] else above) / below if below else None
    return _whole(re.sub(r"^\\text\w*\{[^{}\d]*\}(?=.*\d)", "", value.strip()))  # words may lead up to it


def gold_number(gold: Any) -> Decimal | None:
    """None unless it is a number and nothing more, or a worked solution that ends in one."""
    gold = gold[0] if isinstance(gold, list) and len(gold) == 1 else gold
    if isinstance(gold, numbers.Real | Decimal) and not isinstance(gold, bool):
        return value if "/" not in str(gold) and (value := Decimal(str(gold))).is_finite() else None
    if not isinstance(gold, str):
        return None
    text = _plain(gold)
    _, hashes, rest = text.rpartition("####")
    if boxed := last_boxed(rest):
        return _whole(boxed)
    lines = rest.strip().splitlines() or [""]
    return _whole(lines[0] if hashes and _HASHES.match(hashes + rest) else lines[-1])


def _whole(text: str) -> Decimal | None:
    """The number that all of `text` comes to, as in "x = 5" or "The cost is $5 per day"."""
    text = " ".join(_TEXT.sub(r" \1", text[-1000:]).split())[-200:]
    text = text[lead.end() :] if (lead := _LEAD.match(text)) else text
    found = _NUMBER.search(text)
    is_alone = found and _SIGNS.fullmatch(text, 0, found.start()) and _UNIT.fullmatch(text, found.end())
    return _value(found) if found and is_alone else None


def _value(found: re.Match[str]) -> Decimal | None:
    text, start, end = found.string, *found.span()
    if _BEFORE_A_PART.search(text[max(0, start - 8) : start]) or _AFTER_A_PART.match(text, end):
        return None
    return Decimal(("-" if found["minus"] else "") + found["digits"].replace(",", "") + (found["exponent"] or ""))


def _plain(text: str) -> str:
    """With one way to write a minus and thousands, and no numbered headings."""
    text = _THOUSANDS.sub(",", _HEADING.sub("", text).translate(_DASHES))
    return _SPACED.sub(lambda found: re.sub(_SPACE, ",", found[0]), text)
