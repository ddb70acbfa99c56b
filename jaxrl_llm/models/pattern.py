"""Scans over layers of several kinds, so that what is compiled doesn't grow with their number."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp


def scan_layers(step: Callable[[str, Any, Any], Any], kinds: Sequence[str], carry: Any, inputs: Any) -> tuple[Any, Any]:
    """Like `lax.scan`, but `step(kind, carry, input)` also gets its layer's kind, and may give None as its output.

    Each stretch of layers that repeats a pattern is one scan, and so is each such stretch within that pattern.
    """
    outputs = []
    for start, pattern, count in repeats(kinds):
        part = slice(start, start + len(pattern) * count)
        own = inputs if kinds[part] == kinds else jax.tree.map(lambda x, part=part: x[part], inputs)
        if len(pattern) == 1:
            carry, output = jax.lax.scan(functools.partial(step, pattern[0]), carry, own)
        else:
            own = jax.tree.map(lambda x, count=count: x.reshape(count, -1, *x.shape[1:]), own)
            carry, output = jax.lax.scan(functools.partial(scan_layers, step, pattern), carry, own)
            output = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), output)
        outputs += [] if output is None else [output]
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs) if outputs else None


def repeats(kinds: Sequence[str]) -> Iterator[tuple[int, Sequence[str], int]]:
    """Cuts `kinds` into the longest stretches that repeat a pattern. Yields each one's start, pattern and count."""
    start = 0
    while rest := kinds[start:]:
        size, count = 1, 1
        for period in range(1, len(rest) // 2 + 1):
            times = next((n for n in range(period, len(rest)) if rest[n] != rest[n - period]), len(rest)) // period
            if times > 1 and period * times > size * count:
                size, count = period, times
        yield start, rest[:size], count
        start += size * count
