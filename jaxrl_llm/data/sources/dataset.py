"""Datasets: the rows of one source or several, read when they are asked for."""

import bisect
import contextlib
import dataclasses
import hashlib
import heapq
import itertools
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_llm.data.formats.layouts import Layout, Parse
from jaxrl_llm.data.formats.rows import Row, make_row
from jaxrl_llm.data.sources.files import FileReader
from jaxrl_llm.data.sources.held_out import choose_held_out, prompt_key
from jaxrl_llm.data.sources.locations import choose_split, open_source, split_sources
from jaxrl_llm.data.sources.records import ListedRecords, Records
from jaxrl_llm.errors import UserError
from jaxrl_llm.safe_text import redact

Source = str | Path | Iterable[Mapping[str, Any]]
_CHECKED_IN_FULL = 50_000
_CHECKED_OF_MORE = 10_000  # the size of the sample, for more rows than that
_LONGEST_KEPT = 100


class ParsedRows(Sequence[Row]):
    """The rows of all the files, in order. A row's id is its index. Reading a malformed one raises UserError."""

    def __init__(self, files: Sequence[Records], layout: Layout, parse: Parse) -> None:
        self.files, self._layout, self._parse = files, layout, parse
        self.firsts = [0, *itertools.accumulate(map(len, files))]  # each file's first id, and then the end

    def __len__(self) -> int:
        return self.firsts[-1]

    def __getitem__(self, index: Any) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = bisect.bisect_right(self.firsts, id := int(index)) - 1
        return self._layout.read(self._parse, id, *self.files[number].read(id - self.firsts[number]))

    def readable(self, ids: Iterable[int]) -> Iterator[Row]:
        for id in ids:
            with contextlib.suppress(UserError):
                yield self[id]


@dataclasses.dataclass(frozen=True)
class Dataset:
    name: str
    rows: ParsedRows
    parts: dict[str, np.ndarray]  # the ids of the rows that are used, by their source's name
    # Of the rows that were checked:
    columns: list[str]
    data_sources: set[str]
    longest: list[int]  # the ids of those with the most text
    fingerprint: str
    prompts: dict[int, int]  # each one's prompt_key, by id
    # After hold_out:
    held_prompts: Collection[int | None] = ()
    is_regrouped: bool = False  # keeping each prompt's rows together gave another split than a split by row

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate(list(self.parts.values()))

    @property
    def digests(self) -> set[str]:
        return {file.digest for file in self.rows.files if file.digest and len(file)}

    def first(self, count: int) -> "Dataset":
        """With only the first `count` rows of each part, or with all if that is 0."""
        return dataclasses.replace(self, parts={name: ids[: count or None] for name, ids in self.parts.items()})

    def hold_out(self, amount: float) -> tuple["Dataset", "Dataset"]:
        """Splits off a share, or from 1 a count, of the rows. The run's seed plays no part, so a sweep shares them."""
        total = len(self.rows)
        count = max(1, round(amount * total)) if amount < 1 else int(amount)
        order, is_held = np.empty(total, int), np.zeros(total, bool)
        order[np.random.RandomState(0).permutation(total)] = np.arange(total)
        ids, prompts = choose_held_out(
            order, count, self.prompts, lambda id: next(map(prompt_key, self.rows.readable([id])), None)
        )
        is_held[list(ids)] = True
        kept = {name: ids[~is_held[ids]] for name, ids in self.parts.items()}
        if empty := next((name for name, ids in kept.items() if not len(ids)), None):
            raise UserError(
                f"data.held_out={amount:g} leaves none of the rows of {empty} to train on. Rows with the same prompt "
                "are held out together."
            )
        held = np.random.RandomState(0).permutation(np.flatnonzero(is_held))  # so that its first rows are a sample
        is_regrouped = ids != set(order[:count].tolist())
        return (
            dataclasses.replace(self, parts=kept, held_prompts=prompts, is_regrouped=is_regrouped),
            dataclasses.replace(self, parts={"held_out": held}),
        )

    def withholds(self, row: Row) -> bool:
        """Whether its prompt is held out. In a large dataset, `ids` has some such rows that were never read."""
        return bool(self.held_prompts) and prompt_key(row) in self.held_prompts

    def mix(self, amounts: Sequence[float | int], seed: int) -> "Dataset":
        """A float is a multiple of a part's size, and an int a count. Rows repeat only once all have been used."""
        if len(amounts) != len(self.parts):
            raise UserError(f"data.amounts has {len(amounts)} amounts for {len(self.parts)} sources.")
        parts = {}
        for number, ((name, ids), amount) in enumerate(zip(self.parts.items(), amounts, strict=True)):
            if isinstance(amount, int) and 0 < amount < min(10, len(ids)):
                message = "data.amounts takes %d row(s) of %s. For that many times its size, write %d.0."
                logging.getLogger(__name__).warning(message, amount, name, amount)
            copies, more = divmod(amount if isinstance(amount, int) else round(amount * len(ids)), len(ids))
            chosen = np.sort(np.random.RandomState([seed, number]).permutation(ids)[:more])
            parts[name] = np.concatenate([np.tile(ids, copies), chosen])
        if not any(map(len, parts.values())):
            raise UserError("data.amounts leaves no rows.")
        return dataclasses.replace(self, parts=parts)


def shared_prompts(train: Dataset, held_out: Dataset) -> list[tuple[Row, Row]]:
    """Each evaluation row whose prompt is trained on, after the first training row that has it. Reads every row."""
    # A built-in environment's episodes may differ by their seed alone.
    waiting: dict[int, list[Row]] = {}
    for row in held_out.rows.readable(held_out.ids):
        if not row.where.startswith("env:") and not train.withholds(row):
            waiting.setdefault(prompt_key(row), []).append(row)
    rows = train.rows.readable(np.unique(train.ids) if waiting else ())
    return [(row, other) for row in rows for other in waiting.pop(prompt_key(row), ())]


def load_dataset(
    source: Source | Mapping[str, Source],
    key: str,
    *,
    held_out: bool = False,
    parse: Parse = make_row,
    layout: Layout = Layout(),  # noqa: B008 (frozen)
    apart_from: Dataset | None = None,
) -> Dataset:
    """Checks the rows before a model is loaded: all of them, or an even sample of a large dataset.

    `key` names the source in errors. Globs and folders leave out the files of `apart_from`.
    """
    if isinstance(source, Mapping) and type(source).__name__.endswith("DatasetDict"):  # of splits, not a mixture
        source = source[choose_split(key, "", list(map(str, source)), held_out)]
    reader, taken = FileReader(layout.known_columns, layout.encoding), apart_from.digests if apart_from else set()
    sources = dict(_named(source, key))
    opened = {name: _open(one, key, held_out, reader, taken) for name, one in sources.items()}
    shown = {name: redact(one) if isinstance(one, str) else name for name, one in sources.items()}
    name = ", ".join(dict.fromkeys(files[0].name if len(files) == 1 else shown[x] for x, files in opened.items()))
    parts, start = {}, 0
    for part, files in opened.items():
        parts[part] = np.arange(start, start := start + sum(map(len, files)))
        if not len(parts[part]):
            fix = 'Set data.eval="" to train without evaluation.' if held_out else "Give one object on each line."
            raise UserError(f"{key}: {files[0].name if files else part} is empty: it has no rows. {fix}")
    return _checked(name, ParsedRows([file for files in opened.values() for file in files], layout, parse), parts)


def _named(source: Source | Mapping[str, Source], key: str) -> list[tuple[str, Source]]:
    """Each source of a mixture, under a name of its own."""
    entries: list[tuple[str, Source]]
    if isinstance(source, Mapping):
        if any(isinstance(one, list) and one and not isinstance(one[0], Mapping) for one in source.values()):
            raise UserError(f"{key} should be a list of rows, each a dict, or named lists of rows; not columns.")
        entries = [(str(name), one) for name, one in source.items()]
    else:
        entries = list(map(_with_name, split_sources(source))) if isinstance(source, str) else [(key, source)]
    names = [name for name, _ in entries]
    if not names:
        raise UserError(f"{key} names no source.")
    return [(f"{name}_{n + 1}" if name in names[:n] else name, one) for n, (name, one) in enumerate(entries)]


def _with_name(entry: str) -> tuple[str, str]:
    """NAME=SOURCE, or else a source that is named after its file."""
    if (named := re.fullmatch(r"([\w.-]+)=(.+)", entry)) and not Path(entry.partition("/")[0]).exists():
        return named[1], named[2]
    stem = redact(entry).partition("?")[0].rstrip("/").rpartition("/")[2].partition(".")[0]
    return re.sub(r"\W+", "_", stem).strip("_") or "rows", entry


def _open(source: Any, key: str, held_out: bool, reader: FileReader, taken: Collection[str]) -> list[Records]:
    if isinstance(source, str | Path):
        return open_source(str(source), key, held_out, reader, taken)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise UserError(f"{key} should be a list of rows, each a dict, not a {type(source).__name__}.")
    rows: Any = source
    if hasattr(rows, "iloc"):  # a pandas frame
        rows = _as_lists(rows.astype(object).where(rows.notna(), None).to_dict("records"))
    is_lazy = hasattr(rows, "num_rows") and hasattr(rows, "features")  # a datasets.Dataset
    return [ListedRecords(key, rows if is_lazy else list(rows))]


def _as_lists(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return list(map(_as_lists, value)) if isinstance(value, list) else value


def _checked(name: str, rows: ParsedRows, parts: dict[str, np.ndarray]) -> Dataset:
    """Where only a sample of the rows is parsed, the fingerprint takes in the files' checksums too."""
    ids: Iterable[int] = range(len(rows))
    digest, columns, data_sources, sizes = hashlib.sha256(), set[str](), set[str](), []
    prompts = {}
    if len(rows) > _CHECKED_IN_FULL and all(file.digest for file in rows.files):
        ids = sorted({*range(1000), *range(0, len(rows), len(rows) // _CHECKED_OF_MORE), *rows.firsts} - {len(rows)})
        digest.update(repr([(len(file), file.digest) for file in rows.files]).encode())
    for row in map(rows.__getitem__, ids):
        digest.update(text := _as_json(row))
        columns.update(row.columns)
        data_sources.update(row.data_sources)
        sizes.append((len(text), row.id))
        prompts[row.id] = prompt_key(row)
    longest = [id for _, id in heapq.nlargest(_LONGEST_KEPT, sizes)]
    return Dataset(name, rows, parts, sorted(columns), data_sources, longest, digest.hexdigest()[:16], prompts)


def _plain(value: Any) -> Any:
    """What JSON has no form for counts by its type, since its repr may hold a memory address."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


_encode = json.JSONEncoder(default=_plain, skipkeys=True).encode


def _as_json(row: Row) -> bytes:
    return _encode([row.prompt, {name: x for name, x in row.columns.items() if name not in row.derived}]).encode()
