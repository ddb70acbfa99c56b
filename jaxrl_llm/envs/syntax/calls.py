"""What the syntaxes share. A malformed call is a ToolError in its place, so that the others still run."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from jaxrl_llm.envs.interface import Call, ToolError

Calls = list[Call | ToolError]
Read = tuple[Call | ToolError, str]  # a call, and the text after it
JSON_STRING = r'"(?:[^"\\]|\\.)*"'


def each_call(reply: str, opening: str, read: Callable[[str], Read]) -> Calls:
    """`read` says where a call ends, since a string in it may hold the opening."""
    calls: Calls = []
    while opening in reply:
        call, reply = read(reply.partition(opening)[2])
        calls.append(call)
    return calls


def read_json(text: str, name: str | None = None) -> Read:
    """Reads a whole call as JSON, or only its arguments if the `name` is known."""
    try:
        value, end = DECODER.raw_decode(text := text.lstrip())
    except (ValueError, RecursionError) as error:
        return malformed(f"its JSON is invalid ({getattr(error, 'msg', 'too large')})."), text
    return as_call(value if name is None else {"name": name, "arguments": value}), text[end:]


def as_call(value: Any) -> Call | ToolError:
    if not isinstance(value, Mapping) or not isinstance(value.get("name"), str):
        return malformed('it must be an object with a "name".')
    arguments = value.get("arguments", value.get("parameters"))
    try:
        arguments = DECODER.decode(arguments) if isinstance(arguments, str) else arguments  # as OpenAI's API has them
        # Calls go into checkpoints and to other hosts, which take neither lone surrogates nor much nesting.
        text = json.dumps([value["name"], {} if arguments is None else arguments], ensure_ascii=False, allow_nan=False)
        name, arguments = json.loads(text.encode(errors="replace"))
    except (TypeError, ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        return malformed("its arguments must be an object.")
    return Call(name, arguments)


def malformed(why: str) -> ToolError:
    return ToolError(f"malformed tool call: {why}")


def _refuse_constant(name: str) -> NoReturn:
    raise json.JSONDecodeError(f"{name} is not a number", name, 0)


DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)  # code comes with raw line breaks
JSON_NAMES = {"True": "true", "False": "false", "None": "null"}  # of Python's constants, which templates print
