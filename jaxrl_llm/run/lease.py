"""The lock on a run's folder: a file that its holder keeps rewriting, and that expires once that stops.

The system's own locks won't do. Buckets have none, and on NFS one can outlive its host. No two clocks are compared.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import psutil

from jaxrl_llm import storage
from jaxrl_llm.errors import StorageError, UserError, failure

_BEAT_SECONDS = 2.0  # a bucket takes one write a second to a name
_LOOK_SECONDS = 0.25


class Lease:
    def __init__(self, folder: Path, expiry_seconds: float) -> None:
        self._folder, self._file, self._expiry_seconds = folder, folder / ".lease", expiry_seconds
        self._own = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid(), "pids": _pid_space()}
        self._released, self._lost_to = threading.Event(), ""
        self._thread = threading.Thread(target=self._beat, name="jaxrl_llm-lease", daemon=True)

    def acquire(self) -> str:
        """Returns the lease's id."""
        try:
            storage.make_folder(self._folder)
            if found := self._read():
                self._outwait(found)
            self._take(is_contested=bool(found))
        except UserError:
            raise
        except Exception as error:
            raise failure(f"workdir: can't use {self._folder}: {error.__cause__ or error}", error) from error
        self._thread.start()
        return str(self._own["id"])

    def holder(self) -> str | None:
        return self._read().get("id")

    def check(self) -> None:
        if self._lost_to:
            raise StorageError(
                f"{self._folder} was taken over by {self._lost_to}, since this run seemed dead. It stops unsaved."
            )

    def release(self) -> None:
        self._released.set()
        if self._thread.is_alive():
            self._thread.join(self._expiry_seconds)
            with contextlib.suppress(Exception):  # it will expire
                if self.holder() == self._own["id"]:
                    self._file.unlink()

    def _outwait(self, found: dict[str, Any]) -> None:
        """Returns once the holder is known to be dead, and raises if it renews its lease."""
        if found.get("pids") == self._own["pids"] and not _is_running(found["pid"]):
            return
        if found.get("pids") != self._own["pids"]:
            print(f"Waiting up to {self._expiry_seconds:g} s for {_name(found)} to show that it lives.", flush=True)
        deadline = time.monotonic() + max(self._expiry_seconds, found.get("expiry_seconds", 0))
        while time.monotonic() < deadline and (now := self._read()):
            if now != found:
                raise self._in_use(now)
            time.sleep(_LOOK_SECONDS)

    def _take(self, is_contested: bool) -> None:
        """Of two runs that start together, the last to write wins. Either sees that, at the latest on its next beat."""
        if not (is_contested or storage.is_url(self._file)):
            try:
                self._file.touch(exist_ok=False)
            except FileExistsError:
                raise self._in_use(self._read()) from None
        self._write(0)
        if is_contested or storage.is_url(self._file):
            time.sleep(_LOOK_SECONDS)
            if (now := self._read()).get("id") != self._own["id"]:
                raise self._in_use(now)

    def _beat(self) -> None:
        beats = 0
        while not self._lost_to and not self._released.wait(_BEAT_SECONDS):
            with contextlib.suppress(Exception):  # the run's own writes will report a lasting fault
                if (now := self._read()).get("id") not in (None, self._own["id"]):
                    self._lost_to = _name(now)
                else:
                    self._write(beats := beats + 1)

    def _write(self, beat: int) -> None:
        storage.replace(self._file, json.dumps(self._own | {"expiry_seconds": self._expiry_seconds, "beat": beat}))

    def _read(self) -> dict[str, Any]:
        try:
            content = json.loads(self._file.read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError:  # its holder has made it, and not yet written it
            content = None
        return content if isinstance(content, dict) and content else {"host": "an unknown host"}

    def _in_use(self, holder: dict[str, Any]) -> UserError:
        return UserError(
            f"workdir: {self._folder} is in use by another run, {_name(holder)}. Stop that, or choose another."
        )


def _name(holder: dict[str, Any]) -> str:
    return f"process {holder.get('pid', '?')} on {holder.get('host')}"


def _pid_space() -> str:
    """Equal for two processes only if each can look the other up by its id."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return True
