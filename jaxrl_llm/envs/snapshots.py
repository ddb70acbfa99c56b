"""What an episode left in its instance of a TRL environment, for rewards that read `environments`.

They run later, when the instance has gone on to another episode, and perhaps in a worker or after a resume.
"""

import collections
import inspect
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_llm.envs.results import mapping_tag, pack, unpack
from jaxrl_llm.errors import UserError
from jaxrl_llm.safe_text import redact_message

_LARGEST = 100_000  # of one attribute, in items and characters
_SHORTEST_SECRET = 12


def take(instance: Any) -> str:
    """Returns JSON. Properties are evaluated now, while they can still reach whatever the instance holds."""
    values: dict[str, str | None] = {}
    errors = {}
    secrets = {value for value in os.environ.values() if len(value) >= _SHORTEST_SECRET}  # it may go into a checkpoint
    for name in (name for name in dir(instance) if not name.startswith("__")):
        try:
            values[name] = pack([value]) if _is_plain(value := getattr(instance, name), secrets) else None
        except AttributeError:
            continue
        except Exception as error:
            errors[name] = redact_message(repr(error))
    return json.dumps([type(instance).__module__, type(instance).__name__, values, errors])


class Snapshot:
    """Stands in for the instance. An unrecorded attribute raises no AttributeError, which `getattr` could hide."""

    def __init__(self, taken: str) -> None:
        self.__taken = taken
        self.__module, self.__name, self.__values, self.__errors = json.loads(taken)
        vars(self).update({name: unpack(text)[0] for name, text in self.__values.items() if text})

    def __getattr__(self, name: str) -> Any:
        if name in self.__errors:
            raise RuntimeError(f"When its episode ended, {self.__name}.{name} raised {self.__errors[name]}")
        if name not in self.__values:
            raise AttributeError(f"When its episode ended, {self.__name} had no attribute {name!r}")
        raise UserError(
            f"A reward reads {name} of the environment {self.__name}. Rewards get what an episode left in attributes "
            f"and properties, as numbers, strings and containers of them, up to a size of {_LARGEST:,} and without "
            "environment variables' values. Compute what it needs in a property, or in the class's get_reward."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.__taken,)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. A file is run anew for each reward, so the class is the one that the caller knows."""
        caller = sys._getframe(1)
        scopes = caller.f_locals, caller.f_globals, getattr(sys.modules.get(self.__module), "__dict__", {})
        return next((x[self.__name] for x in scopes if inspect.isclass(x.get(self.__name))), Snapshot)


def _is_plain(value: Any, secrets: set[str]) -> bool:
    """Whether it comes back from JSON as it is. One that contains itself has no end, and so is too large."""
    left, waiting = _LARGEST, collections.deque([value])
    while waiting:
        item = waiting.popleft()
        if type(item) in (list, tuple, set, frozenset) or mapping_tag(item):
            if (left := left - len(item)) >= 0:
                waiting += [*item, *item.values()] if isinstance(item, Mapping) else item
        elif type(item) is str and item not in secrets:
            left -= len(item)
        elif not (type(item) in (bool, int, float, type(None)) or isinstance(item, np.number | np.bool_)):
            return False
        if left < 0:
            return False
    return True
