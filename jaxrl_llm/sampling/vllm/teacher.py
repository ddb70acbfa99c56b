"""A teacher on vLLM servers, which score tokens that they didn't sample. They need no plugin."""

import asyncio
import functools
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import aiohttp

from jaxrl_llm.background import event_loop
from jaxrl_llm.errors import ServerError, UserError
from jaxrl_llm.parallel import hosts
from jaxrl_llm.sampling.sampler import finished, run_agents, wait_for
from jaxrl_llm.sampling.vllm.addresses import base_url
from jaxrl_llm.sampling.vllm.server import open_session

T = TypeVar("T")
_AT_ONCE, _IDS_COMPARED_AT_ONCE = 32, 4096  # requests for each server, and tokens in one


class TeacherServers:
    """Replicas of one model. A request that fails goes to the next, for up to `wait_seconds`."""

    def __init__(self, urls: Sequence[str], wait_seconds: float) -> None:
        self.urls, self._wait_seconds = [base_url(url.strip(), "teacher.name") for url in urls], wait_seconds

    def check(self, tokenizer: Any) -> str:
        """Checks that each server reads every id as `tokenizer` does, and returns the name of their model."""
        ids, size, names = sorted(tokenizer.get_vocab().values()), _IDS_COMPARED_AT_ONCE, set[str]()
        bodies = [{"tokens": ids[start : start + size]} for start in range(0, len(ids), size)]
        ours = [tokenizer.decode(body["tokens"]) for body in bodies]
        for url in self.urls:
            if self._ask([url], "/detokenize", bodies, lambda reply, _: reply["prompt"]) != ours:
                raise UserError(
                    f"teacher.name: {url} has another tokenizer than the policy, so an id would mean another token."
                )
            names.update(self._ask([url], "/v1/models", [None], lambda reply, _: reply["data"][0]["id"]))
        if len(names) > 1:
            raise UserError(f"teacher.name: {', '.join(self.urls)} serve different models: {', '.join(sorted(names))}.")
        return names.pop()

    def logprobs(self, sequences: Sequence[list[int]]) -> list[list[float]]:
        """Scores each token of a sequence but the first, at temperature 1."""
        bodies = [{"prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0} for ids in sequences]
        return self._ask(self.urls, "/v1/completions", bodies, _logprobs)

    def _ask(self, urls: Sequence[str], path: str, bodies: Sequence[Any], read: Callable[[Any, Any], T]) -> list[T]:
        """Sends each body, and returns `read(reply, body)` for each. Only the first host asks."""

        async def ask(session: aiohttp.ClientSession, number: int, body: Any) -> T:
            deadline = time.monotonic() + self._wait_seconds
            while True:
                url, number = urls[number % len(urls)], number + 1
                try:
                    async with asyncio.timeout(self._wait_seconds / len(urls)):
                        return await _request(session, url, path, body, read)
                except (aiohttp.ClientError, OSError, ServerError) as error:
                    if time.monotonic() > deadline:
                        raise ServerError(
                            f"The teacher at {url} failed for rollout.wait_seconds={self._wait_seconds:g}: "
                            f"{str(error) or 'no answer'}"
                        ) from error
                await asyncio.sleep(1 / len(urls))

        async def ask_all() -> list[T]:
            async with open_session(os.environ.get("TEACHER_API_KEY", "").strip(), {}) as session:
                asks = [functools.partial(ask, session, number, body) for number, body in enumerate(bodies)]
                return await run_agents(asks, _AT_ONCE * len(urls))

        loop = event_loop("teacher")
        future = asyncio.run_coroutine_threadsafe(ask_all(), loop) if hosts.is_leader() else finished(list[T]())
        try:
            return wait_for(future)
        finally:
            future.cancel()


async def _request(session: aiohttp.ClientSession, url: str, path: str, body: Any, read: Callable[[Any, Any], T]) -> T:
    async with session.request("POST" if body else "GET", url + path, json=body, allow_redirects=False) as response:
        status, content = response.status, await response.read()
    said = f"HTTP {status}, {content[:300].decode(errors='replace')!a}"
    if status >= 500 or status in (408, 429):
        raise ServerError(said)
    if status in (401, 403):
        raise UserError(f"teacher.name: {url} refused the API key. Set TEACHER_API_KEY to the server's.")
    if status != 200:
        raise UserError(f"teacher.name: {url} refused a request to {path}: {said}.")
    try:
        return read(json.loads(content), body)
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"teacher.name: {url} didn't answer {path} as vLLM does ({error!r}): {said}.") from None


def _logprobs(reply: Any, body: Any) -> list[float]:
    scored = zip(body["prompt"][1:], reply["choices"][0]["prompt_logprobs"][1:], strict=True)
    found = [float(each[str(token)]["logprob"]) for token, each in scored]
    if not all(-math.inf < x < 1e-3 for x in found):
        raise ValueError("these are not logprobs; see its --logprobs-mode")
    return found
