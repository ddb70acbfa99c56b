"""Reads the number that a completion or a gold answer gives. They are compared by value: 1,250 equals 1250.0."""

import numbers
import re
from decimal import Decimal
from typing import Any

from jaxrl_llm.rewards.notation import last_boxed, marked_answer

# Patterns that scan a whole completion look behind only after their first character, which `re` then finds quickly.
_THOUSANDS = re.compile(r"(?:\\(?<=\d.),|,(?<=\d.)\\!|\{(?<=\d.),\})(?=\d{3})")
_TO_LAST_DIGIT = re.compile(r".*\d", re.DOTALL)
_SPACE = "[ \N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}]"
_SPACED = re.compile(rf"[1-9](?<![\d.,].)\d{{0,2}}(?:{_SPACE}\d{{3}})+(?!\d)")
_DASHES = re.compile("[\u2010\u2011\u2012\u2013\u2212\uff0d]")
_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)]) - \\? [$€£]? )?  # a sign, not a subtraction or a range
    (?P<digits> (?: \d{1,3} (?: ,\d{3} )+ (?!\d) | \d+ ) (?: \.\d+ )? | (?<![\w.]) \.\d+ )
    (?P<exponent> [eE] [-+]? \d{1,3} (?!\d) )?
    """,
    re.VERBOSE,
)
# Beside these, a number is only a part of a power, a root, a fraction, a sum or a product.
_OPERATOR = r" ?(?:[/+*\N{MULTIPLICATION SIGN}÷]|\\times|\\cdot|\\div) ?"
_BEFORE_A_PART = re.compile(
    rf"(?:\^|sqrt(?:\[\w*\]?)?|[√∛]|\\(?:log|ln|sin|cos|tan)|\\[dt]?frac|\}}\{{|[)}}]/|\d{_OPERATOR}|\\pi ?/)[{{(]?\Z"
)
_AFTER_A_PART = re.compile(
    rf"\^(?!\{{?\\circ)|[²³]|{_OPERATOR}\d|:(?!00)\d\d|[xyzik]\b| ?(?:\\pi|π|\\sqrt|√|\\[dt]?frac)| pi\b"
)
# A number must follow directly: in Markdown, "#### Step 2" is a heading, and so is "#### 2. Sell" with more below.
_HASHES = re.compile(r"####(?=[ \t*$\\-]{0,9}\.?\d)")
_HEADING = re.compile(r"#(?<![^\n]#)#* *(?=\**\d+[.):]\**[ \t]+\S.*\n\s*\S)")
_FRACTION = re.compile(r"\W*?(-?)(?:\\[dt]?frac\{(\d{1,30})\}\{(\d{1,30})\}|(\d{1,30})/(\d{1,30}))\W*")
_TEXT = re.compile(r"\\(?:text|math|mbox)\w*\{([^{}]*)\}")
_EQUALS = re.compile(r"(?<![<>!])(?<!\\not)=")
_EQUATIONS = re.compile(r"=.*(?:[,;]\D|\b(?:or|and)\b).*=")
_LEAD = re.compile(
    r".*(?:\b(?:is|are|was|were)\b:?|[A-Za-z]:)|\W*(?:[A-Za-z]\w*|[-+*/\N{MULTIPLICATION SIGN}÷$().,\d\s]+) *="
)
# What leaves a number's value as it is: LaTeX's spacing, style and currencies, and a unit's power.
_DECORATION = re.compile(
    r"\\(?:displaystyle|textstyle|left|right|q?quad|approx|bf|rm|boldsymbol|euro|pounds|yen|degree|(?:text|math)[a-z]*)\b"
    r"|\\[^A-Za-z]|\^\{?\\circ\}?|(?<=[a-z]) ?(?:\^\{?[23]\}?|[²³])|[{}*]"
)
# With any of these, a text's value is not its one number. Other words are units or prose, which no list could hold.
_MATHEMATICS = re.compile(
    r"""
    [\\<>≤≥≠±√π∞^!|\u00d7÷万亿] | \S\s?\+ | (?<![A-Za-z]) - (?![$€£]?\.?\d) | - (?![A-Za-z$€£.\d]) | ^—\d
    | \b (?i: not | negative | minus | than | at\s(?:least|most) ) \b .* \d
    | \b (?i: or | pi | sqrt | sin | cos | tan | log | factorial | squared | cubed | half | halves | thirds | fourths
            | fifths | (?: hundred | thousand | [mb]illion | trillion | lakh | crore | dozen ) s? ) \b
    | \d (?! (?: [gmshlL] | [kcm][mglL] | st | nd | rd | th | [ap]m | lb | ft | oz | hr | in ) \b ) [A-Za-z]{1,2} \b
    | \d [\s),/]* (?: [bceijknqruvwxyz] \b (?![-.]\w) | a \b (?! \s[a-z]{2} | \.m ) )  # a variable after it
    | \b (?: [a-z] [-_(/]? | [nxyz] [\s,/]+ ) \d  # or before
    """,
    re.VERBOSE,
)


def last_number(text: str) -> Decimal | None:
    """No number spans two lines, so only the last line with a digit is read."""
    if not (digit := _TO_LAST_DIGIT.match(text)):
        return None
    return _value([*_NUMBER.finditer(_plain(text[text.rfind("\n", 0, digit.end()) + 1 :]))][-1])


def after_hashes(text: str) -> Decimal | None:
    text = _plain(text)
    marks = list(_HASHES.finditer(text))
    return _first_number(text, marks[-1].start()) if marks else None


def marked_number(text: str) -> Decimal | None:
    """The number after the last `####` or in the last box, whichever is later, or else the last number."""
    text = _plain(text)
    hashes = max((mark.start() for mark in _HASHES.finditer(text)), default=-1)
    if (box := text.rfind("\\boxed{")) <= hashes:
        return last_number(text) if hashes < 0 else _first_number(text, hashes)
    if _EQUATIONS.search((boxed := last_boxed(text) or text[box:].partition("{")[2])[-200:]):
        return None
    value = _EQUALS.split(boxed)[-1]
    if fraction := _FRACTION.fullmatch(_TEXT.sub("", value)):
        above, below = (Decimal(digits) for digits in fraction.groups()[1:] if digits)
        return (-above if fraction[1] else above) / below if below else None
    return lone_number(value)


def gold_number(gold: Any) -> Decimal | None:
    """None unless it is a number and nothing more, or a worked solution that ends in one."""
    if isinstance(gold, list):  # of ways to write it
        return values.pop() if len(values := set(map(gold_number, gold))) == 1 else None
    if isinstance(gold, numbers.Real | Decimal) and not isinstance(gold, bool):
        return value if "/" not in str(gold) and (value := Decimal(str(gold))).is_finite() else None
    if not isinstance(gold, str):
        return None
    _, hashes, rest = _plain(gold).rpartition("####")
    lines = marked_answer(rest).splitlines() or [""]
    return lone_number(lines[0] if hashes and _HASHES.match(hashes + rest) else lines[-1])


def lone_number(text: str) -> Decimal | None:
    """The number that all of `text` comes to, as in "x = 5" or "The cost is $5 per day"."""
    text = " ".join(_TEXT.sub(r" \1 ", _plain(text[-1000:])).split())[-200:]
    text = text[lead.end() :] if (lead := _LEAD.match(text)) else text
    text = " ".join(_DECORATION.sub(" ", text.replace("\\$", "$")).split())
    found = list(_NUMBER.finditer(text))
    return _value(found[0]) if len(found) == 1 and not _MATHEMATICS.search(text) else None


def _first_number(text: str, start: int) -> Decimal | None:
    return _value(found) if (found := _NUMBER.search(text, start)) else None


def _value(found: re.Match[str]) -> Decimal | None:
    text, start, end = found.string, *found.span()
    if _BEFORE_A_PART.search(text[max(0, start - 12) : start]) or _AFTER_A_PART.match(text, end):
        return None
    return Decimal(("-" if found["minus"] else "") + found["digits"].replace(",", "") + (found["exponent"] or ""))


def _plain(text: str) -> str:
    """The text with one way to write a minus and thousands, and no numbered headings."""
    text = _THOUSANDS.sub(",", _DASHES.sub("-", _HEADING.sub("", text)))
    return _SPACED.sub(lambda found: re.sub(_SPACE, ",", found[0]), text)
