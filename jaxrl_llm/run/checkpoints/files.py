"""One checkpoint's files, through Orbax: its arrays in state/, and a JSON record of everything else in run/."""

import contextlib
import glob
import json
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from etils import epath
from orbax.checkpoint import v1 as ocp

from jaxrl_llm import storage
from jaxrl_llm.errors import StorageError, UserError, brief
from jaxrl_llm.parallel import hosts
from jaxrl_llm.run.checkpoints.checksums import checksums
from jaxrl_llm.run.checkpoints.names import MARKER, saved_steps
from jaxrl_llm.run.checkpoints.orbax_noise import quiet_orbax
from jaxrl_llm.run_format import check_format

_RECORD, _SIZES = "run/data.json", "sizes.json"
_BUFFER_BYTES = 2**28  # in flight, beside the largest single transfer, which Orbax would else refuse
_STALL_SECONDS = 1200
_ORBAX_SECONDS = 7 * 86400  # its deadline is for a whole save, however well that is going. Ours is for a stall
_NOT_DAMAGE = (
    "ABORTED",
    "DEADLINE_EXCEEDED",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "UNAUTHENTICATED",
    "UNAVAILABLE",
)


def is_direct(path: Path) -> bool:
    """Whether Orbax can use it. A checkpoint at any other URL passes through a local folder."""
    return not storage.is_url(path) or str(path).startswith("gs://")


def start_writing(path: Path, arrays: Mapping[str, jax.Array], record: Mapping[str, Any]) -> Callable[[], None]:
    """Every host calls it. It returns once the arrays are off the devices, with a function that waits for the rest."""
    record = {**record, "checksums": {name: checksums(array) for name, array in arrays.items()}}
    context = _context(max(shard.data.nbytes for array in arrays.values() for shard in array.addressable_shards))
    context.array.saving.use_compression = False  # float32 weights hardly compress, and trying takes a core
    context.asynchronous.timeout_secs = _ORBAX_SECONDS
    # Left to choose, Orbax would make an array of each number, such as each token that was sampled ahead.
    context.checkpointables.registry = ocp.handlers.local_registry()
    context.checkpointables.registry.add(ocp.handlers.JsonHandler, checkpointable_name="run")
    with context:
        saving = ocp.save_checkpointables_async(str(path), {"state": arrays, "run": record | {"crc32": _crc(record)}})

    def wait() -> None:
        seen = None
        while True:
            start = time.monotonic()
            try:
                return saving.result(_STALL_SECONDS)
            except TimeoutError:
                if time.monotonic() - start < _STALL_SECONDS:  # the save's own
                    raise
            if seen == (seen := _sizes(path.parent)):
                raise TimeoutError(f"Nothing more was written for {_STALL_SECONDS} s")

    return wait


def reopen(path: Path) -> None:
    """Raises unless the record is whole, and Orbax can open each array that it lists. One host may call it alone."""
    listed = _parse_record(path)["checksums"]
    with _context():
        found = ocp.checkpointables_metadata(str(path)).metadata.get("state") or {}
    if missing := listed.keys() - found.keys():
        raise ValueError(f"{len(missing)} of its {len(listed)} arrays can't be opened again")
    with contextlib.suppress(StorageError):  # they only serve to name a damaged file
        storage.replace(path / _SIZES, json.dumps(_sizes(path)))


def upload(local: Path, path: Path) -> None:
    (local / MARKER).touch()
    storage.upload(local, path, last=MARKER)


def read_record(path: Path) -> dict[str, Any]:
    with _reading(path):
        if (path / "run" / "_METADATA").exists():  # format 1 has a tree of arrays
            return _load(path, "run", None, _context())
        return _parse_record(path)


def read_arrays(path: Path, wanted: Mapping[str, Any], expected: Mapping[str, Mapping[str, int]]) -> dict[str, Any]:
    """Reads into the shardings and types of `wanted`, and verifies the `expected` checksums. Every host calls it."""
    context = _context(4 * max(leaf.size for leaf in wanted.values()))  # a shard may need all of a stored array
    context.pytree.loading.partial_load = True
    with _reading(path):
        arrays = _load(path, "state", wanted, context)
    for name, array in arrays.items():
        if name in expected and checksums(array)[array.dtype.name] != expected[name][array.dtype.name]:
            raise _unreadable(path, f"the data of {name}, in {path / 'state'}, doesn't match its checksum")
    return arrays


def _load(path: Path, name: str, wanted: Any, context: ocp.Context) -> dict[str, Any]:
    # Orbax gives the slowest host five minutes to catch up. Our own wait lasts as long as that host lives.
    context.multiprocessing.active_processes = {ocp.multihost.process_index()}
    with context, contextlib.ExitStack() as stack:
        if not is_direct(path):
            local = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxrl_llm-")))
            for within, file in storage.files_under(path).items():
                if "/" not in within or (within.startswith(f"{name}/") and ".." not in within.split("/")):
                    storage.download(file, local / within)
            path = local
        loaded: Any = ocp.load_checkpointables(str(storage.absolute(path)), {name: wanted})
    return dict(loaded[name])


def _parse_record(path: Path) -> dict[str, Any]:
    record = json.loads((path / _RECORD).read_bytes())
    check_format(record, path)
    if record.pop("crc32", None) != _crc(record):
        raise ValueError(f"{path / _RECORD} doesn't match its checksum")
    return dict(record)


def _crc(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record).encode())


def _sizes(folder: Path) -> dict[str, int]:
    """The size of each file under it. In a bucket all are 0, since an object is either whole or absent."""
    found = {}
    for within, file in storage.files_under(folder).items():
        with contextlib.suppress(FileNotFoundError):
            found[within] = 0 if storage.is_url(file) else file.stat().st_size
    return found


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, jax.errors.JaxRuntimeError, MemoryError):
        raise  # out of memory is not the checkpoint's fault
    except Exception as error:
        cause = _first_cause(error)
        if not is_damage(error):
            raise StorageError(f"Can't read the checkpoint {path}: {brief(cause)}. Try again.") from error
        raise _unreadable(path, _damaged_file(path) or brief(cause)) from error
    hosts.gather(None)


def is_damage(error: BaseException) -> bool:
    """Whether a read failed because the files are damaged, and not because the storage couldn't be reached."""
    cause = _first_cause(error)
    is_io = isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
    return not (is_io or str(cause).startswith(_NOT_DAMAGE))  # TensorStore's status codes


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


def _damaged_file(path: Path) -> str | None:
    """Orbax's errors don't say which file it couldn't read."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        now = _sizes(path)
        for name, size in json.loads((path / _SIZES).read_bytes()).items():
            if name not in now:
                return f"{path / name} is missing"
            if now[name] < size and not storage.is_url(path):
                return f"{path / name} is cut short, to {now[name]} of its {size} bytes"
    record = ["run/_METADATA", "run/_strings.json"] if (path / "run" / "manifest.ocdbt").exists() else [_RECORD]
    others = [f"state/array_metadatas/{file.name}" for file in storage.children(path / "state" / "array_metadatas")]
    for name in ("_CHECKPOINT_METADATA", *record, "state/_METADATA", "state/_sharding", *others):
        try:
            json.loads((path / name).read_bytes())
        except FileNotFoundError:
            return f"{path / name} is missing"
        except ValueError as damage:
            return f"{path / name} is cut short or overwritten ({damage})"
    return None


def _unreadable(path: Path, damage: str) -> UserError:
    earlier = [step for step in saved_steps(path.parent) if step < int(path.name)]
    way_on = (
        f"move it out of {path.parent} to go on from step {earlier[-1]}"
        if earlier
        else "start again in another workdir, since there is no earlier checkpoint"
    )
    return UserError(f"Can't read the checkpoint {path}: {damage}. Restore it from a copy, or {way_on}.")


def _context(largest_bytes: int = 0) -> ocp.Context:
    quiet_orbax()
    context = ocp.Context()
    context.file.path_class = _LiteralPath
    context.memory.write_concurrent_bytes = context.memory.read_concurrent_bytes = largest_bytes + _BUFFER_BYTES
    return context


class _LiteralPath(epath.gpath.PosixGPath):
    """epath reads a folder's own name as part of the pattern, so Orbax would find none of its files in `run[1]`."""

    def glob(self, pattern: str) -> Iterator[Any]:
        return map(type(self), epath.Path(glob.escape(str(self))).glob(pattern))
