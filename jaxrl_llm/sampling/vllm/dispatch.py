"""Assigns groups to the servers, and reassigns whatever a failed server left unfinished."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from jaxrl_llm.sampling.sampler import Agent, Completion, Request, SamplingParams, run_agents
from jaxrl_llm.sampling.vllm.checks import too_short
from jaxrl_llm.sampling.vllm.command import check_vllm_processor, check_vllm_temperature
from jaxrl_llm.sampling.vllm.completions import PartialCompletion, as_requests, extend
from jaxrl_llm.sampling.vllm.pool import ServerPool
from jaxrl_llm.sampling.vllm.replica import Replica
from jaxrl_llm.sampling.vllm.server import WrongWeights, cant_use

T = TypeVar("T")


class Dispatcher:
    def __init__(self, pool: ServerPool, router_replay: bool = False) -> None:
        self._pool, self._router_replay = pool, router_replay
        self._turn = asyncio.Lock()  # first come, first served; and only the first in line wakes to look for room

    async def run(
        self, agents: Sequence[Agent[T]], sampling: SamplingParams, concurrency: int = 0, prefer: Replica | None = None
    ) -> list[T]:
        """The agents sample from the newest weights. Unless updates are in flight, the servers keep those meanwhile."""
        check_vllm_temperature("temperature", sampling.temperature)
        check_vllm_processor(sampling.logits_processor)
        pool, version = self._pool, self._pool.versions.newest
        by_group: dict[int, Replica] = {}

        def choose(group: int) -> Replica:
            """A group's turns go to one server while it has room, since its prefix cache holds the earlier ones."""
            if prefer and prefer.is_up:
                return prefer
            if by_group.get(group) not in self._with_room():
                by_group[group] = min(self._with_room(), key=lambda replica: len(replica.completions))
            return by_group[group]

        async def generate(request: Request) -> list[Completion]:
            own = sampling.of(request)
            keys = (request.key._replace(sample=request.key.sample + number) for number in range(sampling.samples))
            group = [
                PartialCompletion(request._replace(key=key), own, [] if self._router_replay else None) for key in keys
            ]
            await self._finish(group, version, choose)
            return [completion.result() for completion in group]

        try:
            with pool.needed(), pool.versions.using(version):
                await pool.until(lambda: pool.in_flight or pool.versions.oldest == version)
                return await run_agents([functools.partial(agent, generate) for agent in agents], concurrency)
        finally:
            pool.notify()

    async def _finish(self, group: list[PartialCompletion], version: int, choose: Callable[[int], Replica]) -> None:
        """A group stays on one server, where its prompt is computed once."""
        pool, longest = self._pool, len(group[0].request.prompt_ids) + group[0].sampling.max_new_tokens
        while completions := [completion for completion in group if not completion.finish_reason]:
            async with self._turn:
                await pool.until(self._with_room)
                replica = choose(group[0].request.key.cursor)
                if longest > replica.info.max_model_len:  # a row or an opening that the start didn't measure
                    raise cant_use(replica.server.url, too_short(replica.info, longest))
                replica.completions.update(completions)
                tasks = [replica.spawn(self._request(replica, some, version)) for some in as_requests(completions)]
            lengths = [len(completion.ids) for completion in completions]
            try:
                await asyncio.wait(tasks)
            finally:  # if it is cancelled, the server stops sampling and has room again
                for task in tasks:
                    task.cancel()
                replica.completions.difference_update(completions)
                pool.notify()
            for completion, length in zip(completions, lengths, strict=True):
                if not completion.finish_reason and isinstance(replica.error, WrongWeights):
                    completion.cut_to(length)
                elif end := completion.sampling.stop_at(completion.ids, length):
                    completion.cut_to(end)  # a server misses a stop string that began before its request
                if completion.lacks_experts and replica.error:  # a server sends them only when a request ends
                    completion.cut_to(length)
            if any(x.ids and x.lacks_experts for x in completions):
                cause = "it doesn't report the experts, which router replay needs. Add --enable-return-routed-experts"
                raise cant_use(replica.server.url, cause)
            if any(x.sampling.truncates and len(x.kept) != len(x.ids) for x in completions):
                cause = "it doesn't report what top-k, top-p and min-p kept. Serve without speculative decoding"
                raise cant_use(replica.server.url, cause)

    def _with_room(self) -> list[Replica]:
        """Groups queue here rather than on a server, so that a faster one takes more of them."""
        return [replica for replica in self._pool.up() if len(replica.completions) < replica.info.max_replies]

    async def _request(self, replica: Replica, completions: list[PartialCompletion], version: int) -> None:
        pool = self._pool
        await pool.until(lambda: replica.version is not None and replica.version >= version)
        if not replica.requests:
            replica.last_progress = time.monotonic()
        replica.requests += 1
        stream = extend(replica.server, completions, pool.run, replica.version or 0, pool.in_flight)
        try:
            async with contextlib.aclosing(stream):  # type: ignore[type-var]
                async for completion in stream:
                    pool.heard_from(replica)
                    if completion.finish_reason:
                        replica.completions.discard(completion)
                        replica.has_finished_one = True
                        pool.notify()
        except asyncio.CancelledError:
            replica.requests -= not replica.ended.is_set()
            raise
        replica.requests -= 1  # a failed request stays counted, so that the pool sees that the replica had work
