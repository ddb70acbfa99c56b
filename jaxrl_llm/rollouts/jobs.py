"""Groups that are being sampled and scored, and how a checkpoint holds them."""

import collections
import dataclasses
import functools
import itertools
import numbers
import queue
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxrl_llm import interrupts
from jaxrl_llm.data.chat.prompts import Prompt
from jaxrl_llm.errors import UserError
from jaxrl_llm.parallel import hosts
from jaxrl_llm.rewards.interface import Scores
from jaxrl_llm.rewards.scoring import Scoring
from jaxrl_llm.rollouts.episodes import Episode, Trajectory
from jaxrl_llm.rollouts.runner import EpisodeRunner
from jaxrl_llm.sampling.sampler import Agent, Generate, Sampler, finished, wait_for

T = TypeVar("T")
Group = list[Episode]
Take = Callable[[int, int], tuple[list[Prompt], int]]  # `RowStream.take`


@dataclasses.dataclass(eq=False)
class Job:
    """Groups that are sampled together. As each ends it is decoded, and rewards that don't need the batch begin."""

    runner: EpisodeRunner
    prompts: Sequence[Prompt]
    sampled: Future[list[list[Trajectory]]]  # by agent
    scoring: Scoring | None = None  # holds the reward calls that began during sampling
    ended: dict[int, Group] = dataclasses.field(default_factory=dict)  # the groups decoded so far, on the leader
    scored: Future[list[Group]] = dataclasses.field(default_factory=Future)
    scored_at: float = 0.0
    is_collected: bool = False  # every host has the completions
    is_scored: bool = False  # every host has their rewards

    @classmethod
    def start(cls, sampler: Sampler, runner: EpisodeRunner, prompts: Sequence[Prompt]) -> "Job":
        scoring, size, agents = runner.scoring(), runner.sampling.samples, runner.agents(prompts)
        results: dict[int, dict[int, list[Trajectory]]] = collections.defaultdict(dict)  # by group, then by agent
        ended: dict[int, Group] = {}
        each, is_early = len(agents) // len(prompts), any(x.adapter.unit != "batch" for x in runner.rewards)

        async def run_and_score(number: int, agent: Agent[list[Trajectory]], generate: Generate) -> list[Trajectory]:
            group, place = divmod(number, each)
            results[group][place] = result = await agent(generate)
            if len(results[group]) == each:
                ended[group] = runner.episodes([prompts[group]], (results[group][n] for n in range(each)), first=group)
                if is_early:
                    scoring.begin(runner.reward_inputs(ended[group], first=group * size))
            return result

        agents = [functools.partial(run_and_score, number, agent) for number, agent in enumerate(agents)]
        sampling, concurrency = runner.harness.turn_sampling(runner.sampling), runner.harness.concurrency(len(agents))
        return cls(runner, prompts, sampler.run(agents, sampling, concurrency), scoring, ended)

    def collect(self) -> None:
        """Waits for the completions, and gives the leader's to the other hosts."""
        if not self.is_collected:
            results = wait_for(self.sampled)
            if not self.sampled.done():
                self.sampled.set_result([[Trajectory(*fields) for fields in result] for result in results])
            self.is_collected = True

    def score(self, known: Sequence[Any] | None = None) -> None:
        """Runs the rewards, unless the scores are `known` from the leader or from a checkpoint."""
        results = self.sampled.result()
        if len(self.ended) == len(self.prompts):
            episodes = [episode for number in range(len(self.prompts)) for episode in self.ended[number]]
        else:  # they are from the leader, or from a checkpoint
            episodes = self.runner.episodes(self.prompts, results)
        scoring, self.scoring = self.scoring or self.runner.scoring(), None
        self.runner.assign(episodes, known or self.runner.score(episodes, scoring))
        self.scored_at = time.perf_counter()
        self.scored.set_result(self.in_groups(episodes))

    def in_groups(self, items: list[T]) -> list[list[T]]:
        size = self.runner.sampling.samples
        return [items[start : start + size] for start in range(0, len(items), size)]


class Pending(NamedTuple):
    """A group that has been asked for, and not yet trained on."""

    job: Job
    number: int

    @property
    def next_cursor(self) -> int:
        return self.job.prompts[self.number].cursor + 1


class Jobs:
    """Starts jobs and gets their results. With `in_background`, a thread on the leader scores them one at a time.

    A reward model can't run in the background, since only the loop's thread may use the devices.
    """

    def __init__(self, sampler: Sampler, in_background: bool = False) -> None:
        self.sampler, self._in_background, self.is_open = sampler, in_background, False
        self._has_thread = in_background and hosts.is_leader()
        self._unscored: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def open(self) -> None:
        self.is_open = True
        if self._has_thread:  # a daemon, so that a reward that hangs can't keep the process alive
            threading.Thread(target=self._score_in_turn, name="jaxrl_llm-rewards", daemon=True).start()

    def check_open(self) -> None:
        if not self.is_open:
            raise UserError("Use Rollouts and its evaluators inside its with block, which opens its sampler.")

    def start(self, runner: EpisodeRunner, prompts: Sequence[Prompt]) -> Job:
        job = Job.start(self.sampler, runner, prompts)
        if self._has_thread:
            self._unscored.put(job)
        return job

    def result(self, job: Job) -> list[Group]:
        job.collect()
        if not job.is_scored:
            scores = wait_for(job.scored, _scores) if self._in_background else None
            if not job.scored.done():
                job.score(scores)
            job.is_scored = True
        return job.scored.result()

    def is_running(self, job: Job) -> bool:
        return not (job.scored if self._in_background else job.sampled).done()

    def record(self, pending: Sequence[Pending], wait: bool) -> tuple[list[dict[str, Any]], int]:
        """Returns `pending` as JSON, and the number of unfinished groups that it left out for a resume to redo."""
        records: list[dict[str, Any]] = []
        for job, groups in itertools.groupby(pending, lambda group: group.job):
            if wait:
                self.result(job)
            if not _succeeded(job.sampled):
                break
            first = next(groups).number
            scored = job.scored.result()[first:] if _succeeded(job.scored) else None
            records.append(
                {
                    "asked": _asked(job.runner, job.prompts[first:]),
                    "groups": job.in_groups([x._asdict() for result in job.sampled.result() for x in result])[first:],
                    "rewards": scored and [episode.rewards for group in scored for episode in group],
                    "scores": scored and _scores(scored),
                }
            )
        return records, len(pending) - sum(len(record["groups"]) for record in records)

    def restore(
        self, runner: EpisodeRunner, take: Take, cursor: int, records: Sequence[dict[str, Any]]
    ) -> tuple[Pending, ...]:
        pending: list[Pending] = []
        for record in records:
            prompts, cursor = take(cursor, len(record["groups"]))
            if record.get("asked") not in (None, _asked(runner, prompts)):
                break  # a user's loop may resume with other settings, and then samples these anew
            groups = [[Trajectory(**fields) for fields in group] for group in record["groups"]]
            if runner.sampling.truncates and not groups[0][0].kept:
                break  # format 1 didn't record what top-k or top-p kept
            job = Job(runner, prompts, finished(groups), is_collected=True)
            if record["rewards"]:
                bare = [{name: [value] for name, value in rewards.items()} for rewards in record["rewards"]]
                job.score(record.get("scores") or bare)
                job.is_scored = True
            elif self._has_thread:
                self._unscored.put(job)
            pending += (Pending(job, number) for number in range(len(prompts)))
        return tuple(pending)

    def close(self) -> None:
        self.is_open = False
        self._unscored.put(None)

    def _raise_if_closed(self) -> None:
        if not self.is_open:
            raise CancelledError

    def _score_in_turn(self) -> None:
        while (job := self._unscored.get()) and self.is_open:
            try:
                with interrupts.checked_by(self._raise_if_closed):
                    job.score()
            except BaseException as error:
                job.scored.set_exception(error)


def _asked(runner: EpisodeRunner, prompts: Sequence[Prompt]) -> int:
    """A checksum of the prompts and the sampling settings."""
    sampling = runner.sampling
    functions = {"logits_processor": bool(sampling.logits_processor), "stop": sampling.stop and sampling.stop.strings}
    settings = {field.name: getattr(sampling, field.name) for field in dataclasses.fields(sampling)} | functions
    settings = {name: float(x) if isinstance(x, numbers.Real) else x for name, x in settings.items()}  # so 1 is 1.0
    ids = np.concatenate([[runner.seed], *(prompt.ids for prompt in prompts)], dtype=np.float64)
    return zlib.crc32(ids.tobytes() + ascii(settings).encode())


def _scores(groups: Sequence[Group]) -> list[Scores]:
    return [episode.scores for group in groups for episode in group]


def _succeeded(future: Future[Any]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None
