"""Saves, finds and deletes checkpoints. One holds each TrainState's arrays by path, and a record of all else."""

import contextlib
import dataclasses
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxrl_llm import storage
from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.errors import StorageError, UserError, brief
from jaxrl_llm.parallel import hosts
from jaxrl_llm.run.checkpoints import files
from jaxrl_llm.run.checkpoints.fingerprint import RunFingerprint
from jaxrl_llm.run.checkpoints.migration import migrated
from jaxrl_llm.run.checkpoints.names import MARKER, listing, logged_score, resolve_step, saved_steps
from jaxrl_llm.run_format import FORMAT_VERSION, finite_or_null
from jaxrl_llm.training.state import TrainState

_REOPEN_SECONDS = 1, 4


class SavePolicy(NamedTuple):
    """Each field is the config key `checkpoint.<field>`."""

    every: int
    minutes: float
    keep: int
    keep_every: int
    keep_best: bool
    fork: str


@dataclasses.dataclass
class Progress:
    """Where a run is. With its TrainStates it is all that a resume needs, on any number of devices."""

    step: int = 0
    best_step: int | None = None  # by eval/reward, or by minus eval/loss
    best_reward: float | None = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)  # this step's line of metrics.jsonl
    states: Sequence[Mapping[str, Any]] = ()  # from `get_state` of the data, and of anything else that the loop saves


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress
    fingerprint: RunFingerprint
    version: int
    checksums: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)  # by array. Format 1 has none
    kept_steps: list[int] = dataclasses.field(default_factory=list)  # which the run's earlier settings kept for good

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        record = migrated(files.read_record(path))
        rest = {name: record[name] for name in ("checksums", "kept_steps") if name in record}
        progress, fingerprint = Progress(**record["progress"]), RunFingerprint(**record["identity"])
        return cls(path, progress, fingerprint, record["format_version"], **rest)

    def restore(self, role: str, state: TrainState) -> TrainState:
        """Replaces `state`'s arrays. They keep their shardings, whatever the mesh was when they were saved."""
        leaves, clock = _by_path(role, state), f"optimizers.{role}.schedule.count"
        stored = {name for name in self.checksums if name.startswith((f"params.{role}.", f"optimizers.{role}."))}
        odd = (stored ^ leaves.keys()) - {_updates(role)}
        odd = odd or {f"{x} in {leaves[x].dtype}" for x in stored if leaves[x].dtype.name not in self.checksums[x]}
        if self.version > 2 and odd:
            raise UserError(
                f"{self.path} holds another model or optimizer for the {role}: only one of the two has {min(odd)}. "
                "Go on with those that it was saved with, or use another workdir."
            )
        wanted = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in leaves.items()}
        if self.version <= 2:  # which kept the schedule's count only as that of the updates
            wanted.pop(clock, None)
        for array in (leaf for leaf in leaves.values() if isinstance(leaf, jax.Array)):
            array.delete()
        arrays = files.read_arrays(self.path, wanted, self.checksums)
        restored = [arrays.get(name, arrays[_updates(role)] + 0) for name in leaves]
        own, tree = jax.tree.flatten(_saved_part(state))
        params, opt_state, step = jax.tree.unflatten(tree, map(_like, own, restored))
        return dataclasses.replace(state, model=state.model.with_params(params), opt_state=opt_state, step=step)

    def restore_weights(self, role: str, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
        paths = {f"params.{role}.{name}": leaf for name, leaf in wanted.items()}
        arrays = files.read_arrays(self.path, paths, self.checksums)
        return {name: arrays[path] for name, path in zip(wanted, paths, strict=True)}


def find_checkpoint(spec: str, key: str) -> Checkpoint:
    """`spec` is RUN/STEP, RUN/best, RUN for its newest step, or the checkpoint's own folder."""
    name, step, wants_best = hosts.on_leader(lambda: resolve_step(spec, key))
    found = Checkpoint.open((folder := storage.locate(name)) / str(step))
    if not wants_best:
        return found
    # A step that was saved on a signal is evaluated only after the resume, so only the log has its score.
    best, steps = found.progress, hosts.on_leader(lambda: saved_steps(folder))
    score = hosts.on_leader(lambda: logged_score(folder.parent / "metrics.jsonl", step))
    if score is not None and (best.best_reward is None or score > best.best_reward):
        return found
    if best.best_step in steps:
        return Checkpoint.open(folder / str(best.best_step))
    problem = f"the best step, {best.best_step}, was not kept" if best.best_step else "no trained step was evaluated"
    raise UserError(f"{key}: there is no {spec}, since {problem}. It needs checkpoint.keep_best; {listing(steps)}")


def check_can_save(folder: Path) -> None:
    if hosts.count() > 1 and not files.is_direct(folder):
        raise UserError(f"workdir: several hosts need a shared folder or gs://. Mount {folder.parent} as a folder.")


class Checkpointer:
    """Saves in the background. Old checkpoints are deleted only after a newer one has been opened again."""

    def __init__(self, folder: Path, options: SavePolicy, fingerprint: RunFingerprint) -> None:
        self._folder, self._options, self._fingerprint = storage.absolute(folder), options, fingerprint
        self._saving: Future[None] | None = None
        self._thread = ThreadPoolExecutor(1, "jaxrl_llm-checkpoints")
        steps = hosts.on_leader(self._remove_unfinished)
        self._step = self._whole_step = max(steps, default=None)  # the newest that was begun, and that was finished
        newest = Checkpoint.open(self._folder / str(steps[-1])) if steps else None
        self._kept_steps = _kept_before(newest, steps, options, fingerprint) if newest else []
        self._time = time.monotonic()

    def check_room(self, states: Mapping[str, TrainState]) -> None:
        """A write that fails halfway fills the disk for everyone."""
        size = sum(array.nbytes for array in _arrays(states).values())
        folder = self._folder if files.is_direct(self._folder) else Path(tempfile.gettempdir())

        def check() -> None:
            with self._writing():
                disk = shutil.disk_usage(folder)
                if disk.total and disk.free < size:  # some network mounts report no size
                    free = f"{folder} has {disk.free / 2**20:.1f} free"
                    raise OSError(f"No space left: a checkpoint needs {size / 2**20:.1f} MiB, and {free}")

        if not storage.is_url(folder):
            hosts.on_leader(check)

    def is_due(self, progress: Progress) -> bool:
        """Also raises if a save has failed, so that the run stops now rather than at the next one."""
        if self._saving and self._saving.done():
            self.wait()
        options, step = self._options, progress.step
        return bool(
            any(every and step % every == 0 for every in (options.every, options.keep_every))
            or (options.minutes and hosts.on_leader(lambda: time.monotonic() - self._time >= 60 * options.minutes))
            or (options.keep_best and step == progress.best_step)
        )

    def save(self, states: Mapping[str, TrainState], progress: Progress) -> None:
        """Returns once `states` have been copied off the devices. A step is saved only once."""
        self.wait()
        if progress.step == self._step:
            return
        self.check_room(states)
        self._step, self._time = progress.step, time.monotonic()
        arrays = _arrays(states)
        record = {
            "format_version": FORMAT_VERSION,
            "progress": finite_or_null(vars(progress)) | {"states": progress.states},  # which may hold infinities
            "identity": finite_or_null(vars(self._fingerprint)),
            "kept_steps": self._kept_steps,
        }
        path, is_leader = self._folder / str(progress.step), hosts.is_leader()
        with self._writing():
            scratch = None if files.is_direct(path) else tempfile.TemporaryDirectory(prefix="jaxrl_llm-")
            written = Path(scratch.name, path.name) if scratch else path
            wait_for_files = files.start_writing(written, arrays, record)

        def finish() -> None:
            with scratch or contextlib.nullcontext():
                try:
                    wait_for_files()
                except (OSError, ValueError) as error:
                    if is_leader and not isinstance(error, TimeoutError):  # a full disk would even refuse the lease
                        with contextlib.suppress(StorageError):
                            self._remove_unfinished(str(progress.step))
                    raise
                if is_leader:
                    _reopen_or_remove(written)
                if scratch:
                    files.upload(written, path)
            self._whole_step = progress.step
            if is_leader:
                self._remove_old(progress.best_step)

        self._saving = self._thread.submit(finish)
        if jax.default_backend() == "cpu":  # arrays are written from where they lie, so an update would copy them all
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
        """Removes the unfinished checkpoints whose step matches the pattern `step`. Returns all the complete steps."""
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


def _kept_before(newest: Checkpoint, steps: list[int], now: SavePolicy, fingerprint: RunFingerprint) -> list[int]:
    """The steps that earlier settings kept, and `now` might not. Forgetting a flag must not delete a checkpoint."""
    keep, every, best = (newest.fingerprint.config[f"checkpoint.{key}"] for key in ("keep", "keep_every", "keep_best"))
    kept = set(newest.kept_steps)
    if every and every != now.keep_every:
        kept |= {step for step in steps if step % every == 0}
    loses_best = not now.keep_best or newest.fingerprint.changed_evaluation(fingerprint)
    if best and loses_best and newest.progress.best_step is not None:
        kept.add(newest.progress.best_step)
    if keep > now.keep == SCHEMA["checkpoint.keep"].default:
        kept.update(steps[-keep:])
    return sorted(kept.intersection(steps))


def _reopen_or_remove(path: Path) -> None:
    for seconds in _REOPEN_SECONDS:  # Orbax reports some passing failures as arrays that are missing
        with contextlib.suppress(Exception):
            return files.reopen(path)
        time.sleep(seconds)
    try:
        files.reopen(path)
    except Exception as error:
        if files.is_damage(error):
            _remove(path)  # or a resume would choose it
        raise


def _remove(path: Path) -> None:
    """It is marked as incomplete first. A symbolic link stays, since the user made it for a moved checkpoint."""
    if storage.is_url(path):
        (path / MARKER).unlink()
        storage.remove(path)
    elif not path.is_symlink():
        storage.remove(path.rename(path.with_suffix(".deleted")))


def _saved_part(state: TrainState) -> tuple[Any, Any, Any]:
    return state.model.trainable, state.opt_state, state.step


def _updates(role: str) -> str:
    return "updates" if role == "policy" else f"{role}_updates"


def _by_path(role: str, state: TrainState) -> dict[str, Any]:
    """Flat, so that the format holds no trace of optax's classes or of its stateless parts."""
    prefixes = f"params.{role}.", f"optimizers.{role}.", _updates(role)
    return {
        prefix + jax.tree_util.keystr(path, simple=True, separator="."): _as_numbers(leaf)
        for prefix, tree in zip(prefixes, _saved_part(state), strict=True)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _as_numbers(leaf: Any) -> Any:
    """An optimizer's state may hold a random key, which is stored as its integers."""
    if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    if isinstance(leaf, jax.Array):
        return jax.random.key_data(leaf)
    return jax.eval_shape(jax.random.key_data, leaf).update(sharding=leaf.sharding)


def _like(leaf: Any, stored: jax.Array) -> jax.Array:
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(stored, dtype=leaf.dtype) if is_key else stored


def _arrays(states: Mapping[str, TrainState]) -> dict[str, Any]:
    return {path: array for role, state in states.items() for path, array in _by_path(role, state).items()}
