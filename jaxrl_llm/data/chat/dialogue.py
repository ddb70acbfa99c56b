"""Turns observations into the ids that go between two sampled replies, as the model's chat template has them.

Earlier turns are never rendered again: a template may rewrite them, and their text may have other ids.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from jaxrl_llm.data.chat.dialect import calling
from jaxrl_llm.data.chat.prompts import PromptEncoder
from jaxrl_llm.data.chat.template import MARK
from jaxrl_llm.data.formats.conversation import Messages
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.data.limits import Limit
from jaxrl_llm.data.stream import SkipRow
from jaxrl_llm.envs.syntax.thoughts import HARMONY
from jaxrl_llm.errors import UserError

_CHARACTERS_PER_TOKEN = 64  # at most, so that a huge observation is cut before it is tokenised
_FORMS_KEPT = 256


class Dialogue:
    def __init__(self, encode: PromptEncoder) -> None:
        self.encode, self._template = encode, encode.template
        self._checked: set[int] = set()  # hashes of the forms of chat that the template is known to show whole

    def opened(self, row: Row, opening: str | Messages, limit: int) -> list[int] | None:
        """The ids of the prompt that ends with an environment's first words. None if they are over `limit`."""
        texts = [opening] if isinstance(opening, str) else [message["content"] for message in opening]
        if sum(map(len, texts)) > limit * _CHARACTERS_PER_TOKEN:
            return None
        text = self._rendered(row, lambda change: with_opening(row, each_text(change, opening)))
        ids = self.encode.with_bos(self.encode.plain(row, text))
        return ids if len(ids) <= limit else None

    def between(self, row: Row, observations: Messages, stop: Collection[int], limit: Limit | None = None) -> list[int]:
        """The ids from the end of a reply to the start of the next. The reply's `stop` token replaces the template's
        end of a turn. A reply that was cut short has none, so it gets the template's.
        """
        dialect, result = self._template.dialect, observations[0] if observations else {}
        needs_a_call = result.get("role") == "tool" and dialect.results and not dialect.lone_results
        reply = calling({"text": MARK}, result.get("name", "error")) if needs_a_call else {"content": MARK}
        before = [{"role": "user", "content": "?"}, {"role": "assistant"} | reply]

        def chat(change: Callable[[str], str]) -> Messages:
            """A reply that an agent wrote itself keeps the marks of its calls and thoughts."""
            return [*before, *(x if x["role"] == "assistant" else _with_texts(change, x) for x in observations)]

        ids = self.encode.following(row, "\n", self._rendered(row, chat).rpartition(MARK)[2], limit)
        end = next((n for n, token in enumerate(ids) if token in self.encode.stop_ids), None)
        decode = self.encode.tokenizer.decode
        if end is None or (decode(ids[:end]).strip() and not needs_a_call):
            # gpt-oss's template ends an earlier reply as it does a thought, and only the last with a stop token.
            return ids[1:] if stop and dialect.channel is HARMONY and decode(ids[:1]) == HARMONY.end else ids
        # GLM stops by naming who speaks next. If it named the wrong one, the right one is still needed.
        is_ended = ids[end] in stop or (stop and decode([ids[end]]) in dialect.turn_ends)
        return ids[end + 1 :] if is_ended else ids[end * needs_a_call :]

    def clipped(self, row: Row, text: str, limit: int) -> str:
        """Cuts the middle out of a text of over `limit` tokens, and puts a note in its place."""
        kept = min(len(text), limit * _CHARACTERS_PER_TOKEN)

        def ends() -> tuple[str, str]:
            return text[: kept - kept // 2], text[len(text) - kept // 2 :]

        while (tokens := len(self.encode.following(row, "\n", self._escaped("".join(ends()))))) > limit:
            kept = kept * limit // tokens
        return cleaned(text if kept == len(text) else f"\n[{len(text) - kept} characters left out]\n".join(ends()))

    def _rendered(self, row: Row, messages: Callable[[Callable[[str], str]], Messages]) -> str:
        """Checks the template with placeholder texts, so that nothing a model makes an environment say ends a run."""
        chat = row.conversation(messages(lambda _: "text"))
        form = hash(repr(([x | {"tool_call_id": ""} for x in chat.messages], chat.tools, chat.template_arguments)))
        if form not in self._checked:
            try:
                self._template.checked(chat, for_reply=True)
            except SkipRow as skip:
                raise UserError(f"{row.where}: in an episode, {skip}.") from None
            self._checked = {form} | (self._checked if len(self._checked) < _FORMS_KEPT else set())
        return self._template.render(row.conversation(messages(self._escaped)), for_reply=True)

    def _escaped(self, text: str) -> str:
        return self._template.escaped(cleaned(text))


def with_opening(row: Row, opening: str | Messages) -> Messages:
    assert not isinstance(row.prompt, str)
    *earlier, last = row.prompt
    if not isinstance(opening, str):
        chat = [*earlier, *[last] * (last != {"role": "user", "content": ""} or "role" not in opening[0])]
        for message in opening:
            if "role" in message:
                chat.append(message)
            else:  # it continues the one before
                chat[-1] = chat[-1] | {"content": chat[-1]["content"] + message["content"]}
        return chat
    if last["role"] != "user":
        return [*earlier, last, {"role": "user", "content": opening}]
    return [*earlier, last | {"content": "\n\n".join(filter(None, (last["content"], opening)))}]


def as_written(messages: Messages) -> Messages:
    """An episode's replies hold their calls as text, so a template would write each twice."""
    return [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]


def each_text(change: Callable[[str], str], value: str | Messages) -> str | Messages:
    return change(value) if isinstance(value, str) else [_with_texts(change, message) for message in value]


def _with_texts(change: Callable[[str], str], message: dict[str, Any]) -> dict[str, Any]:
    """Changes a tool's name too, since the model wrote it."""
    return message | {key: change(message[key]) for key in ("content", "name") if key in message}


def cleaned(text: str) -> str:
    """Replaces lone surrogates, which no tokenizer or file takes, and which could pass for a BREAK or a MARK."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)
