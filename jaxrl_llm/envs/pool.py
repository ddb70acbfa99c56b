"""The instances of one environment that exist, and those of them that wait for another episode."""

import asyncio
import dataclasses
import logging
import math
import threading
from concurrent.futures import Future
from typing import Any

from jaxrl_llm.envs import main_thread
from jaxrl_llm.runners.threads import Runner


class Full(ConnectionError):
    """A `reset` raises this when the environment's server has no free session. It has `limit` sessions in all."""

    def __init__(self, message: str, limit: int) -> None:
        super().__init__(message)
        self.limit = limit


@dataclasses.dataclass(eq=False)
class Lease:
    """An instance, once it is made, with the thread that it may be bound to."""

    thread: Runner
    is_reusable: bool  # if so, the thread is its own and not its episode's
    instance: Any = None
    is_healthy: bool = True  # none of its calls has failed or is under way

    async def close(self, name: str, on_main_thread: bool, seconds: float) -> None:
        try:
            for method in filter(callable, (getattr(self.instance, x, None) for x in ("close", "shutdown"))):
                outcome = await (main_thread.runner if on_main_thread else self.thread).run(method, {}, seconds)
                if outcome.error:
                    cause = f"it took over {seconds:g} s" if outcome.timed_out else repr(outcome.error)
                    logging.getLogger(__name__).warning("The environment %s failed to close: %s", name, cause)
                    break
        finally:
            if self.is_reusable:
                self.thread.close()


class Pool:
    """Works from any event loop. A wait here needs no deadline, since the episodes that it waits for have theirs."""

    def __init__(self) -> None:
        self.limit = math.inf  # the sessions that its server allows
        self._idle: list[Lease] = []
        self._lent: dict[Lease, bool] = {}  # false if the pool was drained after it was lent
        self._returned: Future[None] = Future()
        self._lock = threading.Lock()

    async def take(self, new: Lease, limit: float) -> Lease:
        """Lends an idle instance, or else `new` once fewer than `limit` are lent."""
        while True:
            with self._lock:
                if self._idle or len(self._lent) < min(limit, self.limit):
                    self._lent[lease := self._idle.pop() if self._idle else new] = True
                    return lease
                returned = self._returned
            await asyncio.wait([asyncio.wrap_future(returned)])  # unlike `await`, a cancelled `wait` leaves it alone

    def keep(self, lease: Lease) -> bool:
        """Takes it back for a later episode, if it can be reused. If not, close it and then `drop` it."""
        with self._lock:
            if can_keep := lease.is_reusable and lease.is_healthy and self._lent[lease]:
                self._idle.append(lease)
                self._release(lease)
        return can_keep

    def drop(self, lease: Lease) -> None:
        with self._lock:
            self._release(lease)

    def drain(self) -> list[Lease]:
        """Removes and returns the idle instances. Those that are lent won't be kept."""
        with self._lock:
            idle, self._idle, self._lent = self._idle, [], dict.fromkeys(self._lent, False)
        return idle

    def _release(self, lease: Lease) -> None:
        del self._lent[lease]
        self._returned.set_result(None)
        self._returned = Future()
