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
    """From a `reset`: the environment's server has no room now, and never has for more than `limit` episodes."""

    def __init__(self, message: str, limit: int) -> None:
        super().__init__(message)
        self.limit = limit


@dataclasses.dataclass(eq=False)
class Lease:
    """An instance, once it is made, with the thread that it may be bound to."""

    thread: Runner
    is_reusable: bool  # and so the thread is its own, and not its episode's
    instance: Any = None
    is_sound: bool = True  # none of its calls has failed or is under way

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
    """For any event loop. A wait for an instance is one for other episodes, which have their own deadlines."""

    def __init__(self) -> None:
        self.limit = math.inf  # its server's
        self._idle: list[Lease] = []
        self._lent: dict[Lease, bool] = {}  # and whether the pool has been open since
        self._returned: Future[None] = Future()
        self._lock = threading.Lock()

    async def take(self, new: Lease, limit: float) -> Lease:
        """An idle one, or else `new` once fewer than `limit` are lent."""
        while True:
            with self._lock:
                if self._idle or len(self._lent) < min(limit, self.limit):
                    self._lent[lease := self._idle.pop() if self._idle else new] = True
                    return lease
                returned = self._returned
            await asyncio.wait([asyncio.wrap_future(returned)])  # which, if cancelled, leaves it to the others

    def give_back(self, lease: Lease, to_keep: bool) -> bool:
        """False if it can't be kept, and is still lent."""
        with self._lock:
            if to_keep and not (lease.is_reusable and lease.is_sound and self._lent[lease]):
                return False
            del self._lent[lease]
            self._idle += [lease] * to_keep
            returned, self._returned = self._returned, Future()
        returned.set_result(None)
        return True

    def drain(self) -> list[Lease]:
        """The idle ones. Those that are lent won't be kept."""
        with self._lock:
            idle, self._idle, self._lent = self._idle, [], dict.fromkeys(self._lent, False)
        return idle
