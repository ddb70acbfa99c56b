"""A source's records, by index. Those of a file are copied to disk, rather than held as Python objects."""

import array
import bisect
import json
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxrl_llm.errors import UserError, brief

_IN_MEMORY_BYTES = 2**24
_WRITE_BYTES = 2**18
_SLICE_BYTES = 2**16


class Spool:
    """The one temporary file that a dataset's files are copied to, so that thousands of shards need one descriptor."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, prefix="jaxrl_llm-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size = 0

    def append(self, data: bytes | bytearray) -> None:
        self._file.seek(self.size)
        self.size += self._file.write(data)

    def read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


class ListedRecords:
    """Anything with a length and an index, such as a list or a `datasets.Dataset`."""

    def __init__(self, name: str, items: Sequence[Any]) -> None:
        self.name, self._items = name, items
        self.digest = "" if isinstance(items, list) else str(len(items))

    def __len__(self) -> int:
        return len(self._items)

    def read(self, index: int) -> tuple[str, Any]:
        return f"{self.name}[{index}]", self._items[index]


class JsonRecords:
    """JSON texts, each parsed when it is read."""

    def __init__(
        self, name: str, lines: Iterable[tuple[int, str]], spool: Spool, finish: Callable[[Any], Any] = lambda x: x
    ) -> None:
        """`lines` are each record's line number and text. `finish` makes the record from its JSON."""
        self.name, self._spool, self._finish = name, spool, finish
        self._numbers, self._offsets = array.array("q"), array.array("q", [spool.size])
        checksum, pending = 0, bytearray()
        for number, text in lines:
            if len(pending) > _WRITE_BYTES:  # a write for each row would take half of the time
                spool.append(pending)
                checksum, pending = zlib.crc32(pending, checksum), bytearray()
            pending += text.encode("utf-8", "surrogatepass")
            self._numbers.append(number)
            self._offsets.append(spool.size + len(pending))
        spool.append(pending)
        self.digest = f"{zlib.crc32(pending, checksum)}/{spool.size - self._offsets[0]}"

    def __len__(self) -> int:
        return len(self._numbers)

    def read(self, index: int) -> tuple[str, Any]:
        where = f"{self.name}, line {self._numbers[index]}"
        text = self._spool.read(self._offsets[index], self._offsets[index + 1]).decode("utf-8", "surrogatepass")
        try:
            return where, self._finish(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise not_json(where, error) from error


class ArrowRecords:
    """Arrow record batches, rewritten uncompressed in small slices, so that any one row is quick to read."""

    def __init__(self, name: str, batches: Iterable[Any], spool: Spool, digest: str) -> None:
        import pyarrow

        self.name, self._spool, self.digest = name, spool, digest
        self._firsts, self._offsets = [0], [spool.size]  # of each slice: its first row, and its first byte
        self._last: tuple[int, Any] = -1, None  # the slice that was read last, and its number
        for batch in batches:
            step = max(1, len(batch) * _SLICE_BYTES // max(batch.nbytes, 1))
            if any(pyarrow.types.is_dictionary(field.type) for field in batch.schema):  # such as pandas's categories
                columns = [x.dictionary_decode() if hasattr(x, "dictionary") else x for x in batch.columns]
                batch = pyarrow.record_batch(columns, names=batch.schema.names)
            self._schema = batch.schema
            for start in range(0, len(batch), step):
                spool.append((part := batch.slice(start, step)).serialize())
                self._firsts.append(self._firsts[-1] + len(part))
                self._offsets.append(spool.size)

    def __len__(self) -> int:
        return self._firsts[-1]

    def read(self, index: int) -> tuple[str, Any]:
        import pyarrow.ipc

        number = bisect.bisect_right(self._firsts, index) - 1
        if number != self._last[0]:
            data = pyarrow.py_buffer(self._spool.read(self._offsets[number], self._offsets[number + 1]))
            self._last = number, pyarrow.ipc.read_record_batch(data, self._schema)
        [record] = self._last[1].slice(index - self._firsts[number], 1).to_pylist(maps_as_pydicts="lossy")
        return f"{self.name}, row {index + 1}", record


# `read(index)` gives where a record is, for errors, and the record. `digest` is a checksum of all of a file, or the
# size of a `datasets.Dataset`. That of a list is empty, since all of its rows are checked.
Records = ListedRecords | JsonRecords | ArrowRecords


def not_json(where: str, error: Exception) -> UserError:
    cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else brief(error)
    return UserError(f"{where}: not valid JSON ({cause}).")
