"""Continuous batching for one data shard: chooses the tokens of the next batch. It runs on the host, without JAX.

Sequences are served in the order of their arrival. When pages run out, the newest is preempted and later recomputed.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Int, UInt32

from jaxrl_llm.models.kernels.paged import PAGE_TOKENS, Segments
from jaxrl_llm.models.paged_attention import Layout
from jaxrl_llm.sampling.jax.pages import CachedSequence, PagePool, pages_for
from jaxrl_llm.sampling.jax.states import NoStates, StatePool
from jaxrl_llm.sampling.sampler import DrawKey

_Segment = tuple[Sequence[int], int, int, int]  # as in `Segments`
_HEADROOM = 2  # a new sequence starts only if each running one is left this many free pages


class Shape(NamedTuple):
    """The static shape of a batch. Each shape is a program to compile.

    A slot holds one token. A segment is a run of slots whose queries read the same pages.
    """

    slots: int
    segments: int
    width: int  # the slots in a segment
    shared_width: int = 0  # the slots in a segment that reads a prompt once for its group; 0 for no such segments
    steps: int = 0  # the most tokens that a sequence draws; 0 for a prefill, which only fills the cache


class Batch(NamedTuple):
    tokens: Int[ArrayLike, "*shard slot"]
    layout: Layout
    keys: UInt32[ArrayLike, "*shard slot 5"]  # a DrawKey
    drawn: Int[ArrayLike, "*shard slot"]  # how many tokens its sequence has drawn so far
    budgets: Int[ArrayLike, "*shard slot"]  # the most tokens to draw; 0 if the next token is already known


@dataclasses.dataclass(eq=False, kw_only=True)
class Sample(CachedSequence):
    """A prompt, and what has been drawn of one completion."""

    request: int
    key: DrawKey
    max_tokens: int
    stop_at: Callable[[list[int], int], int]  # as in SamplingParams
    has_stopped: bool = False
    completion: list[int] = dataclasses.field(default_factory=list)
    records: list[Any] = dataclasses.field(default_factory=list)  # the engine keeps each batch's draws here


class _Entry(NamedTuple):
    sample: Sample
    start: int  # the position of its first token in the batch
    tokens: int
    budget: int


class Scheduler:
    """Its choices depend only on tokens and never on timing, so they are the same on every host."""

    def __init__(self, pages: int, states: int = 0) -> None:
        """`states` is the number of slots for recurrent states. It is 0 for a model without recurrent layers."""
        self.pool = PagePool(pages)
        self.states = StatePool(states) if states else NoStates()
        self.queue: list[Sample] = []
        self.preemptions = 0
        self._entries: list[_Entry] = []

    def plan(self, shape: Shape, first: int = 0) -> int:
        """Chooses the next batch, and returns its number of tokens.

        The batch stays empty if the `first` sequences of the queue add nothing to it.
        """
        pool, slots, segments = self.pool, shape.slots, shape.segments
        self._entries = []
        self.states.upcoming.clear()
        for number, sample in enumerate(self.queue):
            if not (slots and segments) or (number == first > 0 and not self._entries):
                break
            is_new = not sample.pages and sample not in self.states.slots
            if not self.states.skip_cached(sample, pool):
                continue
            uncomputed = len(sample.ids) - sample.computed
            headroom = min(_HEADROOM, pages_for(sample.max_tokens)) * (number + 1)
            if is_new and number and pool.free < pool.needed(sample, uncomputed) + headroom:
                pool.release(sample)
                break
            steps = min(shape.steps, sample.max_tokens - len(sample.completion))
            wanted = uncomputed if steps else uncomputed - 1  # a prefill leaves the last token, whose logits are needed
            count = min(wanted, slots, segments * shape.width, self.states.advance_limit(sample))
            if not (count and pool.is_ready(sample)):
                continue
            budget = steps if count == uncomputed else 0
            if not self._make_room(number, tokens := count + max(budget - 1, 0)):
                break
            pool.reserve(sample, tokens)
            self._entries.append(_Entry(sample, sample.computed, count, budget))
            pool.advance(sample, count)
            slots, segments = slots - count, segments - math.ceil(count / shape.width)
        return shape.slots - slots

    def batch(self, shape: Shape, columns: int) -> Batch:
        """The planned batch as arrays, in any shape that is large enough. A sequence has at most `columns` pages."""
        tokens, rows, drawn, budgets = np.zeros((4, shape.slots), np.int32)
        positions, keys = np.full(shape.slots, -1, np.int32), np.zeros((shape.slots, 5), np.uint32)
        table = np.zeros((shape.segments, columns), np.int32)
        shared, skipped = self._shared(shape)
        own: list[_Segment] = []
        for row, ((sample, start, count, budget), slots) in enumerate(self._in_slots()):
            at, last = slice(slots.start, slots.stop), slots[-1]
            tokens[at], positions[at], rows[at] = sample.ids[start : start + count], range(start, start + count), row
            keys[last], drawn[last], budgets[last] = sample.key, len(sample.completion), budget
            table[row, : len(sample.pages)] = sample.pages
            own += ((slots[n : n + shape.width], row, skipped.get(row, 0), 0) for n in range(0, count, shape.width))
        states = self.states.table([entry.sample for entry in self._entries], shape.segments)
        segments = [_segments(own, shape.segments, shape.width)]
        segments += [_segments(shared, shape.slots // 2, shape.shared_width)] if shape.shared_width else []
        return Batch(tokens, Layout(positions, rows, table, tuple(segments), states), keys, drawn, budgets)

    def commit(
        self, tokens: Int[np.ndarray, "slot step"], counts: Int[np.ndarray, " slot"]
    ) -> Iterator[tuple[Sample, int, int, bool]]:
        """Appends the drawn tokens to their sequences.

        For each sequence that drew, it yields that sequence, its slot, how many tokens it keeps, and whether it ended.
        """
        drawn, ended = tokens.tolist(), set()
        for (sample, _, _, budget), slots in self._in_slots():
            if not budget:
                continue
            before, slot = len(sample.completion), slots[-1]
            sample.completion += drawn[slot][: counts[slot]]
            sample.has_stopped = bool(stop := sample.stop_at(sample.completion, before))
            del sample.completion[stop or sample.max_tokens :]
            sample.ids += (new := sample.completion[before:])
            self.pool.advance(sample, len(new) - 1)
            self.pool.trim(sample)
            if has_ended := sample.has_stopped or len(sample.completion) == sample.max_tokens:
                self._release(sample, keep=len(new) == counts[slot])  # or its state ran past a stop string
                ended.add(sample)
            yield sample, slot, len(new), has_ended
        self.queue = [sample for sample in self.queue if sample not in ended]

    def drop(self, request: int) -> None:
        for sample in [sample for sample in self.queue if sample.request == request]:
            self._release(sample)
            self.queue.remove(sample)

    def restart(self, pages: int) -> None:
        """Starts over with an empty cache of another size."""
        for sample in self.queue:
            self._release(sample)
        self.pool = PagePool(pages)
        self.states.clear()

    def _release(self, sample: Sample, keep: bool = False) -> None:
        self.states.release(sample, keep)
        self.pool.release(sample)

    def _make_room(self, number: int, tokens: int) -> bool:
        """Preempts later sequences until this one has room for `tokens` more. False if that is not enough."""
        sample, later = self.queue[number], reversed(range(number + 1, len(self.queue)))
        while self.pool.needed(sample, tokens) > self.pool.free:
            if not (last := next((self.queue[n] for n in later if self.queue[n].pages), None)):
                return False
            self._release(last)
            self.preemptions += 1
        return True

    def _in_slots(self) -> Iterator[tuple[_Entry, range]]:
        ends = itertools.accumulate(entry.tokens for entry in self._entries)
        return ((entry, range(end - entry.tokens, end)) for entry, end in zip(self._entries, ends, strict=True))

    def _shared(self, shape: Shape) -> tuple[list[_Segment], dict[int, int]]:
        """Makes the segments in which a prompt's samples read its full pages together.

        It also returns, for each row in those segments, how many keys its own segment has to skip.
        """
        by_prompt: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for row, ((sample, start, count, _), slots) in enumerate(self._in_slots() if shape.shared_width else ()):
            if count == 1 and (pages := min(start, sample.prompt_tokens - 1) // PAGE_TOKENS):
                by_prompt.setdefault((sample.pages[pages - 1], pages * PAGE_TOKENS), []).append((slots[0], row))
        segments: list[_Segment] = []
        skipped: dict[int, int] = {}
        for (_, end), members in by_prompt.items():
            for n in range(0, len(members) - 1, shape.shared_width):
                own, rows = zip(*members[n : n + shape.shared_width], strict=True)
                segments.append((own, rows[0], 0, end))
                skipped |= dict.fromkeys(rows, end)
        return segments, skipped


def _segments(found: Sequence[_Segment], count: int, width: int) -> Segments:
    slots, others = np.full((count, width), -1, np.int32), np.zeros((3, count), np.int32)
    for n, (own, *numbers) in enumerate(found):
        slots[n, : len(own)], others[:, n] = own, numbers
    return Segments(slots, *others)
