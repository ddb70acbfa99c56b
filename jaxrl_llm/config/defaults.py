"""Defaults that depend on other keys, until their own key is set.

Such a default is an ml-collections `FieldReference` with lazy operations, which assigning to the key discards.
"""

import copy
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

_TASK = ("data.train", "reward.functions", "env.name", "env.tools", "agent.function", "agent.command")


def derived(default: Any, function: Callable[..., Any] = copy.copy, *sources: FieldReference) -> FieldReference:
    """Reads as `function(default, *sources)`, until it is set."""
    return FieldReference(default, op=types.SimpleNamespace(fn=function, args=sources))


def until_set(key: FieldReference) -> FieldReference:
    """Reads as True until `key` is set to other than 0, and then as False."""
    return derived(True, functools.partial(_is_open, key))


def is_set(config: ConfigDict, name: str) -> bool:
    """Whether a file, a flag or a program gave the key a value, even if that equals its default."""
    section, field = _place(config, name)
    return not _has_default(dict(section.items(preserve_field_references=True))[field])


def set_default(config: ConfigDict, name: str, value: Any) -> None:
    """Gives a key another default, which doesn't count as setting it."""
    _follow(config, name, functools.partial(_instead, value))


def set_task_limits(config: ConfigDict, limits: Mapping[str, Any]) -> None:
    """Gives keys defaults that suit a built-in task, and that lapse if the data, rewards or environment are changed.

    The defaults of `eval` keys also lapse if `data.eval` is changed.
    """
    task = tuple(config[name] for name in _TASK)
    sources = [section.get_ref(field) for section, field in (_place(config, x) for x in _TASK)]
    for name, limit in limits.items():
        held_out = config.data.get_ref("eval") if name.startswith("eval.") else FieldReference("auto")
        _follow(config, name, functools.partial(_limit, limit, task), held_out, *sources)


def without_task_limits(config: ConfigDict, key: str = "data.train") -> ConfigDict:
    """Returns a copy in which those defaults have lapsed, for data or rewards that are passed to `fit` as arguments.

    With `key="data.eval"`, only the evaluation data was passed.
    """
    other, field = copy.deepcopy(config), key.removeprefix("data.")
    other.data[field] = "given"
    other = other.copy_and_resolve_references()
    other.data[field] = config[key]
    return other


def _is_open(key: FieldReference, _: Any) -> bool:
    return _has_default(key) or not key.get()


def _has_default(value: Any) -> bool:
    return isinstance(value, FieldReference) and bool(value._ops)  # ml-collections drops them when it is set


def _follow(config: ConfigDict, name: str, function: Callable[..., Any], *sources: FieldReference) -> None:
    """The key now reads as `function(what it read as, *sources)`. In place, since other keys may follow it."""
    section, field = _place(config, name)
    section.get_ref(field)._ops.append(types.SimpleNamespace(fn=function, args=sources))


def _instead(value: Any, _: Any) -> Any:
    return value


def _limit(limit: Any, task: tuple[str, ...], otherwise: Any, held_out: str, *now: str) -> Any:
    return limit if now == task and held_out in ("auto", "", task[0]) else otherwise


def _place(config: ConfigDict, name: str) -> tuple[ConfigDict, str]:
    section, _, field = name.rpartition(".")
    return config[section] if section else config, field
