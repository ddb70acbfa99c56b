"""Keeps track of the cache's slots for recurrent states, as `pages.py` does of its pages."""

import collections
from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Int

from jaxrl_llm.models.kernels.paged import PAGE_TOKENS
from jaxrl_llm.sampling.jax.pages import CachedSequence, PagePool

Prefix = tuple[int, Hashable]  # identifies a sequence's first tokens: their count, and their content


def _prefix(sequence: CachedSequence, tokens: int) -> Prefix:
    column = tokens // PAGE_TOKENS
    return tokens, (sequence.prefix_hash(column), *sequence.ids[column * PAGE_TOKENS : tokens])


def _prompt(sequence: CachedSequence) -> Prefix:
    """Its prompt without the last token, which each sample computes itself to get the logits."""
    return _prefix(sequence, sequence.prompt_tokens - 1)


class StatePool:
    """A running sequence has a slot of its own, and the free slots keep snapshots until they are needed.

    Unlike keys and values, a state can't be cut back to an earlier token. So a sequence starts from a snapshot of one
    of its prefixes, or from nothing.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._most_running = size - size // 4  # so that a prompt's snapshot outlasts the start of its group
        self.clear()

    def clear(self) -> None:
        self.slots: dict[CachedSequence, int] = {}
        self.upcoming: set[Prefix] = set()  # prompts that a sequence in the planned batch is about to snapshot
        self._idle: collections.OrderedDict[int, Prefix | None] = collections.OrderedDict.fromkeys(range(self._size))
        self._snapshots: dict[Prefix, int] = {}
        self._copies: dict[int, int] = {}  # from each slot to its source, as that was before the batch

    def skip_cached(self, sequence: CachedSequence, pool: PagePool) -> bool:
        """Moves a new sequence past its longest prefix that has both pages and a snapshot.

        Returns False if it has to wait, for a slot or for its prompt's snapshot.
        """
        if sequence in self.slots:
            return True
        if len(self.slots) >= self._most_running or (self.upcoming and _prompt(sequence) in self.upcoming):
            return False
        pool.reuse(sequence)
        lengths = sorted({length for length, _ in self._snapshots if length <= sequence.computed}, reverse=True)
        longest = next((length for length in lengths if _prefix(sequence, length) in self._snapshots), 0)
        pool.release(sequence, kept=longest)
        return True

    def advance_limit(self, sequence: CachedSequence) -> int:
        """Gives the sequence a slot if it has none, and returns the most tokens that it may compute in this batch.

        It pauses before its prompt's last token, where its state is saved for the other samples of that prompt.
        """
        if sequence not in self.slots:
            if (source := self._snapshots.get(_prefix(sequence, sequence.computed))) is not None:
                self._idle.move_to_end(source)
            self.slots[sequence] = self._take(source)
        if (left := sequence.prompt_tokens - 1 - sequence.computed) > 0:
            self.upcoming.add(_prompt(sequence))
            return left
        if not left and sequence.computed and self._idle and _prompt(sequence) not in self._snapshots:
            self._free(self._take(self.slots[sequence]), _prompt(sequence))
        return len(sequence.ids)

    def table(self, sequences: Sequence[CachedSequence], rows: int) -> Int[np.ndarray, " row"] | None:
        """Each sequence's slot, padded to `rows`."""
        return np.array([self.slots[sequence] for sequence in sequences] + [0] * (rows - len(sequences)), np.int32)

    def release(self, sequence: CachedSequence, keep: bool = False) -> None:
        """Frees its slot. With `keep`, the slot stays as a snapshot of its `computed` tokens."""
        if (slot := self.slots.pop(sequence, None)) is not None:
            own = _prefix(sequence, sequence.computed) if keep else None
            self._free(slot, None if own in self._snapshots else own)

    def end_batch(self) -> list[tuple[int, int]]:
        """Returns the (source, target) slots to copy, all at once, before the batch runs."""
        copies, self._copies = [(source, slot) for slot, source in self._copies.items()], {}
        return copies

    def _take(self, source: int | None) -> int:
        slot, held = self._idle.popitem(last=False)
        if held:
            del self._snapshots[held]
        if source is not None:
            self._copies[slot] = self._copies.get(source, source)
        return slot

    def _free(self, slot: int, held: Prefix | None) -> None:
        self._idle[slot] = held
        self._idle.move_to_end(slot, last=bool(held))
        if held:
            self._snapshots[held] = slot


class NoStates(StatePool):
    """For a model without recurrent layers. Its sequences can go on from any token that is in a page."""

    def __init__(self) -> None:
        super().__init__(0)

    def skip_cached(self, sequence: CachedSequence, pool: PagePool) -> bool:
        pool.reuse(sequence)
        return True

    def advance_limit(self, sequence: CachedSequence) -> int:
        return len(sequence.ids)

    def table(self, sequences: Sequence[CachedSequence], rows: int) -> None:
        return None
