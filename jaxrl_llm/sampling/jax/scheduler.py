"""Continuous batching, on the host: which request each sequence is for, and what goes where next."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxrl_llm.data.packing import PrefixTree, power_of_two, sort_key
from jaxrl_llm.sampling.jax.decode import Move, Prompts, Recent, Starts
from jaxrl_llm.sampling.jax.draw import Drawn, as_completion
from jaxrl_llm.sampling.sampler import Completion, Request, SamplingParams

_IDLE = -1
_REFILL_SHARE = 0.25  # of the slots are free before a prefill is worth its pass over the weights
# A smaller batch is another program to compile. It saves nothing under this many sequences, or with fewer tokens to go.
_FEWEST_SEQUENCES, _TOKENS_WORTH_A_MOVE = 8, 64
_FEWEST_TURNS = 8  # in a batch
_PREFILL_TOKENS = 8192  # for each shard: enough to keep an accelerator busy, and little beside the caches
_LARGE_PREFILL = 1024


def prompt_room(longest: int) -> int:
    """Decoding is slow to compile, and padding its prompts is cheap: chat prompts, around 128, share one length."""
    return 64 if longest <= 64 else power_of_two(longest, at_least=256)


def slots_to_hold(prompts: int, cache_tokens: int, slot_tokens: int, are_turns: bool = False) -> int:
    """Or as many as fit the cache. Every round has another number of turns, so those are rounded up."""
    return min(power_of_two(prompts, _FEWEST_TURNS) if are_turns else prompts, max(1, cache_tokens // slot_tokens))


def prefill_tokens(slots: int, length: int) -> int:
    """The most that a shard reads at once."""
    return min(slots * length, max(length, _PREFILL_TOKENS))


def _prefill_size(tokens: int) -> int:
    """A power of two, or three quarters of one where the padding would cost more than another program does."""
    size = power_of_two(tokens)
    return size * 3 // 4 if _LARGE_PREFILL < tokens <= size * 3 // 4 else size


class Scheduler:
    """It goes by tokens alone and never by time, so every host makes the same choices."""

    def __init__(
        self, requests: Sequence[Request], sampling: SamplingParams, shape: tuple[int, int, int], length: int
    ) -> None:
        """`shape` is of the shards, slots and sequences, and `length` the room for a prompt."""
        self._requests, self._sampling, self._length = requests, sampling, length
        order = sorted(range(len(requests)), key=lambda number: sort_key(np.asarray(requests[number].prompt_ids)))
        self._waiting = collections.deque(order)
        self._owners = np.full(shape, _IDLE)  # a request's number times the samples, plus the sample's
        self._drawn = [np.zeros((*shape, sampling.max_new_tokens), x) for x in (np.int32, np.float32, np.int32)]
        self._tokens_to_go = 0
        self.groups: list[dict[int, Completion]] = [{} for _ in requests]

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def has_live(self) -> bool:
        return bool((self._owners != _IDLE).any())

    @property
    def _is_free(self) -> np.ndarray:
        return (self._owners == _IDLE).all(-1)

    def refill(self) -> Iterator[tuple[Prompts, Starts]]:
        """Once enough slots are free, the requests for all of them, a prefill at a time."""
        if self._is_free.sum() >= min(_REFILL_SHARE * self._is_free.size, len(self._waiting)):
            while self._waiting and self._is_free.any():
                yield self._admit()

    def _admit(self) -> tuple[Prompts, Starts]:
        is_free, samples = self._is_free, self._sampling.samples
        trees, places = [PrefixTree() for _ in is_free], np.zeros((*is_free.shape, self._length), np.int32)
        lengths, limits, last = np.zeros((3, *is_free.shape), np.int32)
        keys = np.zeros((*is_free.shape, 5), np.uint32)
        # Evenly over the shards, and to each a run of neighbours, which begin alike.
        free = sorted(zip(*is_free.nonzero(), strict=True), key=lambda at: is_free[at[0], : at[1]].sum())
        most = prefill_tokens(is_free.shape[1], self._length)
        for at in sorted(free[: len(self._waiting)]):
            tree, ids = trees[at[0]], np.asarray(self._requests[self._waiting[0]].prompt_ids)
            if tree.size + tree.growth(ids) > most:
                continue
            request = self._requests[number := self._waiting.popleft()]
            self._owners[at] = number * samples + np.arange(samples)
            lengths[at], limits[at] = len(ids), request.max_tokens or self._sampling.max_new_tokens
            keys[at], last[at] = request.key, ids[-1]
            places[at][: lengths[at]] = tree.add(ids)
        size = min(_prefill_size(max(tree.size for tree in trees)), most)
        tokens, positions, span_end = np.stack([tree.arrays(size) for tree in trees], axis=1)
        return Prompts(tokens, positions, span_end, places, lengths), Starts(lengths, limits, keys, last)

    def collect(self, recent: Recent, version: int) -> Iterator[int]:
        """Takes what was drawn, on the host. Yields the requests that are now whole."""
        columns, *drawn, lengths, limits, is_live = map(np.asarray, recent)
        for whole, part in zip(self._drawn, drawn, strict=True):
            np.put_along_axis(whole, columns, part, axis=-1)
        self._tokens_to_go = int((is_live * (limits[..., None] - lengths)).max())
        for at in zip(*((self._owners != _IDLE) & ~is_live).nonzero(), strict=True):
            number, sample = divmod(int(self._owners[at]), self._sampling.samples)
            end = self._sampling.stop_at(self._drawn[0][at][: lengths[at]].tolist(), 0) or lengths[at]
            (tokens, logprobs, kept), self._owners[at] = (x[at][:end] for x in self._drawn), _IDLE
            own = Drawn(tokens, logprobs, kept if self._sampling.truncates else None)
            self.groups[number][sample] = as_completion(own, version, self._sampling)
            if len(self.groups[number]) == self._sampling.samples:
                yield number

    def shrink(self) -> Move | None:
        """Once nothing waits, to the smallest batch that holds the live sequences. Samples are halved, then slots."""
        if self._waiting or self._tokens_to_go < _TOKENS_WORTH_A_MOVE:
            return None
        (shards, slots, sequences), is_live, smallest = self._owners.shape, self._owners != _IDLE, None
        while slots * sequences >= 2 * _FEWEST_SEQUENCES:
            slots, sequences = (slots, -(-sequences // 2)) if sequences > 1 else (-(-slots // 2), 1)
            if (-(-is_live.sum(-1) // sequences)).sum(-1).max() > slots:
                break
            smallest = shards, slots, sequences
        if not smallest:
            return None
        from_slots, from_sequences, owners = (
            np.zeros(smallest[:2], np.int32),
            np.zeros(smallest, np.int32),
            np.full(smallest, _IDLE),
        )
        for shard, by_slot in enumerate(is_live):
            targets = itertools.count()
            for slot, live in enumerate(map(np.flatnonzero, by_slot)):
                for first in range(0, len(live), smallest[2]):  # a group that is too wide takes several slots
                    at, taken = (shard, next(targets)), live[first : first + smallest[2]]
                    from_slots[at], from_sequences[at][: len(taken)] = slot, taken
                    owners[at][: len(taken)] = self._owners[shard, slot, taken]
        self._owners, at_old = owners, (np.arange(shards)[:, None, None], from_slots[..., None], from_sequences)
        self._drawn = [x[at_old] for x in self._drawn]
        return Move(from_slots, from_sequences, owners != _IDLE)
