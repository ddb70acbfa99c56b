"""A function's result as TRL 1.20 gives it to rewards: a list as it is, and anything else as its `str`.

It goes to other hosts and into checkpoints, so it is kept as JSON, with a tag on each container.
"""

import collections
import contextlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxrl_llm.envs.interface import as_text

_LONGEST = 2**20  # characters; beyond that, rewards get what the model saw
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, dict, bytes)}
_PLAIN = dict, collections.OrderedDict
_DEFAULTS = {kind.__name__: kind for kind in (int, float, str, list, set, dict)}  # of a defaultdict


class ToolResult(NamedTuple):
    text: str  # for the model
    packed: str = ""  # for rewards; empty if they get the text

    @classmethod
    def of(cls, value: Any) -> "ToolResult":
        if len(text := as_text(value)) <= _LONGEST and not isinstance(value, str):
            with contextlib.suppress(RecursionError):  # it contains itself
                return cls(text, pack(value))
        return cls(text)


def pack(value: Any) -> str:
    return json.dumps(_tagged(value) if isinstance(value, list) else str(value))


def unpack(packed: str) -> Any:
    return _untagged(json.loads(packed))


def _tagged(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return [mapping_tag(value) or "dict", *map(_tagged, value.items())]
    if name := next((name for name, kind in _CONTAINERS.items() if isinstance(value, kind)), None):
        return [name, *map(_tagged, value)]
    return value if isinstance(value, str | int | float | None) else str(value)


def mapping_tag(value: Any) -> str | None:
    """The tag of a kind of mapping that can be rebuilt with its default for a missing key, or else None."""
    if type(value) is collections.defaultdict:
        return next((f"defaultdict {name}" for name, kind in _DEFAULTS.items() if value.default_factory is kind), None)
    return "Counter" if type(value) is collections.Counter else "dict" if type(value) in _PLAIN else None


def _untagged(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    (tag, _, default), items = value[0].partition(" "), map(_untagged, value[1:])
    if default:
        return collections.defaultdict(_DEFAULTS[default], items)
    return collections.Counter(dict(items)) if tag == "Counter" else _CONTAINERS[tag](items)
