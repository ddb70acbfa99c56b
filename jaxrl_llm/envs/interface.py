"""What an environment is given, and what it answers."""

import dataclasses
import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxrl_llm.errors import UserError

Messages = list[dict[str, Any]]
Observation = str | Messages
ENV_TURNS, AGENT_TURNS = 8, 128  # the defaults of `max_turns`. A user's agent has a limit of its own
_ROLES, _MESSAGE_KEYS = ("user", "tool", "system"), ("role", "content", "name", "tool_call_id")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvConfig:
    """The config's `env` keys that bound an episode."""

    max_turns: int = 0  # 0 means ENV_TURNS, or AGENT_TURNS for a user's agent
    turn_tokens: int = 0
    observation_tokens: int = 1024
    timeout_seconds: float = 60.0
    episode_seconds: float = 600.0
    concurrency: int = 256
    reuse: bool = False
    max_failures: float = 0.5
    error_reward: float = 0.0


class Step(NamedTuple):
    """A turn's `observation` and `reward`, and whether the episode is `done`. Numbers in `metadata` are logged."""

    observation: Observation = ""
    reward: float = 0.0
    done: bool = False
    metadata: Mapping[str, Any] | None = None


class Call(NamedTuple):
    """A call of the tool `name` with its `args`. The result is matched to it by its `id`."""

    name: str
    args: dict[str, Any]
    id: str = ""


class ToolError(Exception):
    """The model's mistake, such as a bad argument. It is shown the message, and the environment is not blamed."""


class Environment:
    """Each episode has an instance of its own, which need not inherit from this.

    Any method may be `async`, and only `step` is needed.

    `reset(...)` gets by keyword what it names of `seed` and the row's fields, and may return text or messages to end
    the prompt. `close()` is called when the episode ends, however it does. With `tools`, a list of OpenAI-format
    definitions, `step` gets each `Call` of one of them, and otherwise each completion as a string.
    """

    def step(self, action: Any, /) -> Any:
        """Answers the model's `action` with a `Step`, a tuple of its fields, or only the observation."""
        raise NotImplementedError(f"{type(self).__name__} has no step of its own.")


def read_step(name: str, result: Any) -> Step:
    """Reads what `step` returned, which may also be Gymnasium's five values, a dict or open-instruct's StepResult."""
    is_listed = isinstance(result, list) and len(result) in (3, 4, 5) and isinstance(result[2], bool)
    fields = tuple(result) if isinstance(result, tuple) or is_listed else (result,)
    get = result.get if isinstance(result, Mapping) else lambda name, default=None: getattr(result, name, default)
    if _names_fields(name, result) or (get("done") is not None and get("reward") is not None):
        fields = get("observation", get("result")), get("reward"), get("done"), get("metadata")
    elif len(fields) == 5:
        fields = *fields[:2], fields[2] or fields[3], fields[4]
    try:
        observation, reward, done, metadata = Step(*fields)
        if len(fields) == 2 or isinstance(done, float) or done not in (True, False):  # out of order, perhaps
            raise ValueError
        if not math.isfinite(0.0 if reward is None else reward):
            raise ValueError
        step = Step("", float(reward or 0.0), bool(done), dict(metadata or {}))
    except (TypeError, ValueError):
        raise UserError(
            f"The environment {name} returned {reprlib.repr(result)} from step. "
            "Return (observation, a finite reward, done), or only the observation."
        ) from None
    return step._replace(observation=_read_observation(name, observation, _ROLES))


def read_opening(name: str, result: Any) -> Observation:
    """Reads what `reset` returned. Gymnasium and open-instruct put the observation first in a pair."""
    first = result[0] if isinstance(result, tuple) and result else result
    return _read_observation(name, getattr(first, "result", first), (*_ROLES, "assistant"))


def as_messages(observation: Observation, role: str = "user") -> Messages:
    return [{"role": role, "content": observation}] if isinstance(observation, str) else observation


def _names_fields(name: str, result: Any) -> bool:
    """Whether it is a dict of a Step's fields. One with a misspelt key would lose its reward, or never end."""
    if not (isinstance(result, Mapping) and result.keys() & {"observation", "reward", "done"}):
        return False
    known = ("observation" if "observation" in result or "result" not in result else "result", *Step._fields[1:])
    problems = [f"the unknown key {key!r}" for key in result if key not in known]
    if problems := problems or [f"no {key!r}" for key in ("reward", "done") if key not in result]:
        raise UserError(
            f"The environment {name} returned a dict with {problems[0]} from step. Its keys are observation, reward, "
            "done and, if you like, metadata. To show the model such a dict, return it as the observation of a Step."
        )
    return True


def _read_observation(name: str, value: Any, roles: Sequence[str]) -> Observation:
    listed = value if isinstance(value, list) else [value]
    if not (listed and all(isinstance(x, Mapping) and x.keys() >= {"role", "content"} for x in listed)):
        return as_text(value)
    for message in listed:
        is_plain = all(key in _MESSAGE_KEYS and isinstance(text, str) for key, text in message.items())
        if not is_plain or message["role"] not in (_ROLES if message is listed[-1] else roles):
            raise UserError(
                f"The environment {name} returned the message {reprlib.repr(message)}. Its keys may be "
                f"{', '.join(_MESSAGE_KEYS)}, each a string, and its role one of {', '.join(_ROLES)}."
            )
    return [dict(message) for message in listed]


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(value)
