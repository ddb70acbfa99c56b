"""Reads one data file. Its content says what it is, so a wrong suffix does no harm."""

import contextlib
import errno
import functools
import gzip
import io
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from jaxrl_llm import storage
from jaxrl_llm.data.sources.downloads import local_copy
from jaxrl_llm.data.sources.records import ArrowRecords, JsonRecords, Records, Spool, not_json
from jaxrl_llm.data.sources.tables import read_table
from jaxrl_llm.errors import UserError, brief
from jaxrl_llm.safe_text import redact

MAX_ROW_CHARACTERS = 2**26
DISK_FULL = errno.ENOSPC, errno.EDQUOT
_CHUNK = 2**20
_SEPARATORS = re.compile(r"[\s,]*")
# How zip (and so xlsx), xls, zstd, xz, bzip2 and pickle files begin.
_UNREADABLE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9", b"\x80"


class FileReader:
    """`known_columns` tell a table's header from any title above it."""

    def __init__(self, known_columns: Collection[str], encoding: str) -> None:
        self._known_columns, self._encoding, self._spool = known_columns, encoding, Spool()

    def read(self, path: Path | str) -> Records:
        """Copies the records, so editing the file during a run changes nothing. Raises OSError if it can't be read."""
        name = redact(str(path))
        with _opened(local_copy(path) if storage.is_url(path) else Path(path), name) as file:
            head = file.read(8)
            file.seek(0)
            if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
                return self._read_arrow(name, file, head)
            if head.startswith(_UNREADABLE):
                raise UserError(
                    f"{name} is a spreadsheet, an archive or a pickle. Save it as CSV, JSON Lines or Parquet."
                )
            try:
                return self._read_text(name, file)
            except UnicodeError as error:
                end = file.tell() - len(getattr(error, "object", b"")) + getattr(error, "start", 0)
                file.seek(0)
                line = 1 + sum(file.read(min(_CHUNK, end - at)).count(b"\n") for at in range(0, end, _CHUNK))
                raise UserError(
                    f"{name}, line {line}: not {self._encoding or 'UTF-8'} text. Save the file as UTF-8, or name its "
                    "encoding in data.encoding, such as utf-16, cp1252 or shift_jis."
                ) from error

    def _read_arrow(self, name: str, file: IO[bytes], head: bytes) -> Records:
        import pyarrow.ipc
        import pyarrow.parquet

        checksum = 0
        while chunk := file.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
        file.seek(0)
        try:
            if head.startswith(b"PAR1"):
                batches = pyarrow.parquet.ParquetFile(file, buffer_size=_CHUNK).iter_batches(1024, use_threads=False)
            elif head.startswith(b"ARROW1"):
                batches = map((reader := pyarrow.ipc.open_file(file)).get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            return ArrowRecords(name, batches, self._spool, str(checksum))
        except (pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None) in DISK_FULL:  # which is no fault of the file's
                raise
            raise UserError(f"{name} is not a whole Parquet or Arrow file: {brief(error)}.") from error

    def _read_text(self, name: str, file: IO[bytes]) -> Records:
        text = io.TextIOWrapper(file, self._encoding or "utf-8")  # which makes every kind of line end a \n
        try:
            start = text.read(_CHUNK).lstrip("\ufeff \t\n")
            text.seek(0)
            if "\0" in start[:2]:
                raise UnicodeError  # UTF-16 without a byte-order mark is valid UTF-8
            if start and not re.match(r'\{\s*["\'}]|\[\s*([\[\]{"\d]|$)', start):  # it doesn't begin as JSON does
                return read_table(name, (line for _, line in _lines(name, text)), self._known_columns, self._spool)
            first, _, rest = start.partition("\n")
            if start.startswith("{") and rest.lstrip().startswith("{") and first.strip().endswith("}"):  # JSON Lines
                lines = ((n, row) for n, line in _lines(name, text) if (row := line.strip()))
                return JsonRecords(name, lines, self._spool)
            return JsonRecords(name, _json_values(name, text, self._known_columns), self._spool)
        finally:
            text.detach()


@contextlib.contextmanager
def _opened(path: Path, name: str) -> Iterator[IO[bytes]]:
    """The file's content, seekable and decompressed."""
    with contextlib.ExitStack() as stack:

        def copied(source: Any) -> IO[bytes]:
            copy = stack.enter_context(tempfile.TemporaryFile(prefix="jaxrl_llm-"))
            shutil.copyfileobj(source, copy, _CHUNK)
            copy.seek(0)
            return copy

        file: IO[bytes] = stack.enter_context(path.open("rb"))
        file = file if file.seekable() else copied(file)
        is_gzip = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        try:
            file = copied(gzip.GzipFile(fileobj=file)) if is_gzip else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{name} is not a whole gzip file: {error}.") from error
        yield file


def _lines(name: str, text: IO[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(functools.partial(text.readline, MAX_ROW_CHARACTERS), ""), start=1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise UserError(f"{name}, line {number}: a row may have up to {MAX_ROW_CHARACTERS:,} characters.")
        yield number, line.removeprefix("\ufeff")  # files that were joined each bring their own


def _json_values(name: str, text: IO[str], known_columns: Collection[str]) -> Iterator[tuple[int, str]]:
    """The items of an array, or objects one after another over any number of lines, read a chunk at a time."""
    decode, buffer, at, line, in_array, is_first = json.JSONDecoder().raw_decode, "", 0, 1, False, True
    while True:
        start = _SEPARATORS.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_array else "[", at) or buffer.startswith("\ufeff", at):
            in_array, at = in_array != (buffer[at] != "\ufeff"), at + 1
            continue
        try:
            value, end = decode(buffer, at)
        except (ValueError, RecursionError) as error:
            waiting = len(buffer) - at
            if waiting < MAX_ROW_CHARACTERS and (more := text.read(max(_CHUNK, waiting))):
                buffer, at = buffer[at:] + more, 0
                continue
            if waiting >= MAX_ROW_CHARACTERS:
                limit = ValueError(f"or one value has over {MAX_ROW_CHARACTERS:,} characters")
                raise not_json(f"{name}, line {line}", limit) from error
            if waiting or in_array:
                where = line + buffer.count("\n", at, getattr(error, "pos", at))
                raise not_json(f"{name}, line {where}", error) from error
            return
        wrapped = _wrapped_rows(value, known_columns) if is_first and not in_array else None
        yield from ((line, json.dumps(row)) for row in wrapped) if wrapped else [(line, buffer[at:end])]
        line, at, is_first = line + buffer.count("\n", at, end), end, False


def _wrapped_rows(value: Any, known_columns: Collection[str]) -> list[Any] | None:
    """The rows of a file such as {"version": 1, "data": [...]}, or None if `value` is itself a row."""
    if not isinstance(value, dict) or any(name.strip().lower() in known_columns for name in value.keys() - {"dataset"}):
        return None
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 else None
