"""What the kernels of paged attention share: the cache's layout, and which keys each query reads."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

PAGE_TOKENS = 16
# One layer's. Each key head is followed by its value head, as the TPU's kernel wants them. XLA's also takes
# a single head that is both.
Cache = Float[Array, "*shard page page_token two_kv_heads head"]
Queries = Float[Array, "slot heads head"]
Table = Int[Array, "row column"]  # a sequence's pages, in order
# Each query's output over some of its keys, and the log of their weights' sum. At other slots they may be anything.
Parts = tuple[Float[Array, "part slot heads head"], Float[Array, "part slot heads"]]
_FAR = 2**30


class Segments(NamedTuple):
    """Each is some queries that read the same pages, so that those are loaded once for all."""

    slots: Int[ArrayLike, "*shard segment width"]  # of the queries, and then -1
    rows: Int[ArrayLike, "*shard segment"]  # of the table
    starts: Int[ArrayLike, "*shard segment"]  # the first key's position, which begins a page
    ends: Int[ArrayLike, "*shard segment"]  # the keys' end, or 0 for each query's own position


class Reads(NamedTuple):
    """Segments, with the positions of the keys that each query sees. An idle one sees none."""

    slots: Int[Array, "segment width"]
    lowest: Int[Array, "segment width"]
    highest: Int[Array, "segment width"]
    rows: Int[Array, " segment"]
    starts: Int[Array, " segment"]
    window: int

    @classmethod
    def of(cls, segments: Segments, positions: Int[Array, " slot"], window: int) -> "Reads":
        slots, rows, starts, ends = map(jnp.asarray, segments)
        own = jnp.where(slots < 0, -1, positions[slots])
        lowest = jnp.maximum(starts[:, None], own - (window or _FAR) + 1)
        highest = jnp.minimum(own, jnp.where(ends, ends - 1, _FAR)[:, None])
        sees = lowest <= highest
        return cls(slots, jnp.where(sees, lowest, _FAR), jnp.where(sees, highest, -1), rows, starts, window)

    def blocks(self, size: int) -> tuple[Int[Array, " segment"], Int[Array, " segment"]]:
        """The range that each segment needs. Counted from its start, so other queries change no query's rounding."""
        end = jnp.maximum((self.highest.max(1) - self.starts) // size + 1, 0)
        return jnp.minimum((self.lowest.min(1) - self.starts) // size, end), end


class Kernel(Protocol):
    """A module."""

    def stored_head(self, head: int) -> int:
        """The cache's heads are padded to this size with zeros, and so are the queries."""

    def attend(self, q: Queries, cache: Cache, table: Table, levels: Sequence[Reads], scale: float) -> list[Parts]:
        """For each level, in which a slot is at most once."""
