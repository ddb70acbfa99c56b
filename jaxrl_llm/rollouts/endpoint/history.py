"""Finds the ids that a request is sampled from. A request that continues an earlier one keeps that one's ids."""

import bisect
import collections
import hashlib
import itertools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxrl_llm.data.chat.dialogue import Dialogue
from jaxrl_llm.data.formats.conversation import Message, Messages
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.data.limits import Limit
from jaxrl_llm.errors import UserError
from jaxrl_llm.rollouts.endpoint.requests import WHERE, Query
from jaxrl_llm.rollouts.recorder import Context, Exchange


class ResolvedPrompt(NamedTuple):
    context: Context
    ids: list[int]  # of the whole context
    given: bytes | str | list[int]  # the digest of a chat, or the text or ids that the client sent


class History:
    """The requests that one episode has made so far, and their replies."""

    def __init__(self, dialogue: Dialogue, limit: Limit, template_arguments: Mapping[str, Any]) -> None:
        self._dialogue, self._encode, self._limit = dialogue, dialogue.encode, limit
        self._template_arguments = template_arguments
        # Each reply and what the client was shown of it, by the digest of the chat that it ends.
        self._replies: dict[bytes, list[tuple[Exchange, Message]]] = collections.defaultdict(list)
        self._texts: list[tuple[str, str, Exchange]] = []  # each prompt, and what the client was shown after it
        self._ids: list[Exchange] = []

    def resolve(self, query: Query) -> list[ResolvedPrompt]:
        """Raises SkipRow for a text that is far over the limit, and UserError for one that is refused."""
        found: list[tuple[Context, bytes | str | list[int]]]
        if query.messages:
            start = json.dumps([query.tools, query.template_arguments]).encode()
            _, *digests = itertools.accumulate(query.messages, _digest, initial=start)
            found = [(self._of_chat(query, digests), digests[-1])]
        else:
            found = [(self._of_text(x) if isinstance(x, str) else self._of_ids(x), x) for x in query.prompts]
        return [ResolvedPrompt(context, context.whole(), given) for context, given in found]

    def add(self, prompt: ResolvedPrompt, exchange: Exchange, shown: Message, is_first: bool) -> None:
        """Among replies with the same text, the latest request's first choice is the likeliest to be continued."""
        if isinstance(prompt.given, bytes):
            alike = self._replies[_digest(prompt.given, shown)]
            alike.insert(0 if is_first else len(alike), (exchange, shown))
            return
        self._ids.append(exchange)
        if isinstance(prompt.given, str):
            self._texts.append((prompt.given, shown["content"], exchange))

    def _of_chat(self, query: Query, digests: list[bytes]) -> Context:
        messages, arguments = query.messages, {**self._template_arguments, **query.template_arguments}
        row = Row(0, WHERE, messages, {"tools": query.tools}, template_arguments=arguments)
        for place, digest in reversed(list(enumerate(digests))):
            if parent := _closest(self._replies.get(digest, []), messages[place]):
                rest = _with_names(messages[place + 1 :], messages[place])
                stop = {parent.completion.ids[-1]} & {*self._encode.stop_ids}
                ids = self._dialogue.between(row, rest, stop, self._limit)
                return _after(parent, ids, rest, messages)._replace(tools=query.tools)
        text = self._encode.template.render(row.conversation(messages), for_reply=True)
        return Context(None, self._encode.with_bos(self._encode.plain(row, text, self._limit)), messages, query.tools)

    def _of_text(self, prompt: str) -> Context:
        row, decode = Row(0, WHERE, prompt, {}), self._encode.tokenizer.decode
        earlier = [x for x in self._texts if prompt.startswith(x[0]) and prompt.startswith(x[1], len(x[0]))]
        if not earlier:
            return Context(None, self._encode.with_bos(self._encode.plain(row, prompt, self._limit)), prompt)
        before, _, parent = max(reversed(earlier), key=lambda x: len(x[0]) + len(x[1]))
        # The client wasn't shown the last tokens, if they are a stop token or string, and may have put others there.
        ids, tail = parent.completion.ids, parent.context.whole()[-1:]

        def text(count: int) -> str:
            return decode(tail + ids[:count])[len(decode(tail)) :]

        def differs(count: int) -> bool:
            return not prompt.startswith(text(count), len(before))

        count = bisect.bisect_left(range(1, len(ids)), True, key=differs) if differs(len(ids)) else len(ids)
        end = len(before) + len(text(count))
        rest = self._encode.following(row, prompt[max(0, end - 16) : end], prompt[end:], self._limit)
        if count == len(ids):
            return _after(parent, rest, [{"role": "user", "content": prompt[end:]}], prompt)
        return Context(None, parent.context.whole() + ids[:count] + rest, prompt)

    def _of_ids(self, ids: list[int]) -> Context:
        self._limit.check(len(ids))
        if not (min(ids) >= 0 and max(ids) < self._encode.vocab_size):
            raise UserError(f"{WHERE}: its token ids should be from 0 to {self._encode.vocab_size - 1}.")
        decode = self._encode.tokenizer.decode
        for parent in reversed(self._ids):
            if ids[: len(start := parent.whole())] == start:
                rest = ids[len(start) :]
                return _after(parent, rest, [{"role": "user", "content": decode(rest)}], "" if rest else decode(ids))
        return Context(None, ids, decode(ids))


def _after(parent: Exchange, ids: list[int], text: Messages, whole: str | Messages) -> Context:
    """Without `ids` it begins a new sequence, or training would take two adjacent completions for one."""
    return Context(parent, ids, text) if ids else Context(None, parent.whole(), whole)


def _digest(before: bytes, message: Message) -> bytes:
    """Extends a chat's digest by a message. Only a reply's text and calls count, since every client keeps those."""
    if message["role"] == "assistant":
        calls = [call["function"] for call in message.get("tool_calls", ())]
        message = {"reply": message["content"].strip(), "calls": calls}
    return hashlib.blake2b(before + json.dumps(message, sort_keys=True).encode(), digest_size=16).digest()


def _closest(replies: list[tuple[Exchange, Message]], given: Message) -> Exchange | None:
    """Picks among replies with the same text. A client may leave out the reasoning, but may not change it."""
    reasoning = given.get("reasoning_content", "")
    fitting = [x for x in replies if reasoning in ("", x[1].get("reasoning_content", "").strip())]
    fitting.sort(key=lambda x: x[1].get("tool_calls") != given.get("tool_calls"))  # the calls' ids tell them apart
    return fitting[0][0] if fitting else None


def _with_names(messages: Messages, reply: Message) -> Messages:
    """Some templates name the tool beside its result, and OpenAI's messages have only the call's id."""
    names = {call["id"]: call["function"]["name"] for call in reply.get("tool_calls", ())}
    return [{"name": name} | x if (name := names.get(x.get("tool_call_id"))) else x for x in messages]
