"""The one form of a chat, between the readers and the chat template. It is OpenAI's, as transformers takes it."""

import dataclasses
import json
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxrl_llm.envs.syntax.thoughts import END_THINK, THINK
from jaxrl_llm.errors import UserError

# Every message has a `role` and its `content`, a string. An assistant's may also have `reasoning_content`,
# `tool_calls` whose `arguments` are an object, and `weight: 0` if it is not to be trained on.
Message = dict[str, Any]
Messages = list[Message]
ROLES = ("system", "user", "assistant", "tool")
# The tag that closes a thought. In quotes, or in the middle of a sentence, it is only mentioned.
_CLOSING = re.compile(rf"""(?!(?<=[`'"]){END_THINK}[`'"]|(?<=\w ){END_THINK}(?: [a-z]|[.,;:?)])){END_THINK}""")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TRAINED = ("weight", "loss_weight", "loss", "train", "training", "trainable")


@dataclasses.dataclass(frozen=True)
class Conversation:
    messages: Messages
    tools: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # each {"type": "function", "function": ...}
    template_arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    where: str = ""  # for errors

    def of(self, messages: Messages) -> "Conversation":
        return dataclasses.replace(self, messages=messages)


class Thought(NamedTuple):
    """Content that begins with reasoning. Its parts, joined, are the content as it was written."""

    opening: str  # empty if a prompt had opened it
    reasoning: str
    closing: str
    answer: str

    @classmethod
    def of(cls, content: str) -> "Thought | None":
        if END_THINK not in content:
            return None
        has_opening, found = content.lstrip().startswith(THINK), _CLOSING.search(content)
        end = found.start() if found else content.index(END_THINK)
        start, rest = content[:end], content[end + len(END_THINK) :]
        if not has_opening and (THINK in start or not found):  # it only mentions the tags
            return None
        inside = start.partition(THINK)[2].lstrip() if has_opening else start
        opening, reasoning, answer = start[: len(start) - len(inside)], inside.rstrip(), rest.lstrip("\n")
        return cls(opening, reasoning, content[len(opening + reasoning) : len(content) - len(answer)], answer)


def read_messages(where: str, field: str, value: Any) -> Messages:
    if not isinstance(value, list):
        raise refuse(where, field, "a list of messages", value)
    return [_read_message(where, f"{field}[{n}]", message) for n, message in enumerate(without_nulls(value))]


def read_tools(tools: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
    """A bare schema gets the outer object that an environment's tools have."""
    return [{"type": "function", "function": x} if "name" in x else x for x in without_nulls(tools or [])]


def listed_calls(where: str, field: str, message: Message) -> list[Any]:
    calls = message.get("tool_calls")
    calls = from_json(where, f"{field}.tool_calls", calls) if isinstance(calls, str) and calls else calls
    return calls if isinstance(calls, list) else [calls] if calls else []


def is_trained(message: Message) -> bool:
    has_text = any(message.get(key) for key in ("content", "reasoning_content", "tool_calls", "function_calls"))
    return message["role"] == "assistant" and has_text and message.get("weight") != 0


def with_system(messages: Messages, text: str) -> Messages:
    """Adds `text` to the end of the system message."""
    if messages and messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def each_string(change: Callable[[str], str], value: Any) -> Any:
    """Applies `change` to every string in a JSON value, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [each_string(change, item) for item in value]
    if isinstance(value, Mapping):
        return {each_string(change, key): each_string(change, item) for key, item in value.items()}
    return value


def without_nulls(value: Any) -> Any:
    """Columnar formats give every struct the keys of all the others, as nulls. A chat template would print them."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def from_json(where: str, field: str, text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # code comes with raw line breaks
    except (ValueError, RecursionError):
        raise refuse(where, field, "valid JSON, as from json.dumps and not Python's str()", text) from None


def refuse(where: str, field: str, expected: str, value: Any) -> UserError:
    return UserError(f"{where}: `{field}` should be {expected}, not {reprlib.repr(value)}.")


def _read_message(where: str, field: str, message: Any) -> Message:
    """Changes `message`. Unknown keys stay, for a template that reads them."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise refuse(where, field, "a message with a `role` and `content`", message)
    if len(message) > 2 or "content" not in message:
        _read_weight(where, field, message)
        _read_reasoning(where, field, message)
        _read_calls(where, field, message)
        if message.get("function_calls") or message.get("functions"):  # OLMo's
            message.setdefault("content", "")
    if not isinstance(message.get("content"), str):
        raise refuse(where, f"{field}.content", "a string", message.get("content"))
    return message


def _read_weight(where: str, field: str, message: Message) -> None:
    if "train_detail" in message:
        raise UserError(f"{where}: `{field}.train_detail` trains on part of a turn. Only whole turns can be chosen.")
    flags = {key: message.pop(key) for key in (*_TRAINED, "masked") if key in message}
    for key, value in flags.items():
        if value not in (0, 1):
            raise refuse(where, f"{field}.{key}", "0 or 1: a turn is trained on, or it is not", value)
        is_wanted = bool(value) != (key == "masked")
        if message["role"] == "assistant" and not is_wanted:
            message["weight"] = 0
        elif message["role"] != "assistant" and is_wanted and key != "weight":  # exports give every turn a weight
            raise UserError(f"{where}: `{field}.{key}` asks to train on a turn that is not the assistant's.")


def _read_reasoning(where: str, field: str, message: Message) -> None:
    texts = [text for key in _REASONING if (text := message.pop(key, None))]
    if not texts:
        return
    if message["role"] != "assistant" or not all(isinstance(text, str) for text in texts):
        raise refuse(where, f"{field}.reasoning_content", "a string, in an assistant's turn", texts[0])
    content = message.setdefault("content", "")
    if isinstance(content, str) and (thought := Thought.of(content)) and thought.opening:
        texts, message["content"] = [*texts, thought.reasoning], thought.answer
    bare = (text.strip().removeprefix(THINK).removesuffix(END_THINK).strip() for text in texts)
    message["reasoning_content"] = "\n\n".join(dict.fromkeys(filter(None, bare)))


def _read_calls(where: str, field: str, message: Message) -> None:
    if not (calls := listed_calls(where, field, message)):
        message.pop("tool_calls", None)  # some templates take the key for a call
        return
    if message["role"] != "assistant":
        raise refuse(where, f"{field}.tool_calls", "a list, in an assistant's turn", calls)
    message["tool_calls"] = [_read_call(where, f"{field}.tool_calls[{n}]", call) for n, call in enumerate(calls)]
    message.setdefault("content", "")


def _read_call(where: str, field: str, call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise refuse(where, field, "a call with a `name` and `arguments`", call)
    key = next((key for key in ("arguments", "parameters", "args", "input") if key in function), "arguments")
    if unknown := function.keys() - {"name", "id", "type", "index", key}:
        raise refuse(where, field, f"a call with a `name` and `arguments`, and no `{min(unknown)}`", call)
    arguments = function.get(key) or {}
    arguments = from_json(where, f"{field}.{key}", arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise refuse(where, f"{field}.{key}", "an object", arguments)
    outer = call if function is not call else {"type": "function"} | {k: call[k] for k in call.keys() & {"id"}}
    return outer | {"function": {"name": function["name"], "arguments": arguments}}
