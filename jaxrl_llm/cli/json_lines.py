"""A command's output of JSON Lines."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxrl_llm import storage
from jaxrl_llm.cli.output import new_path
from jaxrl_llm.errors import UserError
from jaxrl_llm.parallel import hosts


class JsonLines:
    """A file that gets its name once it is complete, or standard output if `name` is empty. Only the leader writes.

    After an error the lines so far are in NAME.partial. With `may_replace` they are cheap to make again, and removed.
    """

    def __init__(self, name: str, may_replace: Callable[[Path], bool] | None = None) -> None:
        found = name and hosts.on_leader(lambda: str(new_path(name, is_folder=False, may_replace=may_replace)))
        self._path, self._partial = storage.locate(found or "standard output"), storage.locate(f"{found}.partial")
        self._has_name, self._is_cheap, self._file = bool(name), bool(may_replace), sys.stdout

    def __enter__(self) -> None:
        if self._has_name:
            self._on_leader(self._open)

    def write(self, records: Iterable[Any]) -> None:
        lines = (json.dumps(record, default=str) + "\n" for record in records)
        self._on_leader(lambda: print("".join(lines), end="", file=self._file, flush=True))

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if self._has_name and not error:
                self._on_leader(self._finish)
        finally:
            if self._has_name and hosts.is_leader():
                with contextlib.suppress(OSError):  # all was flushed, or that has been reported
                    self._file.close()
                if self._is_cheap:
                    self._partial.unlink(missing_ok=True)

    def _open(self) -> None:
        storage.make_folder(self._path.parent)
        self._file = self._partial.open("w", encoding="utf-8")

    def _finish(self) -> None:
        self._file.close()
        if self._path.exists() and not self._is_cheap:
            raise UserError(f"{self._path} has appeared meanwhile, and is kept. The replies are in {self._partial}.")
        self._partial.rename(self._path)

    def _on_leader(self, work: Callable[[], None]) -> None:
        def explained() -> None:
            with storage.storing(self._path):
                work()

        hosts.on_leader(explained)
