"""A decoder's layer. Attributes and weight layouts are Hugging Face's, and all layers' are stacked on a leading axis.

Activations are [data shard, token, ...].
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrl_llm.models import experts
from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.lora import Lora, Parts, merge, project_merged
from jaxrl_llm.models.ops import ACTIVATIONS, project
from jaxrl_llm.models.quantization import placeholders
from jaxrl_llm.parallel.mesh import constrain

Hidden = Float[Array, "shard token hidden"]
Heads = Float[Array, "shard token heads head"]
# Unrotated (queries, keys, values) -> (output, anything that the caller wants back)
Mix = Callable[[Heads, Heads, Heads], tuple[Heads, Any]]
# The norms before and after attention, and before and after the MLP.
_NORMS = {
    "before": ("input_layernorm", "", "post_attention_layernorm", ""),
    "after": ("", "post_attention_layernorm", "", "post_feedforward_layernorm"),
    "both": ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
}


def _weight(shape: tuple[int, ...], *logical_axes: str | None, dtype: Any = jnp.float32) -> nnx.Param:
    """A placeholder: a model is built abstractly, then filled shard by shard. Axes left unnamed are the leading."""
    return nnx.Param(jnp.zeros(shape, dtype), logical_axes=(None,) * (len(shape) - len(logical_axes)) + logical_axes)


class Linear(nnx.Module):
    def __init__(
        self, shape: tuple[int, ...], *axes: str | None, bias: bool = False, name: str = "", lora: Lora | None = None
    ) -> None:
        """`axes` are the logical names of the last of `shape`, which ends with the output's and the input's size."""
        self.lora, (*stack, out_axis, in_axis) = lora, axes
        codes, scales = placeholders(shape, lora.base_bits) if lora and lora.base_bits else (jnp.zeros(shape), None)
        self.weight = _weight(codes.shape, *axes, dtype=codes.dtype)
        self.scales = None if scales is None else _weight(scales.shape, *axes)
        self.bias = _weight(shape[:-1], out_axis) if bias else None
        rank = lora.rank if lora and name in lora.targets else 0
        self.lora_A = _weight((*shape[:-2], rank, shape[-1]), *stack, None, in_axis) if rank else None
        self.lora_B = _weight((*shape[:-1], rank), *stack, out_axis, None) if rank else None

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        y = project_merged(x, self._parts(), self.lora.scale) if self.lora else project(x, self.merged(x.dtype))
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)

    def merged(self, dtype: jnp.dtype) -> Float[Array, "*stack out in"]:
        return merge(self._parts(), self.lora.scale if self.lora else 0.0, dtype)

    def _parts(self) -> Parts:
        others = (None if part is None else part[...] for part in (self.scales, self.lora_A, self.lora_B))
        return Parts(self.weight[...], *others)


class Fused(nnx.Module):
    """One layer's projections of one input, as one product. Each of `shards` devices keeps its own rows of each."""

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


class _Projecting(nnx.Module):
    """It begins with several projections of its input."""

    INPUTS: tuple[str, ...]

    def fuse(self, shards: int, embed_axis: str | None) -> None:
        self.fused = Fused([getattr(self, name) for name in self.INPUTS], shards, embed_axis)
        for name in self.INPUTS:
            delattr(self, name)

    def projections(self, x: Hidden) -> list[Float[Array, "shard token out"]]:
        return self.fused(x) if hasattr(self, "fused") else [getattr(self, name)(x) for name in self.INPUTS]


class RMSNorm(nnx.Module):
    def __init__(self, arch: ModelConfig, *shape: int) -> None:
        self.weight = _weight(shape)
        self.epsilon, self.offset = arch.norm_epsilon, arch.norm_offset

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        wide, weight = x.astype(jnp.float32), self.weight[...].astype(x.dtype)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        if self.offset:  # which would swallow a small weight in bfloat16
            return (normed * (self.offset + weight.astype(jnp.float32))).astype(x.dtype)
        return normed.astype(x.dtype) * weight


class Attention(_Projecting):
    INPUTS = "q_proj", "k_proj", "v_proj"

    def __init__(self, arch: ModelConfig, lora: Lora | None) -> None:
        layers, hidden, self.head_dim = arch.num_layers, arch.hidden_size, arch.head_dim
        queries, keys = arch.num_heads * arch.head_dim, arch.num_kv_heads * arch.head_dim
        self.q_proj, self.k_proj, self.v_proj = (
            Linear((layers, size, hidden), "heads", "embed", bias=arch.qkv_bias, name=name, lora=lora)
            for name, size in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys))
        )
        self.o_proj = Linear(
            (layers, hidden, queries), "embed", "heads", bias=arch.output_bias, name="o_proj", lora=lora
        )
        self.q_norm, self.k_norm = (
            RMSNorm(arch, layers, arch.head_dim if arch.qk_norm == "head" else size) if arch.qk_norm else None
            for size in (queries, keys)
        )
        self.qk_norm = arch.qk_norm

    def __call__(self, x: Hidden, mix: Mix) -> tuple[Hidden, Any]:
        def heads(y: Hidden, norm: RMSNorm | None = None) -> Heads:
            y = norm(y) if norm and self.qk_norm == "whole" else y
            y = constrain(y.reshape(*x.shape[:2], -1, self.head_dim), "batch", "tokens", "heads")
            return norm(y) if norm and self.qk_norm == "head" else y

        q, k, v = self.projections(x)
        mixed, kept = mix(heads(q, self.q_norm), heads(k, self.k_norm), heads(v))
        return self.o_proj(mixed.reshape(*x.shape[:2], -1)), kept


class MLP(_Projecting):
    """With experts, all of them, stacked on the next axis."""

    INPUTS = "gate_proj", "up_proj"

    def __init__(self, arch: ModelConfig, lora: Lora | None) -> None:
        hidden, wide, self.activation = arch.hidden_size, arch.intermediate_size, arch.activation
        stack = (arch.num_layers, arch.experts.count) if arch.experts else (arch.num_layers,)
        outer, embed = ("experts", "expert_embed") if arch.experts else (None, "embed")
        self.gate_proj, self.up_proj = (
            Linear((*stack, wide, hidden), outer, "mlp", embed, bias=arch.mlp_bias, name=name, lora=lora)
            for name in ("gate_proj", "up_proj")
        )
        self.down_proj = Linear(
            (*stack, hidden, wide), outer, embed, "mlp", bias=arch.mlp_bias, name="down_proj", lora=lora
        )

    def __call__(self, x: Hidden) -> tuple[Hidden, None]:
        gate, up = self.projections(x)
        gated = ACTIVATIONS[self.activation](gate) * up
        return self.down_proj(constrain(gated, "batch", "tokens", "mlp")), None


class SparseMLP(nnx.Module):
    def __init__(self, arch: ModelConfig, lora: Lora | None, kernel: str) -> None:
        assert arch.experts
        self.options, self.experts, self.kernel = arch.experts, MLP(arch, lora), kernel
        self.gate = Linear((arch.num_layers, arch.experts.count, arch.hidden_size), None, "embed")

    def __call__(self, x: Hidden) -> tuple[Hidden, experts.Routing]:
        routing = experts.route(project(x, self.gate.merged(x.dtype), jnp.float32), self.options)
        own = self.experts
        weights = (linear.merged(x.dtype) for linear in (own.gate_proj, own.up_proj, own.down_proj))
        return experts.apply(self.kernel, ACTIVATIONS[own.activation], x, routing, *weights), routing


class Layer(nnx.Module):
    """Built as the stack of all layers, and called as one slice of it."""

    def __init__(self, arch: ModelConfig, lora: Lora | None, experts_kernel: str) -> None:
        self.self_attn = Attention(arch, lora)
        self.mlp = SparseMLP(arch, lora, experts_kernel) if arch.experts else MLP(arch, lora)
        self.norms = _NORMS[arch.norms]
        for name in filter(None, self.norms):
            setattr(self, name, RMSNorm(arch, arch.num_layers, arch.hidden_size))

    def __call__(self, x: Hidden, mix: Mix) -> tuple[Hidden, Any, experts.Routing | None]:
        norms = [getattr(self, name) if name else lambda x: x for name in self.norms]
        attended, kept = self.self_attn(norms[0](x), mix)
        x = constrain(x + norms[1](attended), "batch", "tokens")
        fed, routing = self.mlp(norms[2](x))
        return constrain(x + norms[3](fed), "batch", "tokens"), kept, routing

    def fuse(self, shards: int, embed_axis: str | None) -> None:
        """For decoding, in place, on one layer with no adapter. See `Fused`."""
        for part in self.self_attn, self.mlp:
            if isinstance(part, _Projecting):
                part.fuse(shards, embed_axis)
