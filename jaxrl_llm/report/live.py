"""Keeps a run's report.html current while it trains."""

import logging
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from jaxrl_llm import storage
from jaxrl_llm.report.page import FILE_NAME, read_run, render, write_page

_SHARE_OF_TIME = 0.01
_MIN_SECONDS_APART = 2.0  # a bucket takes one write a second to an object
_DEADLINE_SECONDS = 600


class LiveReport:
    """The longer a write takes, the longer it waits before the next."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._due, self._has_warned = folder, -math.inf, False

    def refresh(self) -> None:
        """Writes the page if it is due. Only the first is built here, so that a short run starts no process."""
        if time.monotonic() >= self._due:
            self._attempt(_write if self._due == -math.inf else _write_in_child)

    def write(self) -> None:
        self._attempt(_write)

    def _attempt(self, write: Callable[[Path], None]) -> None:
        start = time.monotonic()
        try:
            write(self._folder)
        except Exception as error:  # no page is worth a run
            if not self._has_warned:
                logging.getLogger(__name__).warning("%s was not updated: %r. The run goes on.", FILE_NAME, error)
            self._has_warned = True
        self._due = start + max((time.monotonic() - start) / _SHARE_OF_TIME, _MIN_SECONDS_APART)


def _write(folder: Path) -> None:
    write_page(folder / FILE_NAME, render([read_run(folder, folder.name or "run")]))


def _write_in_child(folder: Path) -> None:
    """In the trainer, the analysis would compete with the sampler for the GIL, and Python would keep its memory."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=os.fsencode(str(folder)),  # a URL may hold a secret, which arguments would show to other users
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stderr=subprocess.DEVNULL,
        timeout=_DEADLINE_SECONDS,
        start_new_session=True,  # Ctrl-C is the trainer's
    )
    if child.returncode:  # it may lack a file system or credentials that were set up in Python
        _write(folder)


if __name__ == "__main__":
    _write(storage.locate(os.fsdecode(sys.stdin.buffer.read())))
