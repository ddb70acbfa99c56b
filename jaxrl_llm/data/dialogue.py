"""Turns observations into the ids that go between two sampled replies, as the model's chat template has them.

Earlier turns are never rendered again: a template may rewrite them, and their text may have other ids.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxrl_llm.data.prompts import PromptEncoder
from jaxrl_llm.data.rows import Messages, Row
from jaxrl_llm.errors import UserError

_REPLY, _RESULT, _BREAK = "\ufdd0", "\ufdd1", "\ufdd2"  # noncharacters: Unicode keeps them for a program's own use
_BEFORE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
PROBE_CALL = {"name": "probe_tool", "arguments": {"text": "a"}}
_PROBE_SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}, "required": []}
_PROBE_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "?", "parameters": _PROBE_SCHEMA}}
_CALL_ID = "call00000"  # Mistral's templates want nine letters or digits
_CHARACTERS_PER_TOKEN = 64  # at most, so that a huge observation is cut before it is tokenised


class Dialogue:
    def __init__(self, encode: PromptEncoder, stop_ids: Sequence[int]) -> None:
        self.encode, self._stop_ids = encode, set(stop_ids)
        added = (token.content for token in encode.tokenizer.added_tokens_decoder.values())
        # After the first character of each, wherever one begins. Some tokenizers add runs of spaces, which are text.
        tokens = [f"(?={re.escape(text)})" for text in added if len(text) > 1 and text.strip()]
        self._token_starts = re.compile(f"(?:{'|'.join(tokens) or '(?!)'})(.)", re.DOTALL)

    def opened(self, row: Row, opening: str | Messages, limit: int) -> list[int] | None:
        """The ids of the prompt that ends with an environment's first words. None if they are over `limit`."""
        texts = [opening] if isinstance(opening, str) else [message["content"] for message in opening]
        if sum(map(len, texts)) > limit * _CHARACTERS_PER_TOKEN:
            return None
        first, *rest = self._rendered(row, with_opening(row, each_text(self._guarded, opening))).split(_BREAK)
        ids = self.encode.with_bos(self.encode.plain(row, first) + self._ids(row, rest))
        return ids if len(ids) <= limit else None

    def between(self, row: Row, observations: Messages, has_stopped: bool) -> list[int]:
        """From the end of a reply to the start of the next. A reply that was cut short gets the template's end."""
        messages = [_with_texts(self._guarded, message) for message in observations]
        if any(x["role"] == "tool" for x in messages) and not self._has_tool_role:
            runs = itertools.groupby(messages, lambda x: x["role"] == "tool")
            messages = [x for are_results, run in runs for x in ([_from_the_user(run)] if are_results else run)]
        # A malformed call has no name.
        messages = [{"name": "error", "tool_call_id": _CALL_ID} | x if x["role"] == "tool" else x for x in messages]
        _, found, text = self._rendered(row, _BEFORE + messages).rpartition(_REPLY)
        if not found:
            raise UserError(f"{row.where}: the model's chat template leaves out an assistant's earlier turn.")
        ids = self._ids(row, text.split(_BREAK))
        end = next((n for n, token in enumerate(ids) if token in self._stop_ids), None)
        ends_the_reply = end is not None and not self.encode.tokenizer.decode(ids[:end]).strip()
        return ids[end + 1 :] if has_stopped and end is not None and ends_the_reply else ids

    def clipped(self, row: Row, text: str, limit: int) -> str:
        """Keeps both ends, in `limit` tokens and a note."""
        kept = min(len(text), limit * _CHARACTERS_PER_TOKEN)

        def ends() -> tuple[str, str]:
            return text[: kept - kept // 2], text[len(text) - kept // 2 :]

        while (tokens := len(self._ids(row, self._guarded("".join(ends())).split(_BREAK)))) > limit:
            kept = kept * limit // tokens
        return cleaned(text if kept == len(text) else f"\n[{len(text) - kept} characters left out]\n".join(ends()))

    @functools.cached_property
    def shows_tools(self) -> bool:
        return PROBE_CALL["name"] in self._probe(_BEFORE[:1], [_PROBE_TOOL])  # type: ignore[operator]

    @functools.cached_property
    def written_call(self) -> str:
        """A reply that is PROBE_CALL, as the template writes it. Empty if it writes no calls."""
        call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "id": _CALL_ID}]}
        call["tool_calls"][0]["function"] = PROBE_CALL  # type: ignore[index]
        before, after = self._probe(_BEFORE[:1], for_reply=True), self._probe([_BEFORE[0], call])
        written = after.removeprefix(before) if after.startswith(before) else after.rpartition("?")[2]
        return written if str(PROBE_CALL["name"]) in written else ""

    @functools.cached_property
    def _has_tool_role(self) -> bool:
        result = {"role": "tool", "name": "probe_tool", "tool_call_id": _CALL_ID, "content": _RESULT}
        return self._probe([*_BEFORE, result, result], [_PROBE_TOOL]).count(_RESULT) == 2

    def _rendered(self, row: Row, messages: Messages) -> str:
        text = self.encode.render(row, messages, for_reply=True)
        if any(x["role"] == "system" and x["content"].strip() not in text for x in messages[1:]):
            raise UserError(f"{row.where}: the model's chat template leaves out an environment's system message.")
        return text

    def _probe(self, messages: Messages, tools: list[Any] | None = None, for_reply: bool = False) -> str:
        """Empty if the template refuses."""
        try:
            return self.encode.render(Row(0, "", "", {"tools": tools}), messages, for_reply)
        except UserError:
            return ""

    def _guarded(self, text: str) -> str:
        """With a break inside each string that the tokenizer would take for one of its added tokens."""
        return self._token_starts.sub(rf"\1{_BREAK}", cleaned(text))

    def _ids(self, row: Row, pieces: Sequence[str]) -> list[int]:
        return [token for piece in pieces for token in self.encode.following(row, "\n", piece)]


def as_chat(row: Row, system: str = "") -> Row:
    """With `system` at the end of its system message."""
    messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    if system and messages[0]["role"] == "system":
        messages = [messages[0] | {"content": f"{messages[0]['content']}\n\n{system}"}, *messages[1:]]
    elif system:
        messages = [{"role": "system", "content": system}, *messages]
    return dataclasses.replace(row, prompt=messages)


def with_opening(row: Row, opening: str | Messages) -> Messages:
    assert not isinstance(row.prompt, str)
    *earlier, last = row.prompt
    if not isinstance(opening, str):
        return [*earlier, *[last] * (last != {"role": "user", "content": ""}), *opening]
    if last["role"] != "user":
        return [*earlier, last, {"role": "user", "content": opening}]
    return [*earlier, last | {"content": "\n\n".join(filter(None, (last["content"], opening)))}]


def as_written(messages: Messages) -> Messages:
    """An episode's replies hold their calls as text, so a template would write each twice."""
    return [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]


def each_text(change: Callable[[str], str], value: str | Messages) -> str | Messages:
    return change(value) if isinstance(value, str) else [_with_texts(change, message) for message in value]


def _with_texts(change: Callable[[str], str], message: dict[str, Any]) -> dict[str, Any]:
    """A tool's name is the model's own text."""
    return message | {key: change(message[key]) for key in ("content", "name") if key in message}


def _from_the_user(results: Iterable[dict[str, Any]]) -> dict[str, Any]:
    texts = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in results)
    return {"role": "user", "content": "\n".join(texts)}


def cleaned(text: str) -> str:
    """Without what no tokenizer or file takes, or could pass for a mark."""
    return re.sub(f"[\ud800-\udfff{_REPLY}{_RESULT}{_BREAK}]", "\ufffd", text)
