"""Repeats a step of a run from a checkpoint and the saved rollouts. It only reads the run's folder."""

import dataclasses
import logging
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_llm import storage
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.config.warnings import config_warnings
from jaxrl_llm.data.offline import Batches, ExampleBatch
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.export import export
from jaxrl_llm.models.hf import fingerprint
from jaxrl_llm.parallel import hosts
from jaxrl_llm.report.curves import records
from jaxrl_llm.rollouts.records import saved_groups
from jaxrl_llm.rollouts.rollouts import RolloutBatch
from jaxrl_llm.run import recorded
from jaxrl_llm.run.checkpoints.checkpointer import Checkpoint, Progress, find_checkpoint
from jaxrl_llm.run.checkpoints.fingerprint import START_WEIGHTS
from jaxrl_llm.run.checkpoints.names import listing, read_metrics, saved_steps
from jaxrl_llm.run.loop import Counters, learn
from jaxrl_llm.run.model_source import located
from jaxrl_llm.run.parts import episodes
from jaxrl_llm.run.parts.build import Parts
from jaxrl_llm.run.parts.models import Models, load_models
from jaxrl_llm.run.start import Start, forked
from jaxrl_llm.run_format import ROLLOUTS, finite_or_null, step_file

_KEEP_ALL = "A replay needs them all, which a run keeps with log.rollout_groups=-1."
Weights = dict[str, dict[str, list[np.ndarray]]]  # by role and name, this host's own shards of the trained ones


class Replay:
    """`values` override the run's keys. If any are loss keys, the step is taken both without and with those."""

    def __init__(self, folder: Path, step: int, values: Mapping[str, Any], catch_up: int, runs_code: bool) -> None:
        self._folder, self._step = folder, step
        self._saved = hosts.on_leader(lambda: saved_steps(folder / "checkpoints"))
        if not self._saved:
            raise UserError(f"{folder} has no checkpoint. Write RUN/STEP, where RUN is a run's workdir.")
        lines = hosts.on_leader(lambda: read_metrics(folder / "metrics.jsonl"))
        self._logged = {line["step"]: line for line in lines if "loss" in line}
        if step not in self._logged:
            trained = f"steps {min(self._logged)} to {max(self._logged)}" if self._logged else "no step"
            raise UserError(f"{folder} has trained {trained}, and not step {step}.")
        # A resume may change some keys, so the checkpoint that followed the step knows best what they were.
        self._run = self._checkpoint(min((x for x in self._saved if x >= step), default=self._saved[-1])).fingerprint
        own, self._changes = recorded.replayed_keys(self._run, values, runs_code)
        self._parts = Parts(resolve(own), dtype=self._run.dtype)
        self._changed = Parts(resolve(own | self._changes), dtype=self._run.dtype) if self._changes else None
        self._start = self._find_start(catch_up)
        progress = self._start.progress
        position = progress.states[0] if progress.states else {"cursor": 0, "dropped_rows": 0}
        self._data_positions = {progress.step + 1: position}  # at which each step of an offline method begins
        self._check()

    def compare(self, output: Path | None = None) -> dict[str, Any]:
        """Exports the policy after the step to `output`, with the changed loss if there is one."""
        models, counters, strayed = self._caught_up()
        before = _weights(models)
        metrics = self._learn(self._parts, models, counters, self._step)
        logged, after = self._logged[self._step], _weights(models)
        found: dict[str, Any] = {"step": self._step, "from": self._start.progress.step, "strayed_at": strayed}
        found |= {"logged": {name: logged.get(name) for name in metrics}, "replayed": metrics}
        found["checkpoint"] = self._against_checkpoint(models) if self._step in self._saved else None
        if self._changed:
            del models  # an update overwrites its state, and two would not fit
            models, counters, _ = self._caught_up()
            models = self._handed_over(models, self._changed)
            found |= {"changes": self._changes, "changed": self._learn(self._changed, models, counters, self._step)}
        other = _weights(models) if self._changed else after
        found["updates"] = {role: _updates(before[role], after[role], other[role]) for role in after if role in other}
        if output:
            policy = models.model("policy")
            export(policy, self._parts.encoder.tokenizer, output, dtype=self._parts.config.export.dtype)
        return dict(finite_or_null(found))

    def _caught_up(self) -> tuple[Models, Counters, int | None]:
        """The models and counters before the step, and the first earlier step whose metrics differed from the log."""
        start, counters, strayed = self._start, Counters(), None
        models = load_models(self._parts, start.progress, start.holds)
        models.states = {role: start.restored(role, state) for role, state in models.states.items()}
        if start.progress.states:
            counters.set_state(start.progress.states[1])
        for step in range(start.progress.step + 1, self._step):
            if hosts.is_leader():
                print(f"Catching up with step {self._step}: step {step}", file=sys.stderr)
            if not self._learn(self._parts, models, counters, step).items() <= self._logged.get(step, {}).items():
                strayed = strayed or step
        return models, counters, strayed

    def _handed_over(self, old: Models, parts: Parts) -> Models:
        """Another loss may read other models, but goes on from the same weights and optimizer state."""
        old.frozen.clear()
        models = load_models(parts, Progress(), lambda role: role in old.states)
        for role in models.states.keys() & old.states:
            new, state = models.states[role], old.states[role]
            if jax.tree.map(np.shape, new.model.trainable) != jax.tree.map(np.shape, state.model.trainable):
                raise UserError(f"With {self._changes}, the {role} would have other weights than the run's.")
            model = new.model.with_params(state.model.trainable)
            models.states[role] = dataclasses.replace(new, model=model, opt_state=state.opt_state, step=state.step)
        return models

    def _learn(self, parts: Parts, models: Models, counters: Counters, step: int) -> dict[str, Any]:
        batch = self._rollouts(parts, step) if parts.is_online else self._examples(parts, step)
        return dict(finite_or_null(learn(parts, models, counters, batch, step)))

    def _rollouts(self, parts: Parts, step: int) -> RolloutBatch:
        config, path = parts.config, self._folder / ROLLOUTS / step_file(step)
        rows = parts.datasets.train.rows if _reads_rows(parts) else None
        processor = episodes.logits_processor(config)
        try:
            lines = records(path.read_bytes())
            groups = saved_groups(lines, rows, temperature=config.rollout.temperature, logits_processor=processor)
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is not as a run writes it: {error!r}.") from error
        if (found := sum(map(len, groups))) != (wanted := config.batch.size * config.rollout.group_size):
            raise UserError(f"{path} has {found} of the step's {wanted} episodes. {_KEEP_ALL}")
        return RolloutBatch(groups, [], dict)

    def _examples(self, parts: Parts, step: int) -> ExampleBatch:
        """An offline method's batch is read again, from the position in the data at which the step began."""
        data = parts.data
        assert isinstance(data, Batches)
        data.set_state(self._data_positions[step])
        batch = data.next()
        self._data_positions[step + 1] = data.get_state()
        return batch

    def _against_checkpoint(self, models: Models) -> dict[str, Any]:
        checkpoint, is_same, largest = self._checkpoint(self._step), True, 0.0
        for role, state in models.states.items():
            for name, array in state.model.trainable.items():
                wanted = {name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)}
                stored = checkpoint.restore_weights(role, wanted)[name]
                for ours, saved in zip(_shards(array), _shards(stored), strict=True):
                    is_same &= ours.tobytes() == saved.tobytes()
                    largest = max(largest, float(abs(ours - saved).max()))
        return {"is_same": all(hosts.gather(is_same)), "largest_difference": max(hosts.gather(largest))}

    def _find_start(self, catch_up: int) -> Start:
        """The newest checkpoint before the step, or else whatever the run began from."""
        first, fork = min(self._logged) - 1, self._run.config["checkpoint.fork"]
        newest = max((step for step in self._saved if step < self._step), default=first)
        lacks = f"Step {self._step} began from the weights of step {self._step - 1}, which were not kept"
        if (gap := self._step - 1 - newest) > catch_up:
            raise UserError(
                f"{lacks}; {listing(self._saved)} To get there from step {newest}, pass --catch-up={gap}. "
                "checkpoint.keep_every makes a run keep more."
            )
        if newest in self._saved:
            return Start(self._run, (checkpoint := self._checkpoint(newest)).progress, checkpoint, resumed=True)
        if not first:
            return Start(self._run, Progress())
        try:
            parent = find_checkpoint(located(self._run.directory, fork), "checkpoint.fork") if fork else None
        except UserError as error:
            raise UserError(f"{lacks}, and nor was the checkpoint that the run was forked from. {error}") from error
        if not parent or parent.progress.step != first:
            raise UserError(f"{lacks}, and nor were those of step {first}, from which the run began.")
        return forked(parent, self._run)

    def _check(self) -> None:
        """Finds what mistakes it can before any weights are loaded."""
        parts, sides = self._parts, list(filter(None, (self._parts, self._changed)))
        for step in range(self._start.progress.step + 1, self._step + 1) if parts.is_online else ():
            if not (path := self._folder / ROLLOUTS / step_file(step)).exists():
                raise UserError(f"The rollouts of step {step} were not kept: there is no {path}. {_KEEP_ALL}")
        if changed := self._changed:
            for warning in sorted({*config_warnings(changed.config)} - {*config_warnings(parts.config)}):
                logging.getLogger(__name__).warning(warning)
            if changed.config.teacher.name:
                changed.teachers.check_hint(parts.datasets.train)
        found = {START_WEIGHTS: fingerprint.of_weights(parts.source)}
        found |= parts.teachers.fingerprints(parts.source.tokenizer)
        found |= {f"the weights of {role}.name": other.fingerprint() for role, other in parts.others.items()}
        if not parts.is_online or any(map(_reads_rows, sides)):
            found["the rows of data.train"] = parts.datasets.train.fingerprint
        for name, now in found.items():
            if not fingerprint.matches(self._run.fingerprints.get(name, now), now):
                raise UserError(
                    f"{self._folder}: {name} are not those of the run. They have changed, or were given to fit. "
                    f"Name them with --config.{name.rpartition(' ')[2]}."
                )

    def _checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint.open(storage.absolute(self._folder) / "checkpoints" / str(step))


def _reads_rows(parts: Parts) -> bool:
    """A teacher or a user's code may read any column of a row, and rollouts/ has only the small ones."""
    return bool(parts.config.teacher.name) or ":" in parts.config.method + parts.config.loss.advantage


def _shards(array: jax.Array) -> list[np.ndarray]:
    return [np.array(shard.data) for shard in array.addressable_shards if not shard.replica_id]


def _weights(models: Models) -> Weights:
    return {role: {name: _shards(x) for name, x in own.model.trainable.items()} for role, own in models.states.items()}


def _updates(*weights: Mapping[str, list[np.ndarray]]) -> dict[str, float]:
    """Takes the weights before the step and after each of its two versions, and compares the two updates."""
    products = np.zeros((3, 3))
    for name in weights[0]:
        for before, one, other in zip(*(own[name] for own in weights), strict=True):
            vectors = [(a - b).ravel() for a, b in ((one, before), (other, before), (other, one))]
            products += [[np.einsum("i,i", a, b, dtype=float) for b in vectors] for a in vectors]
    products = np.sum(hosts.gather(products.tolist()), 0)
    norm, changed, distance = np.sqrt(np.diag(products)).tolist()
    cosine = float(products[0, 1]) / (norm * changed) if norm * changed else math.nan
    return {"norm": norm, "changed_norm": changed, "distance": distance, "cosine": cosine}
