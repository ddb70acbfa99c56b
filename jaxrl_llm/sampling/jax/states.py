"""Who holds each slot for a recurrent layer's state, and which tokens led to it. Plain Python, as for the pages."""

import collections
from collections.abc import Hashable

from jaxrl_llm.models.kernels.paged import PAGE_TOKENS
from jaxrl_llm.sampling.jax.pages import Chain

Prefix = tuple[int, Hashable]  # a chain's first tokens: how many, and which


def prefix(chain: Chain, tokens: int) -> Prefix:
    column = tokens // PAGE_TOKENS
    return tokens, (chain.context(column), *chain.ids[column * PAGE_TOKENS : tokens])


class StatePool:
    """A running chain overwrites a slot of its own. The other slots keep snapshots, until they are needed.

    Unlike keys and values, a state can't be cut back. So a chain begins from a snapshot, or from nothing.
    """

    def __init__(self, size: int) -> None:
        self.slots: dict[Chain, int] = {}
        self._most_running = size - size // 4  # so that a prompt's snapshot outlasts the start of its group
        self._idle: collections.OrderedDict[int, Prefix | None] = collections.OrderedDict.fromkeys(range(size))
        self._snapshots: dict[Prefix, int] = {}
        self._copies: dict[int, int] = {}  # each slot's source, as that was before the batch

    @property
    def has_room(self) -> bool:
        return len(self.slots) < self._most_running

    def longest(self, chain: Chain, tokens: int) -> int:
        """Of its prefixes that have a snapshot and at most so many tokens."""
        lengths = sorted({length for length, _ in self._snapshots if length <= tokens}, reverse=True)
        return next((length for length in lengths if prefix(chain, length) in self._snapshots), 0)

    def begin(self, chain: Chain) -> None:
        """From its `computed` tokens, which are none or a snapshot's."""
        if (source := self._snapshots.get(prefix(chain, chain.computed))) is not None:
            self._idle.move_to_end(source)
        self.slots[chain] = self._take(source)

    def save(self, chain: Chain) -> None:
        """A copy of its state, if there is room. The chain is not in the batch that is being planned yet."""
        if self._idle and prefix(chain, chain.computed) not in self._snapshots:
            self._leave(self._take(self.slots[chain]), prefix(chain, chain.computed))

    def release(self, chain: Chain, keep: bool = False) -> None:
        """With `keep`, its slot stays as a snapshot of its `computed` tokens."""
        if (slot := self.slots.pop(chain, None)) is not None:
            own = prefix(chain, chain.computed) if keep else None
            self._leave(slot, None if own in self._snapshots else own)

    def end_batch(self) -> list[tuple[int, int]]:
        """The slots to copy before it runs, from and to, all at once."""
        copies, self._copies = [(source, slot) for slot, source in self._copies.items()], {}
        return copies

    def _take(self, source: int | None) -> int:
        slot, held = self._idle.popitem(last=False)
        if held:
            del self._snapshots[held]
        if source is not None:
            self._copies[slot] = self._copies.get(source, source)
        return slot

    def _leave(self, slot: int, held: Prefix | None) -> None:
        self._idle[slot] = held
        self._idle.move_to_end(slot, last=bool(held))
        if held:
            self._snapshots[held] = slot
