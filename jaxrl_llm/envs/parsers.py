"""Finds the tool calls in a reply. A malformed one is a ToolError in its place, so that the others still run."""

import contextlib
import json
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from jaxrl_llm import user_code
from jaxrl_llm.envs.interface import Call, ToolError
from jaxrl_llm.errors import UserError

Calls = list[Call | ToolError]
_OPEN, _PYTHON_TAG = "<tool_call>", "<|python_tag|>"
_STARTS_A_CALL = re.compile(r"""\{\s*["'](name|type["']\s*:\s*["']function)["']""")
_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
# A value may hold a tag, unless that is where it could end the value, or would follow an end that was left out.
_VALUE = r"(?:(?!\n<parameter=|\n</function>).)*?"
_PARAMETER = re.compile(rf"\s*<parameter=([^<>\n]+)>\n?({_VALUE})\n?</parameter>(?=\s*(<parameter=|</function>))", re.S)
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as a template prints them


class Parser(NamedTuple):
    parse: Callable[[str], Calls]
    form: str = ""  # of a call, with %s for its name and its arguments: for a chat template that knows no tools
    start: str = "(?!)"  # a pattern for where a reply's calls begin, if that is known
    gives_text: bool = False  # for every argument, so that only the tool's schema tells 5 from "5"

    def words(self, reply: str) -> str:
        """What comes before its calls."""
        return re.split(self.start, reply, maxsplit=1)[0].rstrip()

    def __call__(self, reply: str, tools: Sequence[Mapping[str, Any]] = ()) -> Calls:
        calls = self._outside_thoughts(reply)
        return [_typed(x, tools) if isinstance(x, Call) and self.gives_text else x for x in calls]

    def _outside_thoughts(self, reply: str) -> Calls:
        """A call inside a thought, which the template may have opened, is only thought of."""
        if not reply.lstrip().startswith("<think>"):
            calls = self.parse(reply)
            if reply.count("</think>") <= repr(calls).count("</think>"):  # a call's own text may hold the tag
                return calls
        answer = reply.partition("</think>")[2]
        return self.parse(answer) if answer else []


def hermes(reply: str) -> Calls:
    """JSON inside <tool_call> tags, as Qwen also writes. The JSON says where it ends, since a string may hold a tag."""
    calls: Calls = []
    while _OPEN in reply:
        call, reply = _read_call(reply.partition(_OPEN)[2])
        calls.append(call)
    return calls


def llama3(reply: str) -> Calls:
    """A reply that is only JSON objects. One that doesn't begin like a call is an answer."""
    is_bare = _STARTS_A_CALL.match(reply.lstrip())
    if not (is_bare or _PYTHON_TAG in reply):
        return []
    rest = reply if is_bare else reply.partition(_PYTHON_TAG)[2]
    calls: Calls = []
    while not calls or (isinstance(calls[-1], Call) and rest.startswith("{")):
        call, rest = _read_call(rest)
        calls.append(call)
        rest = rest.lstrip("; \n")
    return calls


def qwen3_xml(reply: str) -> Calls:
    """<function=NAME> inside <tool_call>, with each argument's text in <parameter=NAME>. Qwen3.5 and Qwen3-Coder."""
    calls: Calls = []
    while _OPEN in reply:
        reply, arguments = reply.partition(_OPEN)[2], {}
        if function := _FUNCTION.match(reply):
            reply = reply[function.end() :]
            while parameter := _PARAMETER.match(reply):
                arguments[parameter[1]], reply = parameter[2], reply[parameter.end() :]
        if function and reply.lstrip().startswith("</function>"):
            calls.append(_as_call({"name": function[1], "arguments": arguments}))
        else:
            calls.append(
                ToolError("malformed tool call: write <function=NAME>, each <parameter=NAME>, and their ends.")
            )
    return calls


PARSERS = {
    "hermes": Parser(
        hermes, '<tool_call>{"name": %s, "arguments": %s}</tool_call>', rf"{_OPEN}|{_STARTS_A_CALL.pattern}"
    ),
    "llama3": Parser(llama3, '{"name": %s, "parameters": %s}', rf"{re.escape(_PYTHON_TAG)}|{_STARTS_A_CALL.pattern}"),
    "qwen3_xml": Parser(qwen3_xml, start=_OPEN, gives_text=True),
}


def users_parser(function: Callable[[str], Any]) -> Parser:
    user_code.check_takes_one_argument(function, "env.parser", "the reply")

    def parse(reply: str) -> Calls:
        try:
            found = function(reply) or []
        except (ToolError, LookupError, ValueError) as error:
            return [ToolError(f"malformed tool call: {error}")]
        if not isinstance(found, list) or not all(isinstance(call, tuple | Mapping) for call in found):
            raise UserError(f"env.parser returned {reprlib.repr(found)}. Return a list of Call(name, args).")
        return [
            _as_call(dict(zip(("name", "arguments"), x, strict=False)) if isinstance(x, tuple) else x) for x in found
        ]

    return Parser(parse)


def describe(tools: Sequence[Mapping[str, Any]], parser: Parser | None) -> str:
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    how = f"\nTo call one, write {parser.form % ('NAME', '{...}')}" if parser and parser.form else ""
    return f"You can call these tools:\n{listed}{how}"


def spelt_out(message: dict[str, Any], parser: Parser | None) -> dict[str, Any]:
    """With its tool_calls in its text, as the parser reads them."""
    if not (parser and parser.form):
        return message
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    texts = [parser.form % tuple(json.dumps(x, ensure_ascii=False) for x in call) for call in calls]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"].rstrip("\n"), *texts]))}


def _typed(call: Call, tools: Sequence[Mapping[str, Any]]) -> Call:
    """An argument is read as JSON, unless it is none or its schema allows a string."""

    def get(value: Any, key: str) -> Any:
        return value.get(key) if isinstance(value, Mapping) else None

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    def resolved(own: Any) -> Any:
        """pydantic refers to its enums."""
        return get(get(schema, "$defs"), str(get(own, "$ref")).removeprefix("#/$defs/")) or own

    def value(name: str, text: str) -> Any:
        own = resolved(get(get(schema, "properties"), name))
        options = [own, *(resolved(x) for key in ("anyOf", "oneOf") for x in listed(get(own, key)))]
        types = [kind for x in options for kind in listed(get(x, "type"))]
        if text in ("None", "null") and ("null" in types or get(own, "nullable")):
            return None
        if "string" in types or any(text in listed(get(x, "enum")) for x in options):
            return text
        with contextlib.suppress(ValueError, RecursionError):
            return _DECODER.decode(_PYTHONS.get(text.strip(), text))
        return text

    schema = next((x["function"].get("parameters") for x in tools if x["function"].get("name") == call.name), None)
    typed = _as_call({"name": call.name, "arguments": {name: value(name, text) for name, text in call.args.items()}})
    return typed if isinstance(typed, Call) else call


def _read_call(text: str) -> tuple[Call | ToolError, str]:
    """And the text after it."""
    try:
        value, end = _DECODER.raw_decode(text := text.lstrip())
    except (ValueError, RecursionError) as error:
        return ToolError(f"malformed tool call: its JSON is invalid ({getattr(error, 'msg', 'too large')})."), text
    return _as_call(value), text[end:]


def _as_call(value: Any) -> Call | ToolError:
    if not isinstance(value, Mapping) or not isinstance(value.get("name"), str):
        return ToolError('malformed tool call: it must be an object with a "name".')
    arguments = value.get("arguments", value.get("parameters"))
    try:
        arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments  # as OpenAI's API has them
        # Calls go into checkpoints and to other hosts, which take neither lone surrogates nor much nesting.
        text = json.dumps([value["name"], {} if arguments is None else arguments], ensure_ascii=False, allow_nan=False)
        name, arguments = json.loads(text.encode(errors="replace"))
    except (TypeError, ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        return ToolError("malformed tool call: its arguments must be an object.")
    return Call(name, arguments)


def _refuse_constant(name: str) -> NoReturn:
    raise json.JSONDecodeError(f"{name} is not a number", name, 0)


_DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)  # code comes with raw line breaks
