"""CSV and TSV. Every cell stays text, so that an answer such as 007 or 1/2 is never retyped."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from jaxrl_llm.data.formats.layouts import plain_name
from jaxrl_llm.data.sources.records import JsonRecords, Spool
from jaxrl_llm.errors import UserError

_LINES_BEFORE_THE_HEADER = 30
_STRUCTURED = ("extra_info", "reward_model")  # columns whose cells may hold JSON
_TOTAL = re.compile(r"\s*(grand )?totals?:?\t[\W\d]*", re.IGNORECASE)


class _Header(NamedTuple):
    """A line near the top, split at one delimiter, that may be the header."""

    line: int
    delimiter: str
    cells: list[str]
    known: list[int]  # the indices of the cells that name a known column
    width: int  # up to its last cell that isn't empty
    is_spaced: bool  # a space follows a delimiter, as in prose


def read_table(name: str, lines: Iterator[str], known_columns: Collection[str], spool: Spool) -> JsonRecords:
    csv.field_size_limit(max(csv.field_size_limit(), 2**26))
    top = list(itertools.islice(lines, _LINES_BEFORE_THE_HEADER))
    skipped, delimiter, header, _, width, is_spaced = _find_header(name, top, known_columns)
    if repeated := next((x for x in header if x and list(map(plain_name, header)).count(plain_name(x)) > 1), None):
        raise UserError(f"{name}, line {skipped}: there are two columns named {repeated!r}.")

    def rows() -> Iterator[tuple[int, str]]:
        reader = csv.reader(
            itertools.chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
        )
        number, last, may_end_empty = skipped + 1, (0, [""]), False
        first_lines: dict[int, int] = {}  # by a row's number of cells, the first line that has so many
        try:
            for cells in reader:
                if "".join(cells).strip() and cells != header:  # files that were joined repeat it
                    if len(cells) < width or "".join(cells[width:]).strip():
                        raise csv.Error(f"it has {len(cells)} cells, and the header {width}")
                    if delimiter == "\t" and (joined := _rows_joined_by_a_quote(cells)):
                        raise csv.Error(f"a quote seems to join {joined} whole rows (if they are one, save it as CSV)")
                    first_lines.setdefault(len(cells), number)
                    last, may_end_empty = (number, cells), may_end_empty or not cells[width - 1]
                    yield number, json.dumps(cells)
                number = skipped + reader.line_num + 1
            if may_end_empty and len(first_lines) > 1:  # an unquoted delimiter may have filled an empty last cell
                number = first_lines[most := max(first_lines)]
                raise csv.Error(f"it has {most} cells, and other rows {min(first_lines)}")
        except csv.Error as error:
            raise UserError(
                f"{name}, line {number}: {error}. A cell that holds {delimiter!r}, a line break or a quote goes in "
                "quotes, with its own quotes doubled."
            ) from error
        if _TOTAL.fullmatch("\t".join(last[1])):
            raise UserError(f"{name}, line {last[0]}: this looks like a spreadsheet's total. Delete it, or move it up.")

    def as_record(cells: list[str]) -> dict[str, Any]:
        record: dict[str, Any] = {x.strip(): cell or None for x, cell in zip(header, cells, strict=False) if x.strip()}
        for column in record:
            if plain_name(column) in _STRUCTURED and (record[column] or "").startswith("{"):
                with contextlib.suppress(ValueError, RecursionError):
                    record[column] = json.loads(record[column])
        return record

    return JsonRecords(name, rows(), spool, as_record)


def _rows_joined_by_a_quote(cells: list[str]) -> int:
    """How many rows a stray quote has made into these cells, or 0. Many programs write TSV without quoting."""
    text = "\t".join(cells)
    tabs = [line.count("\t") for line in text.split("\n")]
    has_quoting = '"' in text  # a doubled quote shows that the file's writer does quote
    return len(tabs) if len(tabs) > 1 and not has_quoting and set(tabs) == {len(cells) - 1} != {0} else 0


def _is_rival(row: _Header, best: _Header) -> bool:
    """Whether `row` could be the header instead: it is above `best` and no title, or `best` could be its title."""
    if row.line < best.line:
        is_title = row.is_spaced > best.is_spaced or sum(map(bool, row.cells)) < max(sum(map(bool, best.cells)), 2)
        return row.delimiter == best.delimiter and not is_title
    is_alike = row.delimiter == best.delimiter or (best.width == 1 and row.line <= best.line + 2)
    could_be = is_alike and row.line > best.line and row.cells != best.cells and len(row.known) == len(best.known)
    return could_be and (row.width > best.width or best.is_spaced > row.is_spaced or row.known == best.known)


def _find_header(name: str, lines: list[str], known_columns: Collection[str]) -> _Header:
    """The first row with the most known names, unless another could as well be the header."""
    rows = []
    for delimiter in "\t,;|" if ".tsv" in name.lower() else ",;\t|":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            names, width = list(map(plain_name, cells)), max((n + 1 for n, x in enumerate(cells) if x), default=0)
            known = sorted(map(names.index, set(names) & set(known_columns)))
            is_spaced = f"{delimiter} " in lines[reader.line_num - 1]
            rows.append(_Header(reader.line_num, delimiter, cells, known, width, is_spaced))
    best = max(rows, key=lambda row: (len(row.known), -row.line, len(row.cells)))
    rivals = [row for row in rows if _is_rival(row, best)]
    if rival := next((row for row in rivals if row.known), None):
        above, below = sorted([best.line, rival.line])
        raise UserError(
            f"{name}: line {above} and line {below} could each be the header. Delete any title above the header, or "
            f"move line {below} to the end if it is a row."
        )
    if len(best.known) > bool(rivals):
        return best
    first = next(line for line in lines if line.strip()).strip()
    raise UserError(
        f"{name} is not JSON or Parquet, and as a table it has no header with a column such as `prompt` or "
        f"`question`. It begins {first[:100]!r}. Name its columns in data.columns, such as prompt=Input."
    )
