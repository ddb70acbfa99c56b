"""Scores a batch with all of its rewards at once. Results are placed by index, so none can reach another sample."""

import dataclasses
import functools
import itertools
import logging
import math
import queue
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from jaxrl_llm.background import Poll
from jaxrl_llm.errors import RewardError, UserError
from jaxrl_llm.rewards.forms import Form
from jaxrl_llm.rewards.runners import Late, Runner
from jaxrl_llm.rewards.samples import Sample, Score, Scores

Samples = dict[int, Sample]  # by their place in the batch


@dataclasses.dataclass(eq=False)
class Reward:
    name: str
    function: Callable[..., Any]
    form: Form
    runner: Runner
    seconds: float  # for one call
    max_failures: float
    weight: float = 1.0
    data_sources: Collection[str] = ()  # the rows that it scores; none is all
    has_warned: bool = False

    @property
    def uses_devices(self) -> bool:
        return getattr(self.function, "uses_devices", False) is True

    def route(self, samples: Samples) -> Samples:
        """Where a row lists several sources and as many answers, each reward gets its own."""
        if not self.data_sources:
            return samples
        routed = {}
        for index, sample in samples.items():
            place = next((n for n, source in enumerate(sample.data_sources) if source in self.data_sources), None)
            if place is not None and isinstance(sources := sample.columns.get("data_source"), list):
                is_parallel = isinstance(sample.gold, list) and len(sample.gold) == len(sources)
                own = {"data_source": sources[place], "answer": sample.gold[place] if is_parallel else sample.gold}
                routed[index] = dataclasses.replace(sample, columns={**sample.columns, **own})
            elif place is not None:
                routed[index] = sample
        return routed

    def score_directly(self, samples: Samples, columns: Collection[str]) -> list[Score]:
        """With no deadline and no second try, as the devices need."""
        routed = self.route(samples)
        own = list(routed.values())
        scores = self.form.read(self.name, self.function(**self.form.arguments(own, columns)), own) if own else []
        found = dict(zip(routed, scores, strict=True))
        return [found.get(index, Score()) for index in samples]


class Scoring:
    """One batch's. A call that fails or is late is made again for each of its samples alone."""

    def __init__(self, rewards: Sequence[Reward], columns: Collection[str] = ()) -> None:
        self._rewards, self._columns = rewards, columns
        self._begun: set[tuple[str, int]] = set()
        self._retried: set[tuple[str, int]] = set()
        self._steps: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # for the thread that finishes
        self._futures: list[Future[Any]] = []
        self._scores: dict[str, dict[int, Score]] = {reward.name: {} for reward in rewards}
        self._failures = dict.fromkeys(self._scores, 0)

    def begin(self, group: Samples) -> None:
        """Starts what doesn't need the whole batch, while other groups are still being sampled. It never blocks."""
        for reward in self._rewards:
            if reward.form.unit != "batch":
                self._start(reward, group)

    def finish(self, samples: Samples, poll: Poll = lambda: None) -> list[Scores]:
        """Raises a reward's own error once it has failed on too many of them. `poll` may raise."""
        self._size = len(samples)
        try:
            for reward in self._rewards:
                self._start(reward, {n: x for n, x in samples.items() if (reward.name, n) not in self._begun})
            while any(len(scores) < len(samples) for scores in self._scores.values()):
                try:
                    step = self._steps.get(timeout=0.1)
                except queue.Empty:
                    step = poll
                step()
        finally:
            for future in self._futures:
                future.cancel()
        return [{name: scores[index] for name, scores in self._scores.items()} for index in samples]

    def _start(self, reward: Reward, samples: Samples) -> None:
        self._begun.update((reward.name, index) for index in samples)
        routed = reward.route(samples)
        self._scores[reward.name].update(dict.fromkeys(samples.keys() - routed.keys(), Score()))
        key = {"batch": lambda n: 0, "group": lambda n: routed[n].group, "sample": lambda n: n}[reward.form.unit]
        for _, indices in itertools.groupby(routed, key):
            self._call(reward, {index: routed[index] for index in indices})

    def _call(self, reward: Reward, samples: Samples) -> None:
        def submit() -> None:
            future = reward.runner.submit(reward.form.arguments([*samples.values()], self._columns), reward.seconds)
            self._futures.append(future)
            if reward.runner.blocks:
                self._take(reward, samples, future)
            else:
                future.add_done_callback(
                    lambda _: self._steps.put(functools.partial(self._take, reward, samples, future))
                )

        if reward.runner.blocks:
            self._steps.put(submit)  # after the others are under way
        else:
            submit()

    def _take(self, reward: Reward, samples: Samples, future: Future[Any]) -> None:
        if (error := future.exception()) is None:
            scores = reward.form.read(reward.name, future.result(), [*samples.values()])
            for index, score in zip(samples, scores, strict=True):
                self._scores[reward.name][index] = score._replace(is_retried=(reward.name, index) in self._retried)
        elif isinstance(error, UserError) or not isinstance(error, Exception | Late):
            raise error
        elif len(samples) > 1:
            _warn_once(reward, f"for {len(samples)} replies, so it is called for each alone", error)
            for index, sample in samples.items():
                self._retried.add((reward.name, index))
                self._call(reward, {index: sample})
        else:
            [(index, sample)] = samples.items()
            self._scores[reward.name][index] = Score(failure="timeout" if isinstance(error, Late) else "error")
            self._count(reward, sample, error)

    def _count(self, reward: Reward, sample: Sample, error: BaseException) -> None:
        self._failures[reward.name] += 1
        if self._failures[reward.name] <= reward.max_failures * self._size:
            _warn_once(reward, f"for a reply to {sample.where}", error)
            return
        summary = (
            f"Reward {reward.name} failed for {self._failures[reward.name]} of a batch's {self._size} replies, more "
            f"than reward.max_failures={reward.max_failures:g} allows. The last was a reply to {sample.where}"
        )
        if isinstance(error, Late | RewardError):
            raise RewardError(f"{summary}: {_describe(reward, error)}") from None
        error.add_note(f"{summary}.")
        raise error


def close_rewards(rewards: Sequence[Reward]) -> None:
    for reward in rewards:
        reward.runner.close()


def total(scores: Scores, rewards: Sequence[Reward]) -> float | None:
    """The weighted sum of the scores that apply. Weights are not renormalised. None if none does, or any failed."""
    terms = [reward.weight * value for reward in rewards if (value := scores[reward.name].value) is not None]
    applies = any(score.value is not None and not score.is_aside for score in scores.values())
    return math.fsum(terms) if applies and not any(score.failure for score in scores.values()) else None


def total_by_token(scores: Mapping[str, Score], rewards: Sequence[Reward]) -> list[float]:
    """The part of `total` that per-token rewards gave; empty if there are none."""
    rows = [[reward.weight * x for x in row] for reward in rewards if (row := scores[reward.name].by_token)]
    return [math.fsum(column) for column in zip(*rows, strict=True)]


def _warn_once(reward: Reward, when: str, error: BaseException) -> None:
    if not reward.has_warned:
        reward.has_warned = True
        message = "Reward %s failed %s. Later failures are only counted, in reward/errors and reward/timeouts: %s"
        logging.getLogger(__name__).warning(message, reward.name, when, _describe(reward, error))


def _describe(reward: Reward, error: BaseException) -> str:
    if isinstance(error, Late):
        where = "".join(traceback.format_tb(error.__traceback__)[-2:-1]) if reward.runner.blocks else ""
        return f"it took over {reward.seconds:g} s (reward.timeout_seconds).\n{where}".rstrip()
    return str(error) if isinstance(error, RewardError) else "".join(traceback.format_exception(error)).rstrip()
