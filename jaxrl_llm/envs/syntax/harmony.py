"""gpt-oss's harmony format. A reply is several messages, each on a channel, and one with a recipient is a call."""

import re
from typing import NamedTuple

from jaxrl_llm.envs.syntax.calls import Calls, read_json

MARKS = tuple(f"<|{x}|>" for x in ("channel", "message", "start", "end", "call", "return", "constrain"))
_END = re.compile(r"<\|(?:end|call|return)\|>(?:\s*(?=<\|(?:start|channel)\|>)|\Z)")
_CHANNEL, _RECIPIENT = re.compile(r"<\|channel\|>\s*(\w*)"), re.compile(r"to=(?:functions\.)?([^\s<]*)")


class Message(NamedTuple):
    channel: str | None  # None if it has no header, as when the prompt wrote that
    tool: str | None
    text: str


def messages(reply: str) -> list[Message]:
    found = []
    for written in filter(None, _END.split(reply)):
        header, _, text = written.partition("<|message|>")
        if channel := _CHANNEL.search(header):
            recipient = _RECIPIENT.search(header)  # the template puts it before the channel, and the model after
            found.append(Message(channel[1], recipient[1] if recipient else None, text))
        else:
            found.append(Message(None, None, text if "<|start|>" in header else written))
    return found


def harmony(reply: str) -> Calls:
    return [read_json(x.text, x.tool)[0] for x in messages(reply) if x.tool is not None]
