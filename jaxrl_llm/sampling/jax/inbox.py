"""Passes requests from the agents' event loop to the thread that samples, and completions back."""

import asyncio
import functools
import itertools
from collections.abc import Sequence
from typing import Generic, TypeVar

from jaxrl_llm.sampling.sampler import Agent, Completion, Request, run_agents

T = TypeVar("T")
Asked = list[tuple[int, Request | None]]  # requests with their numbers. None cancels the request of that number


class Inbox(Generic[T]):
    """Runs the agents, and collects their requests. Its coroutines run on `loop`, as the agents do.

    With `in_rounds`, it waits for a request from every running agent, so that batches don't depend on timing.
    """

    def __init__(
        self, agents: Sequence[Agent[T]], concurrency: int, loop: asyncio.AbstractEventLoop, in_rounds: bool
    ) -> None:
        self._agents, self._loop, self._in_rounds = agents, loop, in_rounds
        self._concurrency, self._unfinished = concurrency or len(agents), len(agents)
        self._asked: dict[int, Request | None] = {}
        self._counts = [itertools.count(number << 32) for number in range(len(agents))]  # request numbers, by agent
        self._answers: dict[int, asyncio.Future[list[Completion]]] = {}
        self._changed = asyncio.Event()
        self._task: asyncio.Task[list[T]] | None = None

    async def take(self, wait: bool) -> Asked | None:
        """The new requests, or None once all the agents have ended. It raises an agent's error."""
        if not self._task:
            counted = [functools.partial(self._run, number) for number in range(len(self._agents))]
            self._task = asyncio.create_task(run_agents(counted, self._concurrency))
            self._task.add_done_callback(lambda _: self._changed.set())
        while not self._task.done():
            running = min(self._concurrency, self._unfinished)
            if not wait or len(self._asked) >= (max(1, running) if self._in_rounds else 1):
                return [(number, self._asked.pop(number)) for number in sorted(self._asked)]
            await self._changed.wait()
            self._changed.clear()
        self._task.result()
        return None

    def answer(self, number: int, completions: list[Completion]) -> None:
        """Any thread may call this."""

        def deliver() -> None:
            if (answer := self._answers.get(number)) and not answer.done():
                answer.set_result(completions)

        self._loop.call_soon_threadsafe(deliver)

    def results(self) -> list[T]:
        assert self._task
        return self._task.result()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    async def _run(self, number: int) -> T:
        result = await self._agents[number](functools.partial(self._generate, number))
        self._unfinished -= 1
        self._changed.set()
        return result

    async def _generate(self, agent: int, request: Request) -> list[Completion]:
        number = next(self._counts[agent])
        self._asked[number], self._answers[number] = request, self._loop.create_future()
        self._changed.set()
        try:
            return await self._answers[number]
        except asyncio.CancelledError:
            self._asked[number] = None
            self._changed.set()
            raise
        finally:
            del self._answers[number]
