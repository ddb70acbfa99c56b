"""The gated delta rule (arXiv:2412.06464) over a packed forest, a chunk of tokens at a time, in plain XLA.

A token decays its parent's state S, writes `k u^T` into it with `u = beta (v - S^T k)`, and reads `S^T q`. Within a
chunk, all the `u` solve one triangular system (arXiv:2406.06484), masked to ancestors.

The tokens of a chunk may descend from the middle of several earlier chunks. The row is in depth-first order, so any
token with descendants past its chunk is on the path to that chunk's last token. So one state for each chunk is enough:
the one with which that path enters it. There are at most twice as many pairs of a chunk and such a source as chunks.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl_llm.models.ops import contract, pad_to_multiple

CHUNK = 64


class _Chunks(NamedTuple):
    reads: Float[Array, "*chunk heads 2 token key"]  # the keys, and the queries
    decays: Float[Array, "*chunk heads token"]  # logarithms, summed over a token and its ancestors in the chunk
    solved: Float[Array, "*chunk heads token token"]  # from `v - S^T k`, for the state from before the chunk, to `u`
    values: Float[Array, "*chunk heads token value"]


def parents(positions: Int[Array, " token"]) -> Int[Array, " token"]:
    """Each token's, or -1: the last before it whose position is one less."""
    slots = jnp.arange(size := len(positions))
    keys = jnp.concatenate([positions, positions - 1]), jnp.tile(slots, 2), jnp.arange(2 * size)
    *_, order = jax.lax.sort(keys, num_keys=2)
    found = order[jax.lax.cummax(jnp.where(order < size, jnp.arange(2 * size), 0))]
    return jnp.where(positions > 0, found[jnp.argsort(order)[size:]], -1)


def chunked(
    q: Float[Array, "token heads key"],
    k: Float[Array, "token heads key"],
    v: Float[Array, "token heads value"],
    log_decay: Float[Array, "token heads"],
    beta: Float[Array, "token heads"],
    parent: Int[Array, " token"],
    span_end: Int[Array, " token"],
) -> Float[Array, "token heads value"]:
    """Matmuls take the type of `v`, and states are float32."""

    def split(x: Array) -> Array:
        return pad_to_multiple(x, CHUNK, axis=0).reshape(-1, CHUNK, *x.shape[1:])

    tokens, parent = len(q), split(parent + 1) - 1
    q, k, v, log_decay, beta = (split(x).swapaxes(1, 2) for x in (q, k, v, log_decay, beta))
    slots = jnp.arange(parent.size).reshape(parent.shape)
    is_seen = jnp.tril(slots[:, :, None] < split(span_end)[:, None]) | jnp.eye(CHUNK, dtype=bool)
    entries = jnp.where(is_seen, parent[:, None], parent.size).min(-1)  # the nearest ancestor before its chunk
    decays = contract("nij,nhj->nhi", is_seen.astype(jnp.float32), log_decay)
    between = _exp_where(is_seen[:, None], decays[..., None] - decays[:, :, None])
    reads = jnp.stack([k, q], axis=2).astype(v.dtype)
    scores = contract("nhrid,nhjd->nhrij", reads, reads[:, :, 0], jnp.float32) * between[:, :, None]
    solved = _inverse(beta[..., None] * jnp.tril(scores[:, :, 0], -1)) * beta[:, :, None]
    written, earlier = _across(_Chunks(reads, decays, solved.astype(v.dtype), v), entries, split(span_end))
    out = earlier * jnp.exp(decays)[..., None] + contract(
        "nhij,nhjv->nhiv", scores[:, :, 1].astype(v.dtype), written, jnp.float32
    )
    return out.astype(v.dtype).swapaxes(1, 2).reshape(-1, *v.shape[1::2])[:tokens]


def step(
    state: Float[Array, "row key heads value"],
    q: Float[Array, "row heads key"],
    k: Float[Array, "row heads key"],
    v: Float[Array, "row heads value"],
    log_decay: Float[Array, "row heads"],
    beta: Float[Array, "row heads"],
) -> tuple[Float[Array, "row heads value"], Float[Array, "row key heads value"]]:
    """One token of each row."""
    q, k = (x.swapaxes(1, 2)[..., None] for x in (q, k))
    state *= jnp.exp(log_decay)[:, None, :, None]
    state += k * (beta[..., None] * (v - (state * k).sum(1)))[:, None]
    return (state * q).sum(1).astype(v.dtype), state


@jax.custom_jvp
def _inverse(lower: Float[Array, "*batch token token"]) -> Float[Array, "*batch token token"]:
    """Of the identity plus a strictly lower triangle, in blocks that double. It takes only matmuls."""
    index = jnp.arange(CHUNK)
    levels = jax.lax.clz(index[:, None] ^ index)  # the same for all the pairs that blocks of one size join
    inverse = jnp.eye(CHUNK) - jnp.where(levels == 31, lower, 0)
    for level in range(30, 32 - CHUNK.bit_length(), -1):
        inverse -= _between(inverse, jnp.where(levels == level, lower, 0))
    return inverse


_inverse.defjvps(lambda d_lower, inverse, _: -_between(inverse, d_lower))


def _between(outer: Array, inner: Array) -> Array:
    return contract("...ij,...jk->...ik", contract("...ij,...jk->...ik", outer, inner), outer)


def _exp_where(mask: Bool[Array, "..."], x: Array) -> Array:
    return jnp.exp(jnp.where(mask, x, -jnp.inf))


def _inherited(
    entries: Array, span_end: Array, first: Array, reads: Array, source: tuple[Array, ...]
) -> tuple[Array, Array]:
    """From the chunk whose `first` slot that is: what the tokens that enter from it read, and the last one's state."""
    keys, decays, written, state = source
    is_own = (first <= entries) & (entries < first + CHUNK)
    slots = first + jnp.arange(CHUNK)
    is_seen = is_own[:, None] & (slots <= entries[:, None]) & (entries[:, None] < span_end)
    at_entry = contract("ij,hj->hi", (entries[:, None] == slots).astype(jnp.float32), decays)
    weights, kept = _exp_where(is_seen, at_entry[..., None] - decays[:, None]), _exp_where(is_own, at_entry)
    scores = (contract("hrid,hjd->hrij", reads, keys, jnp.float32) * weights[:, None]).astype(reads.dtype)
    read = contract("hrij,hjv->hriv", scores, written, jnp.float32)
    read += contract("hrid,hdv->hriv", reads, state.astype(reads.dtype), jnp.float32) * kept[:, None, :, None]
    last = contract("hjd,hjv->hdv", (keys * weights[:, -1, :, None]).astype(keys.dtype), written, jnp.float32)
    return read, last + state * kept[:, -1, None, None]


def _written(chunk: _Chunks, read: Float[Array, "heads token value"]) -> Array:
    return contract(
        "hij,hjv->hiv",
        chunk.solved,
        (chunk.values - read * jnp.exp(chunk.decays)[..., None]).astype(chunk.values.dtype),
    )


@jax.custom_vjp
def _across(
    chunks: _Chunks, entries: Int[Array, "chunk token"], span_end: Int[Array, "chunk token"]
) -> tuple[Array, Array]:
    """Each token's `u`, and what its query reads of the state from before its chunk.

    Its gradient is written out, since JAX's own would add a whole array of states at each chunk.
    """
    return _forward(chunks, entries, span_end)[0]


def _forward(chunks: _Chunks, entries: Array, span_end: Array) -> tuple[tuple[Array, Array], Any]:
    def one(n: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        written, states, reads = carry

        def add(m: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            source = chunks.reads[m, :, 0], chunks.decays[m], written[m], states[m]
            return jax.tree.map(jnp.add, sums, _inherited(entries[n], span_end[m], m * CHUNK, chunks.reads[n], source))

        read, state = _over_sources(entries[n], add, (jnp.zeros(reads.shape[1:]), jnp.zeros(states.shape[1:])))
        return _put(carry, n, (_written(_take(chunks, n), read[:, 0]), state, read))

    (count, heads, _, _, key), value = chunks.reads.shape, chunks.values.shape[-1]
    empty = (
        jnp.zeros_like(chunks.values),
        jnp.zeros((count, heads, key, value)),
        jnp.zeros((count, heads, 2, CHUNK, value)),
    )
    written, states, reads = jax.lax.fori_loop(0, count, one, empty)
    return (written, reads[:, :, 1]), (chunks, entries, span_end, written, states, reads[:, :, 0])


def _backward(saved: Any, cotangents: tuple[Array, Array]) -> tuple[_Chunks, None, None]:
    chunks, entries, span_end, written, states, key_reads = saved

    def one(carry: Any, n: Array) -> tuple[Any, _Chunks]:
        """The carry has the gradient of each chunk as a source, which is whole once the later ones are done."""
        d_keys, _, d_written, d_state = _take(carry, n)
        d_chunk, d_read = jax.vjp(_written, _take(chunks, n), key_reads[n])[1](d_written.astype(written.dtype))
        d_sums = jnp.stack([d_read, cotangents[1][n]], axis=1), d_state

        def add(m: Array, sums: Any) -> Any:
            source = chunks.reads[m, :, 0], chunks.decays[m], written[m], states[m]
            inherited = functools.partial(_inherited, entries[n], span_end[m], m * CHUNK)
            d_reads, d_source = jax.vjp(inherited, chunks.reads[n], source)[1](d_sums)
            return sums[0] + d_reads, _put(sums[1], m, jax.tree.map(jnp.add, _take(sums[1], m), d_source))

        d_reads, carry = _over_sources(entries[n], add, (jnp.stack([d_keys, jnp.zeros_like(d_keys)], axis=1), carry))
        return carry, d_chunk._replace(reads=d_reads.astype(chunks.reads.dtype), decays=d_chunk.decays + carry[1][n])

    zeros = jnp.zeros(chunks.reads[:, :, 0].shape), jnp.zeros_like(chunks.decays)
    start = *zeros, cotangents[0].astype(jnp.float32), jnp.zeros_like(states)
    return jax.lax.scan(one, start, jnp.arange(len(entries)), reverse=True)[1], None, None


_across.defvjp(_forward, _backward)


def _over_sources(entries: Int[Array, " token"], body: Callable[[Array, Any], Any], carry: Any) -> Any:
    """Folds `body(source, carry)` over the chunks that hold `entries`."""
    sources = entries // CHUNK

    def one(state: tuple[Array, Any]) -> tuple[Array, Any]:
        return jnp.where(sources < state[0], sources, -1).max(), body(*state)

    return jax.lax.while_loop(lambda state: state[0] >= 0, one, (sources.max(), carry))[1]


def _take(arrays: Any, n: Array) -> Any:
    return jax.tree.map(lambda x: x[n], arrays)


def _put(arrays: Any, n: Array, values: Any) -> Any:
    return jax.tree.map(lambda x, value: jax.lax.dynamic_update_index_in_dim(x, value, n, 0), arrays, values)
