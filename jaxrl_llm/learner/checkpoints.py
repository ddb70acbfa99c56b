"""Checkpoints: the arrays of each TrainState by path, and a record of everything else. When they come and go."""

import contextlib
import dataclasses
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxrl_llm import storage
from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.errors import StorageError, UserError, brief
from jaxrl_llm.learner import checkpoint_files
from jaxrl_llm.learner.checkpoint_names import MARKER, listing, logged_score, resolve_step, saved_steps
from jaxrl_llm.learner.identity import Identity
from jaxrl_llm.learner.optimizer import TrainState
from jaxrl_llm.learner.run_folder import FORMAT_VERSION
from jaxrl_llm.parallel import hosts

_REOPEN_SECONDS = 1, 4


@dataclasses.dataclass
class Position:
    """Where a run is. With the TrainState it is all that a resume needs, on any number of devices."""

    step: int = 0
    cursor: int = 0  # rows used from the training stream, dropped ones included
    pending: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # replies to the rows after the cursor
    tokens: int = 0
    skipped_steps: int = 0
    nonfinite_steps: int = 0  # in a row, up to this one
    dropped_rows: int = 0
    best_step: int | None = None  # by eval/reward, or by minus eval/loss
    best_reward: float | None = None
    critic_steps: int = 0  # since it was new
    carry: dict[str, float] = dataclasses.field(default_factory=dict)  # the algorithm's
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)  # this step's line of metrics.jsonl


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    position: Position
    identity: Identity
    checksums: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)  # by array. Format 1 has none
    kept_steps: list[int] = dataclasses.field(default_factory=list)  # by settings that the run had before

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        record = checkpoint_files.read_record(path)
        identity = record["identity"]
        # A key that is newer than the run was at its default.
        identity["config"] = {name: key.default for name, key in SCHEMA.items()} | identity["config"]
        rest = {name: record[name] for name in ("checksums", "kept_steps") if name in record}
        return cls(path, Position(**record["position"]), Identity(**identity), **rest)

    def restore(self, abstract: TrainState) -> TrainState:
        """One network's, into `abstract`'s shardings, whatever they were when it was saved."""
        wanted = _by_path(abstract)
        arrays = checkpoint_files.read_arrays(self.path, wanted, self.checksums)
        return jax.tree.unflatten(jax.tree.structure(abstract), [arrays[path] for path in wanted])

    def restore_weights(
        self, network: str, abstract: Mapping[str, jax.ShapeDtypeStruct], dtype: jnp.dtype | type
    ) -> dict[str, Any]:
        """A network's trained weights alone, as `dtype`."""
        wanted = {f"params.{network}.{name}": leaf.update(dtype=dtype) for name, leaf in abstract.items()}
        arrays = checkpoint_files.read_arrays(self.path, wanted, self.checksums)
        return {name: arrays[path] for name, path in zip(abstract, wanted, strict=True)}


def find_checkpoint(spec: str, key: str) -> Checkpoint:
    """From RUN, for its newest step; RUN/STEP; RUN/best; or the checkpoint's own folder."""
    name, step, wants_best = hosts.lead(lambda: resolve_step(spec, key))
    found = Checkpoint.open((folder := storage.locate(name)) / str(step))
    if not wants_best:
        return found
    # A step that was saved on a signal is evaluated only after the resume, so only the log has its score.
    best, steps = found.position, hosts.lead(lambda: saved_steps(folder))
    score = hosts.lead(lambda: logged_score(folder.parent / "metrics.jsonl", step))
    if score is not None and (best.best_reward is None or score > best.best_reward):
        return found
    if best.best_step in steps:
        return Checkpoint.open(folder / str(best.best_step))
    problem = f"the best step, {best.best_step}, was not kept" if best.best_step else "no trained step was evaluated"
    raise UserError(f"{key}: there is no {spec}, since {problem}. It needs checkpoint.keep_best; {listing(steps)}")


def check_can_save(folder: Path) -> None:
    if hosts.count() > 1 and not checkpoint_files.is_direct(folder):
        raise UserError(f"workdir: several hosts need a shared folder or gs://. Mount {folder.parent} as a folder.")


class Saver:
    """Saves in the background. Old checkpoints are deleted only after a newer one has been opened again."""

    def __init__(self, folder: Path, options: ConfigDict, identity: Identity) -> None:
        """`options` is the config's `checkpoint` section."""
        self._folder, self._options, self._identity = storage.absolute(folder), options, identity
        self._saving: Future[None] | None = None
        self._thread = ThreadPoolExecutor(1, "jaxrl_llm-checkpoints")
        steps = hosts.lead(self._remove_unfinished)
        self._step = self._whole_step = max(steps, default=None)  # the newest that was begun, and that was finished
        newest = Checkpoint.open(self._folder / str(steps[-1])) if steps else None
        self._kept_steps = _kept_before(newest, steps, options, identity) if newest else []
        self._time = time.monotonic()

    def check_room(self, states: Iterable[TrainState]) -> None:
        """A write that fails halfway fills the disk for everyone."""
        size = sum(array.nbytes for array in jax.tree.leaves(list(states)))
        folder = self._folder if checkpoint_files.is_direct(self._folder) else Path(tempfile.gettempdir())

        def check() -> None:
            with self._writing():
                _check_room(folder, size)

        if not storage.is_url(folder):
            hosts.lead(check)

    def is_due(self, position: Position) -> bool:
        """Also raises if a save has failed, so that the run stops now rather than at the next one."""
        if self._saving and self._saving.done():
            self.wait()
        options, step = self._options, position.step
        return bool(
            any(every and step % every == 0 for every in (options.every, options.keep_every))
            or (options.minutes and hosts.lead(lambda: time.monotonic() - self._time >= 60 * options.minutes))
            or (options.keep_best and step == position.best_step)
        )

    def save(self, states: Iterable[TrainState], position: Position) -> None:
        """Returns once `states` have been copied off the devices. A step is saved only once."""
        self.wait()
        if position.step == self._step:
            return
        self.check_room(states := list(states))
        self._step, self._time = position.step, time.monotonic()
        arrays = {path: array for state in states for path, array in _by_path(state).items()}
        record = {
            "format_version": FORMAT_VERSION,
            "position": vars(position),
            "identity": vars(self._identity),
            "kept_steps": self._kept_steps,
        }
        path, is_leader = self._folder / str(position.step), hosts.is_leader()
        with self._writing():
            scratch = None if checkpoint_files.is_direct(path) else tempfile.TemporaryDirectory(prefix="jaxrl_llm-")
            written = Path(scratch.name, path.name) if scratch else path
            wait_for_files = checkpoint_files.start_writing(written, arrays, record)

        def finish() -> None:
            with scratch or contextlib.nullcontext():
                try:
                    wait_for_files()
                except (OSError, ValueError) as error:
                    if is_leader and not isinstance(error, TimeoutError):  # a full disk would even refuse the lease
                        with contextlib.suppress(StorageError):
                            self._remove_unfinished(str(position.step))
                    raise
                if is_leader:
                    _reopen_or_remove(written)
                if scratch:
                    checkpoint_files.upload(written, path)
            self._whole_step = position.step
            if is_leader:
                self._remove_old(position.best_step)

        self._saving = self._thread.submit(finish)

    def before_update(self) -> None:
        """On a CPU the arrays are written from where they lie, so an update meanwhile would need a second state."""
        if jax.default_backend() == "cpu":
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            with self._writing():
                saving.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._thread.shutdown()

    def _remove_unfinished(self, step: str = r"\d+") -> list[int]:
        """Of the steps that match `step`. Returns the complete ones."""
        with storage.storing(self._folder):
            storage.make_folder(self._folder)
            steps = saved_steps(self._folder)
            for path in storage.children(self._folder):
                is_step = re.fullmatch(step, path.name) and int(path.name) not in steps and path.is_dir()
                if is_step or re.fullmatch(rf"{step}\.(deleted|orbax-checkpoint-tmp.*)", path.name):
                    storage.remove(path)
        return steps

    def _remove_old(self, best: int | None) -> None:
        options, kept = self._options, {*self._kept_steps, best if self._options.keep_best else None}
        for step in saved_steps(self._folder)[: -options.keep]:
            if not (step in kept or (options.keep_every and step % options.keep_every == 0)):
                _remove(self._folder / str(step))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise  # out of memory is not the disk's fault
        except Exception as error:
            cause = brief(error.__cause__ or error if isinstance(error, StorageError) else error)
            way_on = (
                "There is no checkpoint yet, so the same command starts again"
                if self._whole_step is None
                else f"The same command resumes from step {self._whole_step}"
            )
            raise StorageError(f"Can't write to {self._folder}: {cause}. {way_on}, once that is fixed.") from error


def _kept_before(newest: Checkpoint, steps: list[int], now: ConfigDict, identity: Identity) -> list[int]:
    """What the run's earlier settings kept, and `now` might not. A flag that is left out must not delete anything."""
    keep, every, best = (newest.identity.config[f"checkpoint.{key}"] for key in ("keep", "keep_every", "keep_best"))
    kept = set(newest.kept_steps)
    if every and every != now.keep_every:
        kept |= {step for step in steps if step % every == 0}
    if (
        best
        and (not now.keep_best or newest.identity.changed_evaluation(identity))
        and newest.position.best_step is not None
    ):
        kept.add(newest.position.best_step)
    if keep > now.keep == SCHEMA["checkpoint.keep"].default:
        kept.update(steps[-keep:])
    return sorted(kept.intersection(steps))


def _reopen_or_remove(path: Path) -> None:
    for seconds in _REOPEN_SECONDS:  # Orbax reports some passing failures as arrays that are missing
        with contextlib.suppress(Exception):
            return checkpoint_files.reopen(path)
        time.sleep(seconds)
    try:
        checkpoint_files.reopen(path)
    except Exception as error:
        if checkpoint_files.is_damage(error):
            _remove(path)  # or a resume would choose it
        raise


def _remove(path: Path) -> None:
    """First of all it stops counting as complete. A link is the user's own, to a checkpoint that was moved away."""
    if storage.is_url(path):
        (path / MARKER).unlink()
        storage.remove(path)
    elif not path.is_symlink():
        storage.remove(path.rename(path.with_suffix(".deleted")))


def _check_room(folder: Path, size: int) -> None:
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < size:  # some network mounts report no size
        free = f"{folder} has {disk.free / 2**20:.1f} free"
        raise OSError(f"No space left: a checkpoint needs {size / 2**20:.1f} MiB, and {free}")


def _by_path(state: TrainState) -> dict[str, Any]:
    """Flat, so that the format holds no trace of optax's classes or of its stateless parts."""
    [network] = state.params
    renamed = {} if network == "policy" else {"updates": f"{network}_updates"}
    named = (
        (jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in jax.tree.leaves_with_path(state)
    )
    return {renamed.get(path, path): leaf for path, leaf in named}
