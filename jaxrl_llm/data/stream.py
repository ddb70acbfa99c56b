"""Yields rows in an order that one number, the cursor, can resume, and accounts for those that are dropped."""

import collections
import logging
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import grain
import numpy as np

from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.data.sources.dataset import Dataset
from jaxrl_llm.errors import UserError

T = TypeVar("T")
_ROWS_TRIED_AT_START = 1000
_ROWS_WATCHED = 5000  # at a time, so that a long good stretch hides no bad one
_DROPPED_IN_A_ROW = 200_000
HELD_OUT = "its prompt is held out"
_log = logging.getLogger(__name__)


class SkipRow(Exception):
    """A well-formed row that can't be trained on. Dropped rows are counted by their `reason`.

    With `is_requested`, the user asked for such rows to be left out, so they don't count towards data.max_dropped.
    """

    def __init__(self, reason: str, detail: str = "", is_requested: bool = False) -> None:
        super().__init__(reason + detail)
        self.reason, self.is_requested = reason, is_requested


def strict_rows(dataset: Dataset) -> set[int]:
    """The first rows of each part. A malformed one shows a mistake in the data's form, and is refused, not dropped."""
    count = max(1, _ROWS_TRIED_AT_START // len(dataset.parts))
    return {id for ids in dataset.parts.values() for id in ids[:count].tolist()}


class RowStream(Generic[T]):
    """An endless run of epochs. Rows are read, and go through `encode(row, cursor)`, when they are taken."""

    def __init__(
        self, dataset: Dataset, encode: Callable[[Row, int], T], shuffle_seed: int | None, max_dropped: float = 1.0
    ) -> None:
        self._dataset, self._encode, self._all, self._max_dropped = dataset, encode, dataset.ids, max_dropped
        self._dropped: dict[int, str] = {}  # the reason by id, so that a huge row is measured once and not each epoch
        self._first: dict[str, str] = {}  # by reason: the first such row, and what is wrong with it
        self._requested = {HELD_OUT}  # the reasons that don't count towards `max_dropped`
        self._recent_rows, self._recent_reasons = 0, list[str]()  # of `take`: the rows it met, and its new drops
        epoch = grain.MapDataset.source(self._all)
        self._ids = (epoch if shuffle_seed is None else epoch.shuffle(shuffle_seed)).repeat()

    def survey(self) -> list[T]:
        """The usable rows of an even sample, and of those with the most text. Raises if too many are dropped."""
        dataset, count = self._dataset, min(len(self._all), _ROWS_TRIED_AT_START)
        edges = np.arange(count + 1) * len(self._all) // count
        spread = self._all[
            np.random.RandomState(0).randint(edges[:-1], edges[1:])
        ].tolist()  # rows may recur at a stride
        strict, more = strict_rows(dataset), [id for ids in dataset.parts.values() for id in ids[:1].tolist()]
        more += self._all[np.isin(self._all, dataset.longest)].tolist()
        found = [item for id in sorted({*spread, *more}) if (item := self._read(id, 0, is_strict=id in strict))]
        self._check_dropped(spread)
        return found

    def take(self, cursor: int, count: int, skips: Callable[[int, int], bool] | None = None) -> tuple[list[T], int]:
        """The next `count` usable rows, and the cursor after them. `skips(cursor, id)` may leave usable ones out."""
        taken: list[T] = []
        passed_over = 0
        while len(taken) < count:
            is_known = (id := int(self._ids[cursor])) in self._dropped
            if skips and skips(cursor, id):
                cursor, passed_over = cursor + 1, 0
                continue
            if item := self._read(id, cursor):
                taken.append(item)
            elif not is_known and self._dropped[id] not in self._requested:
                self._recent_reasons.append(self._dropped[id])
            passed_over = 0 if item else passed_over + 1
            if passed_over >= min(2 * len(self._all), _DROPPED_IN_A_ROW):  # twice its size holds a whole epoch
                raise self._nothing_is_usable(self._dataset.name)
            cursor, self._recent_rows = cursor + 1, self._recent_rows + 1
        self._warn_of_recent_drops()
        return taken, cursor

    def parts(self) -> dict[str, list[T]]:
        """The usable rows of each part, in order. Raises if too many are dropped."""
        found, start = {}, 0
        for name, ids in self._dataset.parts.items():
            found[name] = [item for cursor, id in enumerate(ids.tolist(), start) if (item := self._read(id, cursor))]
            start += len(ids)
            if not found[name]:
                raise self._nothing_is_usable(self._dataset.name if len(self._dataset.parts) == 1 else name)
        self._check_dropped(self._all.tolist())
        return found

    def _read(self, id: int, cursor: int, is_strict: bool = False) -> T | None:
        if id in self._dropped:
            return None
        try:
            if self._dataset.withholds(row := self._dataset.rows[id]):
                raise SkipRow(HELD_OUT)
            return self._encode(row, cursor)
        except SkipRow as skip:
            reason, what = skip.reason, f"{row.where}: {skip}"
            if skip.is_requested:
                self._requested.add(reason)
        except UserError as error:  # fixing a late row would change the data, and the run could not resume
            if is_strict:
                raise
            reason, what = "malformed", str(error).rstrip(".")
        self._dropped[id] = reason
        if reason not in self._first:
            self._first[reason] = what
            _log.warning("Dropped %s. Such rows are counted in dropped_rows.", what)
        return None

    def _check_dropped(self, ids: list[int]) -> None:
        reasons = [self._dropped[id] for id in ids if id in self._dropped]
        if len(reasons) == len(self._all):
            raise self._nothing_is_usable(self._dataset.name)
        which = "rows" if len(ids) == len(self._all) else "evenly spread rows"
        summary = self._summary(reasons, len(ids), which, "would be")
        if self._are_too_many(reasons, len(ids)):
            raise UserError(
                f"{summary}\nThat is more than data.max_dropped={self._max_dropped:g}. Fix these rows, or raise "
                "that key to go on without them. For long rows you can also set your own limit, above or below the "
                "context: data.max_prompt_tokens, or for an offline method data.max_tokens."
            )
        if reasons:
            _log.warning("%s", summary)

    def _warn_of_recent_drops(self) -> None:
        """For what the survey's sample missed. It only warns, since stopping the run would lose more."""
        if self._are_too_many(self._recent_reasons, rows := max(self._recent_rows, _ROWS_TRIED_AT_START)):
            summary = self._summary(self._recent_reasons, self._recent_rows, "latest rows", "were newly")
            _log.warning("%s\nThat is more than data.max_dropped=%g.", summary, self._max_dropped)
        elif rows < _ROWS_WATCHED:
            return
        self._recent_rows, self._recent_reasons = 0, []

    def _are_too_many(self, reasons: Iterable[str], rows: int) -> bool:
        """One row is never too many, unless none may be dropped."""
        allowed = max(self._max_dropped * rows, 1) if self._max_dropped else 0
        return sum(reason not in self._requested for reason in reasons) > allowed

    def _summary(self, reasons: list[str], rows: int, which: str, verb: str) -> str:
        counts = collections.Counter(reasons).most_common()
        return (
            f"{len(reasons):,} of {rows:,} {which} of {self._dataset.name} ({len(reasons) / rows:.1%}) {verb} dropped:"
            + "".join(f"\n  {count:,} like {self._first[reason]}." for reason, count in counts)
        )

    def _nothing_is_usable(self, name: str) -> UserError:
        return UserError(f"Every row of {name} is dropped. {'. '.join(self._first.values())}.")
