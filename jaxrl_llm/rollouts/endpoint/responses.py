"""Writes choices as OpenAI's API does, whole or as events."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import orjson

from jaxrl_llm.data.chat.dialect import with_text_arguments
from jaxrl_llm.data.formats.conversation import Message
from jaxrl_llm.rollouts.endpoint.requests import Query
from jaxrl_llm.sampling.sampler import Completion


class Choice(NamedTuple):
    prompt_ids: Sequence[int]
    completion: Completion
    message: Message  # as the client is to see it
    pieces: Sequence[bytes]  # each token's bytes, if logprobs are asked for


def whole(query: Query, choices: Sequence[Choice], model: str) -> bytes:
    head = _head(query, choices, model, "chat.completion")
    listed = [_choice(query, n, x, "message") | _ending(x) for n, x in enumerate(choices)]
    return orjson.dumps(head | {"choices": listed, "usage": _usage(query, choices)})


def events(query: Query, choices: Sequence[Choice], model: str) -> bytes:
    """Each choice is one event, and its ending another."""
    head = _head(query, choices, model, "chat.completion.chunk")
    nothing: dict[str, Any] = {"delta": {}} if query.messages else {"text": ""}

    def chunks() -> Iterator[dict[str, Any]]:
        for n, choice in enumerate(choices):
            yield {"choices": [_choice(query, n, choice, "delta") | {"finish_reason": None}]}
            yield {"choices": [{"index": n, "logprobs": None, **nothing, **_ending(choice)}]}
        if query.streams_usage:
            yield {"choices": [], "usage": _usage(query, choices)}

    return b"".join(b"data: %s\n\n" % x for x in (*(orjson.dumps(head | x) for x in chunks()), b"[DONE]"))


def _head(query: Query, choices: Sequence[Choice], model: str, of_chat: str) -> dict[str, Any]:
    kind, prefix = (of_chat, "chatcmpl") if query.messages else ("text_completion", "cmpl")
    head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}
    return head | ({"prompt_token_ids": choices[0].prompt_ids} if query.token_ids and query.messages else {})


def _choice(query: Query, index: int, choice: Choice, key: str) -> dict[str, Any]:
    own: dict[str, Any] = {"index": index, "logprobs": _logprobs(query, choice) if query.logprobs else None}
    own |= {"token_ids": choice.completion.ids} if query.token_ids else {}  # as vLLM has them
    if not query.messages:
        own |= {"prompt_token_ids": choice.prompt_ids} if query.token_ids else {}
        return own | {"text": choice.message["content"]}
    message = dict(choice.message)
    if calls := message.get("tool_calls"):
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            with_text_arguments(x) | ({"index": n} if key == "delta" else {}) for n, x in enumerate(calls)
        ]
    return own | {key: message}


def _ending(choice: Choice) -> dict[str, str]:
    reason = choice.completion.finish_reason
    return {"finish_reason": "tool_calls" if reason == "stop" and "tool_calls" in choice.message else reason}


def _logprobs(query: Query, choice: Choice) -> dict[str, Any]:
    tokens, logprobs = [x.decode(errors="replace") for x in choice.pieces], choice.completion.logprobs
    if not query.messages:
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": None, "text_offset": None}
    each = zip(tokens, logprobs, choice.pieces, strict=True)
    return {"content": [{"token": x, "logprob": p, "bytes": list(raw), "top_logprobs": []} for x, p, raw in each]}


def _usage(query: Query, choices: Sequence[Choice]) -> dict[str, int]:
    prompt, new = sum(len(x.prompt_ids) for x in choices[:: query.n]), sum(len(x.completion.ids) for x in choices)
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
