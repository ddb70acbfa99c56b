"""Finds the tool calls in a reply, in one of the syntaxes of `syntax/` or with a user's function."""

import contextlib
import json
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrl_llm import user_code
from jaxrl_llm.envs.interface import Call, ToolError
from jaxrl_llm.envs.syntax import gemma4, harmony, json_calls, olmo3, xml_calls
from jaxrl_llm.envs.syntax.calls import DECODER, JSON_NAMES, Calls, as_call, malformed
from jaxrl_llm.envs.syntax.json_calls import BEGIN_CALL, BEGIN_CALLS, END_CALL, END_CALLS, SEPARATOR
from jaxrl_llm.envs.syntax.thoughts import END_THINK, ENDS
from jaxrl_llm.errors import UserError


class Parser(NamedTuple):
    parse: Callable[[str], Calls]
    start: str = "(?!)"  # a pattern for where the calls begin in a reply's text, if that is known
    form: str = ""  # how to write a call from its `name` or `quoted` name and `arguments`, if a template can't
    around: str = "%s"  # wraps all of a reply's calls
    gives_text: bool = False  # every argument is text, so only the tool's schema tells 5 from "5"
    marks: tuple[str, ...] = ()  # tokens that stay in a reply's text, even if they are special
    stop: str = ""  # the token with which the model waits for results, if it has one for that

    def words(self, reply: str) -> str:
        """The reply's text before its calls."""
        return re.split(self.start, reply, maxsplit=1)[0].rstrip()

    def __call__(self, reply: str, tools: Sequence[Mapping[str, Any]] = ()) -> Calls:
        calls = self._outside_thoughts(reply)
        return [_typed(x, tools) if isinstance(x, Call) and self.gives_text else x for x in calls]

    def _outside_thoughts(self, reply: str) -> Calls:
        """Ignores calls inside a thought, which the template may have opened."""
        if not (opening := next(filter(reply.lstrip().startswith, ENDS), "")):
            calls = self.parse(reply)
            if reply.count(END_THINK) <= repr(calls).count(END_THINK):  # a call's own text may hold the tag
                return calls
        answer = reply.partition(ENDS.get(opening, END_THINK))[2]
        return self.parse(answer) if answer else []


def _deepseek(parse: Callable[[str], Calls], form: str) -> Parser:
    start, around = f"{BEGIN_CALLS}|{BEGIN_CALL}", f"{BEGIN_CALLS}%s{END_CALLS}"
    return Parser(parse, start, BEGIN_CALL + form + END_CALL, around, marks=json_calls.DEEPSEEK_MARKS)


_TAG, _BARE = "<tool_call>", json_calls.STARTS_A_CALL.pattern
PARSERS = {
    "hermes": Parser(
        json_calls.hermes, f"{_TAG}|{_BARE}", '<tool_call>{"name": %(quoted)s, "arguments": %(arguments)s}</tool_call>'
    ),
    "llama3": Parser(
        json_calls.llama3,
        f"{re.escape(json_calls.PYTHON_TAG)}|{_BARE}",
        '{"name": %(quoted)s, "parameters": %(arguments)s}',
    ),
    "qwen3_xml": Parser(xml_calls.qwen3_xml, _TAG, gives_text=True),
    "glm45": Parser(xml_calls.glm45, _TAG, gives_text=True, stop="<|observation|>"),
    "deepseek_v3": _deepseek(json_calls.deepseek_v3, f"function{SEPARATOR}%(name)s\n```json\n%(arguments)s\n```"),
    "deepseek_v31": _deepseek(json_calls.deepseek_v31, f"%(name)s{SEPARATOR}%(arguments)s"),
    "olmo3": Parser(olmo3.olmo3, olmo3.OPEN, marks=olmo3.MARKS),
    "gemma4": Parser(gemma4.gemma4, re.escape(gemma4.OPEN), marks=gemma4.MARKS, stop="<|tool_response>"),
    "harmony": Parser(harmony.harmony, _TAG, stop="<|call|>"),
}


def users_parser(function: Callable[[str], Any]) -> Parser:
    user_code.check_takes_one_argument(function, "env.parser", "the reply")

    def parse(reply: str) -> Calls:
        try:
            found = function(reply) or []
        except (ToolError, LookupError, ValueError) as error:
            return [malformed(str(error))]
        if not isinstance(found, list) or not all(isinstance(call, tuple | Mapping) for call in found):
            raise UserError(f"env.parser returned {reprlib.repr(found)}. Return a list of Call(name, args).")
        return [
            as_call(dict(zip(("name", "arguments"), x, strict=False)) if isinstance(x, tuple) else x) for x in found
        ]

    return Parser(parse)


def describe(tools: Sequence[Mapping[str, Any]], parser: Parser | None) -> str:
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    example = {"name": "NAME", "quoted": "NAME", "arguments": "{...}"}
    how = f"\nTo call one, write {parser.around % (parser.form % example)}" if parser and parser.form else ""
    return f"You can call these tools:\n{listed}{how}"


def spelt_out(message: dict[str, Any], parser: Parser | None) -> dict[str, Any]:
    """Moves a message's tool_calls into its text, in the parser's syntax."""
    if not (parser and parser.form):
        return message

    def spelt(function: dict[str, Any]) -> str:
        quoted, arguments = (json.dumps(function[key], ensure_ascii=False) for key in ("name", "arguments"))
        return parser.form % {"name": function["name"], "quoted": quoted, "arguments": arguments}

    calls = parser.around % "\n".join(spelt(call["function"]) for call in message["tool_calls"])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"].rstrip("\n"), calls]))}


def _typed(call: Call, tools: Sequence[Mapping[str, Any]]) -> Call:
    """Reads each argument as JSON, unless it isn't valid JSON or its schema allows a string."""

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
            return DECODER.decode(JSON_NAMES.get(text.strip(), text))
        return text

    schema = next((x["function"].get("parameters") for x in tools if x["function"].get("name") == call.name), None)
    typed = as_call({"name": call.name, "arguments": {name: value(name, text) for name, text in call.args.items()}})
    return typed if isinstance(typed, Call) else call
