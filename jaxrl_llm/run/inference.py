"""Evaluation and sampling outside a run, for `eval`, `generate` and `serve`. Every host makes the same calls."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from ml_collections import FrozenConfigDict

from jaxrl_llm.config.loading import flatten
from jaxrl_llm.data.sources.dataset import Dataset
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.hf import fingerprint
from jaxrl_llm.models.hf.pretrained import Pretrained
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.compilation import enable_compilation_cache
from jaxrl_llm.rewards.scoring import close_rewards
from jaxrl_llm.rollouts.evaluation import Evaluator
from jaxrl_llm.rollouts.harness import opened
from jaxrl_llm.rollouts.jobs import Group, Jobs
from jaxrl_llm.rollouts.loading import make_sampling
from jaxrl_llm.run import loop
from jaxrl_llm.run.checkpoints.fingerprint import START_WEIGHTS
from jaxrl_llm.run.model_source import ModelSource
from jaxrl_llm.run.parts.build import HeldOutExamples, Parts
from jaxrl_llm.run.parts.checks import check_same_tokens
from jaxrl_llm.run.parts.datasets import open_held_out
from jaxrl_llm.run.parts.episodes import sampling_options
from jaxrl_llm.run.parts.models import Models, read_only
from jaxrl_llm.run.recorded import EVAL_ROWS
from jaxrl_llm.safe_text import redact, redact_config
from jaxrl_llm.sampling.sampler import Sampler, SamplingParams
from jaxrl_llm.training.logprob_cache import LogprobCache


class EvalParts(Parts):
    """Reads only the held-out rows. Its policy is `model` as it is, even a checkpoint, or else the start model."""

    def __init__(self, config: FrozenConfigDict, model: str = "") -> None:
        super().__init__(config)
        self._model = model

    @cached_property
    def source(self) -> Pretrained:
        return self.policy.source if self._model else super().source

    @cached_property
    def policy(self) -> ModelSource:
        if not self._model:
            return super().policy
        keys = self.config.model
        found = self._open(self._model, "model.name", "policy", keys.adapter if self._model == keys.name else "")
        if self._writes_text:
            found.check_writes_text()
        elif not found.spec.arch.scorer:
            raise UserError(f"{self._model} is a language model, and method=reward_model evaluates a reward model.")
        return found

    @cached_property
    def held_out_rows(self) -> Dataset:
        return open_held_out(self.config, self.reader)

    @property
    def _writes_text(self) -> bool:
        return self.config.method != "reward_model"

    @property
    def _all_datasets(self) -> list[Dataset]:
        return [self.held_out_rows]

    def begin(self, fingerprints: Mapping[str, str]) -> None:
        """Checks that all hosts have the same config, rows and weights."""
        enable_compilation_cache()
        if hosts.count() > 1:
            own = {EVAL_ROWS: self.held_out_rows.fingerprint, "the weights of the model": self.policy.fingerprint()}
            hosts.agree({**redact_config(flatten(self.config)), **fingerprints, **own})


class SamplingParts(EvalParts):
    """Samples from `model.name` with the `eval` keys, whatever the config's method is. Rewards are optional."""

    is_online, _writes_text, _needs_reward = True, True, False

    def __init__(self, config: FrozenConfigDict) -> None:
        super().__init__(config, config.model.name)

    @cached_property
    def sampler(self) -> Sampler:
        return self._make_sampler(folder=None)

    def sampling(self, max_new_tokens: int) -> SamplingParams:
        options = {name: self.config.eval[name] for name in ("samples", "temperature")} | sampling_options(self.config)
        return make_sampling(self.encoder, max_new_tokens=max_new_tokens, **options)

    @cached_property
    def held_out(self) -> Evaluator:
        config, rows = self.config, self.rows(self.held_out_rows)
        key = "eval.max_new_tokens" if config.eval.max_new_tokens else "rollout.max_new_tokens"
        jobs, sampling = Jobs(self.sampler), self.sampling(config[key])
        return Evaluator(jobs, rows, sampling, config.seed, self.rewards, self.harness, key, self._pass_reward)

    def groups(self) -> Iterator[Group]:
        """Each held-out prompt's scored completions, in the data's order."""
        evaluator, total = self.held_out, len(self.held_out.prompts)
        self.begin({})
        with opened(self.sampler, self.harness, evaluator.sampled_tokens), contextlib.ExitStack() as stack:
            stack.callback(close_rewards, self.rewards)
            for done, group in enumerate(evaluator.groups(self.policy.load()), start=1):
                yield group
                if hosts.is_leader() and (done == total or not done % evaluator.prompts_at_once):
                    print(f"{done} of {total} prompts; {evaluator.dropped_rows} rows dropped", file=sys.stderr)


def held_out_loss(config: FrozenConfigDict, model: str, expected: Mapping[str, str]) -> dict[str, Any]:
    """What a run of `config` logs as `eval/*`, if `model` were its policy. By default that is the start model.

    `expected` are a run's fingerprints, which the rows, the reference and the teacher have to match.
    """
    start = EvalParts(config)
    parts = EvalParts(config, model) if model else start
    assert isinstance(parts.held_out, HeldOutExamples)
    others = {role: parts.others.get(role) or read_only(start, role) for role in parts.method.needs}
    check_same_tokens(parts.source, others)

    found = {EVAL_ROWS: parts.held_out_rows.fingerprint}
    for role, other in others.items():
        found[f"the weights of {role}.name" if role in parts.others else START_WEIGHTS] = other.fingerprint()
    if changed := [name for name, now in found.items() if not fingerprint.matches(expected.get(name, now), now)]:
        raise UserError(
            f"{model}: {changed[0]} are not those of its run. They have changed, or were given to fit. "
            "Name them with --data or --config.KEY."
        )

    parts.begin(found)
    frozen = {role: each.load(seed=config.seed) for role, each in ({"policy": parts.policy} | others).items()}
    metrics = loop.evaluate(parts, Models({}, frozen, parts.sizes.micro_tokens), 0, LogprobCache())
    assert isinstance(metrics, dict)
    names = {"model": model or config.model.name} | {x: config[x].name or config.model.name for x in others}
    counts = {"rows": len(parts.held_out_rows.ids) - parts.held_out.dropped_rows}
    results = {name.removeprefix("eval/"): value for name, value in metrics.items() if name.startswith("eval/")}
    return {role: redact(name) for role, name in names.items()} | counts | results
