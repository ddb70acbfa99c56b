"""Scores a batch with all of its rewards at once. Results are placed by index, so none can reach another sample."""

import dataclasses
import functools
import itertools
import logging
import math
import queue
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from jaxrl_llm.background import Poll
from jaxrl_llm.errors import RewardError, UserError, is_outage
from jaxrl_llm.rewards.deadlines import Deadlines, Late, Skipped
from jaxrl_llm.rewards.forms import Form, Unit
from jaxrl_llm.rewards.runners import Runner
from jaxrl_llm.rewards.samples import Sample, Score, Scores
from jaxrl_llm.rewards.totals import with_stand_ins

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
    is_remote: bool = False  # a server or a judge, whose lateness is an outage
    longest: float = math.inf  # a shorter deadline of its own
    has_gold: Callable[[Sample], bool] | None = None  # whether a grader can read a row's answer
    has_warned: bool = False

    @property
    def uses_devices(self) -> bool:
        return getattr(self.function, "uses_devices", False) is True

    def deadlines(self) -> Deadlines:
        return Deadlines(self.seconds, self.longest, self.runner.at_once)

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
    """One batch's. A function of the batch that raises is called once more, and then for each group alone.

    It never gets part of a group, since it may compare the replies.
    """

    def __init__(self, rewards: Sequence[Reward], columns: Collection[str] = ()) -> None:
        self._rewards, self._columns = rewards, columns
        self._begun: set[tuple[str, int]] = set()
        self._deadlines = {reward.name: reward.deadlines() for reward in rewards}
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
        found = {x.name: with_stand_ins([self._scores[x.name][n] for n in samples], x.weight) for x in self._rewards}
        return [{name: scores[place] for name, scores in found.items()} for place in range(len(samples))]

    def _start(self, reward: Reward, samples: Samples) -> None:
        self._begun.update((reward.name, index) for index in samples)
        routed = reward.route(samples)
        self._scores[reward.name].update(dict.fromkeys(samples.keys() - routed.keys(), Score()))
        for part in _split(routed, reward.form.unit):
            self._call(reward, part, reward.form.unit)

    def _call(self, reward: Reward, samples: Samples, unit: Unit, is_retried: bool = False) -> None:
        def submit() -> None:
            deadlines = reward.deadlines() if unit == "batch" else self._deadlines[reward.name]
            future = reward.runner.submit(reward.form.arguments([*samples.values()], self._columns), deadlines)
            self._futures.append(future)
            take = functools.partial(self._take, reward, samples, unit, is_retried, future)
            if reward.runner.blocks:
                take()
            else:
                future.add_done_callback(lambda _: self._steps.put(take))

        if reward.runner.blocks:
            self._steps.put(submit)  # after the others are under way
        else:
            submit()

    def _take(self, reward: Reward, samples: Samples, unit: Unit, is_retried: bool, future: Future[Any]) -> None:
        if (error := future.exception()) is None:
            scores = reward.form.read(reward.name, future.result(), [*samples.values()])
            for index, score in zip(samples, scores, strict=True):
                self._scores[reward.name][index] = score._replace(is_retried=is_retried)
        elif isinstance(error, UserError) or not isinstance(error, Exception | Late):
            raise error
        elif unit == "batch" and not (is_retried or isinstance(error, Late)):
            _warn_once(reward, "for a batch, so it is called again", error)
            self._call(reward, samples, "batch", is_retried=True)
        elif len(groups := list(_split(samples, "group"))) > 1:
            _warn_once(reward, "for a batch, so it is called for each group alone", error)
            for group in groups:
                self._call(reward, group, "group", is_retried=True)
        else:
            self._fail(reward, samples, error)

    def _fail(self, reward: Reward, samples: Samples, error: BaseException) -> None:
        is_late, where = isinstance(error, Late), next(iter(samples.values())).where
        is_excused = reward.is_remote or isinstance(error, Skipped) if is_late else is_outage(error, of_completion=True)
        value = None if is_excused else 0.0
        self._scores[reward.name] |= dict.fromkeys(samples, Score(value, failure="timeout" if is_late else "error"))
        self._failures[reward.name] += len(samples)
        if self._failures[reward.name] <= reward.max_failures * self._size:
            _warn_once(reward, f"for a reply to {where}", error)
            return
        summary = (
            f"Reward {reward.name} failed for {self._failures[reward.name]} of a batch's {self._size} replies, more "
            f"than reward.max_failures={reward.max_failures:g} allows. The last was a reply to {where}"
        )
        if isinstance(error, Late | RewardError):
            raise RewardError(f"{summary}: {_describe(reward, error)}") from None
        error.add_note(f"{summary}.")
        raise error


def close_rewards(rewards: Sequence[Reward]) -> None:
    for reward in rewards:
        reward.runner.close()


def _split(samples: Samples, unit: Unit) -> Iterator[Samples]:
    key = {"batch": lambda n: 0, "group": lambda n: samples[n].group, "sample": lambda n: n}[unit]
    return ({index: samples[index] for index in indices} for _, indices in itertools.groupby(samples, key))


def _warn_once(reward: Reward, when: str, error: BaseException) -> None:
    if not reward.has_warned:
        reward.has_warned = True
        message = "Reward %s failed %s. Later failures are only counted, in reward/errors and reward/timeouts: %s"
        logging.getLogger(__name__).warning(message, reward.name, when, _describe(reward, error))


def _describe(reward: Reward, error: BaseException) -> str:
    if isinstance(error, Late):
        where = "".join(traceback.format_tb(error.__traceback__)[-2:-1]) if reward.runner.blocks else ""
        limit = (
            f"{reward.longest:g} s" if reward.longest < reward.seconds else f"reward.timeout_seconds={reward.seconds:g}"
        )
        if isinstance(error, Skipped):
            return f"it was not graded, since too many calls before it were late. A call has {limit}."
        return f"it was late. A call has {limit}, and less after others have been late.\n{where}".rstrip()
    return str(error) if isinstance(error, RewardError) else "".join(traceback.format_exception(error)).rstrip()
