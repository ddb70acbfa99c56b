"""What the loop asks of a sampler: token ids in, token ids out."""

import dataclasses
import hashlib
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Int

from jaxrl_llm import interrupts
from jaxrl_llm.background import together
from jaxrl_llm.envs import main_thread
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.distribution import LogitsProcessor
from jaxrl_llm.models.model import Model
from jaxrl_llm.parallel import hosts

T = TypeVar("T")


class StopRule(Protocol):
    """Finds where a stop string ends a completion. It has to be pure, hashable and cheap: see `rollouts/stops.py`."""

    @property
    def strings(self) -> tuple[str, ...]:
        """The stop strings, for a server that can stop by itself. The rule still decides where the completion ends."""

    def __call__(self, ids: list[int], checked: int) -> int:
        """As `SamplingParams.stop_at`."""

    def plus(self, strings: Sequence[str]) -> "StopRule": ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    samples: int
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    logits_processor: LogitsProcessor | None = None
    top_logprobs: int = 0
    stop_ids: tuple[int, ...] = ()
    stop: StopRule | None = None
    is_turn: bool = False  # the requests are turns of episodes, which arrive whenever a tool has ended

    def __post_init__(self) -> None:
        if min(self.samples, self.max_new_tokens) < 1:
            raise UserError(f"Can't sample {self.samples} completions of {self.max_new_tokens} tokens for a prompt.")
        if not (self.temperature >= 0 and self.top_k >= 0 and 0 < self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise UserError(
                f"Can't sample with temperature={self.temperature}, top_k={self.top_k}, top_p={self.top_p} and "
                f"min_p={self.min_p}. None may be negative, top_p is above 0, and top_p and min_p are at most 1. "
                "top_k=0, top_p=1 and min_p=0 are off."
            )

    @property
    def truncates(self) -> bool:
        """Whether a token is drawn from only the likeliest. Greedy decoding ignores those settings."""
        return self.temperature > 0 and bool(self.top_k or self.top_p < 1 or self.min_p)

    def of(self, request: "Request") -> "SamplingParams":
        """With the request's own limit and stop strings."""
        stop = self.stop.plus(request.stop) if self.stop and request.stop else self.stop
        return dataclasses.replace(self, max_new_tokens=request.max_tokens or self.max_new_tokens, stop=stop)

    def stop_at(self, ids: list[int], checked: int) -> int:
        """The length at which a stop id or string ends the completion, or 0 if none does.

        The first `checked` ids are already known to hold no stop.
        """
        new = ids[checked:]
        ends = [checked + new.index(token) + 1 for token in self.stop_ids if token in new]
        if self.stop and (end := self.stop(ids, checked)):
            ends.append(end)
        return min(ends, default=0)


class DrawKey(NamedTuple):
    """Together with a token's position, it seeds that token's draw. So batching changes no draw."""

    seed: int
    stream: int  # keeps evaluation apart from training
    cursor: int  # the row's position in the stream of data
    turn: int = 0
    sample: int = 0  # the index in its group of the request's first completion

    @property
    def group_seed(self) -> int:
        """A seed for whatever a group's episodes have in common, such as their task."""
        return int.from_bytes(hashlib.sha256(str([*map(int, self[:4])]).encode()).digest()[:4]) >> 1


class Request(NamedTuple):
    prompt_ids: Sequence[int]
    key: DrawKey
    max_tokens: int = 0  # this request's own limit; 0 takes `max_new_tokens`
    stop: Sequence[str] = ()  # stop strings, in addition to those of the SamplingParams


class Completion(NamedTuple):
    ids: list[int]  # with the stop token, if one was sampled
    logprobs: list[float]  # in the distribution that each was drawn from
    policy_versions: list[int]
    finish_reason: str  # "stop", or "length": at the cap with no stop token or string
    kept: Sequence[int] = ()  # if the sampling truncates: how many of the likeliest tokens each was drawn from
    # For router replay: the experts of the prompt and of all `ids` but the last. They are 0 in a dense layer.
    experts: Int[np.ndarray, "token layer active"] | None = None
    top: Sequence[list[float]] = ()  # for each token, the `top_logprobs` likeliest ids, followed by their logprobs


Generate = Callable[[Request], Awaitable[list[Completion]]]  # returns `samples` completions, and may be cancelled
Agent = Callable[[Generate], Coroutine[Any, Any, T]]  # it must not block its event loop


class Sampler(Protocol):
    """Only the training loop's thread calls a sampler.

    The trainer may overwrite a model's weights as soon as the calls for their version have returned.
    """

    runs_ahead: bool  # `run` returns at once, and the work goes on elsewhere

    def open(self, longest: int) -> None:
        """`longest` is the most tokens that a prompt and its completion are known to need."""

    def close(self) -> None: ...

    def update_weights(self, model: Model, version: int) -> None:
        """Later agents sample from `model`, the weights after `version` steps. Earlier ones keep theirs."""

    def run(self, agents: Sequence[Agent[T]], sampling: SamplingParams, concurrency: int = 0) -> Future[list[T]]:
        """Runs the agents on the leader host, `concurrency` at a time or else all at once, and gives their results.

        The leader's future always ends, if only in an error. The other hosts learn of that through `wait_for`.
        """

    @property
    def is_stranded(self) -> bool:
        """Whether it has work, and for now no server to do it."""

    def take_metrics(self) -> dict[str, float]:
        """The metrics of the weight syncs that have ended since the last call."""


async def run_agents(agents: Sequence[Callable[[], Awaitable[T]]], concurrency: int) -> list[T]:
    """Starts the agents in order, `concurrency` at a time. The first error cancels the rest."""
    waiting, results = enumerate(agents), {}

    async def run_in_turn() -> None:
        for number, agent in waiting:
            results[number] = await agent()

    await together(run_in_turn() for _ in agents[: concurrency or None])
    return [results[number] for number in range(len(agents))]


def finished(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


def wait_for(future: Future[T], share: Callable[[T], Any] = lambda result: result) -> Any:
    """Waits for the leader's future, and returns `share(result)` on every host."""
    while hosts.on_leader(lambda: not main_thread.wait(future, 0.1)):
        interrupts.check()
    return hosts.on_leader(lambda: share(future.result()))
