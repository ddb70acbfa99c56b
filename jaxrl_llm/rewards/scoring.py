"""Scores a batch with all of its rewards at once. Results are placed by index, so none can reach another completion."""

import asyncio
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

from jaxrl_llm import interrupts
from jaxrl_llm.background import event_loop
from jaxrl_llm.errors import RewardError, UserError, is_outage
from jaxrl_llm.rewards.adapters import RewardAdapter, Unit
from jaxrl_llm.rewards.interface import RewardConfig, RewardInput, Score, Scores
from jaxrl_llm.rewards.totals import with_stand_ins
from jaxrl_llm.runners.threads import Jobs, MainThread, Outcome, Runner, Threads, is_main_thread

_SHORTEST_SECONDS = 0.2  # a busy machine can delay any call by about this much
_MARGIN = 4  # over the slowest call that ended in time
_HURRY_AFTER, _GIVE_UP_AFTER = 2, 3  # deadlines that late calls have cost the batch
_HURRIED_SHARE = 0.05  # of the deadline
_SKIPPED = Outcome.timeout(0)  # the call was never made, so its completion is not to blame

Inputs = dict[int, RewardInput]  # by their place in the batch


@dataclasses.dataclass(eq=False)
class Reward:
    name: str
    function: Callable[..., Any]
    adapter: RewardAdapter
    runner: Runner | None = None  # without one, it runs in the thread that waits for the scores
    seconds: float = RewardConfig.timeout_seconds  # for one call
    max_failures: float = 0.0
    weight: float = 1.0
    data_sources: Collection[str] = ()  # the rows that it scores; none is all
    is_remote: bool = False  # a server or a judge, whose lateness is an outage
    own_seconds: float = math.inf  # a deadline of its own, which holds if it is the shorter
    has_gold: Callable[[RewardInput], bool] | None = None  # whether a grader can read a row's answer
    is_fallback: bool = False  # it scores only the episodes whose agent returned no reward
    has_warned: bool = False

    @property
    def uses_devices(self) -> bool:
        return self.adapter.uses_devices

    def route(self, items: Inputs) -> Inputs:
        """Those that this reward scores. If a row lists several sources and as many answers, it gets its own."""
        if self.is_fallback:
            return {n: x for n, x in items.items() if "reward" not in (x.transcript or {})}
        if not self.data_sources:
            return items
        routed = {}
        for index, item in items.items():
            place = next((n for n, source in enumerate(item.data_sources) if source in self.data_sources), None)
            if place is not None and isinstance(sources := item.columns.get("data_source"), list):
                is_parallel = isinstance(item.gold, list) and len(item.gold) == len(sources)
                own = {"data_source": sources[place], "answer": item.gold[place] if is_parallel else item.gold}
                routed[index] = dataclasses.replace(item, columns={**item.columns, **own})
            elif place is not None:
                routed[index] = item
        return routed

    def score_directly(self, items: Inputs, columns: Collection[str]) -> list[Score]:
        """Calls it in this thread, with no deadline or second try, since every host must run the same device work."""
        routed = self.route(items)
        own = list(routed.values())
        scores = self.adapter.read(self.name, self.function(**self.adapter.arguments(own, columns)), own) if own else []
        found = dict(zip(routed, scores, strict=True))
        return [found.get(index, Score()) for index in items]


class _Deadlines:
    """Makes one batch's calls of a reward, so that late ones cost under `_GIVE_UP_AFTER + 1` deadlines in all.

    Before it gives up, it shortens the deadline, though never below a margin over the calls that did end.
    """

    def __init__(self, reward: Reward, runner: Runner) -> None:
        self._reward, self._runner, self._function = reward, runner, runner.pack(reward.function)
        self._lost = 0.0  # to late calls, in deadlines
        self._needed = 0.0  # seconds that are ample, going by the calls that ended

    async def call(self, arguments: dict[str, Any]) -> Outcome:
        full, runner = self._reward.seconds, self._runner
        async with runner.slots:
            if self._lost >= _GIVE_UP_AFTER * runner.size:
                return _SKIPPED
            seconds = min(full, self._reward.own_seconds)
            if self._needed and self._lost >= _HURRY_AFTER * runner.size:
                seconds = min(seconds, max(_HURRIED_SHARE * full, self._needed))
            outcome = await runner.run(self._function, arguments, seconds)
            if outcome.timed_out:
                self._lost += seconds / full
            elif not outcome.error:
                self._needed = max(self._needed, _MARGIN * outcome.seconds, _SHORTEST_SECONDS)
            return outcome


class Scoring:
    """Scores one batch. A function of the batch that raises is called once more, and then for each group alone.

    It never gets part of a group, since it may compare the completions.
    """

    def __init__(self, rewards: Sequence[Reward], columns: Collection[str] = ()) -> None:
        self._rewards, self._columns = rewards, columns
        self._begun: set[tuple[str, int]] = set()
        self._deadlines: dict[tuple[str, Unit], _Deadlines] = {}
        self._jobs = Jobs()  # which `finish` runs, in its caller's thread
        self._futures: list[Future[None]] = []
        self._scores: dict[str, dict[int, Score]] = {reward.name: {} for reward in rewards}
        self._failures = dict.fromkeys(self._scores, 0)

    def begin(self, group: Inputs) -> None:
        """Starts what doesn't need the whole batch, while other groups are still being sampled. It never blocks."""
        for reward in self._rewards:
            if reward.runner and reward.adapter.unit != "batch":
                self._start(reward, group)

    def finish(self, items: Inputs) -> list[Scores]:
        """Waits for every score. Raises a reward's own error once it has failed on too many completions."""
        self._size, self._in_process = len(items), MainThread(self._jobs) if is_main_thread() else Threads()
        try:
            for reward in self._rewards:
                self._start(reward, {n: x for n, x in items.items() if (reward.name, n) not in self._begun})
            while any(len(scores) < len(items) for scores in self._scores.values()):
                try:
                    job = self._jobs.get(timeout=0.1)
                except queue.Empty:
                    job = None
                (job or interrupts.check)()
        finally:
            for future in reversed(self._futures):  # the newest first, or a waiting call would start in a freed slot
                future.cancel()
            self._in_process.close()
        found = {x.name: with_stand_ins([self._scores[x.name][n] for n in items], x.weight) for x in self._rewards}
        return [{name: scores[place] for name, scores in found.items()} for place in range(len(items))]

    def _start(self, reward: Reward, items: Inputs) -> None:
        self._begun.update((reward.name, index) for index in items)
        routed = reward.route(items)
        self._scores[reward.name].update(dict.fromkeys(items.keys() - routed.keys(), Score()))
        for part in _split(routed, reward.adapter.unit):
            self._call(reward, part, reward.adapter.unit)

    def _call(self, reward: Reward, items: Inputs, unit: Unit, is_retried: bool = False) -> None:
        if (key := (reward.name, unit)) not in self._deadlines:
            self._deadlines[key] = _Deadlines(reward, reward.runner or self._in_process)
        arguments = reward.adapter.arguments([*items.values()], self._columns)

        async def call() -> None:
            try:
                outcome = await self._deadlines[key].call(arguments)
            except Exception as error:  # as when its arguments can't be sent to a worker
                outcome = Outcome(error=error)
            self._jobs.put(functools.partial(self._take, reward, items, unit, is_retried, outcome))

        self._futures.append(asyncio.run_coroutine_threadsafe(call(), event_loop("scoring")))

    def _take(self, reward: Reward, items: Inputs, unit: Unit, is_retried: bool, outcome: Outcome) -> None:
        if outcome.error is None:
            scores = reward.adapter.read(reward.name, outcome.value, [*items.values()])
            for index, score in zip(items, scores, strict=True):
                self._scores[reward.name][index] = score._replace(is_retried=is_retried)
        elif isinstance(outcome.error, UserError) or not isinstance(outcome.error, Exception):
            raise outcome.error
        elif unit == "batch" and not (is_retried or outcome.timed_out):
            _warn_once(reward, "for a batch, so it is called again", outcome)
            self._call(reward, items, "batch", is_retried=True)
        elif len(groups := list(_split(items, "group"))) > 1:
            _warn_once(reward, "for a batch, so it is called for each group alone", outcome)
            for group in groups:
                self._call(reward, group, "group", is_retried=True)
        else:
            self._fail(reward, items, outcome, outcome.error)

    def _fail(self, reward: Reward, items: Inputs, outcome: Outcome, error: Exception) -> None:
        if outcome.timed_out:
            score = Score(None if reward.is_remote or outcome is _SKIPPED else 0.0, failure="timeout")
        else:
            score = Score(None if is_outage(error, of_completion=True) else 0.0, failure="error")
        self._scores[reward.name] |= dict.fromkeys(items, score)
        self._failures[reward.name] += len(items)
        last = f"a completion of {next(iter(items.values())).where}"
        if self._failures[reward.name] <= reward.max_failures * self._size:
            _warn_once(reward, f"for {last}", outcome)
            return
        summary = (
            f"Reward {reward.name} failed for {self._failures[reward.name]} of a batch's {self._size} completions, "
            f"more than reward.max_failures={reward.max_failures:g} allows. The last was {last}"
        )
        if outcome.timed_out or isinstance(error, RewardError):
            raise RewardError(f"{summary}: {_describe(reward, outcome)}") from None
        error.add_note(f"{summary}.")
        raise error


def close_rewards(rewards: Sequence[Reward]) -> None:
    for reward in rewards:
        if reward.runner:
            reward.runner.close()


def _split(items: Inputs, unit: Unit) -> Iterator[Inputs]:
    key = {"batch": lambda n: 0, "group": lambda n: items[n].group, "completion": lambda n: n}[unit]
    return ({index: items[index] for index in indices} for _, indices in itertools.groupby(items, key))


def _warn_once(reward: Reward, when: str, outcome: Outcome) -> None:
    if not reward.has_warned:
        reward.has_warned = True
        message = "Reward %s failed %s. Later failures are only counted, in reward/errors and reward/timeouts: %s"
        logging.getLogger(__name__).warning(message, reward.name, when, _describe(reward, outcome))


def _describe(reward: Reward, outcome: Outcome) -> str:
    error = outcome.error
    is_own = reward.own_seconds < reward.seconds
    limit = f"{reward.own_seconds:g} s" if is_own else f"reward.timeout_seconds={reward.seconds:g}"
    if outcome is _SKIPPED:
        return f"it was not graded, since too many calls before it were late. A call has {limit}."
    if outcome.timed_out:
        return f"it was late. A call has {limit}, and less after others have been late.\n{error}".rstrip()
    return str(error) if isinstance(error, RewardError) else "".join(traceback.format_exception(error)).rstrip()
