"""Reads the body of a request for completions, and refuses what can't be honoured."""

import dataclasses
import json
import reprlib
from typing import Any

from jaxrl_llm.data.chat.dialogue import cleaned
from jaxrl_llm.data.formats.conversation import ROLES, Messages, each_string, listed_calls, read_messages, read_tools
from jaxrl_llm.data.formats.spellings import respelt
from jaxrl_llm.errors import UserError

WHERE = "the request"
_MOST_CHOICES, _MOST_STOPS, _LONGEST_STOP = 128, 16, 256
_MESSAGE_KEYS = ("role", "content", "name", "tool_call_id", "reasoning_content")
# The run decides how tokens are drawn. The others say nothing about the reply.
_IGNORED = {
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
# These are accepted only with the value that changes nothing.
_NEUTRAL = {"response_format": {"type": "text"}, "modalities": ["text"], "best_of": 1}
_NEUTRAL |= dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), True)


class ApiError(Exception):
    """An error that the client gets in OpenAI's format."""

    def __init__(self, message: str, code: str = "invalid_value", param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status, kind = status, "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": cleaned(message), "type": kind, "param": param, "code": code}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Query:
    """A checked request. A chat completion has `messages`, and a text completion has `prompts`."""

    n: int
    max_tokens: int  # 0 means the run's limit
    stop: tuple[str, ...]
    seed: int | None  # it only tells equal requests apart
    stream: bool
    streams_usage: bool
    token_ids: bool
    logprobs: bool
    prompts: list[str | list[int]] = dataclasses.field(default_factory=list)
    messages: Messages = dataclasses.field(default_factory=list)
    tools: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    most_calls: int | None = None  # the most tool calls that are read from a reply; None is no limit
    template_arguments: dict[str, Any] = dataclasses.field(default_factory=dict)


def read_query(body: bytes, is_chat: bool) -> Query:
    try:
        given = json.loads(text := body.decode())
        given = each_string(cleaned, given) if "\\ud" in text or "\\uD" in text else given
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON: {error}.", "invalid_json") from None
    if not isinstance(given, dict):
        raise ApiError("The body should be a JSON object.", "invalid_json")
    fields = _Fields(given)
    try:
        own = _of_chat(fields) if is_chat else _of_text(fields)
    except (UserError, RecursionError) as error:
        raise ApiError(str(error), param="messages") from None
    stop = fields.take("stop", str | list, [])
    stop = [x for x in ([stop] if isinstance(stop, str) else stop) if x != ""]
    if len(stop) > _MOST_STOPS or not all(isinstance(x, str) and len(x) <= _LONGEST_STOP for x in stop):
        raise _invalid("stop", f"up to {_MOST_STOPS} strings of up to {_LONGEST_STOP} characters", stop)
    limits = [fields.count(name) for name in ("max_completion_tokens", "max_tokens")]
    query = Query(
        n=fields.count("n") or 1,
        max_tokens=limits[0] or limits[1],
        stop=tuple(stop),
        seed=fields.take("seed", int, None),
        stream=fields.take("stream", bool, False),
        streams_usage=bool(fields.take("stream_options", dict, {}).get("include_usage")),
        token_ids=fields.take("return_token_ids", bool, False),
        **own,
    )
    if query.n * max(len(query.prompts), 1) > _MOST_CHOICES:
        raise ApiError(f"A request may have up to {_MOST_CHOICES} choices.", param="n")
    for name, value in fields.left.items():
        if name not in _IGNORED and (value not in (None, _NEUTRAL[name]) if name in _NEUTRAL else value):
            raise _unsupported(name, value)
    return query


class _Fields:
    def __init__(self, given: dict[str, Any]) -> None:
        self.left = given

    def take(self, name: str, kind: Any, default: Any) -> Any:
        if (value := self.left.pop(name, None)) is not None and not isinstance(value, kind):
            raise _invalid(name, f"of the type {getattr(kind, '__name__', kind)}", value)
        return default if value is None else value

    def count(self, name: str) -> int:
        if (value := self.left.pop(name, None)) is not None and not (type(value) is int and value > 0):
            raise _invalid(name, "a whole number above 0", value)
        return value or 0


def _of_chat(fields: _Fields) -> dict[str, Any]:
    if not (messages := fields.take("messages", list, [])):
        raise _invalid("messages", "a list of at least one message", messages)
    for message in (x for x in messages if isinstance(x, dict) and x.get("role") == "assistant"):
        message["content"] = message.get("content") or ""
        for call in listed_calls(WHERE, "messages", message):
            if isinstance(call, dict) and isinstance(call.get("function"), dict):
                call["function"].pop("parsed_arguments", None)  # which the openai client's helpers add
    messages = read_messages(WHERE, "messages", respelt(WHERE, "messages", messages))
    tools = fields.take("tools", list, [])
    for tool in tools:
        if not (isinstance(tool, dict) and isinstance(x := tool.get("function"), dict) and x.get("name")):
            raise _invalid("tools", "functions, each with a name", tool)
    if (choice := fields.take("tool_choice", str | dict, "auto")) not in ("auto", "none"):
        raise _unsupported("tool_choice", choice)
    most_calls = None if fields.take("parallel_tool_calls", bool, True) else 1
    effort = fields.take("reasoning_effort", str, "")
    arguments = fields.take("chat_template_kwargs", dict, {}) | ({"reasoning_effort": effort} if effort else {})
    return {
        "messages": list(map(_plain, messages)),
        "tools": read_tools(tools),
        "most_calls": most_calls if tools and choice == "auto" else 0,
        "template_arguments": arguments,
        "logprobs": fields.take("logprobs", bool, False),
    }


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """Drops the keys that clients add to a reply when they send it back."""
    kept: dict[str, Any] = {key: message[key] for key in _MESSAGE_KEYS if key in message}
    if message["role"] not in ROLES or not all(isinstance(value, str) for value in kept.values()):
        raise _invalid("messages", f"of the roles {', '.join(ROLES)}, with text in their fields", kept)
    listed = message.get("tool_calls", ())
    calls = [{"type": "function", "id": str(x.get("id", "")), "function": x["function"]} for x in listed]
    return kept | ({"tool_calls": calls} if calls else {})


def _of_text(fields: _Fields) -> dict[str, Any]:
    prompt = fields.take("prompt", str | list, "")
    prompts = prompt if isinstance(prompt, list) and prompt and type(prompt[0]) is not int else [prompt]
    if not all(x and (type(x) is str or (type(x) is list and {*map(type, x)} == {int})) for x in prompts):
        raise _invalid("prompt", "text or token ids, or a list of either, with none empty", prompt)
    if alternatives := fields.left.get("logprobs"):
        raise ApiError(f"logprobs={alternatives!r} asks for other tokens' too. Use 0.", "unsupported_value", "logprobs")
    return {"prompts": prompts, "logprobs": type(fields.left.pop("logprobs", None)) is int}


def _invalid(name: str, expected: str, value: Any) -> ApiError:
    return ApiError(f"`{name}` should be {expected}, not {reprlib.repr(value)}.", param=name)


def _unsupported(name: str, value: Any) -> ApiError:
    message = f"{reprlib.repr(name)} can't be {reprlib.repr(value)} here. Leave it out."
    return ApiError(message, "unsupported_parameter", cleaned(name[:100]))
