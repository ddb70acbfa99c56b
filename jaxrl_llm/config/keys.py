"""What a key of the schema is, and the rules that its value may be held to."""

import codecs
import datetime
import json
import math
import os
import re
import shlex
import string
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict, FieldReference

from jaxrl_llm.choices import PROJECTIONS
from jaxrl_llm.errors import UserError

# The keys whose text stands for a structure, which a file or a program may give as one.
JSON_KEYS = ("data.chat_template_kwargs", "env.arguments")
_NAMED_LISTS = ("data.train", "data.eval", "data.columns", "env.name", "reward.functions")
_LISTS = (*_NAMED_LISTS, "data.amounts", "env.tools", "log.loggers", "log.profile", "lora.targets", "memory.offload")
_SEPARATORS = dict.fromkeys((*_LISTS, "reward.weights", "rollout.urls"), ",") | {"judge.url": "|"}


class Rule(NamedTuple):
    text: str
    holds: Callable[[Any], bool]


class Key(NamedTuple):
    default: bool | int | float | str
    help: str
    rule: Rule | None = None
    may_change: bool = False  # between one start of a run and the next


class Text(FieldReference):
    """The value of a key of text, which `as_text` writes whenever it is set."""

    _key: str

    def __init__(self, name: str, default: FieldReference) -> None:
        self.__dict__.update(vars(default), _key=name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)  # a FieldReference restores only its own fields

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(as_text(self._key, value), type_safe)


def as_text(name: str, value: Any) -> Any:
    """A list or a mapping as the key's text would have it. Any other value is left for its type to be checked."""
    value = value.to_dict() if isinstance(value, ConfigDict) else value
    if name in JSON_KEYS and isinstance(value, Mapping):
        try:
            return json.dumps(dict(value), ensure_ascii=False) if value else ""
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} should hold only what JSON can: {error}.") from error
    if name == "rollout.stop" and isinstance(value, list | tuple):
        return json.dumps([x if isinstance(x, str) else None for x in value], ensure_ascii=False) if value else ""
    if name == "eval.pass_reward" and isinstance(value, int | float):
        return str(value)
    if name == "rollout.server_flags" and isinstance(value, list | tuple):
        items = (x.split(maxsplit=1) if re.match(r"-[\w.-]+ ", x) else [x] for x in map(str, value))
        return shlex.join(word for item in items for word in item)  # an item may be a flag with its value
    if name in _SEPARATORS and isinstance(value, list | tuple | Mapping | os.PathLike | int | float):
        return _SEPARATORS[name].join(_entries(name, value))
    return value


def _entries(name: str, value: Any, label: str = "") -> list[str]:
    if isinstance(value, list | tuple):
        return [entry for item in value for entry in _entries(name, item, label)]
    if isinstance(value, Mapping) and name in _NAMED_LISTS and not label:
        return [entry for own, item in value.items() for entry in _entries(name, item, f"{own}=")]
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | int | float):
        raise UserError(f"{name} should be a list of names or numbers, and {label}{value!r} is neither.")
    return [f"{label}{value}"]


def one_of(*choices: Any, or_function: bool = False) -> Rule:
    text = ", ".join(map(str, choices)) + (", or file.py:function" if or_function else "")
    return Rule(f"one of {text}" if len(choices) > 1 else text, lambda x: x in choices or (or_function and ":" in x))


def at_least(low: float) -> Rule:
    return Rule(f"at least {low}", lambda x: x >= low)


def some_of(*choices: str) -> Rule:
    return Rule(f"some of {', '.join(choices)}", lambda text: set(split_list(text)) <= set(choices))


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def split_stops(text: str) -> list[str]:
    """A JSON list of strings, or else one string as it is. An entry that is faulty comes back empty."""
    if not re.match(r'\[\s*(["\']|null|\]$)', text):
        return [text] if text else []
    try:
        return [x if isinstance(x, str) else "" for x in json.loads(text)]
    except (ValueError, RecursionError):
        return [""]


def is_number(text: str) -> bool:
    try:
        return not text or math.isfinite(float(text))
    except ValueError:
        return False


def is_encoding(name: str) -> bool:
    try:
        return not name or isinstance(codecs.decode(b"", name), str)
    except (LookupError, ValueError, TypeError):
        return False


def is_date(text: str) -> bool:
    try:
        return not text or bool(datetime.date.fromisoformat(text))
    except ValueError:
        return False


def _is_object(text: str) -> bool:
    try:
        return not text or isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _splits(text: str) -> bool:
    try:
        shlex.split(text)
    except ValueError:
        return False
    return True


def is_template(text: str) -> bool:
    try:
        fields = [part[1:] for part in string.Formatter().parse(text) if part[1] is not None]
    except ValueError:
        return False
    return not text or (bool(fields) and not any(any(rest) for _, *rest in fields))


def are_projections(text: str) -> bool:
    return text == "all" or {name.strip() for name in text.split(",")} <= set(PROJECTIONS)


WORDS = Rule("words, quoted as in a shell", _splits)
POSITIVE = Rule("above 0", lambda x: x > 0)
FRACTION = Rule("from 0 to 1", lambda x: 0 <= x <= 1)
DECAY = Rule("at least 0 and below 1", lambda x: 0 <= x < 1)
GIVEN = Rule("not empty", lambda x: bool(x.strip()))
AXIS = Rule("at least 1, or -1", lambda x: x >= 1 or x == -1)
JSON_OBJECT = Rule("a JSON object", _is_object)
