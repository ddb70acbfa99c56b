"""The values that keys accept. A rule's text is shown in the help, and in the error for any other value."""

import codecs
import datetime
import json
import math
import re
import shlex
import string
from collections.abc import Callable
from typing import Any

from jaxrl_llm.choices import PROJECTIONS
from jaxrl_llm.config.keys import Rule, split_list, split_stops


def one_of(*choices: Any, or_function: bool = False) -> Rule:
    text = ", ".join(map(str, choices)) + (", or file.py:function" if or_function else "")
    return Rule(f"one of {text}", lambda x: x in choices or (or_function and ":" in x))


def some_of(*choices: str) -> Rule:
    return Rule(f"some of {', '.join(choices)}", lambda text: set(split_list(text)) <= set(choices))


def at_least(low: float) -> Rule:
    return Rule(f"at least {low}", lambda x: x >= low)


def _each(text: str, pattern: str) -> Rule:
    """For a comma-separated list, all of whose items match `pattern`."""
    return Rule(text, lambda value: all(re.fullmatch(pattern, item) for item in split_list(value)))


def _parsed(text: str, is_valid: Callable[[str], bool]) -> Rule:
    """For text that is either empty or valid. `is_valid` may raise if it can't parse the text."""

    def holds(value: str) -> bool:
        try:
            return not value or is_valid(value)
        except (ValueError, LookupError, TypeError, RecursionError):
            return False

    return Rule(text, holds)


def _is_template(text: str) -> bool:
    """Whether it has fields, and none of them has a format or a conversion."""
    fields = [(spec, conversion) for _, name, spec, conversion in string.Formatter().parse(text) if name is not None]
    return bool(fields) and not any(map(any, fields))


def _are_projections(text: str) -> bool:
    return text == "all" or {name.strip() for name in text.split(",")} <= set(PROJECTIONS)


POSITIVE = Rule("above 0", lambda x: x > 0)
FRACTION = Rule("from 0 to 1", lambda x: 0 <= x <= 1)
DECAY = Rule("at least 0 and below 1", lambda x: 0 <= x < 1)
AXIS = Rule("at least 1, or -1", lambda x: x >= 1 or x == -1)
NOT_EMPTY = Rule("not empty", lambda x: bool(x.strip()))
TARGETS = Rule(f"all, or some of {', '.join(PROJECTIONS)}", _are_projections)
STOPS = Rule("a string, or a list of strings that aren't empty", lambda x: all(split_stops(x)))
AMOUNTS = _each("comma-separated numbers", r"\d{1,9}(\.\d*)?|\.\d+")
COLUMNS = _each("comma-separated COLUMN=FIELD", r"\w+\s*=.*")
STEPS = _each("comma-separated step numbers", r"\d+")
NUMBER = _parsed("a number", lambda x: math.isfinite(float(x)))
DATE = _parsed("a date such as 2026-01-31", lambda x: bool(datetime.date.fromisoformat(x)))
ENCODING = _parsed("a codec's name", lambda x: isinstance(codecs.decode(b"", x), str))
JSON_OBJECT = _parsed("a JSON object", lambda x: isinstance(json.loads(x), dict))
WORDS = _parsed("words, quoted as in a shell", lambda x: isinstance(shlex.split(x), list))
TEMPLATE = _parsed("text with {column} fields or {}, and other braces doubled", _is_template)
HINT = _parsed("text with any {column} fields, and other braces doubled", lambda x: _is_template(x + "{}"))
