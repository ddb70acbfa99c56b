"""A run in progress: its folder, its log, its checkpoints, and stopping so that nothing is lost."""

import contextlib
import dataclasses
import gc
import json
import logging
import reprlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import jax

from jaxrl_llm import interrupts
from jaxrl_llm.errors import StorageError, UserError
from jaxrl_llm.parallel import cluster, hosts
from jaxrl_llm.report.live import LiveReport
from jaxrl_llm.report.loggers import Logger, RunInfo, find_logger
from jaxrl_llm.report.profiler import trace_step
from jaxrl_llm.report.progress import ProgressDisplay
from jaxrl_llm.rollouts.episodes import Episode
from jaxrl_llm.rollouts.evaluation import Evaluated, Evaluation
from jaxrl_llm.rollouts.records import episode_records
from jaxrl_llm.run.checkpoints.checkpointer import Checkpointer, SavePolicy
from jaxrl_llm.run.checkpoints.fingerprint import RunFingerprint
from jaxrl_llm.run.checkpoints.names import eval_score
from jaxrl_llm.run.identify import of_states
from jaxrl_llm.run.run_folder import RunFolder
from jaxrl_llm.run.signals import Signals
from jaxrl_llm.run.start import Start, find_start
from jaxrl_llm.run_format import EVAL_ROLLOUTS
from jaxrl_llm.safe_text import redact_config
from jaxrl_llm.training.state import TrainState

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000
States = TypeVar("States", TrainState, dict[str, TrainState])
_log = logging.getLogger(__name__)


class Resumable(Protocol):
    """Has a position to save, as `Rollouts`, the result of `load_examples` and grain's iterators do."""

    def get_state(self) -> Mapping[str, Any]:
        """Returns plain data, which JSON can hold."""

    def set_state(self, state: Any) -> None: ...


class Run:
    """Gives a loop a folder, with metrics, a report and checkpoints, from which it resumes.

    Use it in a `with` block, which locks the folder. SIGTERM, Ctrl-C or an error then save the last step that was given
    to `save`. On several hosts, every host makes the same calls, and the first one writes.

    Args:
        workdir: A folder or a URL.
        save_every: The number of steps between checkpoints. 0 saves only at the end.
        save_minutes: Also save once this many minutes have passed since the last checkpoint. 0 is off.
        keep: How many of the newest checkpoints to keep.
        keep_every: Also save every step that is a multiple of this, and never delete it. 0 is off.
        keep_best: Also save and keep the step with the highest `eval/reward`, or the lowest `eval/loss`.
        fork: `RUN/STEP`, to start from another run's checkpoint. A role that it lacks starts afresh.
        loggers: `tensorboard`, `wandb`, or objects with `log(step, metrics)` and `close()`.
        samples: How many completions the progress display shows.
        rollout_groups: How many of each step's groups to write to `rollouts/`. -1 writes all. 0 writes none, and
            no evaluation's episodes either.
        profile: The steps of which to write a `jax.profiler` trace.
        timeout_seconds: A host that is silent for this long counts as dead, and its lock on the folder expires.
        config: Any settings to record in `config.json`, for loggers and the report.
        fingerprint: What a resume has to match. By default that is the model, its adapter's shape, and the rows.

    Attributes:
        path: The folder.
    """

    def __init__(
        self,
        workdir: str | Path,
        *,
        save_every: int = 50,
        save_minutes: float = 0.0,
        keep: int = 2,
        keep_every: int = 0,
        keep_best: bool = False,
        fork: str = "",
        loggers: Sequence[Logger | str] = (),
        samples: int = 2,
        rollout_groups: int = -1,
        profile: Collection[int] = (),
        timeout_seconds: int = 60,
        config: Mapping[str, Any] | None = None,
        fingerprint: RunFingerprint | None = None,
    ) -> None:
        if keep < 1 or min(save_every, save_minutes, keep_every) < 0:
            raise UserError(
                "A Run keeps at least 1 checkpoint, and has no save_every, save_minutes or keep_every below 0."
            )
        self.folder = RunFolder(str(workdir), timeout_seconds)
        self.path, self._timeout_seconds = self.folder.path, timeout_seconds
        self._policy = SavePolicy(save_every, save_minutes, keep, keep_every, keep_best, fork)
        self._logger_factories, self._config = list(map(find_logger, loggers)), redact_config(dict(config or {}))
        self._samples, self._rollout_groups, self._profile = samples, rollout_groups, profile
        self._fingerprint, self._stack = fingerprint, contextlib.ExitStack()
        self._states: dict[str, TrainState] = {}  # at `_progress.step`. The next update deletes their arrays
        self._data: Sequence[Resumable] = ()
        self._evaluation: Evaluation | None = None
        self._is_entered = self._has_begun = self._is_logged = self._may_save = False

    def __enter__(self) -> Self:
        if hasattr(self, "_signals"):
            raise UserError("A Run serves one with block. To go on, make another for the same folder.")
        cluster.join(self._timeout_seconds)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.folder.locked())
            if self._fingerprint:
                self.start: Start = find_start(self._fingerprint, self.folder, self._policy.fork)
            self._is_entered, self._signals, self._stack = True, Signals(), stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            with self._stack:
                if error:
                    self.rescue(error)
                elif self._has_begun:
                    self._finish()
                    if not self._is_whole:
                        _log.warning("The last update is in no checkpoint. Call run.save after every step.")
        finally:
            self._states, self._data, self._evaluation, self._is_entered = {}, (), None, False
            if error:
                hosts.announce_failure(error)
        if not error:
            self._signals.check()

    def restore(self, state: States, *data: Resumable) -> States:
        """Resumes from the folder's newest checkpoint, if it has one. Call it once, before anything else.

        Args:
            state: A `TrainState`, or a dict of them by role, such as `policy` and `critic`. A checkpoint's arrays
                replace its own, and may have been saved on another mesh.
            *data: Whatever else has a position, such as `Rollouts`. Each is moved to where it was. One of your own
                has `get_state()`, which returns a dict that JSON can hold, and `set_state(state)`.

        Returns:
            The state to train from.

        Raises:
            UserError: If the folder holds another run, such as one of another model or other rows.
        """
        if not self._is_entered or self._states:
            raise UserError("Call restore once, inside the Run's with block.")
        states = _by_role(state)
        if not self._fingerprint:
            self.start = find_start(of_states(states, data, self._policy), self.folder, self._policy.fork)
        start = self.start
        self._progress, self._step, self._line = start.progress, start.progress.step, start.progress.metrics
        if start.resumed and len(data) != len(start.progress.states):
            raise UserError(f"{self.path} was saved with {len(start.progress.states)} positions, not {len(data)}.")
        for item, position in zip(data, start.progress.states, strict=False):
            item.set_state(position)
        self._states, self._data = {role: start.restored(role, own) for role, own in states.items()}, data
        self._progress = dataclasses.replace(self._progress, states=list(map(_position, data)))
        return dict(self._states) if isinstance(state, dict) else self._states["policy"]

    def steps(self, last: int) -> Iterator[int]:
        """The steps that are left, counting from 1 up to and including `last`. The last one is always saved."""
        self.begin(last)
        self._close_unless_evaluating()
        for step in range(self._progress.step + 1, last + 1):
            self._signals.check()
            self._began_at = time.perf_counter()
            if step in self._profile and hosts.is_leader():
                self._tracing.enter_context(trace_step(self.path / "profile", step))
            yield step
            self._tracing.close()
            self._close_unless_evaluating()
        self._finish()

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Adds `metrics`, which are numbers, to the line of `step` in `metrics.jsonl`.

        `save` or the next step writes that line. Steps before the one that the run resumed from are ignored, so
        each step is logged once.
        """
        if self._move_to(step := int(step)) and metrics:
            if self._is_logged:
                raise UserError(f"The metrics of step {step} are written already. Log them all before you save it.")
            self._line |= {"step": step} | {name: _number(name, x) for name, x in metrics.items()}
            self._write_evaluated(metrics)

    def save(
        self,
        step: int,
        state: States,
        *data: Resumable,
        evaluate: Callable[[], Mapping[str, float] | Evaluation] | None = None,
    ) -> None:
        """Ends a step. Call it after every step. It writes a checkpoint only if one is due.

        Args:
            step: The step that has just been trained.
            state: As for `restore`.
            *data: As for `restore`. The latest batch of each `Rollouts` is written to `rollouts/` in the
                background, so don't edit its episodes' lists in place afterwards.
            evaluate: Returns more metrics for this step. A signal can stop it, and the step is saved all the same.
        """
        self.begin()
        if (_by_role(state).keys(), [*map(type, data)]) != (self._states.keys(), [*map(type, self._data)]):
            raise UserError("Give save the same states and positions as restore, in the same order.")
        if not self._move_to(step := int(step)):
            if step:  # a loop may save its start
                raise UserError(f"The run is at step {self._step}, and can't save step {step}. Loop over run.steps.")
            return
        groups = [group for item in data for group in getattr(item, "latest", None) or ()]
        if groups and step > self._progress.step:
            self._display.remember([episode for group in groups for episode in group])
            if groups := groups if self._rollout_groups < 0 else groups[: self._rollout_groups]:
                copies = [dataclasses.replace(x, group=n) for n, group in enumerate(groups) for x in group]
                self.folder.write_rollouts(step, episode_records(_drained(copies)))
        positions = list(map(_position, data))
        self._progress = dataclasses.replace(self._progress, step=step, metrics=self._line, states=positions)
        self._states, self._data, self._may_save = _by_role(state), data, True
        if evaluate and "time/eval" not in self._line:  # which a resumed step may have
            found = evaluate()
            self._evaluation = found if isinstance(found, Evaluation) else Evaluation(lambda: found)
        if not (self._evaluation and self._evaluation.overlaps and step < self._last):
            self.close_step()

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`, with those from before a resume."""
        return hosts.on_leader(self.folder.metrics)

    @property
    def best_step(self) -> int | None:
        """The step with the highest `eval/reward` so far, or the lowest `eval/loss`."""
        return self._progress.best_step

    def note(self, text: str) -> None:
        """Prints `text` beside the progress display, on the first host."""
        self._display.note(text)

    def begin(self, last: int = 0) -> None:
        """Writes `config.json`, opens the loggers, and takes over the signals. `steps` and `log` call it."""
        if not self._states:
            raise UserError("Call restore first, inside the Run's with block.")
        first, enter = self.start.progress.step, self._stack.enter_context
        if not self._has_begun:
            self._began_at, self._rescued, self._hosts, self._last = time.perf_counter(), first, hosts.count(), last
            self._had_evaluation = eval_score(self._line) is not None
            enter(self._signals.deferred())
            enter(_rarer_collections())
            # First, since it frees the space of any unfinished checkpoint.
            saver = Checkpointer(self.folder.checkpoints, self._policy, self.start.fingerprint)
            self._checkpointer = enter(contextlib.closing(saver))
            is_redone = bool(self._line)  # the checkpoint holds its step's line, which is written again
            run_id = hosts.on_leader(lambda: self.folder.begin(self._config, first, self.start.resumed, is_redone))
            info = RunInfo(self.path, run_id, first, self._config)
            if hosts.is_leader():
                self._loggers = [enter(contextlib.closing(make(info))) for make in self._logger_factories]
                self._report = LiveReport(self.path)
                self._stack.callback(self._write_last_report)
            self._display = enter(ProgressDisplay(first, self._samples, quiet=not hosts.is_leader()))
            self._tracing = enter(contextlib.ExitStack())
            enter(interrupts.checked_by(self._check))
            self._has_begun = True
            if not 0 < last <= first:
                self._checkpointer.check_room(self._states)  # now, rather than after hours of training
        if last:
            self._last = self._display.steps = last

    def close_step(self) -> None:
        """Waits for the step's evaluation, logs it and saves it if that is due.

        With lag an evaluation overlaps the next step, but has to end before that step's update. So the evaluated
        weights can still be saved whenever the run is stopped, and no newer weights are mixed into the evaluation.
        """
        step, line, is_first = self._step, self._line, self._step == self.start.progress.step
        if evaluation := self._evaluation:
            if evaluation.overlaps and step < self._last and evaluation.is_late():
                _log.warning(
                    "The evaluation of step %d fell behind, and training waits for it. "
                    "It queues behind the batches ahead; add servers, raise eval.every or lower eval.max_rows.",
                    step,
                )
            line |= {"step": step, **(found := evaluation.metrics())}
            self._evaluation = None
            self._write_evaluated(found)
        is_trained = not is_first or self.start.resumed
        if line and not self._is_logged:
            score, best = eval_score(line), self._progress.best_reward
            is_new = is_trained and not (is_first and self._had_evaluation)
            if is_new and score is not None and (best is None or score > best):
                self._progress.best_step, self._progress.best_reward = step, score
            if not is_first:
                line.setdefault("time/step", time.perf_counter() - self._began_at)
            self._is_logged = True
            hosts.on_leader(self._write_line)
        may_save, self._may_save = self._may_save, False
        if may_save and is_trained and self._checkpointer.is_due(self._progress):
            self._write_checkpoint(wait=True)

    def rescue(self, error: BaseException) -> None:
        """Saves the last complete step, if that is still possible. Leaving the `with` block calls it."""
        if self._has_begun and not isinstance(error, StorageError):
            self._has_begun = False
            self._save_now()
            if self._line and not self._is_logged and self._step == self._progress.step and hosts.is_leader():
                self.folder.append_metrics(self._line)

    def _move_to(self, step: int) -> bool:
        """Closes the current step if `step` is later. Returns False if it is earlier."""
        self.begin()
        if step > self._step:
            self.close_step()
            self._step, self._line, self._is_logged = step, {}, False
        return step == self._step

    def _close_unless_evaluating(self) -> None:
        if not self._evaluation:
            self.close_step()

    def _finish(self) -> None:
        self.close_step()
        if self._is_whole:
            self._write_checkpoint(wait=True)
        hosts.on_leader(self.folder.wait)
        self._checkpointer.wait()

    def _write_evaluated(self, metrics: Mapping[str, Any]) -> None:
        if isinstance(metrics, Evaluated) and self._rollout_groups:
            self.folder.write_rollouts(self._step, episode_records(metrics.episodes), EVAL_ROLLOUTS)

    def _write_line(self) -> None:
        self.folder.lease.check()
        self.folder.append_metrics(self._line)
        self._display.show(self._line)
        for logger in self._loggers:
            logger.log(self._step, {name: value for name, value in self._line.items() if value is not None})
        self.folder.in_background(self._report.refresh)  # after the step's rollouts, which it shows

    def _write_last_report(self) -> None:
        with contextlib.suppress(Exception):  # only after another error, which matters more
            self.folder.wait()
        self._report.write()

    def _write_checkpoint(self, wait: bool) -> int:
        """Returns how many unfinished groups it left out. A resume is exact only if it could `wait` for them all."""
        positions, left_out = [], 0
        for position in self._progress.states:
            if callable(pending := position.get("pending")):
                records, left_out = pending(wait)
                position = {**position, "pending": records}
            positions.append(position)
        hosts.on_leader(self.folder.flush)
        self._checkpointer.save(self._states, dataclasses.replace(self._progress, states=positions))
        return left_out

    @property
    def _is_whole(self) -> bool:
        """False from an update, which donates the old state's arrays, until `save` is given the new state."""
        return not any(array.is_deleted() for array in jax.tree.leaves(self._states))

    def _check(self) -> None:
        """Once an update has overwritten the last saved state, the step has to end before the run can stop."""

        def is_stranded() -> bool:
            self._signals.raise_any()
            self.folder.check()
            return any(getattr(item, "is_stranded", False) for item in self._data)

        if self._is_whole and hosts.on_leader(is_stranded) and hosts.count() == self._hosts:
            self._save_now()

    def _save_now(self) -> None:
        if self._is_whole and (step := self._progress.step) > self._rescued and hosts.all_arrive():
            left_out = self._write_checkpoint(wait=False)
            self._checkpointer.wait()
            hosts.gather(None)  # the leader has more to do, and JAX would not wait for it at the exit
            self._rescued = step
            caveat = f" It will sample {left_out} unfinished groups anew, from that step's weights." if left_out else ""
            self.note(f"Saved step {step}. The same command resumes from it.{caveat}")


@contextlib.contextmanager
def _rarer_collections() -> Iterator[None]:
    """Python's defaults would have its garbage collector visit each token of a batch several times a step."""
    first, *others = gc.get_threshold()
    gc.set_threshold(first and max(first, _ALLOCATIONS_BETWEEN_COLLECTIONS), *others)  # 0 is off
    try:
        yield
    finally:
        gc.set_threshold(first, *others)


def _drained(episodes: list[Episode]) -> Iterator[Episode]:
    """Releases each episode in turn. Freeing them all at once would hold the GIL for long."""
    episodes.reverse()
    while episodes:
        yield episodes.pop()


def _number(name: str, value: Any) -> float | None:
    number = value.item() if getattr(value, "size", 0) == 1 else value
    if not isinstance(number, int | float | None):
        raise UserError(f"A metric is one number, and {name} is {reprlib.repr(value)}.")
    return number


def _position(item: Resumable) -> dict[str, Any]:
    """The item's state after a trip through JSON, so that one which can't be saved fails before any training."""
    position = item.get_state()
    try:
        later = {"pending": position["pending"]} if callable(position.get("pending")) else {}
        now = {name: value for name, value in position.items() if name not in later}
        return dict(json.loads(json.dumps(now, default=lambda array: array.tolist()))) | later
    except (AttributeError, TypeError) as error:
        raise UserError(f"A checkpoint holds a dict of plain data, and not {reprlib.repr(position)}.") from error


def _by_role(state: TrainState | Mapping[str, TrainState]) -> dict[str, TrainState]:
    states = dict(state) if isinstance(state, Mapping) else {"policy": state}
    if "policy" not in states or not all(isinstance(own, TrainState) for own in states.values()):
        raise UserError("A Run takes a TrainState, or a dict of them with one named policy.")
    return states
