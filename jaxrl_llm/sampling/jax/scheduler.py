"""Continuous batching for one data shard: which tokens go into the next batch. Plain Python over NumPy arrays.

Sequences are served in the order of their arrival. When pages run out the last gives way, and is computed again later.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Int, UInt32

from jaxrl_llm.models.kernels.paged import PAGE_TOKENS, Segments
from jaxrl_llm.models.paged_attention import Layout
from jaxrl_llm.sampling.jax.pages import Chain, PagePool, pages_for
from jaxrl_llm.sampling.jax.states import Prefix, StatePool, prefix
from jaxrl_llm.sampling.sampler import DrawKey

_Segment = tuple[Sequence[int], int, int, int]  # as in `Segments`
_HEADROOM = 2  # free pages for each sequence under way, before another begins


class Shape(NamedTuple):
    """Of a batch. Each is a program to compile."""

    slots: int  # for a token each
    segments: int
    width: int  # of a segment
    shared_width: int = 0  # of the segments that read a prompt once for its group, if there are to be any
    steps: int = 0  # the most tokens that a sequence draws in it; 0 only fills the cache


class Batch(NamedTuple):
    tokens: Int[ArrayLike, "*shard slot"]
    layout: Layout
    keys: UInt32[ArrayLike, "*shard slot 5"]  # a DrawKey
    drawn: Int[ArrayLike, "*shard slot"]  # by its sequence so far
    budgets: Int[ArrayLike, "*shard slot"]  # of tokens to draw; 0 if the next is known


@dataclasses.dataclass(eq=False, kw_only=True)
class Sample(Chain):
    """A prompt, and what has been drawn of one completion."""

    request: int
    key: DrawKey
    prompt_tokens: int
    max_tokens: int
    stop_at: Callable[[list[int], int], int]  # as in SamplingParams
    has_stopped: bool = False
    completion: list[int] = dataclasses.field(default_factory=list)
    records: list[Any] = dataclasses.field(default_factory=list)  # of its draws, for the caller


class _Entry(NamedTuple):
    sample: Sample
    start: int  # a position
    tokens: int
    budget: int


class Scheduler:
    """It goes by tokens alone and never by time, so every host makes the same choices."""

    def __init__(self, pages: int, states: int = 0) -> None:
        """`states` are the slots of a model's recurrent layers, if it has any."""
        self.pool, self.states, self._state_slots = PagePool(pages), StatePool(states), states
        self.queue: list[Sample] = []
        self.preemptions = 0
        self._entries: list[_Entry] = []

    def plan(self, shape: Shape, first: int = 0) -> int:
        """Chooses the next batch, and returns its tokens. If the `first` sequences add none, neither do the others."""
        pool, slots, segments = self.pool, shape.slots, shape.segments
        self._entries = []
        coming: set[Prefix] = set()  # prompts whose state an earlier sequence is about to have
        for number, sample in enumerate(self.queue):
            if not (slots and segments) or (number == first > 0 and not self._entries):
                break
            is_new = not sample.pages
            if not self._state_slots:
                pool.reuse(sample)
            elif is_new := sample not in self.states.slots:
                if not self.states.has_room or (coming and prefix(sample, sample.prompt_tokens - 1) in coming):
                    continue
                pool.reuse(sample)
                pool.release(sample, kept=self.states.longest(sample, sample.computed))
            unseen = len(sample.ids) - sample.computed
            steps = min(shape.steps, sample.max_tokens - len(sample.completion))
            headroom = min(_HEADROOM, pages_for(sample.max_tokens)) * (number + 1)
            if is_new and number and pool.free < pool.needed(sample, unseen) + headroom:
                pool.release(sample)
                break
            count = min(unseen - (not steps), slots, segments * shape.width)
            if self._state_slots:
                count = min(count, self._up_to_snapshot(sample, coming) or count)
            if not (count and pool.is_ready(sample)):
                continue
            budget = steps * (count == unseen)
            if not self._make_room(number, tokens := count + max(budget - 1, 0)):
                break
            pool.reserve(sample, tokens)
            self._entries.append(_Entry(sample, sample.computed, count, budget))
            pool.advance(sample, count)
            slots, segments = slots - count, segments - -(-count // shape.width)
        return shape.slots - slots

    def batch(self, shape: Shape, columns: int) -> Batch:
        """The plan, in any shape that holds it."""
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
        states = np.zeros(shape.segments, np.int32) if self._state_slots else None
        if states is not None:
            states[: len(self._entries)] = [self.states.slots[entry.sample] for entry in self._entries]
        segments = [_segments(own, shape.segments, shape.width)]
        segments += [_segments(shared, shape.slots // 2, shape.shared_width)] if shape.shared_width else []
        return Batch(tokens, Layout(positions, rows, table, tuple(segments), states), keys, drawn, budgets)

    def commit(
        self, tokens: Int[np.ndarray, "slot step"], counts: Int[np.ndarray, " slot"]
    ) -> Iterator[tuple[Sample, int, int, bool]]:
        """Takes the batch's draws. Yields each sequence that drew, its slot, how many it keeps, and if it ended."""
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
                self._release(sample, keep=len(new) == counts[slot])  # else its state went on past a stop string
                ended.add(sample)
            yield sample, slot, len(new), has_ended
        self.queue = [sample for sample in self.queue if sample not in ended]

    def drop(self, request: int) -> None:
        for sample in [sample for sample in self.queue if sample.request == request]:
            self._release(sample)
            self.queue.remove(sample)

    def restart(self, pages: int) -> None:
        """With another cache, which is empty."""
        for sample in self.queue:
            self._release(sample)
        self.pool, self.states = PagePool(pages), StatePool(self._state_slots)

    def _up_to_snapshot(self, sample: Sample, coming: set[Prefix]) -> int:
        """Gives it a state. That is saved before the prompt's last token, so this returns the tokens until there."""
        if sample not in self.states.slots:
            self.states.begin(sample)
        if (left := sample.prompt_tokens - 1 - sample.computed) > 0:
            coming.add(prefix(sample, sample.prompt_tokens - 1))
        elif not left and sample.computed:
            self.states.save(sample)
        return max(left, 0)

    def _release(self, sample: Sample, keep: bool = False) -> None:
        self.states.release(sample, keep)
        self.pool.release(sample)

    def _make_room(self, number: int, tokens: int) -> bool:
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
        """Segments for the whole pages of each prompt that several complete, and the keys that those rows skip."""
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
