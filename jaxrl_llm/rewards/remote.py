"""Rewards over HTTP."""

import asyncio
import contextlib
import dataclasses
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
_LARGEST_REPLY = 2**24
_jitter = random.Random()  # not the global generator, which a user may have seeded


class Outage(RewardError, ConnectionError):
    """The server gave no usable answer, which is no fault of the reply that it was asked about."""


class Refused(RewardError):
    """The server won't take what this request holds, such as a reply that is too long for it."""


@dataclasses.dataclass
class Endpoint:
    """Servers that take turns, so that a second try goes to another."""

    urls: Sequence[str]
    key_name: str  # to blame
    headers: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    turn: int = 0

    def __post_init__(self) -> None:
        for url in self.urls:
            if not url.startswith(("http://", "https://")) or "@" in url.split("/")[2] or not url.split("/")[2]:
                raise UserError(
                    f"{self.key_name}: a server's address is http://host:port/path, with no password in it."
                )

    async def post(self, body: Mapping[str, Any], read: Callable[[Any], T]) -> T:
        """`read` raises ValueError, TypeError or LookupError for a reply that another try may better."""
        import aiohttp

        data, headers = json.dumps(body, default=str), {"Content-Type": "application/json", **self.headers}
        first, self.turn = self.turn, self.turn + 1
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_connect=30), trust_env=True) as session:
            for attempt in range(_TRIES):
                url = self.urls[(first + attempt) % len(self.urls)]
                wait = _FIRST_WAIT_SECONDS * 2**attempt * _jitter.uniform(1, 1.5)
                try:
                    async with session.post(url, data=data, headers=headers, allow_redirects=False) as response:
                        content = bytearray()
                        while len(content) < _LARGEST_REPLY and (chunk := await response.content.readany()):
                            content += chunk
                    if response.status == 200:
                        return read(json.loads(content))
                    problem = f"HTTP {response.status}: {bytes(content[:500])!r}"
                    if response.status < 500 and response.status not in (408, 409, 425, 429):
                        raise (Refused if response.status in (400, 413, 422) else Outage)(f"{url} answered {problem}")
                    wait = max(wait, min(_asked_wait(response.headers), _LONGEST_WAIT_SECONDS))
                except RewardError:
                    raise
                except (aiohttp.ClientError, OSError) as error:
                    problem = str(error) or type(error).__name__
                except (ValueError, TypeError, LookupError, RecursionError) as error:
                    problem = (
                        f"an unusable reply ({type(error).__name__}: {str(error)[:200]}): {bytes(content[:200])!r}"
                    )
                if attempt + 1 < _TRIES:
                    await asyncio.sleep(wait)
        raise Outage(f"{_TRIES} tries of {url} failed, the last with {problem}")


def _asked_wait(headers: Mapping[str, str]) -> float:
    """In seconds. Retry-After is a number or a date, and OpenAI's servers add a header in milliseconds."""
    for name, per_second in (("Retry-After-Ms", 1000), ("Retry-After", 1)):
        with contextlib.suppress(ValueError):
            return max(0.0, float(headers.get(name, "")) / per_second)
    with contextlib.suppress(ValueError, OverflowError):
        return email.utils.parsedate_to_datetime(headers.get("Retry-After", "")).timestamp() - time.time()
    return 0.0


class RewardServer:
    """OpenRLHF's protocol. A server that answers a group with one number is asked about each reply alone."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._endpoint, self._takes_groups = Endpoint(urls, "reward.functions"), True

    async def __call__(self, queries: list[str], prompts: list[str], **others: Any) -> dict[str, Any]:
        rows = list(zip(queries, prompts, others["labels"], strict=True))
        if self._takes_groups and len((reply := await self._ask(rows))["rewards"]) == len(rows):
            return reply
        replies = await asyncio.gather(*(self._ask([row]) for row in rows))
        self._takes_groups = False
        logs: list[Any] = [x["extra_logs"] if isinstance(x.get("extra_logs"), dict) else {} for x in replies]
        return {
            **{name: [_only(reply.get(name)) for reply in replies] for name in ("rewards", "scores")},
            "extra_logs": {name: [_only(log.get(name)) for log in logs] for name in logs[0]},
        }

    async def _ask(self, rows: Sequence[tuple[str, str, Any]]) -> dict[str, Any]:
        def read(reply: Any) -> dict[str, Any]:
            rewards = reply["rewards"] if isinstance(reply["rewards"], list) else [reply["rewards"]]
            if len(rewards) not in (1, len(rows)) or not all(math.isfinite(reward) for reward in rewards):
                raise ValueError(f"it should have {len(rows)} finite rewards")
            return reply | {"rewards": rewards}

        body = dict(zip(("query", "prompts", "labels"), zip(*rows, strict=True), strict=True))
        return await self._endpoint.post(body, read)


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
