"""Rotary position embeddings (arXiv:2104.09864), and the ways of stretching them over a longer context."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Rotation = tuple[Float[Array, "*tokens 1 half_head"], Float[Array, "*tokens 1 half_head"]]


@dataclasses.dataclass(frozen=True)
class Rope:
    """RoPE's frequencies, and their scaling for a longer context.

    A frequency that makes fewer than `slow_turns` rotations in `original_length` tokens is divided by `factor`. One
    that makes more than `fast_turns` is kept. Those between are interpolated: by their rotations for `llama3`, and by
    their index for `yarn` (arXiv:2309.00071).
    """

    theta: float
    kind: str = "default"
    factor: float = 1.0
    original_length: int = 0
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    amplitude: float = 1.0
    whole_indices: bool = True

    def frequencies(self, head_dim: int) -> Float[np.ndarray, " half_head"]:
        index = np.arange(head_dim // 2)
        plain = self.theta ** -(2 * index / head_dim)
        kept: np.ndarray | float = 0.0
        if self.kind == "llama3":
            kept = np.interp(self.original_length * plain / math.tau, [self.slow_turns, self.fast_turns], [0.0, 1.0])
        elif self.kind == "yarn":
            fast, slow = (
                head_dim / 2 * math.log(self.original_length / math.tau / turns, self.theta)
                for turns in (self.fast_turns, self.slow_turns)
            )
            fast, slow = (math.floor(fast), math.ceil(slow)) if self.whole_indices else (fast, slow)
            fast, slow = max(fast, 0), min(slow, head_dim - 1)
            kept = 1 - np.clip((index - fast) / (slow - fast or 1e-3), 0, 1)
        return plain * (kept + (1 - kept) / self.factor)

    def rotation(self, head_dim: int, positions: Int[Array, "*tokens"]) -> Rotation:
        """Cosines and sines, in float32."""
        angles = positions[..., None, None].astype(jnp.float32) * self.frequencies(head_dim).astype(np.float32)
        return self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)


@dataclasses.dataclass(frozen=True)
class ProportionalRope(Rope):
    """Only the highest `share` of the frequencies rotate (arXiv:2410.06205)."""

    share: float = 1.0

    def frequencies(self, head_dim: int) -> Float[np.ndarray, " half_head"]:
        return super().frequencies(head_dim) * (np.arange(head_dim // 2) < self.share * head_dim // 2)


def rotate(
    x: Float[Array, "*tokens heads head"], rotation: Rotation | None, scale: float = 1.0
) -> Float[Array, "*tokens heads head"]:
    if rotation is None:
        return (scale * x.astype(jnp.float32)).astype(x.dtype)
    cos, sin = (scale * part for part in rotation)
    first, second, rest = jnp.split(x.astype(jnp.float32), [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    parts = [first * cos - second * sin, second * cos + first * sin] + [scale * rest] * bool(rest.size)
    return jnp.concatenate(parts, axis=-1).astype(x.dtype)
