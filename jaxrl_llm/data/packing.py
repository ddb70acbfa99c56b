"""Packs sequences into micro-batches of a few static shapes, storing every shared prefix once."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxrl_llm.data.batch import Batch, Example

Ids = Int[np.ndarray, " length"]
Places = dict[int, tuple[int, slice]]  # where each sequence's scored tokens are in a Batch, by its index among all
_SMALLEST_BUCKET = 128
_LOOK_AHEAD = 32  # sequences that may be passed over in search of one that fills a row


class MicroBatch(NamedTuple):
    batch: Batch
    places: Places


class PrefixTree:
    """Stores sequences as a tree in depth-first order. Each shares a prefix with the one before, so add them sorted."""

    def __init__(self) -> None:
        self.size = 0
        self.pairs = 0  # the (query, key) pairs that attention computes
        self._last: Ids = np.zeros(0, np.int32)
        self._slots: list[Ids] = []
        self._sequences: list[Ids] = []

    def growth(self, tokens: Ids) -> int:
        return len(tokens) - _shared_length(tokens, self._last)

    def add(self, tokens: Ids) -> Ids:
        """Returns the slot of each of `tokens`."""
        new = self.growth(tokens)
        shared = self._slots[-1][: len(tokens) - new] if self._slots else np.zeros(0, int)
        self._slots.append(np.concatenate([shared, np.arange(self.size, self.size + new)]))
        self._sequences.append(tokens)
        self._last, self.size = tokens, self.size + new
        self.pairs += new * (len(shared) + len(tokens) + 1) // 2
        return self._slots[-1]

    def arrays(self, size: int) -> Int[np.ndarray, "3 size"]:
        """Tokens, positions and span ends, padded with zeros."""
        tokens, positions, span_end = arrays = np.zeros((3, size), np.int32)
        for sequence, slots in zip(self._sequences, self._slots, strict=True):
            tokens[slots], positions[slots] = sequence.astype(np.int32), np.arange(len(slots))
            span_end[slots] = np.maximum(span_end[slots], slots[-1] + 1)
        return arrays

    def uses(self, size: int) -> Int[np.ndarray, " size"]:
        return np.bincount(np.concatenate([np.zeros(0, int), *self._slots]), minlength=size).astype(np.int32)


def sort_key(tokens: Ids) -> bytes:
    """Puts sequences with a common prefix side by side."""
    return tokens.astype(">u8").tobytes()


def power_of_two(size: int, at_least: int = 64) -> int:
    """Rounds a size up, so that few shapes are compiled."""
    return max(at_least, 1 << (size - 1).bit_length())


def bucket_sizes(budget: int) -> list[int]:
    """The row sizes that may get compiled, smallest first: 1, 2, 4, 6 and 8 eighths of the budget."""
    halvings = [budget >> n for n in (3, 2, 1) if budget >> n >= _SMALLEST_BUCKET]
    return halvings + [budget * 3 // 4] * (budget // 4 >= _SMALLEST_BUCKET) + [budget]


def grown(budget: int, tokens: int) -> int:
    """The budget for a sequence or group of this size: doubled until it fits."""
    return budget * power_of_two(-(-tokens // budget), at_least=1)


def pack(examples: Sequence[Example], shards: int, budget: int) -> Iterator[MicroBatch]:
    """Packs examples into micro-batches with one row for each of `shards`.

    A sequence is never split between rows, nor is a group with `keeps_group`. Rows hold `budget` tokens, though the
    last micro-batch may use a smaller bucket. Every shard waits for the slowest, so full rows with similar attention
    cost go together, and the remainder is spread evenly. A sequence or group over the budget is packed apart, in a
    `grown` row.
    """
    if len({_kind(example) for example in examples}) > 1:
        raise ValueError(
            "The examples of one pass need the same temperature and logits_processor, and values of the same names. "
            "Either all have `kept` or none, and likewise `experts`."
        )
    totals = [len(x.targets_at) for x in examples for _ in range(len(x.starts) + 1)]
    examples = [sequence for example in examples for sequence in example.sequences()]
    members: dict[tuple[bool, int], list[int]] = collections.defaultdict(list)
    for index in _in_prefix_order(examples):
        is_whole = examples[index].keeps_group
        members[is_whole, examples[index].group if is_whole else index].append(index)
    by_budget: dict[int, list[_Unit]] = collections.defaultdict(list)
    for unit in (_Unit.of(examples, indices) for indices in members.values()):
        by_budget[grown(budget, unit.size)].append(unit)
    for size, units in by_budget.items():
        yield from (_assemble(examples, totals, *rows) for rows in _pack(examples, units, shards, size))


def room_needed(examples: Sequence[Example]) -> int:
    """The smallest row that holds all of `examples`."""
    return _Unit.of(examples, _in_prefix_order(examples)).size


class _Unit(NamedTuple):
    """Examples that go into one row together."""

    indices: list[int]
    later_tokens: int  # how many tokens the examples after the first add to the row
    scored: int
    size: int

    @classmethod
    def of(cls, examples: Sequence[Example], indices: list[int]) -> "_Unit":
        inputs = [examples[index].inputs for index in indices]
        later = sum(len(b) - _shared_length(a, b) for a, b in itertools.pairwise(inputs))
        scored = sum(len(examples[index].targets_at) for index in indices)
        return cls(indices, later, scored, max(len(inputs[0]) + later, scored))


class _Row(NamedTuple):
    tree: PrefixTree
    slots: dict[int, Ids]  # by example index


def _kind(x: Example) -> tuple[Any, ...]:
    return x.temperature, x.logits_processor, x.kept is None, x.experts is None, *sorted(x.values)


def _in_prefix_order(examples: Sequence[Example]) -> list[int]:
    return sorted(range(len(examples)), key=lambda index: sort_key(examples[index].inputs))


def _shared_length(a: Ids, b: Ids) -> int:
    overlap = min(len(a), len(b))
    differs = np.flatnonzero(a[:overlap] != b[:overlap])
    return int(differs[0]) if len(differs) else overlap


def _pack(
    examples: Sequence[Example], units: list[_Unit], shards: int, budget: int
) -> Iterator[tuple[list[_Row], int]]:
    """Yields each micro-batch's rows, and their length."""
    queue, rows = collections.deque(units), []
    while queue:
        rows.append(_fill_row(examples, queue, budget))
    full = rows[: (len(rows) - 1) // shards * shards]
    if shards > 1:
        full.sort(key=lambda row: row.tree.pairs, reverse=True)
    for start in range(0, len(full), shards):
        yield full[start : start + shards], budget
    if left := {index for row in rows[len(full) :] for index in row.slots}:
        yield _spread(examples, [u for u in units if u.indices[0] in left], shards, budget)


def _spread(examples: Sequence[Example], units: list[_Unit], shards: int, budget: int) -> tuple[list[_Row], int]:
    """Spreads `units` as evenly as it can over rows of the smallest bucket that holds them. `budget` always does."""

    def filled_to(level: int) -> list[_Row]:
        queue = collections.deque(units)
        rows = [_fill_row(examples, queue, level, leave) for leave in reversed(range(shards))]
        return [] if queue else rows

    longest = max(unit.size for unit in units)
    size = next(size for size in bucket_sizes(budget) if size >= longest and filled_to(size))
    level = bisect.bisect_left(range(size), True, key=lambda level: bool(filled_to(level))) if shards > 1 else size
    return filled_to(level), size


def _fill_row(examples: Sequence[Example], queue: collections.deque[_Unit], level: int, leave: int = 0) -> _Row:
    """Takes the first unit, and then those that fit in `level` tokens. It leaves `leave` units for other rows."""
    row, scored = _Row(PrefixTree(), {}), 0
    passed_over: list[_Unit] = []
    while queue and len(passed_over) < _LOOK_AHEAD and not (row.slots and len(queue) + len(passed_over) <= leave):
        unit = queue.popleft()
        first, room = examples[unit.indices[0]].inputs, level - row.tree.size - unit.later_tokens
        if row.slots and (scored + unit.scored > level or (len(first) > room and row.tree.growth(first) > room)):
            passed_over.append(unit)
        else:
            row.slots.update({index: row.tree.add(examples[index].inputs) for index in unit.indices})
            scored += unit.scored
    queue.extendleft(reversed(passed_over))
    return row


def _assemble(examples: Sequence[Example], totals: Sequence[int], rows: list[_Row], size: int) -> MicroBatch:
    """Makes the arrays. For each sequence, `totals` has the number of scored tokens in its whole example."""
    shape = len(rows), size
    targets, sources, sequence_ids, group_ids = np.zeros((4, *shape), np.int32)
    mask, shares = np.zeros(shape, bool), np.ones(shape, np.float32)
    values = {name: np.zeros(shape + np.shape(x)[1:], np.float32) for name, x in examples[0].values.items()}
    kept, places = None if examples[0].kept is None else np.ones(shape, np.int32), {}
    experts = None if (first := examples[0].experts) is None else np.zeros((*shape, *first.shape[1:]), first.dtype)
    for shard, row in enumerate(rows):
        start = 0
        for number, (index, slots) in enumerate(row.slots.items()):
            example = examples[index]
            place = places[index] = shard, slice(start, start := start + len(example.targets_at))
            targets[place], sources[place] = example.tokens[example.targets_at], slots[example.targets_at - 1]
            mask[place], sequence_ids[place], group_ids[place] = True, number, example.group
            shares[place] = len(example.targets_at) / totals[index]
            for name, array in values.items():
                array[place] = example.values[name]
            if kept is not None and example.kept is not None:
                kept[place] = example.kept
            if experts is not None and example.experts is not None:
                experts[shard, slots] = example.experts[: len(slots)]
    tokens, positions, span_end = np.stack([row.tree.arrays(size) for row in rows], axis=1)
    uses = np.stack([row.tree.uses(size) for row in rows])
    scored = targets, sources, mask, sequence_ids, group_ids, values, shares
    drawn = examples[0].temperature, kept, examples[0].logits_processor, experts
    return MicroBatch(Batch(tokens, positions, span_end, uses, *scored, *drawn), places)
