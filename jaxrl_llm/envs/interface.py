"""What an environment is given, and what it answers."""

import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxrl_llm.errors import UserError


class Step(NamedTuple):
    observation: str = ""
    reward: float = 0.0
    done: bool = False
    metadata: Mapping[str, Any] | None = None  # its numbers are logged


class Call(NamedTuple):
    """Of a tool."""

    name: str
    args: dict[str, Any]
    id: str = ""


class ToolError(Exception):
    """The model's mistake, such as a bad argument. It is shown the message, and the environment is not blamed."""


class Environment:
    """Each episode has an instance of its own, which need not inherit from this.

    Any method may be `async`, and only `step` is needed.

    `reset(...)` gets by keyword what it names of `seed` and the row's fields, and may return text to end the prompt.
    `close()` is called when the episode ends, however it does. With `tools`, a list of OpenAI-format definitions,
    `step` gets each `Call` of one of them, and otherwise each reply as a string.
    """

    def step(self, action: Any, /) -> Any:
        """A `Step`, a tuple of its fields, or only the observation."""
        raise NotImplementedError(f"{type(self).__name__} has no step of its own.")


def read_step(name: str, result: Any) -> Step:
    """Also Gymnasium's five values, and a mapping or object with those names, such as open-instruct's StepResult."""
    is_listed = isinstance(result, list) and len(result) in (3, 4, 5) and isinstance(result[2], bool)
    fields = tuple(result) if isinstance(result, tuple) or is_listed else (result,)
    get = result.get if isinstance(result, Mapping) else lambda name, default=None: getattr(result, name, default)
    if get("done") is not None and get("reward") is not None:
        fields = get("observation", get("result")), get("reward"), get("done"), get("metadata")
    elif len(fields) == 5:
        fields = *fields[:2], fields[2] or fields[3], fields[4]
    try:
        observation, reward, done, metadata = Step(*fields)
        if len(fields) == 2 or isinstance(done, float) or done not in (True, False):  # out of order, perhaps
            raise ValueError
        if not math.isfinite(0.0 if reward is None else reward):
            raise ValueError
        return Step(as_text(observation), float(reward or 0.0), bool(done), dict(metadata or {}))
    except (TypeError, ValueError):
        raise UserError(
            f"The environment {name} returned {reprlib.repr(result)} from step. "
            "Return (observation, a finite reward, done), or only the observation."
        ) from None


def read_opening(result: Any) -> str:
    """Of what `reset` returned. Gymnasium and open-instruct put the observation first in a pair."""
    first = result[0] if isinstance(result, tuple) and result else result
    return as_text(getattr(first, "result", first))


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(value)
