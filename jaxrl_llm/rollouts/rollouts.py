"""The queue of groups between a sampler and the trainer: it lets sampling run ahead, and refills tied groups.

The loop's thread alone decides what is asked for and what is taken, so timing changes nothing about a run.
"""

import collections
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from jaxrl_llm.data.chat.prompts import Rows
from jaxrl_llm.data.limits import Longest
from jaxrl_llm.envs.interface import EnvConfig
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.model import Model
from jaxrl_llm.rewards.loading import Entries
from jaxrl_llm.rewards.scoring import Reward, close_rewards
from jaxrl_llm.rollouts.curriculum import Curriculum
from jaxrl_llm.rollouts.episodes import Episode, is_tied
from jaxrl_llm.rollouts.evaluation import Evaluator
from jaxrl_llm.rollouts.harness import Harness, MultiTurn, opened
from jaxrl_llm.rollouts.jobs import Group, Jobs, Pending
from jaxrl_llm.rollouts.loading import make_sampling, open_harness, open_rewards
from jaxrl_llm.rollouts.metrics import episode_metrics
from jaxrl_llm.rollouts.runner import EpisodeRunner
from jaxrl_llm.rollouts.verify import verify
from jaxrl_llm.rollouts.watch import LengthWatch, RewardWatch, TieWatch
from jaxrl_llm.sampling.sampler import Sampler, SamplingParams
from jaxrl_llm.sampling.vllm.sampler import VllmSampler

_TRAINING_STREAM = 0


class RolloutBatch(list[Group]):
    """A step's groups of episodes. Its metrics also count the tied groups that dynamic sampling `discarded`."""

    def __init__(
        self, groups: Sequence[Group], discarded: Sequence[Group], other_metrics: Callable[[], dict[str, float]]
    ) -> None:
        super().__init__(groups)
        self._discarded, self._other_metrics = discarded, other_metrics
        self.episodes = [episode for group in groups for episode in group]
        self.sequences = [sequence for episode in self.episodes for sequence in episode.sequences]
        self.tokens = sum(len(x.prompt_ids) + len(x.completion_ids) for x in self.sequences)

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        """Read them after the update, so that they cover the weight sync that ran during it."""
        return episode_metrics([x for group in (*self, *self._discarded) for x in group]) | self._other_metrics()


def reward_metrics(groups: Sequence[Sequence[Episode]]) -> dict[str, float]:
    """Summarises episodes, for `Run.log`.

    Args:
        groups: From `Rollouts.next`, or any groups of episodes.

    Returns:
        `reward/mean`, each reward's mean, the lengths, and any environments' figures. For a batch from `Rollouts.next`,
        also its lag and how long it took.
    """
    if isinstance(groups, RolloutBatch):
        return dict(groups.metrics)
    episodes = [dataclasses.replace(x, group=number) for number, group in enumerate(groups) for x in group]
    return episode_metrics(episodes) if episodes else {}


class Rollouts:
    """Samples groups of episodes from a stream of prompts, and scores them.

    Use it in a `with` block, which opens and closes the sampler and the rewards. Give it to `Run.restore` and
    `Run.save`, and a resume draws just what the run would have. On several hosts, each calls it alike.

    Args:
        sampler: A `JaxSampler` or a `VllmSampler`.
        prompts: From `load_prompts`.
        rewards: Functions in any of the usual forms, built-in names, `file.py:function` or servers' URLs; or a dict of
            them by data source. With an environment or an agent there need be none. None says that the episodes need
            no reward at all, as when a teacher scores them.
        batch_size: Prompts in each batch.
        group_size: Episodes for each prompt.
        max_new_tokens: The longest completion, or with environments all of an episode's completions and observations.
        temperature: Of sampling. The examples carry it, so training uses the same.
        top_k: Sample from only the k likeliest tokens; 0 is off.
        top_p: Sample from only the likeliest tokens that hold this much probability; 1 is off.
        min_p: Sample from only the tokens that are at least this share as likely as the likeliest; 0 is off.
        logits_processor: A pure JAX function of `(logits, previous_token, position)` that returns one position's new
            logits. The examples carry it, so training applies it too. It needs a `JaxSampler`.
        stop: A string or a list of them. A completion, or a turn, ends with the token that completes one.
        ignore_eos: The model's stop tokens don't end a completion.
        top_logprobs: For score centering: how many of its likeliest tokens the sampler reports with each that it draws.
        seed: With the row, the sample and the position, it decides each draw.
        max_lag: How many batches sampling runs ahead of training; 0 is on-policy.
        max_refills: Dynamic sampling: how many times a batch replaces groups whose rewards are all equal.
        curriculum: A row whose groups keep being tied is drawn as seldom as in one epoch of this many; 0 is off.
        reward_weights: One for each reward; 1 by default.
        env: An environment's class or name, or a list or dict of them.
        tools: Functions that the model may call.
        agent: A function of `(row, client)` that plays each episode through an OpenAI-compatible endpoint.
        env_config: The limits of episodes, from `jaxrl_llm.envs`.

    Raises:
        UserError: If an argument is out of range, a reward doesn't suit the rows, or too many rows would be dropped.
    """

    def __init__(
        self,
        sampler: Sampler,
        prompts: Rows,
        *,
        rewards: Entries | Sequence[Reward] | None = (),
        batch_size: int,
        group_size: int,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        logits_processor: Callable[..., Any] | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        top_logprobs: int = 0,
        seed: int = 0,
        max_lag: int = 0,
        max_refills: int = 0,
        curriculum: int = 0,
        reward_weights: Sequence[float] = (),
        env: Any = None,
        tools: Any = None,
        agent: Any = None,
        env_config: EnvConfig | None = None,
    ) -> None:
        if batch_size < 1 or min(seed, max_lag, max_refills, curriculum) < 0 or temperature <= 0:
            raise UserError("Rollouts needs batch_size and temperature above 0, and no negative seed or count.")
        sampling = make_sampling(
            prompts.encoder,
            samples=group_size,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            logits_processor=logits_processor,
            stop=stop,
            ignore_eos=ignore_eos,
            top_logprobs=top_logprobs,
        )
        if not 0 <= top_logprobs <= (vocab := prompts.encoder.vocab_size):
            raise UserError(f"loss.score_centering, or top_logprobs, should be from 0 to the vocabulary's {vocab}.")
        if top_logprobs and sampling.truncates and isinstance(sampler, VllmSampler):  # which reports one or the other
            raise UserError("loss.score_centering, or top_logprobs, takes no top-k, top-p or min-p with vLLM.")
        dataset, encoder, limit = prompts.dataset, prompts.encoder, prompts.limits.of_prompts(max_new_tokens)
        # `fit` passes the harness and the rewards already opened, since its config has more options for them.
        if not isinstance(harness := env, Harness):
            harness = open_harness(encoder, [dataset], env, tools, agent, config=env_config)
        harness = harness.limited(limit.tokens, batch_size * group_size)
        scorers: list[Any] = []
        if isinstance(rewards, list) and rewards and all(isinstance(x, Reward) for x in rewards):
            scorers = rewards
        elif rewards is not None or isinstance(harness, MultiTurn):
            scorers = open_rewards(rewards, [dataset], harness, reward_weights)
        if (max_refills or curriculum) and not scorers:
            raise UserError("rollout.max_refills and rollout.curriculum go by the rewards, and this run has none.")
        self.sampler, self.fingerprint, self._prompts = sampler, dataset.fingerprint, prompts
        self.runner = EpisodeRunner(
            sampling, seed, _TRAINING_STREAM, encoder.tokenizer, scorers, dataset.columns, True, harness
        )
        self._size, self._max_lag, self._max_refills = batch_size, max_lag, max_refills
        self._stream = prompts.prompts(limit, harness.prepare)
        self._curriculum = Curriculum(dataset, curriculum) if curriculum else None
        self._draw = functools.partial(self._stream.take, skips=self._curriculum.skips if self._curriculum else None)
        self._jobs = Jobs(sampler, in_background=bool(max_lag) and not any(x.uses_devices for x in scorers))
        self._cursor, self._dropped_rows, self._pending = 0, 0, tuple[Pending, ...]()
        self._is_started = self._has_warned = False
        self._length_watch = LengthWatch("rollout.max_new_tokens", max_new_tokens, dataset, is_meant=ignore_eos)
        self.reward_watch = None if rewards is None else RewardWatch()
        self._tie_watch = TieWatch()
        self.latest: RolloutBatch | None = None
        measured = self._stream.survey() + self._stream.take(0, batch_size)[0]
        self.longest = max((Longest(len(x.ids), x.row.where) for x in measured), key=lambda size: size.tokens)
        # The most tokens of a prompt and its completion, going by the limit if one is set, or else by these rows.
        self.sampled_tokens = max(prompts.limits.max_prompt_tokens, self.longest.tokens) + max_new_tokens

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.callback(close_rewards, self.runner.rewards)
            stack.enter_context(opened(self.sampler, self.runner.harness, self.sampled_tokens))
            self._jobs.open()
            stack.callback(self._jobs.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def next(self, model: Model, *, version: int) -> RolloutBatch:
        """The next batch. The queue is first filled to `max_lag + 1` batches, from these weights.

        Args:
            model: The policy as it is now.
            version: A number that goes up by one with each step, such as the step. Weights are sent to servers only
                when it changes, and a batch's lag is counted in it.

        Returns:
            A list of `batch_size` groups, each a list of `group_size` scored `Episode`s.
        """
        self.start(model, version=(version := int(version)))  # it may be a state's step, which is an array
        start, before, self.latest = time.perf_counter(), self._cursor, None
        self.sampler.update_weights(model, version)
        seconds = collections.defaultdict(float, {"time/data": 0.0, "time/rollout": time.perf_counter() - start})
        groups = [[dataclasses.replace(x, group=n) for x in group] for n, group in enumerate(self._take(seconds))]
        skipped = self._curriculum.pass_to(self._cursor) if self._curriculum else 0
        self._dropped_rows += self._cursor - before - len(groups) - skipped
        oldest = min(min(x.policy_versions) for group in groups[: self._size] for one in group for x in one.sequences)
        own = {"rollout/lag": version - oldest, "rollout/replaced_groups": len(groups) - self._size}
        own |= {"data/dropped_rows": self._dropped_rows}
        if self._curriculum:
            own |= {"curriculum/skipped_rows": skipped, "curriculum/tied_rows": self._curriculum.tied_rows}
        sampler = self.sampler  # a closure over self would make a reference cycle with the batch
        batch = RolloutBatch(groups[: self._size], groups[self._size :], lambda: seconds | own | sampler.take_metrics())
        new = self.runner.sampling.max_new_tokens  # an agent's sequence may have more after its prompt
        lengths = (Longest(len(x.prompt_ids) + max(len(x.loss_mask) - new, 0), x.row.where) for x in batch.sequences)
        self.latest, self.longest = batch, max([self.longest, *lengths], key=lambda size: size.tokens)
        self._length_watch.see(batch.episodes)
        self._tie_watch.see(groups, before)
        if self.reward_watch:
            self.reward_watch.see([episode for group in groups for episode in group], version)
        return batch

    def start(self, model: Model, *, version: int) -> None:
        """Checks, once, that any servers sample what the trainer computes. `next` calls it if you don't."""
        self._jobs.check_open()
        if not self._is_started:
            self._is_started = True
            verify(self.sampler, self.runner, self._stream.take(0, self._size)[0], model, version)

    def evaluator(
        self,
        prompts: Rows,
        *,
        samples: int = 1,
        temperature: float = 0.0,
        max_new_tokens: int = 0,
        pass_reward: float | None = None,
    ) -> Evaluator:
        """Evaluates on held-out prompts as in training, but without top-k, top-p and min-p.

        Args:
            prompts: From `load_prompts`. All of them are used, in order.
            samples: Completions for each.
            temperature: 0 is greedy.
            max_new_tokens: By default as in training.
            pass_reward: The least reward that passes, for `eval/pass@k`. By default, a verdict of right passes.

        Returns:
            `evaluate(model, version=...)`, which returns the `eval/` metrics, for `Run.log`. After an update, the
            version is the one that `next` will get for the same weights.
        """
        key = "eval.max_new_tokens" if max_new_tokens else "rollout.max_new_tokens"
        training, own = self.runner, self.runner.sampling
        longest = max_new_tokens or own.max_new_tokens
        sampling = SamplingParams(samples=samples, max_new_tokens=longest, temperature=temperature)
        sampling = dataclasses.replace(sampling, logits_processor=own.logits_processor, stop=own.stop)
        evaluator = Evaluator(
            self._jobs, prompts, sampling, training.seed, training.rewards, training.harness, key, pass_reward
        )
        self.sampled_tokens = max(self.sampled_tokens, evaluator.sampled_tokens)
        return evaluator

    @property
    def is_stranded(self) -> bool:
        """Whether it is waiting for servers that are all down, in which case a run should save."""
        return self._jobs.is_open and self.sampler.is_stranded

    def get_state(self) -> dict[str, Any]:
        """Its position in the data. `pending` is a function that gives the groups sampled ahead, for a checkpoint."""
        pending = functools.partial(self._jobs.record, self._pending)
        state = {"cursor": self._cursor, "dropped_rows": self._dropped_rows, "pending": pending}
        return state | ({"curriculum": self._curriculum.get_state()} if self._curriculum else {})

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._cursor, self._dropped_rows = state["cursor"], state["dropped_rows"]
        if self._curriculum and "curriculum" in state:
            self._curriculum.set_state(state["curriculum"])
        self._pending = self._jobs.restore(self.runner, self._draw, self._cursor, state.get("pending", []))

    def _take(self, seconds: dict[str, float]) -> list[Group]:
        """The batch, then any discarded groups. Groups leave the queue in order, so none waits over `max_lag` steps."""
        queue, cursor, jobs = collections.deque(self._pending), self._cursor, self._jobs

        def timed(name: str, work: Callable[..., Any], *arguments: Any) -> Any:
            start, result = time.perf_counter(), work(*arguments)
            seconds[name] += time.perf_counter() - start
            return result

        kept: list[Group] = []
        tied: list[Group] = []
        for _ in range(self._max_refills + 1):
            if not (wanted := self._size - len(kept)):
                break
            if (room := wanted + self._max_lag * self._size - len(queue)) > 0:
                prompts, _ = timed("time/data", self._draw, queue[-1].next_cursor if queue else cursor, room)
                job = timed("time/rollout", jobs.start, self.runner, prompts)
                queue += (Pending(job, number) for number in range(room))
            for _ in range(wanted):
                taken = queue.popleft()
                timed("time/rollout", taken.job.collect)
                group, cursor = timed("time/reward", jobs.result, taken.job)[taken.number], taken.next_cursor
                if self._curriculum:
                    self._curriculum.see(group)
                has_spread = is_tied(group) is False
                (tied if self._max_refills and not has_spread else kept).append(group)
        if len(kept) < self._size and not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning(
                "rollout.max_refills ran out, so tied groups fill this batch. Watch reward/tied_groups: "
                "the task may be too easy or too hard."
            )
        self._cursor, self._pending = cursor, tuple(queue)
        return kept + tied
