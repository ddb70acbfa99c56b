"""JAX's ragged paged attention, for TPUs. Its segments have to see all their keys, and follow the slots' order."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from jaxrl_llm.models.kernels.paged import PAGE_TOKENS, Cache, Parts, Queries, Reads, Table

_QUERIES, _KEYS = 32, 256  # in a block


def stored_head(head: int) -> int:
    return head + -head % 128


def attend(q: Queries, cache: Cache, table: Table, levels: Sequence[Reads], scale: float) -> list[Parts]:
    (reads,) = levels
    counts = (reads.slots >= 0).sum(1).at[0].max(1)  # it fetches the first one's pages, even if it is idle
    out = ragged_paged_attention(
        q,
        cache,
        kv_lens=jnp.maximum(reads.highest.max(1) + 1, jnp.maximum(counts, 1)),
        page_indices=table[reads.rows],
        cu_q_lens=jnp.cumulative_sum(counts, include_initial=True),
        num_seqs=(counts > 0).sum(keepdims=True),
        sm_scale=scale,
        sliding_window=reads.window or None,
        num_kv_pages_per_block=min(_KEYS // PAGE_TOKENS, table.shape[1]),
        num_queries_per_block=min(_QUERIES, len(q)),
    )
    return [(out[None], jnp.zeros((1, *q.shape[:2]), jnp.float32))]
