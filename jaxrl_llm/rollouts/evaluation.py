"""Samples and scores held-out prompts."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from jaxrl_llm.data.chat.prompts import Rows
from jaxrl_llm.models.model import Model
from jaxrl_llm.rewards.scoring import Reward
from jaxrl_llm.rollouts.episodes import Episode
from jaxrl_llm.rollouts.harness import Harness
from jaxrl_llm.rollouts.jobs import Group, Jobs
from jaxrl_llm.rollouts.metrics import eval_metrics, has_verdict
from jaxrl_llm.rollouts.runner import EpisodeRunner
from jaxrl_llm.rollouts.watch import LengthWatch
from jaxrl_llm.sampling.sampler import SamplingParams

_EVALUATION_STREAM = 1
_COMPLETIONS_AT_ONCE = 2048


class Evaluated(dict[str, float]):
    """An evaluation's metrics, with the episodes that a `Run` saves when it logs them."""

    def __init__(self, metrics: Mapping[str, float], episodes: Sequence[Episode] = ()) -> None:
        super().__init__(metrics)
        self.episodes = episodes


class Evaluation(NamedTuple):
    """An evaluation that has begun."""

    metrics: Callable[[], Mapping[str, float]]  # waits for them
    overlaps: bool = False  # the next step may begin before it ends
    is_late: Callable[[], bool] = lambda: False


class Evaluator:
    """Evaluates a model on all of `rows`. `key` names the setting that gave `sampling` its length, for messages."""

    def __init__(
        self,
        jobs: Jobs,
        rows: Rows,
        sampling: SamplingParams,
        seed: int,
        rewards: Sequence[Reward],
        harness: Harness,
        key: str,
        pass_reward: float | None = None,
    ) -> None:
        dataset, limit = rows.dataset, rows.limits.of_prompts(sampling.max_new_tokens, key)
        harness = harness.limited(limit.tokens)
        sampling = dataclasses.replace(sampling, stop_ids=rows.encoder.stop_ids)
        parts = rows.prompts(limit, harness.prepare).parts()
        self.prompts = [prompt for part in parts.values() for prompt in part]
        self._sizes = {name: len(part) for name, part in parts.items()}
        self.dropped_rows, self.longest = len(dataset.ids) - len(self.prompts), max(len(x.ids) for x in self.prompts)
        self.sampled_tokens = max(rows.limits.max_prompt_tokens, self.longest) + sampling.max_new_tokens
        self._length_watch = LengthWatch(key, sampling.max_new_tokens, dataset)
        self._jobs, self._pass_reward = jobs, pass_reward
        self.prompts_at_once = max(1, _COMPLETIONS_AT_ONCE // sampling.samples)
        self.runner = EpisodeRunner(
            sampling, seed, _EVALUATION_STREAM, rows.encoder.tokenizer, rewards, dataset.columns, harness=harness
        )

    def __call__(self, model: Model, *, version: int) -> dict[str, float]:
        return cast(Evaluated, self.start(model, version=version).metrics())

    def start(self, model: Model, *, version: int) -> Evaluation:
        self._jobs.check_open()
        start = time.perf_counter()
        self._jobs.sampler.update_weights(model, int(version))
        job = self._jobs.start(self.runner, self.prompts)

        def metrics() -> dict[str, float]:
            episodes = [episode for group in self._jobs.result(job) for episode in group]
            own = {"eval/dropped_rows": self.dropped_rows, "time/eval": job.scored_at - start}
            return Evaluated(self.summary(episodes) | own, episodes)

        return Evaluation(metrics, is_late=lambda: self._jobs.is_running(job))

    def summary(self, episodes: Sequence[Episode]) -> dict[str, float]:
        self._length_watch.see(episodes)
        has_model = any(reward.uses_devices for reward in self.runner.rewards)  # whose score is never a verdict
        has_passes = self._pass_reward is not None or (not has_model and all(map(has_verdict, episodes)))
        return eval_metrics(episodes, self._sizes, has_passes, self._pass_reward)

    def groups(self, model: Model) -> Iterator[Group]:
        """Each prompt's episodes, in order, a part at a time. Servers sample the next part while one is scored."""
        self._jobs.sampler.update_weights(model, 0)
        size, done = self.prompts_at_once, 0
        starts = range(0, len(self.prompts), size)
        jobs = (self._jobs.start(self.runner, self.prompts[start : start + size]) for start in starts)
        job = next(jobs, None)
        while job:
            following = next(jobs, None) if self._jobs.sampler.runs_ahead else None
            for group in self._jobs.result(job):
                yield [dataclasses.replace(episode, group=done) for episode in group]
                done += 1
            job = following or next(jobs, None)
