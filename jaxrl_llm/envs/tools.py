"""Tools' definitions, the check of a call against one, and the environment that a typed function is."""

import contextlib
import functools
import inspect
import json
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jsonschema
import referencing

from jaxrl_llm import user_code
from jaxrl_llm.envs.interface import Call, Step, ToolError
from jaxrl_llm.envs.results import ToolResult
from jaxrl_llm.errors import UserError, is_outage

Definition = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}


def name_of(tool: Mapping[str, Any] | str) -> Any:
    return tool if isinstance(tool, str) else (tool.get("function") or tool).get("name")


def read_definition(owner: str, tool: Any) -> Definition:
    """Checks a tool's definition, which may lack the outer {"type": "function"} object."""
    try:
        function = json.loads(json.dumps(tool.get("function", tool)))
        if not isinstance(function["name"], str):
            raise TypeError("its name is not a string")
        jsonschema.Draft202012Validator.check_schema(function.get("parameters", {}))
    except (AttributeError, KeyError, TypeError, jsonschema.SchemaError) as error:
        raise UserError(
            f"{owner}: a tool's definition should be in OpenAI's format, with a name and a JSON schema of its "
            f"parameters, not {tool!r}: {getattr(error, 'message', repr(error))}."
        ) from None
    return {"type": "function", "function": function}


def check_arguments(tool: Definition, call: Call) -> None:
    schema = tool["function"].get("parameters", {})
    properties, required = schema.get("properties", {}), schema.get("required", ())

    def is_unset(name: str) -> bool:
        own = properties.get(name)
        return call.args[name] is None and isinstance(own, dict) and (own.get("nullable") or name not in required)

    unset = dict.fromkeys(filter(is_unset, call.args), True)
    # With a registry of its own, a $ref is never fetched.
    validator = jsonschema.Draft202012Validator(
        schema | {"properties": properties | unset}, registry=referencing.Registry()
    )
    if error := jsonschema.exceptions.best_match(validator.iter_errors(call.args)):
        where = "".join(f"{part}: " for part in error.absolute_path)
        raise ToolError(f"bad arguments for {call.name}: {where}{error.message}.")


class FunctionTool:
    """What the function raises is shown to the model, as a failed call. Only an outage is not the model's mistake."""

    def __init__(self, function: Callable[..., Any], name: str = "") -> None:
        self._function, self._signature = function, inspect.signature(function)
        self.tools = [_define(function, name or user_code.name_of(function))]
        self.needs_main_thread = getattr(function, "needs_main_thread", None)

    def step(self, call: Call) -> Any:
        parameters = self._signature.parameters
        if unknown := [name for name in call.args if name not in self.tools[0]["function"]["parameters"]["properties"]]:
            raise ToolError(f"bad arguments for {call.name}: it takes no {unknown[0]!r}.")
        # Models write null for an argument that they mean to leave out.
        given = {
            k: v for k, v in call.args.items() if v is not None or parameters[k].default is inspect.Parameter.empty
        }
        with _as_tool_error():
            result = self._function(**given)
        return _awaited(result) if inspect.isawaitable(result) else _as_step(result)


async def _awaited(result: Any) -> Step | ToolResult:
    with _as_tool_error():
        return _as_step(await result)


def _as_step(result: Any) -> Step | ToolResult:
    return result if isinstance(result, Step) else ToolResult.of(result)


@contextlib.contextmanager
def _as_tool_error() -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        raise ToolError(str(error)) from error
    except (Exception, KeyboardInterrupt) as error:  # from its alarm's handler; Ctrl-C never reaches a tool
        if is_outage(error, of_completion=True):
            raise
        raise ToolError(f"{type(error).__name__}: {error}") from error


def _define(function: Callable[..., Any], name: str) -> Definition:
    """Builds its definition as transformers does, but the docstring may be missing, or leave out an argument."""
    from transformers.utils import chat_template_utils as schemas

    inner, bound = function, set[str]()
    while isinstance(inner, functools.partial):
        bound.update(inner.keywords)
        inner = inner.func
    inner = inner if inspect.isroutine(inner) else type(inner).__call__
    shown = [
        x for x in inspect.signature(function).parameters.values() if x.name not in bound and x.kind != x.VAR_KEYWORD
    ]
    summary, described, _ = schemas.parse_google_format_docstring(inspect.getdoc(inner) or "")

    def stand_in() -> None: ...

    lines = [f"    {x.name}: {(described or {}).get(x.name) or x.name}" for x in shown]
    stand_in.__doc__ = "\n".join([summary or name, "", "Args:", *lines])
    stand_in.__name__, stand_in.__signature__ = name, inspect.Signature(shown)  # type: ignore[attr-defined]
    try:
        hints = typing.get_type_hints(inner)
        for parameter in shown:
            if parameter.name not in hints or parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise TypeError(f"{parameter.name} needs a type hint, and has to be given by name")
        stand_in.__annotations__ = {parameter.name: hints[parameter.name] for parameter in shown}
        return schemas.get_json_schema(stand_in)
    except (NameError, TypeError, schemas.TypeHintParsingException, schemas.DocstringParsingException) as error:
        raise UserError(f"The function {name} can't be a tool: {error}.") from error
