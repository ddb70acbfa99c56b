"""Rewards over HTTP."""

import asyncio
import contextlib
import email.utils
import json
import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jaxrl_llm.errors import RewardError, UserError

T = TypeVar("T")
_TRIES = 5
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 120
_LARGEST_RESPONSE = 2**24
_jitter = random.Random()  # not the global generator, which a user may have seeded


class Outage(RewardError, ConnectionError):
    """The server gave no usable answer, which is no fault of the completion that it was asked about."""


class Refused(RewardError):
    """The server won't take what this request holds, such as a completion that is too long for it."""


class _Failed(Exception):
    """One try failed. With `is_broken`, the server did take the request, and failed on it."""

    def __init__(self, problem: str, is_broken: bool = False, wait: float = 0.0) -> None:
        super().__init__(problem)
        self.is_broken, self.wait = is_broken, wait


class Endpoint:
    """Servers that take turns, so that a second try goes to another. `key` is the setting that names them."""

    def __init__(self, urls: Sequence[str], key: str, headers: Mapping[str, str] | None = None) -> None:
        for url in urls:
            if not url.startswith(("http://", "https://")) or "@" in url.split("/")[2] or not url.split("/")[2]:
                raise UserError(f"{key}: a server's address is http://host:port/path, with no password in it.")
        self._urls, self._headers, self._turn = urls, {"Content-Type": "application/json", **(headers or {})}, 0
        self._answered: tuple[str, Callable[[Any], Any]] | None = None  # the last request that worked, and its `read`

    async def post(self, body: Mapping[str, Any], read: Callable[[Any], T]) -> T:
        """`read` raises ValueError, TypeError or LookupError for a response that is worth another try.

        A broken server answers 500 or nonsense, but so does one whose grader this request breaks. To tell which, a
        request that it did answer is sent again just before the last try.
        """
        data, has_broken = json.dumps(body, default=str), False
        first, self._turn = self._turn, self._turn + 1
        for attempt in range(_TRIES):
            url, is_last = self._urls[(first + attempt) % len(self._urls)], attempt + 1 == _TRIES
            is_healthy = is_last and has_broken and await self._is_healthy(url)
            try:
                result = await self._try(url, data, read)
            except _Failed as failed:
                if is_healthy and failed.is_broken:
                    raise RewardError(f"{url} answers other requests, but this one only with {failed}") from None
                problem, has_broken = str(failed), has_broken or failed.is_broken
                wait = max(_FIRST_WAIT_SECONDS * 2**attempt * _jitter.uniform(1, 1.5), failed.wait)
            else:
                self._answered = data, read
                return result
            if not is_last:
                await asyncio.sleep(wait)
        raise Outage(f"{_TRIES} tries of {url} failed, the last with {problem}")

    async def _is_healthy(self, url: str) -> bool:
        if self._answered:
            with contextlib.suppress(_Failed, RewardError):
                await self._try(url, *self._answered)
                return True
        return False

    async def _try(self, url: str, data: str, read: Callable[[Any], T]) -> T:
        import aiohttp

        content = bytearray()
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_connect=30), trust_env=True) as session,
                session.post(url, data=data, headers=self._headers, allow_redirects=False) as response,
            ):
                while len(content) < _LARGEST_RESPONSE and (chunk := await response.content.readany()):
                    content += chunk
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _Failed(str(error) or type(error).__name__) from None
        if response.status != 200:
            problem = f"HTTP {response.status}: {bytes(content[:500])!r}"
            if response.status < 500 and response.status not in (408, 409, 425, 429):
                raise (Refused if response.status in (400, 413, 422) else Outage)(f"{url} answered {problem}")
            raise _Failed(problem, response.status == 500, min(_asked_wait(response.headers), _LONGEST_WAIT_SECONDS))
        try:
            return read(json.loads(content))
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            problem = f"an unusable response ({type(error).__name__}: {str(error)[:200]}): {bytes(content[:200])!r}"
            raise _Failed(problem, is_broken=True) from None


def _asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks for. Retry-After is a number or a date, and OpenAI adds one in milliseconds."""
    for name, per_second in (("Retry-After-Ms", 1000), ("Retry-After", 1)):
        with contextlib.suppress(ValueError):
            return max(0.0, float(headers.get(name, "")) / per_second)
    with contextlib.suppress(ValueError, OverflowError):
        return email.utils.parsedate_to_datetime(headers.get("Retry-After", "")).timestamp() - time.time()
    return 0.0


class RewardServer:
    """OpenRLHF's protocol. A server that answers a group with one number is asked about each completion alone."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._endpoint, self._takes_groups = Endpoint(urls, "reward.functions"), True

    async def __call__(self, queries: list[str], prompts: list[str], labels: list[Any]) -> dict[str, Any]:
        rows = list(zip(queries, prompts, labels, strict=True))
        if self._takes_groups and len((response := await self._ask(rows))["rewards"]) == len(rows):
            return response
        responses = await asyncio.gather(*(self._ask([row]) for row in rows))
        self._takes_groups = False
        logs: list[Any] = [x["extra_logs"] if isinstance(x.get("extra_logs"), dict) else {} for x in responses]
        return {
            **{name: [_only(response.get(name)) for response in responses] for name in ("rewards", "scores")},
            "extra_logs": {name: [_only(log.get(name)) for log in logs] for name in logs[0]},
        }

    async def _ask(self, rows: Sequence[tuple[str, str, Any]]) -> dict[str, Any]:
        def read(response: Any) -> dict[str, Any]:
            rewards = response["rewards"] if isinstance(response["rewards"], list) else [response["rewards"]]
            if len(rewards) not in (1, len(rows)) or not all(math.isfinite(reward) for reward in rewards):
                raise ValueError(f"it should have {len(rows)} finite rewards")
            return response | {"rewards": rewards}

        body = dict(zip(("query", "prompts", "labels"), zip(*rows, strict=True), strict=True))
        return await self._endpoint.post(body, read)


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
