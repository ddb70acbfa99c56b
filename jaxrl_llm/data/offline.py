"""The data of the offline methods: rows that hold their completions, a step's worth at a time."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.data.batch import Example, with_values
from jaxrl_llm.data.chat.prompts import Rows
from jaxrl_llm.data.chat.replies import ReplyEncoder
from jaxrl_llm.data.formats import offline_rows
from jaxrl_llm.data.formats.layouts import Parse
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.data.limits import Longest
from jaxrl_llm.data.packing import room_needed
from jaxrl_llm.data.stream import SkipRow


class Reader(NamedTuple):
    """How one kind of row is parsed, and turned into examples."""

    parse: Parse
    encode: Callable[[Row, ReplyEncoder], list[Example]]  # they form one group. It may raise SkipRow

    @property
    def is_paired(self) -> bool:
        return self.parse is offline_rows.pair


def as_pair(chosen: Sequence[Example], rejected: Sequence[Example]) -> list[Example]:
    if [example.tokens.tolist() for example in chosen] == [example.tokens.tolist() for example in rejected]:
        raise SkipRow("`chosen` and `rejected` are identical as tokens")
    return _together(with_values(chosen, label=1) + with_values(rejected, label=0))


def _together(examples: Sequence[Example]) -> list[Example]:
    return [dataclasses.replace(example, keeps_group=True) for example in examples]


# An example's `label` is 1 if it is demonstrated, chosen or good, and else 0.
READERS = {
    "demonstrations": Reader(
        offline_rows.demonstration, lambda row, encoder: with_values(encoder.scored(row)[0], label=1)
    ),
    "pairs": Reader(offline_rows.pair, lambda row, encoder: as_pair(*encoder.scored(row))),
    "labels": Reader(
        offline_rows.labelled, lambda row, encoder: _together(with_values(encoder.scored(row)[0], label=row.labels[0]))
    ),
}


class Encoded(NamedTuple):
    row: Row
    examples: list[Example]

    @property
    def size(self) -> Longest:
        units = [self.examples] if self.examples[0].keeps_group else [[example] for example in self.examples]
        return Longest(max(map(room_needed, units)), self.row.where)


class ExampleBatch(list[Example]):
    """A step's examples. Those of one row have the same `group`."""

    tokens: int
    metrics: dict[str, float]


class Batches:
    """Offline rows as examples, a batch at a time and without end. `load_examples` makes one.

    Give it to `Run.restore` and `Run.save`, so that a resume goes on from the same row.
    """

    def __init__(self, rows: Rows, reader: Reader, batch_size: int) -> None:
        encoder = ReplyEncoder(rows.encoder, rows.limits.of_prompts(), rows.limits.of_rows())
        self.rows, self.fingerprint, self._size = rows, rows.dataset.fingerprint, batch_size
        self.stream = rows.stream(lambda row, _: Encoded(row, reader.encode(row, encoder)))
        self._cursor = self._dropped_rows = 0
        self.longest = Longest(0)

    def survey(self) -> None:
        """Measures a spread of the rows, and raises if too many would be dropped."""
        self._grouped(self.stream.survey())
        self.take(0)

    def next(self, *_: object, **__: object) -> ExampleBatch:
        """The next `batch_size` rows' examples. It takes the arguments of `Rollouts.next`, and needs none."""
        start, before = time.perf_counter(), self._cursor
        examples, self._cursor = self.take(before)
        self._dropped_rows += self._cursor - before - self._size
        batch = ExampleBatch(examples)
        batch.tokens = sum(len(example.tokens) for example in batch)
        batch.metrics = {"time/data": time.perf_counter() - start, "data/dropped_rows": self._dropped_rows}
        return batch

    def take(self, cursor: int) -> tuple[list[Example], int]:
        """The batch at any place in the stream, and the place after it."""
        rows, cursor = self.stream.take(cursor, self._size)
        return self._grouped(rows), cursor

    def sets(self) -> dict[str, list[Example]]:
        """For evaluation: all the usable rows under the name "", and each source's if there are several."""
        parts = self.stream.parts()
        sets = {"": [row for rows in parts.values() for row in rows]} | (parts if len(parts) > 1 else {})
        return {name: self._grouped(_in_fixed_order(rows)) for name, rows in sets.items()}

    def get_state(self) -> dict[str, Any]:
        return {"cursor": self._cursor, "dropped_rows": self._dropped_rows}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._cursor, self._dropped_rows = state["cursor"], state["dropped_rows"]

    def _grouped(self, rows: Sequence[Encoded]) -> list[Example]:
        self.longest = max([self.longest, *(row.size for row in rows)], key=lambda size: size.tokens)
        return [dataclasses.replace(x, group=group) for group, row in enumerate(rows) for x in row.examples]


def _in_fixed_order(rows: Sequence[Encoded]) -> list[Encoded]:
    """Shuffles in an order that only the rows' content decides, since KTO's baseline pairs each with its neighbour."""

    def content(row: Encoded) -> list[bytes]:
        return [part.tobytes() for x in row.examples for part in (x.tokens, x.loss_mask, *x.values.values())]

    ranked = sorted(rows, key=content)
    return [ranked[n] for n in np.random.RandomState(0).permutation(len(ranked))]
