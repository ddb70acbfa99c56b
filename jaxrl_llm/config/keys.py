"""A key of the schema, and how lists and mappings are written as a key's text."""

import json
import os
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict, FieldReference

from jaxrl_llm.errors import UserError

# These keys hold text, but a config file or a program may give them a list or a mapping.
JSON_KEYS = ("data.chat_template_kwargs", "env.arguments")
_NAMED_LISTS = ("data.train", "data.eval", "data.columns", "env.name", "reward.functions")
_LISTS = (*_NAMED_LISTS, "data.amounts", "env.tools", "log.loggers", "log.profile", "lora.targets", "memory.offload")
_SEPARATORS = dict.fromkeys((*_LISTS, "reward.weights", "rollout.urls"), ",") | {"judge.url": "|"}


class Rule(NamedTuple):
    text: str
    holds: Callable[[Any], bool]


class Key(NamedTuple):
    default: bool | int | float | str
    rule: Rule | None = None
    may_change: bool = False  # when a run resumes
    help: str = ""

    def describe(self, text: str) -> "Key":
        """Adds the text for `--help` and docs/config.md. Its first sentence should make sense alone."""
        return self._replace(help=text)


class Text(FieldReference):
    """The value of a text key. Whatever is assigned to it goes through `as_text`."""

    _key: str

    def __init__(self, name: str, default: FieldReference) -> None:
        self.__dict__.update(vars(default), _key=name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)  # a FieldReference restores only its own fields

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(as_text(self._key, value), type_safe)


def as_text(name: str, value: Any) -> Any:
    """Writes a list or a mapping as the key's text. Any other value is returned, for its type to be checked."""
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


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def split_stops(text: str) -> list[str]:
    """Reads a JSON list of strings, or else one plain string. An invalid entry is returned as an empty string."""
    if not re.match(r'\[\s*(["\']|null|\]$)', text):
        return [text] if text else []
    try:
        return [x if isinstance(x, str) else "" for x in json.loads(text)]
    except (ValueError, RecursionError):
        return [""]
