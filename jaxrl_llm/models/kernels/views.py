"""A prefix tree's attention, by a kernel that knows only sequences side by side.

A row's sequences, from root to leaf, are gathered into views of the row's size, as many as it takes: a shared prefix is
repeated here, and nowhere else in the model. The backward pass computes each view again, since their number is not
known when compiling.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Int

from jaxrl_llm.models.kernels.flash import Heads, Sinks

Carry = TypeVar("Carry")
Lengths = Int[Array, " sequence"]  # 0 for those not used
# (q, k, v, sinks, lengths, the type to compute in) -> output. What it gives past the last sequence is never read.
Kernel = Callable[[Heads, Heads, Heads, Sinks, Lengths, jnp.dtype], Heads]


class _View(NamedTuple):
    """An index that is out of range stands for nothing."""

    tokens: Int[Array, " slot"]
    slots: Int[Array, " token"]  # a token's output comes from the first of the row's sequences that holds it
    lengths: Lengths


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def by_sequences(
    kernel: Kernel, most: int, q: Heads, k: Heads, v: Heads, sinks: Sinks, span_end: Int[Array, " token"]
) -> Heads:
    """A view holds at most `most` sequences."""
    return _for_views(
        span_end, most, lambda view, out: out + _attend_view(kernel, view, q.dtype, q, k, v, sinks), jnp.zeros_like(q)
    )


def _forward(kernel: Kernel, most: int, *inputs: Array) -> tuple[Heads, tuple[Array, ...]]:
    return checkpoint_name(by_sequences(kernel, most, *inputs), "attention"), inputs


def _backward(kernel: Kernel, most: int, saved: tuple[Array, ...], d_out: Heads) -> tuple[Array | None, ...]:
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), saved[:4])  # so that the repeats' gradients are summed so

    def accumulate(view: _View, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        _, backward = jax.vjp(lambda *inputs: _attend_view(kernel, view, d_out.dtype, *inputs), *wide)
        return jax.tree.map(jnp.add, sums, backward(d_out))

    sums = _for_views(saved[4], most, accumulate, jax.tree.map(jnp.zeros_like, wide))
    return *(x.astype(d_out.dtype) for x in sums[:3]), sums[3], None


by_sequences.defvjp(_forward, _backward)


def _for_views(span_end: Int[Array, " token"], most: int, body: Callable[[_View, Carry], Carry], carry: Carry) -> Carry:
    """Folds `body(view, carry)` over views that together hold each sequence once."""
    size = len(span_end)
    index = jnp.arange(size)
    is_leaf = span_end == index + 1
    (leaves,) = jnp.nonzero(is_leaf, size=size + most, fill_value=size)
    first_sequence = is_leaf.cumsum() - is_leaf

    def step(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        done, carry = state
        leaf = jax.lax.dynamic_slice_in_dim(leaves, done, most)[:, None]
        holds = (index <= leaf) & (leaf < span_end)
        holds &= holds.sum(1).cumsum()[:, None] <= size
        slots = jnp.where(holds, holds.cumsum().reshape(holds.shape) - 1, size)
        is_first = first_sequence == done + jnp.arange(most)[:, None]
        tokens = jnp.full(size, size).at[slots].set(index, mode="drop")
        view = _View(tokens, slots.min(0, where=is_first, initial=size), holds.sum(1))
        return done + holds.any(1).sum(), body(view, carry)

    return jax.lax.while_loop(lambda state: state[0] < is_leaf.sum(), step, (jnp.int32(0), carry))[1]


def _attend_view(kernel: Kernel, view: _View, dtype: jnp.dtype, *inputs: Any) -> Heads:
    """The outputs that this view gives, and zeros."""
    q, k, v = (x.at[view.tokens].get(mode="fill", fill_value=0) for x in inputs[:3])
    return kernel(q, k, v, inputs[3], view.lengths, dtype).at[view.slots].get(mode="fill", fill_value=0)
