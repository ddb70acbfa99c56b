"""A queue of groups between the sampler and the trainer: what lets sampling run ahead, and refills tied groups.

The loop's thread alone decides what is asked for and what is taken, so timing changes nothing about a run.
"""

import collections
import dataclasses
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

from jaxrl_llm.background import Poll
from jaxrl_llm.data.prompts import Prompt, PromptStream
from jaxrl_llm.parallel import hosts
from jaxrl_llm.rewards.samples import Scores
from jaxrl_llm.rewards.scoring import Scoring
from jaxrl_llm.rollout.episodes import Collector, Episode
from jaxrl_llm.rollout.sampler import Completion, Sampler, finished, wait_for

Group = list[Episode]


@dataclasses.dataclass(eq=False)
class Job:
    """Groups that are sampled together. A batched reward gets them in one call, and any other each as it ends."""

    collector: Collector
    prompts: Sequence[Prompt]
    sampled: Future[list[list[Completion]]]
    scoring: Scoring | None = None  # that has begun
    scored: Future[list[Group]] = dataclasses.field(default_factory=Future)
    scored_at: float = 0.0
    is_collected: bool = False  # every host has the replies
    is_scored: bool = False  # and their rewards

    @classmethod
    def start(cls, sampler: Sampler, collector: Collector, prompts: Sequence[Prompt]) -> "Job":
        scoring, size = collector.scoring(), collector.sampling.samples

        def begin(number: int, group: list[Completion]) -> None:
            scoring.begin(collector.samples(collector.episodes([prompts[number]], [group]), number * size))

        on_group = begin if any(reward.form.unit != "batch" for reward in collector.rewards) else None
        if collector.rules:
            sampled = sampler.play(collector.game(prompts, on_group))
        else:
            sampled = sampler.submit(collector.requests(prompts), collector.sampling, on_group)
        return cls(collector, prompts, sampled, scoring)

    def collect(self, poll: Poll) -> None:
        if not self.is_collected:
            groups = wait_for(self.sampled, poll)
            if not self.sampled.done():
                self.sampled.set_result([[Completion(*fields) for fields in group] for group in groups])
            self.is_collected = True

    def score(self, known: Sequence[Any] | None = None, poll: Poll = lambda: None) -> None:
        episodes = self.collector.episodes(self.prompts, self.sampled.result())
        scoring, self.scoring = self.scoring or self.collector.scoring(), None
        self.collector.assign(episodes, known or self.collector.score(episodes, scoring, poll))
        self.scored_at, size = time.perf_counter(), self.collector.sampling.samples
        self.scored.set_result([episodes[start : start + size] for start in range(0, len(episodes), size)])


class Pending(NamedTuple):
    """A group that has been asked for, and not yet trained on."""

    job: Job
    number: int

    @property
    def next_cursor(self) -> int:
        return self.job.prompts[self.number].cursor + 1


@dataclasses.dataclass(frozen=True)
class Draw:
    episodes: list[Episode]  # a full batch, by group
    discarded: list[Episode]  # tied groups that were replaced, numbered on from the batch's
    cursor: int  # after the last row that either used
    pending: tuple[Pending, ...]
    seconds: dict[str, float]  # that the loop waited


class Pipeline:
    """With `max_lag` above 0, rewards run in a thread of their own, one call at a time.

    `poll` and `interrupt` may raise. The second is for where only the leader waits, so it may do nothing else.

    A reward model keeps them all on the loop's thread, which alone may use the devices. Other rewards run on the
    leader.
    """

    def __init__(
        self,
        sampler: Sampler,
        stream: PromptStream,
        collector: Collector,
        *,
        size: int,
        max_lag: int,
        max_refills: int,
        poll: Poll,
        interrupt: Poll,
    ) -> None:
        self._sampler, self._stream, self._collector, self._poll = sampler, stream, collector, poll
        self._interrupt = interrupt
        self._size, self._max_lag, self._max_refills = size, max_lag, max_refills
        self._unscored: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._is_closed = self._has_warned = False
        self._in_background = max_lag and not any(reward.uses_devices for reward in collector.rewards)
        self._has_thread = self._in_background and hosts.is_leader()
        if self._has_thread:  # a daemon, so that a reward that hangs can't keep the process alive
            threading.Thread(target=self._score_in_turn, name="jaxrl_llm-rewards", daemon=True).start()

    def draw(self, cursor: int, pending: Sequence[Pending]) -> Draw:
        """The next batch. The queue is first filled to `max_lag + 1` batches, from the sampler's newest weights.

        Groups leave in order and at least a batch a step, so none waits for more than `max_lag` steps.
        """
        line, seconds = collections.deque(pending), collections.defaultdict[str, float](float)

        def timed(name: str, work: Callable[..., Any], *arguments: Any) -> Any:
            start, result = time.perf_counter(), work(*arguments)
            seconds[name] += time.perf_counter() - start
            return result

        kept: list[Group] = []
        tied: list[Group] = []
        for _ in range(self._max_refills + 1):
            if not (wanted := self._size - len(kept)):
                break
            if (room := wanted + self._max_lag * self._size - len(line)) > 0:
                prompts, _ = timed("time/data", self._stream.take, line[-1].next_cursor if line else cursor, room)
                job = timed("time/rollout", self.start, self._collector, prompts)
                line += (Pending(job, number) for number in range(room))
            for _ in range(wanted):
                taken = line.popleft()
                timed("time/rollout", taken.job.collect, self._poll)
                group, cursor = timed("time/reward", self.result, taken.job)[taken.number], taken.next_cursor
                (tied if self._max_refills and _is_tied(group) else kept).append(group)
        if len(kept) < self._size and not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning(
                "rollout.max_refills ran out, so tied groups fill this batch. Watch reward/tied_groups: "
                "the task may be too easy or too hard."
            )
        episodes = [dataclasses.replace(e, group=number) for number, group in enumerate(kept + tied) for e in group]
        batch = self._size * self._collector.sampling.samples
        return Draw(episodes[:batch], episodes[batch:], cursor, tuple(line), {"time/data": 0.0} | seconds)

    def start(self, collector: Collector, prompts: Sequence[Prompt]) -> Job:
        job = Job.start(self._sampler, collector, prompts)
        if self._has_thread:
            self._unscored.put(job)
        return job

    def result(self, job: Job) -> list[Group]:
        job.collect(self._poll)
        if self._in_background and not job.is_scored:
            scores = wait_for(job.scored, self._poll, _scores)
            if not job.scored.done():
                job.score(scores)
        elif not job.is_scored:
            job.score(poll=self._interrupt)
        job.is_scored = True
        return job.scored.result()

    def is_running(self, job: Job) -> bool:
        return not (job.scored if self._in_background else job.sampled).done()

    def record(self, pending: Sequence[Pending], wait: bool) -> list[dict[str, Any]]:
        """`pending` as JSON. Without `wait` it ends before the first unsampled job, which a resume asks for again."""
        records = []
        for job, groups in itertools.groupby(pending, lambda group: group.job):
            if wait:
                self.result(job)
            if not _succeeded(job.sampled):
                break
            first = next(groups).number
            scored = job.scored.result()[first:] if _succeeded(job.scored) else None
            records.append(
                {
                    "groups": [
                        [completion._asdict() for completion in group] for group in job.sampled.result()[first:]
                    ],
                    "rewards": scored and [episode.rewards for group in scored for episode in group],
                    "scores": scored and _scores(scored),
                }
            )
        return records

    def restore(self, cursor: int, records: Sequence[dict[str, Any]]) -> tuple[Pending, ...]:
        pending: list[Pending] = []
        for record in records:
            prompts, cursor = self._stream.take(cursor, len(record["groups"]))
            groups = [[Completion(**completion) for completion in group] for group in record["groups"]]
            job = Job(self._collector, prompts, finished(groups), is_collected=True)
            if record["rewards"]:
                bare = [{name: [value] for name, value in rewards.items()} for rewards in record["rewards"]]
                job.score(record.get("scores") or bare)
                job.is_scored = True
            elif self._has_thread:
                self._unscored.put(job)
            pending += (Pending(job, number) for number in range(len(prompts)))
        return tuple(pending)

    def close(self) -> None:
        self._is_closed = True
        self._unscored.put(None)

    def _raise_if_closed(self) -> None:
        if self._is_closed:
            raise CancelledError

    def _score_in_turn(self) -> None:
        while (job := self._unscored.get()) and not self._is_closed:
            try:
                job.score(poll=self._raise_if_closed)
            except BaseException as error:
                job.scored.set_exception(error)


def _scores(groups: Sequence[Group]) -> list[Scores]:
    return [episode.scores for group in groups for episode in group]


def _is_tied(group: Group) -> bool:
    return len({episode.reward for episode in group} - {None}) < 2


def _succeeded(future: Future[Any]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None
