"""Checks that a chat template leaves out no text of a conversation."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from jaxrl_llm.data.formats.conversation import Conversation, Message, Thought

_Visit = Callable[[str, str], str]  # from what a piece of text is, and the text, to what replaces it
_SWITCH = re.compile(r"/(no_?)?think\b")  # a switch for the template, which may act on it and remove it
_LONGEST_DATE = 30  # characters. A shorter message could be found in the date that a template writes
_NAMES = {"assistant": "an assistant's turn", "tool": "a tool's result", "system": "a system message"}


def first_missing(chat: Conversation, text: str, write: Callable[[Conversation], str]) -> str:
    """Describes the first piece of `chat` that is missing from `text`, which is `write(chat)`. Empty if none is.

    Finding a piece is not enough, since `41` may be in another too. So the chat is written again, with each marked.
    """
    pieces: list[tuple[str, str]] = []

    def mark(what: str, piece: str) -> str:
        if not (start := piece.lstrip()):
            return piece
        pieces.append((what, piece))
        return f"{piece[: len(piece) - len(start)]}zq{len(pieces)}qz{start}"

    marks = set(re.findall(r"zq(\d+)qz", write(_visited(chat, mark))))
    for number, (what, piece) in enumerate(pieces, start=1):
        if str(number) not in marks or not _is_in(piece, text):
            return what
    return next((what for what, word in _words(chat) if not _is_in(word, text)), "")


def is_plainly_in(chat: Conversation, text: str, template: str) -> bool:
    """A shortcut past `first_missing`, for messages that are plain text which nothing else could have written."""
    if chat.tools or chat.template_arguments or any(len(message) > 2 for message in chat.messages):
        return False
    pieces = [message["content"].strip() for message in chat.messages]
    sources = "".join([template, *pieces])
    return all(len(piece) > _LONGEST_DATE and piece in text and sources.count(piece) == 1 for piece in pieces)


def _visited(chat: Conversation, visit: _Visit) -> Conversation:
    def tool(given: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(function := given.get("function"), dict):
            return given
        texts = {key: function[key] for key in ("name", "description") if isinstance(function.get(key), str)}
        return given | {"function": function | {key: visit(f"a tool's {key}", x) for key, x in texts.items()}}

    messages = [_visited_message(x, visit, is_last=n == len(chat.messages)) for n, x in enumerate(chat.messages, 1)]
    return dataclasses.replace(chat, messages=messages, tools=list(map(tool, chat.tools)))


def _visited_message(given: Message, visit: _Visit, is_last: bool) -> Message:
    """Most models are not to see their earlier reasoning again. A template may cut it off by marks of its own, so of
    an earlier reply only the end has to be there.
    """
    message, what = dict(given), _NAMES.get(given["role"], f"a {given['role']}'s turn")
    is_reply, what = given["role"] == "assistant", what + " beside its tool calls" * ("tool_calls" in given)
    opening, reasoning, closing, text = (is_reply and Thought.of(given["content"])) or ("", "", "", given["content"])
    if is_reply and not is_last:
        start = len(text) - len(re.match(r"\W*\w*", text[::-1])[0])  # type: ignore[index]
        closing, text = closing + text[:start], text[start:]
    elif is_reply:
        reasoning = visit("a turn's reasoning", reasoning)
        if "reasoning_content" in given:
            message["reasoning_content"] = visit("a turn's reasoning", given["reasoning_content"])
    message["content"] = opening + reasoning + closing + visit(what, text)
    for key in ("functions", "function_calls"):  # OLMo's
        if isinstance(given.get(key), str):
            message[key] = visit(f"a turn's `{key}`", given[key])
    if "tool_calls" in given:
        message["tool_calls"] = [x | {"function": _visited_values(x["function"], visit)} for x in given["tool_calls"]]
    return message


def _visited_values(value: Any, visit: _Visit) -> Any:
    if isinstance(value, dict):
        return {key: _visited_values(item, visit) for key, item in value.items()}
    if isinstance(value, list):
        return [_visited_values(item, visit) for item in value]
    return visit("some of a turn's tool_calls", value) if isinstance(value, str) else value


def _words(chat: Conversation) -> Iterator[tuple[str, str]]:
    """The names and whole numbers in calls' arguments, which can't take a mark."""
    for message in chat.messages:
        for call in message.get("tool_calls", ()):
            for name, value in call["function"]["arguments"].items():
                yield "some of a turn's tool_calls", str(name)
                yield "some of a turn's tool_calls", str(value) * (type(value) is int)


def _is_in(piece: str, text: str) -> bool:
    """Templates trim and indent, and write some things as JSON or as Python does."""
    if piece.strip() in text:
        return True
    text, piece = "".join(text.split()), piece.strip()
    spellings = piece, *(x[1:-1] for x in (json.dumps(piece, ensure_ascii=False), json.dumps(piece), repr(piece)))
    return any(all("".join(x.split()) in text for x in _SWITCH.split(spelling)[::2]) for spelling in spellings)
