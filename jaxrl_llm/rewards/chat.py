"""Asks an OpenAI-compatible endpoint for a JSON object."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxrl_llm.errors import RewardError
from jaxrl_llm.rewards.remote import Endpoint, Refused
from jaxrl_llm.rewards.samples import Messages

T = TypeVar("T")
# What some servers refuse. Reasoning models take no temperature, and old servers know the limit as max_tokens.
_OPTIONAL = ("temperature", "max_completion_tokens", "response_format")


class Chat:
    def __init__(self, urls: Sequence[str], model: str, max_tokens: int) -> None:
        key = os.environ.get("JUDGE_API_KEY", "")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        if key and any("api-version=" in url for url in urls):  # Azure
            headers["api-key"] = key
        self._endpoint = Endpoint(list(map(_completions_url, urls)), "judge.url", headers)
        self._model, self._max_tokens = model, max_tokens
        self._refused: frozenset[str] = frozenset()

    async def ask(self, messages: Messages, schema: dict[str, Any], read: Callable[[Any], T]) -> T:
        """A request that is refused is sent again without the field that the server names, or else the schema.

        If that helps, later requests leave the field out too.
        """
        refused = self._refused
        while True:
            try:
                body = self._body(messages, schema, refused)
                result = await self._endpoint.post(body, lambda reply: read(self._object_in(reply)))
            except Refused as error:
                sent = [name for name in _OPTIONAL if name not in refused]
                named = [name for name in sent if name in str(error)] or [x for x in sent if x == "response_format"]
                if not named:
                    raise
                refused |= {named[0]}
            else:
                self._refused |= refused
                return result

    def _body(self, messages: Messages, schema: dict[str, Any], refused: frozenset[str]) -> dict[str, Any]:
        body = {
            "model": self._model,
            "messages": messages,
            "temperature": 0,
            "max_tokens" if "max_completion_tokens" in refused else "max_completion_tokens": self._max_tokens,
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "verdict", "strict": True, "schema": schema},
            },
        }
        return {name: value for name, value in body.items() if name not in refused}

    def _object_in(self, reply: Any) -> Any:
        """One that was cut off is not read: the only object in it may be a quotation from the response."""
        choice = dict(reply["choices"][0])
        if choice.get("finish_reason") == "length":
            raise RewardError(f"the verdict was cut off. Raise judge.max_tokens, which is {self._max_tokens}.")
        if choice.get("finish_reason") == "content_filter" or dict(choice["message"]).get("refusal"):
            raise RewardError("the judge declined to grade it.")
        return _last_object(choice["message"]["content"])


def _completions_url(url: str) -> str:
    base, mark, query = url.strip().partition("?")
    base = base.rstrip("/").removesuffix("/chat/completions")
    return f"{base}{'/v1' * (base.count('/') == 2)}/chat/completions{mark}{query}"


def _last_object(text: str) -> Any:
    """The last, since a judge may first quote one from the response."""
    found, end, decode = None, 0, json.JSONDecoder(strict=False).raw_decode
    for brace in re.finditer(r'\{\s*"', text):
        if brace.start() >= end:
            with contextlib.suppress(ValueError):
                found, end = decode(text, brace.start())
    if found is None:
        raise ValueError("it holds no JSON object")
    return found
