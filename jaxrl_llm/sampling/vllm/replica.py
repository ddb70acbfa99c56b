"""A server that is in the pool, from its admission to its first failure. If it rejoins, it is a new replica."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from jaxrl_llm.errors import ServerError
from jaxrl_llm.sampling.vllm.completions import PartialCompletion
from jaxrl_llm.sampling.vllm.server import Server, ServerInfo


class Replica:
    def __init__(self, server: Server, info: ServerInfo) -> None:
        self.server, self.info = server, info
        self.admitted = self.last_progress = time.monotonic()
        self.version: int | None = None  # that it samples from; it gets work only once it has one
        self.completions: set[PartialCompletion] = set()  # assigned and unfinished
        self.requests = 0  # that are open
        self.is_loading = False  # its completions are paused meanwhile
        self.has_finished_one = False
        self.error: BaseException | None = None
        self.ended = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def is_up(self) -> bool:
        return self.version is not None and not self.ended.is_set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a task that ends with the replica. An error in any such task ends the replica."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    async def watch(self) -> None:
        """Raises when the server stalls. A token for any request is progress, since the others may be queueing."""
        seconds = self.server.stall_seconds
        while self.is_loading or not (self.requests and time.monotonic() - self.last_progress > seconds):
            await asyncio.sleep(min(seconds / 4, 1))
        raise ServerError(f"it sent no token for {seconds:g} s (rollout.stall_seconds)")

    async def stop(self) -> None:
        self.ended.set()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self.ended.is_set():
            self.error = error
            self.ended.set()
