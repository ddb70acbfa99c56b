"""The building blocks of layers. Names and layouts are Hugging Face's, with the layers stacked on a leading axis.

Activations are [data shard, token, ...].
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.lora import Lora, Parts, merge, project_merged
from jaxrl_llm.models.ops import project
from jaxrl_llm.models.quantization import placeholders
from jaxrl_llm.parallel.mesh import constrain

Hidden = Float[Array, "shard token hidden"]
Heads = Float[Array, "shard token heads head"]


def placeholder(shape: tuple[int, ...], *logical_axes: str | None, dtype: Any = jnp.float32) -> nnx.Param:
    """A weight to be filled later, shard by shard. `logical_axes` names its last axes, for sharding."""
    return nnx.Param(jnp.zeros(shape, dtype), logical_axes=(None,) * (len(shape) - len(logical_axes)) + logical_axes)


class Linear(nnx.Module):
    def __init__(
        self, shape: tuple[int, ...], *axes: str | None, bias: bool = False, name: str = "", lora: Lora | None = None
    ) -> None:
        """`shape` ends with the output's and the input's size, and `axes` are the logical names of its last axes."""
        self.lora, (*stack, out_axis, in_axis) = lora, axes
        codes, scales = placeholders(shape, lora.base_bits) if lora and lora.base_bits else (jnp.zeros(shape), None)
        self.weight = placeholder(codes.shape, *axes, dtype=codes.dtype)
        self.scales = None if scales is None else placeholder(scales.shape, *axes)
        self.bias = placeholder(shape[:-1], out_axis) if bias else None
        rank = lora.rank if lora and name in lora.targets else 0
        self.lora_A = placeholder((*shape[:-2], rank, shape[-1]), *stack, None, in_axis) if rank else None
        self.lora_B = placeholder((*shape[:-1], rank), *stack, out_axis, None) if rank else None

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        y = project_merged(x, self._parts(), self.lora.scale) if self.lora else project(x, self.merged(x.dtype))
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)

    def merged(self, dtype: jnp.dtype) -> Float[Array, "*stack out in"]:
        return merge(self._parts(), self.lora.scale if self.lora else 0.0, dtype)

    def _parts(self) -> Parts:
        others = (None if part is None else part[...] for part in (self.scales, self.lora_A, self.lora_B))
        return Parts(self.weight[...], *others)


class Fused(nnx.Module):
    """Several projections of one input, as one matmul. Each of `shards` devices keeps its own rows of each."""

    def __init__(self, linears: Sequence[Linear], shards: int, embed_axis: str | None) -> None:
        def joined(arrays: list[Array], *axes: str | None) -> nnx.Param:
            whole = jnp.concatenate([x.reshape(shards, -1, *x.shape[1:]) for x in arrays], axis=1)
            return nnx.Param(constrain(whole.reshape(-1, *whole.shape[2:]), "heads", *axes))

        self.sizes, self.shards = tuple(len(linear.weight[...]) // shards for linear in linears), shards
        self.weight = joined([linear.weight[...] for linear in linears], embed_axis)
        biases = [linear.bias[...] for linear in linears if linear.bias is not None]
        self.bias = joined(biases) if biases else None

    def __call__(self, x: Hidden) -> list[Float[Array, "shard token out"]]:
        y = project(x, self.weight[...]) + (0 if self.bias is None else self.bias[...])
        parts = jax.lax.split(y.reshape(*x.shape[:2], self.shards, -1), self.sizes, axis=3)
        return [part.reshape(*x.shape[:2], -1) for part in parts]


class Projecting(nnx.Module):
    """A module that starts with several projections of its input, named in `inputs`. Decoding fuses them."""

    inputs: tuple[str, ...]

    def for_decoding(self, shards: int, is_gathered: bool) -> None:
        self.fused = Fused([getattr(self, name) for name in self.inputs], shards, None if is_gathered else "embed")
        for name in self.inputs:
            delattr(self, name)

    def projections(self, x: Hidden) -> list[Float[Array, "shard token out"]]:
        return self.fused(x) if hasattr(self, "fused") else [getattr(self, name)(x) for name in self.inputs]


def rms_normed(x: Float[Array, "*batch size"], epsilon: float) -> Float[Array, "*batch size"]:
    """RMS normalisation without a weight, in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)


class RMSNorm(nnx.Module):
    def __init__(self, epsilon: float, offset: float, *shape: int) -> None:
        self.weight = placeholder(shape)
        self.epsilon, self.offset = epsilon, offset

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        normed, weight = rms_normed(x, self.epsilon), self.weight[...].astype(x.dtype)
        if self.offset:  # added in float32, since in bfloat16 it would round a small weight away
            return (normed * (self.offset + weight.astype(jnp.float32))).astype(x.dtype)
        return normed.astype(x.dtype) * weight


def hidden_norm(arch: ModelConfig) -> RMSNorm:
    return RMSNorm(arch.norm_epsilon, arch.norm_offset, arch.num_layers, arch.hidden_size)
