"""What a chat template supports, and how it writes it, found by rendering small chats."""

import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any, ClassVar

from jaxrl_llm.data.formats.conversation import Conversation, Message
from jaxrl_llm.envs.syntax.thoughts import END_THINK, THINK, Channel
from jaxrl_llm.errors import UserError

_SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "?", "parameters": _SCHEMA}}
_SYSTEM, _USER, _REPLY = ({"role": x, "content": f"probe_{x}"} for x in ("system", "user", "assistant"))


def call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates want nine letters or digits


def calling(arguments: dict[str, Any], name: str = "probe_tool") -> Message:
    call = {"type": "function", "id": call_id(0), "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@dataclasses.dataclass(frozen=True)
class Dialect:
    CALL: ClassVar[tuple[str, dict[str, str]]] = "probe_tool", {"text": "a"}

    typed_content: bool = False  # it takes content only as a list of parts
    text_arguments: bool = False  # it takes a call's arguments only as JSON text
    systems: int = 0  # how many system messages it shows, of two
    tools: bool = False  # it shows tools' schemas
    written_call: str = ""  # a reply that is CALL; empty if it writes no calls
    results: bool = False  # it has a role for tools' results
    lone_results: bool = False  # and shows them even with no call before
    reasoning: bool = False  # it shows `reasoning_content`
    opening: str = f"{THINK}\n"  # of a thought
    closing: str = f"\n{END_THINK}\n\n"
    channel: Channel | None = None  # on which the model thinks, if not between tags
    plain_chat: str = ""  # with the tokens that begin and end turns
    turn_ends: str = ""  # what ends a chat, after a user's words and after a reply's
    before_user: str = ""  # what comes between a reply and a user's words
    before_result: str = ""  # and between a finished call and its result

    def spelt(self, message: Message) -> Message:
        """The message with its content and arguments in the types that the template takes."""
        if self.typed_content:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self.text_arguments and "tool_calls" in message:
            message = message | {"tool_calls": list(map(with_text_arguments, message["tool_calls"]))}
        return message

    @classmethod
    def probe(cls, apply: Callable[[Conversation, bool, "Dialect"], str], channel: Channel | None) -> "Dialect":
        found = cls()

        def text(*messages: Message, tools: bool = False, for_reply: bool = False, **spelling: Any) -> str:
            try:
                chat = Conversation(list(messages), [_TOOL] * tools)
                return apply(chat, for_reply, dataclasses.replace(found, **spelling))
            except UserError:
                return ""

        def written_call(**spelling: bool) -> str:
            before, after = text(_USER, for_reply=True), text(_USER, calling(cls.CALL[1]), **spelling)
            written = after[len(before) :] if after.startswith(before) else after.rpartition(_USER["content"])[2]
            return written if cls.CALL[0] in written else ""

        found = cls(typed_content="probe_user" not in text(_USER) and "probe_user" in text(_USER, typed_content=True))
        if not written_call() and written_call(text_arguments=True):
            found = dataclasses.replace(found, text_arguments=True)
        result = {"role": "tool", "name": "probe_tool", "tool_call_id": call_id(0), "content": "probe_result"}
        lone_results = text(_USER, _REPLY, result, result, tools=True).count("probe_result") == 2
        called = written_call() and text(_USER, calling(cls.CALL[1]), result, tools=True)
        head, has_reasoning, rest = text(_USER, _REPLY | {"reasoning_content": "probe_why"}).partition("probe_why")
        if not has_reasoning:
            head = prompt if (prompt := text(_USER, for_reply=True)).rstrip().endswith(THINK) else cls.opening
        opening = tag[0] if (tag := re.search(r"[<\[][^<\[]*$", head)) else cls.opening
        closing = rest.partition("probe_assistant")[0] if has_reasoning else cls.closing
        answered, asked_again = text(_USER, _REPLY), text(_USER, _REPLY, _USER, for_reply=True)
        return dataclasses.replace(
            found,
            systems=max(text(*[_SYSTEM] * n, _USER).count("probe_system") for n in (1, 2)),
            tools="probe_tool" in text(_USER, tools=True),
            written_call=written_call(),
            results=lone_results or "probe_result" in called,
            lone_results=lone_results,
            reasoning=bool(has_reasoning or channel),  # Gemma 4's first templates show it only beside a call
            opening=channel.opening if channel else opening,
            closing=channel.closing if channel else closing,
            channel=channel,
            plain_chat=text(_SYSTEM, _USER) + asked_again + answered,
            turn_ends=text(_USER).partition("probe_user")[2] + answered.partition("probe_assistant")[2],
            before_user=asked_again.partition("probe_assistant")[2],
            before_result=called[len(text(_USER, calling(cls.CALL[1]), tools=True)) :],
        )


def with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
