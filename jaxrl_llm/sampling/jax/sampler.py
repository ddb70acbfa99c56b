"""The built-in sampler, which runs on the trainer's own devices."""

import asyncio
import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from jaxrl_llm import interrupts
from jaxrl_llm.background import event_loop
from jaxrl_llm.envs import main_thread
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.kernel_check import checked_for_paging
from jaxrl_llm.models.model import Model, Params
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.mesh import without_context
from jaxrl_llm.sampling.jax.engine import Engine
from jaxrl_llm.sampling.jax.inbox import Asked, Inbox
from jaxrl_llm.sampling.jax.programs import Programs
from jaxrl_llm.sampling.jax.sizes import choose_sizes
from jaxrl_llm.sampling.sampler import Agent, Completion, DrawKey, Request, SamplingParams, finished, wait_for

T = TypeVar("T")
_CLOSE_SECONDS = 300  # how long cancelled agents get to close their environments


class JaxSampler:
    """The built-in sampler, which runs on the trainer's own devices and holds no memory there between steps.

    Args:
        model: A model from `load_model`. Only its structure is kept, since `Rollouts.next` passes the weights.
        cache_tokens: The most tokens in the KV cache, for each data shard. It holds at least one whole sequence.
        gather_weights: Whether FSDP shards are gathered once. False saves memory, and gathers them for each token.
    """

    is_stranded = runs_ahead = False

    def __init__(self, model: Model, *, cache_tokens: int = 65536, gather_weights: bool = True) -> None:
        # Decoding has many prompts and no long rows, so the context-parallel devices take prompts of their own.
        self._spec = model.spec.replace(mesh=without_context(model.spec.mesh))
        self._cache_tokens, self._gather_weights = cache_tokens, gather_weights
        self._params: Params = {}
        self._version = self._longest = 0
        self.counts: collections.Counter[str] = collections.Counter()  # of tokens computed, and of preemptions

    def open(self, longest: int) -> None:
        self._longest = longest

    def update_weights(self, model: Model, version: int) -> None:
        if (model.spec.arch, model.spec.lora) != (self._spec.arch, self._spec.lora):
            raise UserError("This JaxSampler was made for another model, or another adapter. Make one for each.")
        self._params, self._version = model.for_jit().params, version  # the trainer's own arrays: nothing is copied

    def run(self, agents: Sequence[Agent[T]], sampling: SamplingParams, concurrency: int = 0) -> Future[list[T]]:
        """Returns only when it is done, even with lag, since training can't use the same devices meanwhile."""
        loop, is_leader = event_loop("episodes"), hosts.is_leader()
        inbox = Inbox(agents, concurrency, loop, in_rounds=not sampling.is_turn)

        def take(is_busy: bool) -> Asked | None:
            """The new requests, on every host. Only the turns of episodes join a batch that is under way."""
            if is_busy and not sampling.is_turn:
                return []
            return wait_for(asyncio.run_coroutine_threadsafe(inbox.take(not is_busy), loop) if is_leader else Future())

        try:
            with self._engine(sampling, concurrency or len(agents)) as engine:
                while (asked := take(engine.is_busy)) is not None:
                    for number, request in asked:
                        if request:  # one that came from another host is a plain list
                            engine.add(number, Request(request[0], DrawKey(*request[1]), *request[2:]))
                        else:
                            engine.drop(number)
                    interrupts.check()
                    for number, completions in engine.step() if engine.is_busy else ():
                        if is_leader:
                            inbox.answer(number, completions)
        finally:
            main_thread.wait(asyncio.run_coroutine_threadsafe(inbox.close(), loop), _CLOSE_SECONDS)
        return finished(inbox.results()) if is_leader else Future()

    def generate(self, requests: Sequence[Request], sampling: SamplingParams) -> list[list[Completion]]:
        """Each request's completions, on every host."""
        groups: dict[int, list[Completion]] = {}
        with self._engine(sampling, len(requests)) as engine:
            for number, request in enumerate(requests):
                engine.add(number, request)
            while engine.is_busy:
                interrupts.check()
                groups.update(engine.step())
        return [groups[number] for number in range(len(requests))]

    def take_metrics(self) -> dict[str, float]:
        return {"sync/bytes": 0, "sync/seconds": 0.0}

    def close(self) -> None:
        self._params = {}

    @functools.cached_property
    def _programs(self) -> Programs:
        return Programs(checked_for_paging(self._spec), self._gather_weights)

    @contextlib.contextmanager
    def _engine(self, sampling: SamplingParams, requests: int) -> Iterator[Engine]:
        sizes = functools.partial(choose_sizes, self._spec, self._cache_tokens, sampling, requests, self._longest)
        weights = self._programs.prepare(self._params)
        with contextlib.closing(Engine(self._programs, weights, self._version, sampling, sizes)) as engine:
            yield engine
        self.counts += engine.counts
        if sampling.is_turn:  # an agent's prompts can't be foreseen, and the next step's will be as long
            self._longest = max(self._longest, engine.longest)
