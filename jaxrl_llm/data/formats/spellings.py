"""How other projects spell a message: its keys, its role and the parts of its content."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl_llm.data.formats.conversation import ROLES, Message, Thought, from_json, listed_calls, refuse

_ROLES = {
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_WRAPPED = re.compile(r"(?:^|(?<=</tool_response>))\s*<tool_response>\n?(.*?)\n?</tool_response>", re.DOTALL)
_LOOKS_LIKE_A_CHAT = re.compile(r"""\s*\[?\s*\{\s*(["'])(role|content|from|value)\1\s*:""")


def respelt(where: str, field: str, value: Any) -> Any:
    """Rewrites a chat, or a single message, in our spelling. Anything else stays as it is, to be refused later."""
    if isinstance(value, str) and _is_json_chat(value):
        value = from_json(where, field, value)
    if type(value) is int and field != "prompt":
        return str(value)
    if isinstance(value, np.ndarray):  # as pandas holds lists
        value = value.tolist()
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        value = [value]
    if not isinstance(value, list):
        return value
    messages: list[Any] = []
    for n, given in enumerate(value):
        for message in _messages(where, f"{field}[{n}]", given) if isinstance(given, dict) else [given]:
            if n and message is not given and _continues(messages[-1], given, message):
                calls = (x for turn in (messages[-1], message) for x in listed_calls(where, f"{field}[{n}]", turn))
                messages[-1] = messages[-1] | {"tool_calls": list(calls)}
            else:
                messages.append(message)
    return messages


def _continues(before: Any, given: Message, message: Message) -> bool:
    """A call that is written as a turn belongs to the assistant's turn before it, as its words or other calls do."""
    if _role(given.get("role") or given.get("from")) != "call" or message["content"] or not isinstance(before, dict):
        return False
    keys = {*before, *message} - {"content", "tool_calls", "reasoning_content"}
    return not message.get("reasoning_content") and all(before.get(key) == message.get(key) for key in keys)


def _role(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    plain = re.sub(r"[\s-]", "_", given.strip().lower())
    return _ROLES.get(plain, plain if plain in ROLES else given)


def _is_json_chat(text: str) -> bool:
    """A reply may well be JSON. So a list needs a speaker and words, and a single message a role that we know."""
    if not _LOOKS_LIKE_A_CHAT.match(text):
        return False
    if text.lstrip().startswith("["):
        keys = set(re.findall(r"""["'](\w+)["']\s*:""", text))
        has_both = keys & {"role", "from"} and keys & {"content", "value", "tool_calls", "function_call"}
        return bool(has_both) and text.rstrip().endswith("]")
    return bool(re.fullmatch(r'\s*\{\s*"(role|from)": ?"(assistant|gpt)", ?"(content|value)":.*\}\s*', text, re.DOTALL))


def _messages(where: str, field: str, given: Message) -> list[Message]:
    if len(given) == 2 and type(given.get("content")) is str and given.get("role") in ("user", "assistant", "system"):
        return [given]  # the usual case, which needs no copy
    message = dict(given)
    if message.get("role") is None and isinstance(message.get("from"), str):  # ShareGPT
        message |= {"role": message.pop("from"), "content": message.pop("value", None)}
    if "role" in message:
        message["role"] = _role(message["role"])
    if message.get("function_call") and not message.get("tool_calls"):  # OpenAI's older form
        message["tool_calls"] = message.pop("function_call")
    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")

    content, results = message.get("content"), []
    if message.get("role") == "call":
        has_prose = isinstance(content, str) and not content.lstrip().startswith(("{", "["))
        thought = Thought.of(str(content)) if has_prose else None
        calls = {"tool_calls": thought.answer if thought else content or message.get("tool_calls")}
        message |= {"role": "assistant", "content": "".join(thought[:3]) if thought else ""} | calls
    elif message.get("role") == "tool" and not isinstance(content, str | None) and not _are_text_parts(content):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)  # as a tool's result is in RL
    elif message.get("role") == "tool" and isinstance(content, str) and not _WRAPPED.sub("", content).strip():
        return [message | {"content": x} for x in _WRAPPED.findall(content)] or [message]  # a template adds the tags
    elif type(content) is int:
        message["content"] = str(content)
    elif isinstance(content, list):
        message["content"] = ""
        results = list(_add_parts(where, f"{field}.content", message, content))
    return results if results and not message["content"] else [*results, message]


def _are_text_parts(content: Any) -> bool:
    is_listed = isinstance(content, list) and bool(content)
    return is_listed and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def _add_parts(where: str, field: str, message: Message, parts: list[Any]) -> Iterator[Message]:
    """Adds typed parts to `message`, and yields any tool results, which Anthropic puts among a user's parts."""
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type") or "text"
        value = next((part[key] for key in (str(kind), "text", "value", "content") if part.get(key) is not None), None)
        if kind in ("text", "input_text", "output_text", "refusal") and isinstance(value, str):
            message["content"] += value
        elif kind in ("reasoning", "thinking") and isinstance(value, str):
            message["reasoning_content"] = (message.get("reasoning_content") or "") + value
        elif kind in ("tool_call", "tool_use"):
            call = from_json(where, field, value) if isinstance(value, str) else value
            call = call or {key: item for key, item in part.items() if item is not None}
            message["tool_calls"] = [*(message.get("tool_calls") or []), call]
        elif kind == "tool_result":
            result = {"role": "tool", "content": "" if value is None else value}
            yield from _messages(where, field, result | {"tool_call_id": part.get("tool_use_id")})
        else:
            raise refuse(where, field, "text, or parts that are all text, reasoning or tool calls", parts)
