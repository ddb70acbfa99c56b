"""The one loop: draw data, score, learn; then evaluate, log and save."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_llm.background import Poll
from jaxrl_llm.data.packing import Example
from jaxrl_llm.errors import StorageError, UserError
from jaxrl_llm.learner.checkpoint_names import eval_score
from jaxrl_llm.learner.checkpoints import Position, Saver
from jaxrl_llm.learner.feed import Evaluation, Feed
from jaxrl_llm.learner.optimizer import TrainState
from jaxrl_llm.learner.plan import Plan
from jaxrl_llm.learner.run_folder import RunFolder
from jaxrl_llm.learner.step import Learner, combine
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.devices import peak_flops
from jaxrl_llm.report.loggers import Logger
from jaxrl_llm.report.profiler import Profiler
from jaxrl_llm.report.progress import Progress

_log = logging.getLogger(__name__)
_MAX_NONFINITE_STEPS = 3  # in a row
_STEPS_TO_EXPECT_AN_UPDATE = 10  # fewer may hold only tied or cut-off replies by chance


@dataclasses.dataclass
class _Closing:
    """A step that is trained, but not yet logged."""

    is_start: bool
    evaluation: Evaluation | None = None


@dataclasses.dataclass(kw_only=True)
class Loop:
    plan: Plan
    learners: dict[str, Learner]  # by the network that each trains
    open_feed: Callable[[Poll], Feed]  # given what to call while it waits
    folder: RunFolder
    saver: Saver
    progress: Progress
    loggers: Sequence[Logger]
    profiler: Profiler
    poll: Poll  # raises once the run has been told to stop
    states: dict[str, TrainState]  # updated in place
    position: Position

    def __post_init__(self) -> None:
        self._feed = self.open_feed(self._while_waiting)
        self._rescued = self.position.step  # the last step that needs no saving when something goes wrong
        self._mid_update = False  # the state is ahead of the position, so the two must not be saved
        self._closing: _Closing | None = None

    def run(self, resumed: bool) -> None:
        """Trains to the last step. However it ends, the last whole step is saved if it still can be."""
        config = self.plan.config
        try:
            if self.position.step < config.steps:
                self.saver.check_room(self.states.values())  # now, rather than after hours of training
            self._close_step(is_start=not resumed)
            while self.position.step < config.steps:
                self.poll()
                with self.profiler.tracing(self.position.step + 1):
                    self._step()
                self._close_step()
                self._check_finite(_MAX_NONFINITE_STEPS)
            self._check_finite(min(_MAX_NONFINITE_STEPS, config.steps))
            self._save(wait=True)
            if config.steps >= _STEPS_TO_EXPECT_AN_UPDATE and not any(
                int(state.updates) for state in self.states.values()
            ):
                raise UserError(
                    f"No step of {config.steps} had anything to train on, so the weights are still the first ones. "
                    "Were all replies cut off under loss.mask_truncated, or all groups tied where pairs are needed?"
                )
        except BaseException as error:
            if not isinstance(error, StorageError):
                self._rescue()
                if self._closing and self.position.metrics and hosts.is_leader():
                    self.folder.append_metrics(self.position.metrics)
            raise
        finally:
            self._feed.close()
            del self._feed, self._closing  # they refer back to the loop, and a cycle would keep the weights alive
        self.saver.wait()
        if config.checkpoint.keep_best and self.position.best_step is not None:
            self.progress.note(f"Step {self.position.best_step} had the best evaluation: {self.folder.path / 'best'}")

    def _check_finite(self, limit: int) -> None:
        count, line = self.position.nonfinite_steps, self.position.metrics
        if count and count >= limit:
            names = [
                name
                for name, value in line.items()
                if name.rpartition("/")[2] in ("loss", "grad_norm") and (value is None or not math.isfinite(value))
            ]
            raise UserError(
                f"{' and '.join(names) or 'The loss or its gradient'}: not finite (NaN or infinite) in the "
                f"{count} step{'s' * (count > 1)} up to step {self.position.step}, so nothing was learned there. "
                "Look for a division by zero or the log of 0 in a custom loss or advantage, for huge rewards, or for "
                "a learning rate that is too high."
            )

    def _step(self) -> None:
        plan, before, step = self.plan, self.position, self.position.step + 1
        start, flops = time.perf_counter(), self._flops()
        drawn = self._feed.draw(self.states["policy"], before)
        training = time.perf_counter()
        carry = {name: before.carry.get(name, first) for name, first in plan.algorithm.carry.items()}
        examples = plan.algorithm.prepare(drawn.items, self._score, **carry)
        reviewed, carry = plan.algorithm.review(examples, **carry)
        updates = self._learn(examples, step)
        line: dict[str, Any] = {"step": step, **drawn.seconds, "time/train": time.perf_counter() - training}

        nonfinite = _are_nonfinite(updates)
        skipped = max(update.pop("skipped") for update in updates) > 0
        if skipped:
            _log.warning("Step %d: an update had no scored tokens or was not finite, and changed nothing.", step)
        line |= {"loss": 0.0, "grad_norm": 0.0} | combine(updates, "mean") | reviewed | self._feed.finish(step)
        position = dataclasses.replace(
            before,
            step=step,
            cursor=drawn.cursor,
            pending=[],
            carry=before.carry if self._is_warming_up else carry,
            critic_steps=before.critic_steps + ("critic" in self.learners),
            tokens=before.tokens + drawn.tokens,
            skipped_steps=before.skipped_steps + skipped,
            nonfinite_steps=before.nonfinite_steps + 1 if nonfinite else 0,
            dropped_rows=before.dropped_rows + drawn.dropped_rows,
            metrics=line,
        )
        seconds, devices = time.perf_counter() - start, jax.device_count()
        line |= {
            "total_tokens": position.tokens,
            "skipped_steps": position.skipped_steps,
            "data/dropped_rows": position.dropped_rows,
            "time/step": seconds,
            "perf/tokens_per_second_per_device": drawn.tokens / seconds / devices,
            "perf/mfu": (self._flops() - flops) / line["time/train"] / devices / peak_flops(plan.model.dtype),
        }
        self.position, self._mid_update = position, False

    def _learn(self, examples: Sequence[Example], step: int) -> list[dict[str, float]]:
        """Each update's metrics. The networks take turns, so only one's gradients exist at a time."""
        learners = dict(self.learners)
        updates: list[dict[str, float]] = []
        if self._is_warming_up:
            measured = learners.pop("policy").measure(self.states["policy"], examples, self.poll)
            updates.append(measured | {"skipped": 0.0})
        for name, learner in learners.items():
            for minibatch in self._minibatches(examples, step):
                poll = (lambda: None) if self._mid_update else self.poll  # after an update, the step has to end
                state, metrics = learner.update(self.states[name], minibatch, poll, self._before_update)
                self._mid_update, self.states[name] = True, state
                prefix = "" if name == "policy" else f"{name}/"
                updates.append({"skipped": metrics.pop("skipped")} | {prefix + key: x for key, x in metrics.items()})
        return updates

    @property
    def _is_warming_up(self) -> bool:
        return "critic" in self.learners and self.position.critic_steps < self.plan.config.critic.warmup_steps

    def _score(self, name: str, examples: Sequence[Example]) -> list[np.ndarray]:
        owner = name if name in self.learners else "policy"
        return self.learners[owner].score(self.states[owner], self.poll, name, examples)

    def _flops(self) -> int:
        return sum(learner.passes.flops for learner in self.learners.values())

    def _minibatches(self, examples: Sequence[Example], step: int) -> Iterator[list[Example]]:
        """Whole groups, dealt anew for each epoch."""
        config = self.plan.config
        for epoch in range(config.batch.epochs):
            order = np.random.RandomState([config.seed, step, epoch]).permutation(config.batch.size)
            for number in range(config.batch.minibatches):
                yield [example for example in examples if order[example.group] % config.batch.minibatches == number]

    def _close_step(self, is_start: bool = False) -> None:
        """Evaluates, logs and saves. A resume begins here too, and makes up an evaluation that was cut short.

        With lag, an evaluation overlaps the next step, but has to end before that step's update. The weights that it
        is about are then never gone, whenever the run is stopped, and no newer ones can be mixed into it.
        """
        config, step = self.plan.config, self.position.step
        due = is_start or step == config.steps or (config.eval.every and step % config.eval.every == 0)
        self._closing = closing = _Closing(is_start)
        if due and "time/eval" not in self.position.metrics:
            closing.evaluation = self._feed.evaluate(self.states["policy"], step)
        if not (closing.evaluation and closing.evaluation.overlaps and step < config.steps):
            self._log_and_save()

    def _before_update(self) -> None:
        if closing := self._closing:
            if closing.evaluation and closing.evaluation.is_late():
                _log.warning(
                    "The evaluation of step %d fell behind, and training waits for it. "
                    "It queues behind the batches ahead; add servers, raise eval.every or lower eval.max_rows.",
                    self.position.step,
                )
            self._log_and_save()
        self.saver.before_update()

    def _log_and_save(self) -> None:
        closing, position, line = self._closing, self.position, self.position.metrics
        assert closing
        if closing.evaluation:
            line |= {"step": position.step} | closing.evaluation.metrics()
            reward, best = eval_score(line), position.best_reward
            if not closing.is_start and reward is not None and (best is None or reward > best):
                position.best_step, position.best_reward = position.step, reward
        self._closing = None
        if line:
            hosts.lead(lambda: self._log(line))
        if not closing.is_start and self.saver.is_due(position):
            self._save(wait=True)

    def _log(self, line: dict[str, Any]) -> None:
        self.folder.lease.check()
        self.folder.append_metrics(line)
        self.progress.show(line)
        for logger in self.loggers:
            logger.log(self.position.step, {name: value for name, value in line.items() if value is not None})

    def _save(self, wait: bool) -> int:
        """Returns how many pending groups it left out. Their weights will be gone, so only waiting keeps it exact."""
        pending, left_out = self._feed.pending(wait)
        hosts.lead(self.folder.flush)
        self.saver.save(self.states.values(), dataclasses.replace(self.position, pending=pending))
        return left_out

    def _while_waiting(self) -> None:
        self.poll()
        if hosts.lead(lambda: self._feed.is_stranded):
            self._rescue()

    def _rescue(self) -> None:
        is_whole = not self._mid_update and not any(array.is_deleted() for array in jax.tree.leaves(self.states))
        if is_whole and self.position.step > self._rescued and hosts.all_arrive():
            left_out = self._save(wait=False)
            self.saver.wait()
            hosts.gather(None)  # the leader has more to do, and JAX would not wait for it at the exit
            self._rescued = self.position.step
            caveat = f" It will sample {left_out} unfinished groups anew, from that step's weights." if left_out else ""
            self.progress.note(f"Saved step {self.position.step}. The same command resumes from it.{caveat}")


def _are_nonfinite(updates: Sequence[dict[str, float]]) -> bool:
    """Whether some network had gradients in this step, and none that it could use."""
    skipped: dict[str, list[float]] = {}
    for update in updates:
        for name in (name for name in update if name.rpartition("/")[2] == "grad_norm"):
            skipped.setdefault(name, []).append(update["skipped"])
    return any(map(all, skipped.values()))
