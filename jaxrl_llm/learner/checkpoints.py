"""Orbax checkpoints: the arrays of each TrainState by path, and one JSON record of everything else."""

import contextlib
import dataclasses
import logging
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
from orbax.checkpoint import v1 as ocp

from jaxrl_llm import storage
from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.errors import UserError, brief, writing
from jaxrl_llm.learner.checkpoint_names import MARKER, saved_steps
from jaxrl_llm.learner.identity import Identity
from jaxrl_llm.learner.optimizer import TrainState
from jaxrl_llm.learner.run_folder import FORMAT_VERSION, check_format, finite_or_null
from jaxrl_llm.parallel import hosts

_WRITE_BUFFER_BYTES = 2**28


@dataclasses.dataclass
class Position:
    """Where a run is. With the TrainState it is all that a resume needs, on any number of devices."""

    step: int = 0
    cursor: int = 0  # rows used from the training stream, dropped ones included
    pending: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # replies to the rows after the cursor
    tokens: int = 0
    skipped_steps: int = 0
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

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        record = _load(path, "run", None)
        check_format(record, path)
        identity = record["identity"]
        # A key that is newer than the run was at its default.
        identity["config"] = {name: key.default for name, key in SCHEMA.items()} | identity["config"]
        return cls(path, Position(**record["position"]), Identity(**identity))

    def restore(self, abstract: TrainState) -> TrainState:
        """One network's, into `abstract`'s shardings, whatever they were when it was saved."""
        wanted = _by_path(abstract)
        arrays = self._arrays(wanted)
        return jax.tree.unflatten(jax.tree.structure(abstract), [arrays[path] for path in wanted])

    def restore_weights(
        self, network: str, abstract: Mapping[str, jax.ShapeDtypeStruct], dtype: jnp.dtype | type
    ) -> dict[str, Any]:
        """A network's trained weights alone, as `dtype`."""
        wanted = {f"params.{network}.{name}": leaf.update(dtype=dtype) for name, leaf in abstract.items()}
        arrays = self._arrays(wanted)
        return {name: arrays[path] for name, path in zip(abstract, wanted, strict=True)}

    def _arrays(self, wanted: dict[str, Any]) -> dict[str, Any]:
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        with context:
            return _load(self.path, "state", wanted)


def find_checkpoint(spec: str, key: str) -> Checkpoint:
    """From RUN/STEP, or the checkpoint's own folder."""
    named = storage.locate(spec)
    folder = named.parent if named.parent.name == "checkpoints" else named.parent / "checkpoints"
    if not named.name.isdecimal() or int(named.name) not in saved_steps(folder):
        steps = saved_steps(folder) or saved_steps(named / "checkpoints")
        raise UserError(
            f"{key}: there is no checkpoint {spec}. Write RUN/STEP; the saved steps there are: "
            f"{', '.join(map(str, steps)) or 'none'}."
        )
    return Checkpoint.open(folder / str(int(named.name)))


def check_can_save(folder: Path) -> None:
    if hosts.count() > 1 and not _is_direct(folder):
        raise UserError(f"workdir: several hosts need a shared folder or gs://. Mount {folder.parent} as a folder.")


class Saver:
    """Saves in the background. Old checkpoints are deleted only after a newer one is complete."""

    def __init__(self, folder: Path, options: ConfigDict, identity: Identity) -> None:
        """`options` is the config's `checkpoint` section."""
        self._folder, self._options, self._identity = storage.absolute(folder), options, identity
        self._saving: Future[None] | None = None
        self._thread = ThreadPoolExecutor(1, "jaxrl_llm-checkpoints")
        self._step, self._time = hosts.lead(self._remove_unfinished), time.monotonic()
        logging.getLogger("absl").addFilter(_without_tracebacks)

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
        self._step, self._time = position.step, time.monotonic()
        arrays = {path: array for state in states for path, array in _by_path(state).items()}
        record = {"format_version": FORMAT_VERSION, "position": vars(position), "identity": vars(self._identity)}
        context = ocp.Context()
        context.array.saving.use_compression = False  # float32 weights hardly compress, and trying takes a core
        largest = max(shard.data.nbytes for array in arrays.values() for shard in array.addressable_shards)
        context.memory.write_concurrent_bytes = largest + _WRITE_BUFFER_BYTES  # Orbax refuses a shard above this
        with self._writing():
            scratch = None if _is_direct(self._folder) else tempfile.TemporaryDirectory(prefix="jaxrl_llm-")
            written = (Path(scratch.name) if scratch else self._folder) / str(position.step)
        hosts.lead(lambda: self._make_room(written.parent, sum(array.nbytes for array in arrays.values())))
        with self._writing(), context:
            saving = ocp.save_checkpointables_async(str(written), {"state": arrays, "run": finite_or_null(record)})
        is_leader, best = hosts.is_leader(), position.best_step

        def finish() -> None:
            with scratch or contextlib.nullcontext():
                saving.result()
                if scratch:
                    (written / MARKER).touch()
                    storage.upload(written, self._folder / written.name, last=MARKER)
            if is_leader:
                self._remove_old(best)

        self._saving = self._thread.submit(finish)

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
            logging.getLogger("absl").removeFilter(_without_tracebacks)

    def _make_room(self, folder: Path, size: int) -> None:
        if not storage.is_url(folder):
            with self._writing():
                _check_room(folder, size)

    def _remove_unfinished(self) -> int | None:
        """Returns the newest step."""
        with storage.storing(self._folder):
            storage.make_folder(self._folder)
            steps = saved_steps(self._folder)
            for path in storage.children(self._folder):
                is_step = path.name.isdecimal() and int(path.name) not in steps and path.is_dir()
                if is_step or re.fullmatch(r"\d+\.(deleted|orbax-checkpoint-tmp.*)", path.name):
                    storage.remove(path)
        return max(steps, default=None)

    def _remove_old(self, best: int | None) -> None:
        options = self._options
        for step in saved_steps(self._folder)[: -options.keep]:
            if (options.keep_best and step == best) or (options.keep_every and step % options.keep_every == 0):
                continue
            path = self._folder / str(step)
            # First of all it stops counting as complete.
            if storage.is_url(path):
                (path / MARKER).unlink()
            else:
                path = path.rename(path.with_suffix(".deleted"))
            storage.remove(path)

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return writing(self._folder / str(self._step or ""), Exception)


def _is_direct(path: Path) -> bool:
    """Whether Orbax can use it. A checkpoint at any other URL passes through a local folder."""
    return not storage.is_url(path) or str(path).startswith("gs://")


def _load(path: Path, name: str, wanted: Any) -> Any:
    with _reading(path), contextlib.ExitStack() as stack:
        if not _is_direct(path):
            local = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxrl_llm-")))
            for within, file in storage.files_under(path).items():
                if "/" not in within or (within.startswith(f"{name}/") and ".." not in within.split("/")):
                    storage.download(file, local / within)
            path = local
        loaded: Any = ocp.load_checkpointables(str(storage.absolute(path)), {name: wanted})
        return loaded[name]


def _check_room(folder: Path, size: int) -> None:
    """A write that fails halfway fills the disk for everyone, and buries its cause in tracebacks."""
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < size:  # some network mounts report no size
        raise OSError(f"No space left: it needs {size / 2**20:.1f} MiB, and {disk.free / 2**20:.1f} are free")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError:
        raise  # out of memory is not the checkpoint's fault
    except Exception as error:
        raise UserError(
            f"Can't read the checkpoint {path}: {brief(error)}. "
            "If it is damaged, move it away to resume from the one before."
        ) from error


def _without_tracebacks(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a failed write with its traceback. The same error is raised to us."""
    return not (record.levelno == logging.ERROR and "orbax" in record.pathname)


def _by_path(state: TrainState) -> dict[str, Any]:
    """Flat, so that the format holds no trace of optax's classes or of its stateless parts."""
    [network] = state.params
    renamed = {} if network == "policy" else {"updates": f"{network}_updates"}
    named = (
        (jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in jax.tree.leaves_with_path(state)
    )
    return {renamed.get(path, path): leaf for path, leaf in named}
