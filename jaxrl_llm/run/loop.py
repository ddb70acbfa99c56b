"""The loop of `fit`, which is made of the same parts as a user's."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_llm.data.batch import Example
from jaxrl_llm.errors import UserError
from jaxrl_llm.methods.method import Context
from jaxrl_llm.models.model import Params
from jaxrl_llm.parallel.devices import peak_flops
from jaxrl_llm.parallel.side_by_side import side_by_side
from jaxrl_llm.rollouts.evaluation import Evaluation, Evaluator
from jaxrl_llm.run.parts.build import HeldOutExamples, Parts
from jaxrl_llm.run.parts.models import Models
from jaxrl_llm.run.run import Run
from jaxrl_llm.training import microbatches
from jaxrl_llm.training.grad_fn import combine
from jaxrl_llm.training.logprob_cache import LogprobCache
from jaxrl_llm.training.logprobs import Logprobs

_MAX_NONFINITE_STEPS = 3  # in a row
_STEPS_TO_EXPECT_AN_UPDATE = 10  # fewer may hold only tied or cut-off completions by chance


def train(parts: Parts, run: Run, models: Models, counters: "Counters") -> None:
    config, data, held_out_reference = parts.config, parts.data, LogprobCache()

    def save(step: int, is_start: bool = False) -> None:
        is_due = is_start or step == config.steps or (config.eval.every and step % config.eval.every == 0)
        begin = functools.partial(evaluate, parts, models, step, held_out_reference)
        run.save(step, models.states, data, counters, evaluate=begin if is_due and parts.held_out else None)

    save(run.start.progress.step, is_start=not run.start.resumed)  # also repeats an evaluation that was interrupted
    for step in run.steps(config.steps):
        started, flops = time.perf_counter(), microbatches.flops
        batch = data.next(models.states["policy"].model, version=step - 1)
        parts.check_fits(data)
        sampled = time.perf_counter()
        metrics = learn(parts, models, counters, batch, step, run.close_step)
        seconds = {"time/train": time.perf_counter() - sampled, "time/step": time.perf_counter() - started}
        metrics |= batch.metrics
        run.log(step, metrics | seconds | _speed(parts, batch.tokens, microbatches.flops - flops, seconds))
        save(step)
        del batch  # so that its millions of objects are freed by the thread that writes them
        counters.check_finite(
            step, metrics, _MAX_NONFINITE_STEPS if step < config.steps else min(_MAX_NONFINITE_STEPS, step)
        )
    _check_learnt(parts, run, models, counters)


def learn(
    parts: Parts, models: Models, counters: "Counters", batch: Any, step: int, wait: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """Trains on one batch, for `train` and for a replay. It calls `wait` before it overwrites any weights."""
    context = Context(models.logprobs, dict(counters.carry))
    updates = _update(parts, models, parts.method.examples(batch, context), context, step, wait)
    metrics = {"loss": 0.0, "grad_norm": 0.0} | combine([x.prefixed for x in updates], "mean")
    return metrics | context.metrics | counters.count(step, batch.tokens, updates, context.carry)


@dataclasses.dataclass(frozen=True)
class _Update:
    role: str
    metrics: dict[str, float]
    is_skipped: bool = False

    @property
    def prefixed(self) -> dict[str, float]:
        return {name if self.role == "policy" else f"{self.role}/{name}": x for name, x in self.metrics.items()}


def _update(
    parts: Parts,
    models: Models,
    examples: list[Example],
    context: Context,
    step: int,
    wait: Callable[[], None],
) -> list[_Update]:
    """All of a step's updates. Models that share devices take turns, so that only one's gradients exist at a time."""
    updates = []
    for roles in [[*parts.trained]] if parts.critic_mesh else [[role] for role in parts.trained]:
        dealt = {}
        for role in roles:
            own = examples if role == "policy" else parts.trained[role].examples(examples, context)
            if role in context.resting:
                updates.append(_Update(role, parts.grad_fns[role].evaluate(models.states[role].model, own)))
            else:
                dealt[role] = _minibatches(parts, own, step)
        for each in zip(*dealt.values(), strict=True):
            updates += _update_each(parts, models, dict(zip(dealt, each, strict=True)), wait)
    return updates


def _update_each(
    parts: Parts, models: Models, examples: Mapping[str, Sequence[Example]], wait: Callable[[], None]
) -> list[_Update]:
    """Updates each role once. A role is skipped if it has no examples, or its loss or gradient isn't finite."""

    def gradient(role: str) -> tuple[Params, dict[str, float]]:
        model, others = models.states[role].model, models.teacher if role == "policy" else {}
        return grad_fns[role](model, examples[role], **others) if examples[role] else ({}, {})

    grad_fns, updates = parts.grad_fns, []
    found = side_by_side(*(functools.partial(gradient, role) for role in examples))
    for role, (grads, metrics) in zip(examples, found, strict=True):
        state, schedule = models.states[role], parts.optimizers[role][1]
        metrics |= {"learning_rate": float(schedule(state.step))} if schedule and metrics else {}
        if is_finite := bool(metrics) and math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            wait()  # the last step's evaluation is of these weights
            models.states[role] = state.apply_gradients(grads, value=metrics["loss"])
        updates.append(_Update(role, metrics, is_skipped=not is_finite))
    return updates


def _minibatches(parts: Parts, examples: Sequence[Example], step: int) -> Iterator[list[Example]]:
    """Minibatches hold whole groups, which are shuffled again for each epoch."""
    batch = parts.config.batch
    for epoch in range(batch.epochs):
        order = np.random.RandomState([parts.config.seed, step, epoch]).permutation(batch.size)
        for number in range(batch.minibatches):
            yield [x for x in examples if order[x.group % batch.size] % batch.minibatches == number]


def evaluate(parts: Parts, models: Models, step: int, reference: LogprobCache) -> Evaluation | dict[str, float]:
    """An online method is scored by the rewards, and an offline one by its loss. `reference` lasts between calls."""
    policy, start = models.model("policy"), time.perf_counter()
    if isinstance(held_out := parts.held_out, Evaluator):
        return held_out.start(policy, version=step)._replace(overlaps=parts.config.rollout.max_lag > 0)
    assert isinstance(held_out, HeldOutExamples)

    def logprobs(role: str, examples: Sequence[Example]) -> Logprobs:
        compute = functools.partial(models.logprobs, role)
        return reference.fill(examples, compute) if role == "reference" else compute(examples)

    metrics: dict[str, float] = {}
    for name, examples in held_out.sets.items():
        prepared = parts.method.examples(examples, Context(logprobs))
        found = parts.grad_fns["policy"].evaluate(policy, prepared, **models.teacher)
        metrics |= {"/".join(filter(None, ("eval", name, key))): value for key, value in found.items()}
    return metrics | {"eval/dropped_rows": held_out.dropped_rows, "time/eval": time.perf_counter() - start}


@dataclasses.dataclass
class Counters:
    """What the loop itself keeps in a checkpoint."""

    total_tokens: int = 0
    skipped_steps: int = 0
    nonfinite_steps: int = 0  # in a row, up to this one
    carry: dict[str, float] = dataclasses.field(default_factory=dict)  # the method's

    def count(self, step: int, tokens: int, updates: Sequence[_Update], carry: dict[str, float]) -> dict[str, int]:
        if is_skipped := any(update.is_skipped for update in updates):
            message = "Step %d: an update had no scored tokens or was not finite, and changed nothing."
            logging.getLogger(__name__).warning(message, step)
        tried = [update for update in updates if "grad_norm" in update.metrics]
        is_nonfinite = bool({x.role for x in tried} - {x.role for x in tried if not x.is_skipped})
        self.total_tokens, self.skipped_steps = self.total_tokens + tokens, self.skipped_steps + is_skipped
        self.nonfinite_steps, self.carry = self.nonfinite_steps + 1 if is_nonfinite else 0, carry
        return {"total_tokens": self.total_tokens, "skipped_steps": self.skipped_steps}

    def check_finite(self, step: int, line: Mapping[str, Any], limit: int) -> None:
        if (count := self.nonfinite_steps) and count >= limit:
            names = [name for name in line if name.rpartition("/")[2] in ("loss", "grad_norm")]
            names = [name for name in names if line[name] is None or not math.isfinite(line[name])]
            raise UserError(
                f"{' and '.join(names) or 'The loss or its gradient'}: not finite (NaN or infinite) in the "
                f"{count} step{'s' * (count > 1)} up to step {step}, so nothing was learned there. "
                "Look for a division by zero or the log of 0 in a custom loss or advantage, for huge rewards, or for "
                "a learning rate that is too high."
            )

    def get_state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "carry"} | self.carry

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.carry = dict(state)
        for name in ("total_tokens", "skipped_steps", "nonfinite_steps"):
            setattr(self, name, self.carry.pop(name, 0))


def _speed(parts: Parts, tokens: int, flops: int, seconds: Mapping[str, float]) -> dict[str, float]:
    devices = jax.device_count()
    return {
        "perf/tokens_per_second_per_device": tokens / seconds["time/step"] / devices,
        "perf/mfu": flops / seconds["time/train"] / devices / peak_flops(parts.dtype),
    }


def _check_learnt(parts: Parts, run: Run, models: Models, counters: Counters) -> None:
    """This also runs when a finished run is started again, which must not export what its first start refused to."""
    steps = parts.config.steps
    counters.check_finite(steps, run.start.progress.metrics, min(_MAX_NONFINITE_STEPS, steps))
    if steps >= _STEPS_TO_EXPECT_AN_UPDATE and not any(int(state.step) for state in models.states.values()):
        raise UserError(
            f"No step of {steps} had anything to train on, so the weights are still the first ones. "
            "Were all completions cut off under loss.mask_truncated, or all groups tied where pairs are needed?"
        )
