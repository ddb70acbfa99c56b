"""Room for snapshots of the weights: host memory up to a budget, and beyond it a file that the system pages out."""

import gc
import mmap
import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO

import numpy as np
import psutil

from jaxrl_llm.errors import writing
from jaxrl_llm.vllm_plugin import wire

_MAP_BYTES = 2**28  # each mapping holds a file descriptor, so buckets share them


class SnapshotMemory:
    def __init__(self, budget_bytes: int = 0) -> None:
        self._room = budget_bytes or psutil.virtual_memory().total // 3
        self._spare: dict[int, list[np.ndarray]] = {}  # by bucket
        self._file: IO[bytes] | None = None
        self._mapped = np.empty(0, np.uint8)  # and not yet handed out
        self._lock = threading.Lock()

    def reclaim(self, bucket: int) -> None:
        """Collects garbage before more memory is taken. A failed server's error keeps snapshots alive in a cycle."""
        if bucket in self._spare and not self._spare[bucket]:
            gc.collect()

    def keep(self, bucket: int, values: wire.Bits) -> wire.Bits:
        """Copies `values`, if possible into an earlier snapshot's memory, since new pages cost more than the upload."""
        with self._lock:
            spare = self._spare.setdefault(bucket, [])
            memory = spare.pop() if spare else self._allocate(values.nbytes)
        kept = np.frombuffer(memory.data, values.dtype)
        kept[:] = values
        weakref.finalize(kept, spare.append, memory)
        return kept

    def close(self) -> None:
        self._spare, self._mapped = {}, np.empty(0, np.uint8)
        if self._file:
            self._file.close()

    def _allocate(self, size: int) -> np.ndarray:
        if size <= self._room:
            self._room -= size
            return np.empty(size, np.uint8)
        if size > len(self._mapped):
            self._mapped = self._map_more()
        memory, self._mapped = self._mapped[:size], self._mapped[size:]
        return memory

    def _map_more(self) -> np.ndarray:
        with writing(Path(tempfile.gettempdir())):
            self._file = self._file or tempfile.TemporaryFile(prefix="jaxrl_llm-")  # noqa: SIM115
            end = self._file.seek(0, os.SEEK_END)
            self._file.truncate(end + _MAP_BYTES)
            if hasattr(os, "posix_fallocate"):  # a full disk is then an error now, and not a SIGBUS later
                os.posix_fallocate(self._file.fileno(), end, _MAP_BYTES)
            return np.frombuffer(mmap.mmap(self._file.fileno(), _MAP_BYTES, offset=end), np.uint8)
