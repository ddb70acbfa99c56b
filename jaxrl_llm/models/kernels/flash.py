"""Makes a flash attention kernel differentiable, on one device or around a ring of them.

A kernel never holds the scores: its forward pass also gives the log of each query's softmax total, and from that the
backward pass computes the weights again (arXiv:2205.14135). The same totals merge the outputs for several sets of keys.

In a ring each device has a stripe of the row, every n-th token, and passes keys and values on while it works on them.
Stripes give every device the same work, where runs of tokens would leave the first nearly idle (arXiv:2311.09431).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxrl_llm.models.kernels.mask import Mask, Tokens
from jaxrl_llm.models.ops import pad_to_multiple

Heads = Float[Array, "token heads head"]
Sums = Float[Array, "heads token"]  # in float32
Sinks = Float[Array, " heads"] | None  # a score that is in each softmax, with a value of 0
LEAST_TOTAL = 1e-30  # for a query that sees none of the keys that a kernel is given


class Kernel(Protocol):
    """A module. It scales the scores by `head ** -0.5`, and may get fewer key heads than query heads."""

    def tile(self, tokens: int) -> int:
        """What that many tokens have to be padded to a multiple of."""

    def forward(self, q: Heads, k: Heads, v: Heads, mask: Mask) -> tuple[Heads, Sums]:
        """The output, and the log of the softmax's total, which is finite even where no key is visible."""

    def backward(
        self, q: Heads, k: Heads, v: Heads, mask: Mask, d_out: Heads, log_total: Sums, baseline: Sums
    ) -> tuple[Heads, Heads, Heads]:
        """The gradients of q, k and v. `baseline` is the sum of `d_out * out`."""


class Ring(NamedTuple):
    """`size` devices along a mesh's axis, each `stride` from the last, which hold the stripes in that order."""

    axis: Any = None
    size: int = 1
    stride: int = 1

    def passed_on(self, tree: Any) -> Any:
        count = self.size * self.stride
        return jax.lax.ppermute(tree, self.axis, [(n, (n + self.stride) % count) for n in range(count)])

    def mask_after(self, passes: Any, mask: Mask) -> Mask:
        own = jax.lax.axis_index(self.axis) // self.stride
        return mask.between(own, (own - passes) % self.size, self.size)


def attend(
    kernel: Kernel,
    ring: Ring,
    q: Heads,
    k: Heads,
    v: Heads,
    sinks: Sinks,
    span_end: Tokens,
    positions: Tokens | None,
    window: int,
) -> Heads:
    """q, k and v are this device's stripe, and `span_end` and `positions` the whole row's."""
    tile = kernel.tile(len(q))
    span_end, positions = jax.tree.map(lambda x: pad_to_multiple(x, tile * ring.size, axis=0), (span_end, positions))
    padded = (pad_to_multiple(x, tile, axis=0) for x in (q, k, v))
    return _attend(kernel, ring, *padded, sinks, Mask.of(span_end, positions, window))[: len(q)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(kernel: Kernel, ring: Ring, q: Heads, k: Heads, v: Heads, sinks: Sinks, mask: Mask) -> Heads:
    return _forward(kernel, ring, q, k, v, sinks, mask)[0]


def _forward(kernel: Kernel, ring: Ring, q: Heads, k: Heads, v: Heads, sinks: Sinks, mask: Mask) -> tuple[Heads, tuple]:
    def merge(sums: tuple[Heads, Sums], k: Heads, v: Heads, mask: Mask) -> tuple[Heads, Sums]:
        parts = sums, kernel.forward(q, k, v, mask)
        log_total = jnp.logaddexp(parts[0][1], parts[1][1])
        return jnp.add(*(out * jnp.exp(own - log_total).T[..., None] for out, own in parts)), log_total

    if ring.size == 1:
        out, log_total = kernel.forward(q, k, v, mask)
    else:
        empty = jnp.zeros(q.shape, jnp.float32), jnp.full(q.shape[1::-1], -jnp.inf, jnp.float32)
        out, log_total = _around(ring, merge, empty, k, v, mask)
    if sinks is not None:  # with the total that includes them, the kernel's backward pass is right as it is
        out, log_total = out * jax.nn.sigmoid(log_total.T - sinks)[..., None], jnp.logaddexp(log_total, sinks[:, None])
    out, log_total = (checkpoint_name(x, "attention") for x in (out.astype(q.dtype), log_total))
    return out, (q, k, v, sinks, mask, out, log_total)


def _backward(kernel: Kernel, ring: Ring, saved: tuple, d_out: Heads) -> tuple[Array | None, ...]:
    q, k, v, sinks, mask, out, log_total = saved
    of_queries = d_out, log_total, (d_out.astype(jnp.float32) * out).sum(-1).T
    d_sinks = None if sinks is None else -(jnp.exp(sinks[:, None] - log_total) * of_queries[2]).sum(1)
    if ring.size == 1:
        return *kernel.backward(q, k, v, mask, *of_queries), d_sinks, None

    def add(sums: tuple[Heads, ...], k: Heads, v: Heads, mask: Mask) -> tuple[Heads, ...]:
        """The sums for the keys follow them a turn late, so that they too travel while the kernel runs."""
        arrived = sums[0], *ring.passed_on(sums[1:])
        return tuple(map(jnp.add, arrived, kernel.backward(q, k, v, mask, *of_queries)))

    dq, *of_keys = _around(ring, add, tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k, v)), k, v, mask)
    return dq.astype(q.dtype), *ring.passed_on([x.astype(k.dtype) for x in of_keys]), d_sinks, None


_attend.defvjp(_forward, _backward)


def _around(
    ring: Ring, body: Callable[[Any, Heads, Heads, Mask], Any], sums: Any, k: Heads, v: Heads, mask: Mask
) -> Any:
    """Folds `body(sums, k, v, mask)` over every device's keys and values, beginning with this one's."""

    def turn(passes: Array, state: tuple) -> tuple:
        sums, (k, v) = state
        return body(sums, k, v, ring.mask_after(passes, mask)), ring.passed_on((k, v))

    return jax.lax.fori_loop(0, ring.size, turn, (sums, (k, v)))[0]
