"""TRL's `environment_factory` classes, whose public methods are the tools, as environments."""

import contextlib
import inspect
import math
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxrl_llm.envs.interface import Call
from jaxrl_llm.envs.tools import FunctionTool
from jaxrl_llm.errors import UserError


def is_trls(instance: Any, among_tools: bool) -> bool:
    """A TRL class with a tool named `step` looks like a text environment, so it only counts `among_tools`."""
    kind = type(instance)
    if not callable(getattr(instance, "step", None)):
        return hasattr(kind, "reset")
    is_described = "Args:" in (inspect.getdoc(instance.step) or "")  # as TRL requires
    has_own = hasattr(instance, "tools") or hasattr(instance, "get_tool_definitions")
    return among_tools and hasattr(kind, "reset") and is_described and not has_own


def resembles(instance: Any) -> bool:
    """Whether its `step` looks more like one of TRL's tools than like a method that gives rewards."""
    return hasattr(instance, "get_reward") or inspect.signature(instance.step).return_annotation in (str, "str")


class TrlEnvironment:
    """It has no `close`, since to TRL that is one more tool."""

    def __init__(self, instance: Any) -> None:
        from transformers.utils import chat_template_utils as schemas

        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if name[0] != "_"]
        self.instance, self.reset = instance, instance.reset
        methods = [getattr(instance, name) for name in names if name not in ("reset", "get_reward")]
        try:
            self._tools = {method.__name__: FunctionTool(method) for method in methods}
        except UserError as error:
            kind = type(instance).__name__
            raise UserError(f"{kind} has no `step` for text, so as in TRL its methods are tools. {error}") from error
        for method in methods:
            with contextlib.suppress(schemas.DocstringParsingException, schemas.TypeHintParsingException):
                self._tools[method.__name__].tools = [schemas.get_json_schema(method)]  # TRL shows its `return` too
        self.tools = [tool.tools[0] for tool in self._tools.values()]

    def step(self, call: Call) -> Any:
        return self._tools[call.name].step(call)


def unwrapped(instance: Any) -> Any:
    return instance.instance if isinstance(instance, TrlEnvironment) else instance


def read_opening(name: str, result: Any) -> list[dict[str, str]]:
    """Makes what `reset` returned a message with no role, which is joined to the prompt's last message."""
    if isinstance(result, list) and all(isinstance(x, Mapping) and x.get("type") == "text" for x in result):
        result = "".join(block["text"] for block in result)
    if not isinstance(result, str | None):
        raise UserError(f"The environment {name} returned {reprlib.repr(result)} from reset. Return text or None.")
    return [{"content": result}] if result else []


def read_reward(name: str, result: Any) -> float | None:
    if result is not None and (not hasattr(result, "__float__") or math.isinf(result)):
        raise UserError(f"The get_reward of {name} returned {reprlib.repr(result)}. Return a finite number, or None.")
    return None if result is None or math.isnan(result) else float(result)
