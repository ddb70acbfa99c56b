"""Puts a model's files into a folder, so that it holds a whole model at every moment, and loses no other file.

A bucket can't swap folders, but it replaces one file at a time, as a disk does. A loader reads model.safetensors if
there is one, and else the shards that the index lists. So new shards take names that the index doesn't list, and the
folder turns from the old weights to the new when one of those two files is replaced or removed.
config.json comes last, so that a folder's first model isn't seen before it is whole.
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors

from jaxrl_llm import storage
from jaxrl_llm.errors import writing
from jaxrl_llm.models.hf.pretrained import WEIGHTS, WEIGHTS_INDEX
from jaxrl_llm.parallel import hosts

_STAGING = ".jaxrl_llm-partial"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}(-b)?\.safetensors")


@dataclasses.dataclass(frozen=True)
class Output:
    folder: Path
    staging: Path  # local
    old_shards: list[str]

    def shard_names(self, count: int) -> list[str]:
        usual = [f"model-{number + 1:05d}-of-{count:05d}.safetensors" for number in range(count)]
        return [name.replace(".", "-b.") for name in usual] if set(usual) & set(self.old_shards) else usual

    def write(self, writer: Callable[[Path], object]) -> None:
        """The leader calls `writer` with the local staging folder."""

        def write() -> None:
            with writing(self.folder, safetensors.SafetensorError):
                writer(self.staging)

        hosts.on_leader(write)

    def send_shard(self) -> None:
        """Uploads a shard as soon as it is whole, so that the local disk needs room for only one."""
        if storage.is_url(self.folder):
            self.write(lambda staging: storage.upload(staging, self.folder))


@contextlib.contextmanager
def whole_or_nothing(folder: Path) -> Iterator[Output]:
    """Shards have to be written first. What is written takes the old model's place only if nothing fails."""
    is_local = not storage.is_url(folder)
    with contextlib.ExitStack() as stack:
        # A new folder is built beside its place. One that exists may be a link or a mount, on another disk.
        if not is_local:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxrl_llm-")))
        else:
            home = folder if folder.is_dir() else folder.with_name(f"{folder.name}.partial")
        output = Output(folder, home / _STAGING, hosts.on_leader(lambda: _listed_shards(folder)))
        if hosts.is_leader():
            stack.callback(_clean_up, output)
        output.write(storage.remove)
        output.write(storage.make_folder)
        yield output
        output.write(lambda _: _publish(output))


def _listed_shards(folder: Path) -> list[str]:
    with storage.storing(folder), contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        listed = dict(json.loads((folder / WEIGHTS_INDEX).read_bytes())["weight_map"]).values()
        return sorted(filter(_SHARD.fullmatch, set(listed)))
    return []


def _publish(output: Output) -> None:
    folder, files = output.folder, storage.files_under(output.staging)
    mode = output.staging.stat().st_mode & 0o666  # the umask's, where safetensors would give 0600
    for file in files.values():
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
        with contextlib.suppress(OSError):  # a mounted bucket has no modes
            file.chmod(mode)
    if storage.is_url(folder):
        storage.upload(output.staging, folder, last="config.json")
    elif folder.is_dir():
        for name in sorted(files, key=lambda name: (name == "config.json", name == WEIGHTS_INDEX)):
            storage.make_folder((folder / name).parent)
            files[name].replace(folder / name)
    else:
        output.staging.rename(folder)
    with storage.storing(folder):
        for name in (WEIGHTS, WEIGHTS_INDEX, *output.old_shards):
            if name not in files:
                (folder / name).unlink(missing_ok=True)


def _clean_up(output: Output) -> None:
    shutil.rmtree(output.staging, ignore_errors=True)
    if output.staging.parent.name == f"{output.folder.name}.partial":
        with contextlib.suppress(OSError):  # it holds more than we put there
            output.staging.parent.rmdir()
