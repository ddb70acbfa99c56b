"""Attention's projections and norms. The caller's `mix` does the attending, over a packed row or a paged cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_llm.models.architecture import LayerSpec, ModelConfig
from jaxrl_llm.models.kernels.flash import Sinks
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.modules import Heads, Hidden, Linear, Projecting, RMSNorm, placeholder, rms_normed
from jaxrl_llm.models.rope import Rotation, rotate
from jaxrl_llm.parallel.mesh import constrain

# Unrotated (queries, keys, values, sinks) -> (output, anything that the caller wants back). A layer that borrows its
# keys and values gives neither, and one whose keys are its values gives only those.
Mix = Callable[[Heads, Heads | None, Heads | None, Sinks], tuple[Heads, Any]]


def rotated(attend: Callable[..., Any], layer: LayerSpec, rotation: Rotation | None) -> Callable[..., Any]:
    """Makes a `Mix` that applies RoPE and the query's scale, and then calls `attend`.

    `attend` scales scores by the size of the heads that it gets. Latent attention decodes with another size, so the
    query makes up for that.
    """

    def mix(q: Heads, k: Heads | None, v: Heads | None, sinks: Sinks) -> Any:
        q = rotate(q, rotation, layer.config.query_scale * (q.shape[-1] / layer.config.head_dim) ** 0.5)
        return attend(q, k if k is None else rotate(k, rotation), v, window=layer.window, sinks=sinks)

    return mix


class Attention(Projecting):
    def __init__(self, arch: ModelConfig, lora: Lora | None) -> None:
        layers, hidden, self.arch = arch.num_layers, arch.hidden_size, arch
        queries, keys = arch.num_heads * arch.head_dim, arch.num_kv_heads * arch.head_dim
        self.inputs = ("q_proj", "k_proj", "v_proj")[: 1 if arch.borrows_kv else 2 if arch.keys_as_values else 3]
        for name, size in zip(self.inputs, (queries * (1 + arch.output_gate), keys, keys), strict=False):
            setattr(
                self, name, Linear((layers, size, hidden), "heads", "embed", bias=arch.qkv_bias, name=name, lora=lora)
            )
        self.o_proj = Linear(
            (layers, hidden, queries), "embed", "heads", bias=arch.output_bias, name="o_proj", lora=lora
        )
        self.q_norm, self.k_norm = (
            RMSNorm(arch.norm_epsilon, arch.norm_offset, layers, arch.head_dim if arch.qk_norm == "head" else size)
            if arch.qk_norm and name in self.inputs
            else None
            for name, size in (("q_proj", queries), ("k_proj", keys))
        )
        self.sinks = placeholder((layers, arch.num_heads)) if arch.sinks else None

    def __call__(self, x: Hidden, mix: Mix) -> tuple[Hidden, Any]:
        def heads(y: Hidden, norm: RMSNorm | None = None) -> Heads:
            y = norm(y) if norm and arch.qk_norm == "whole" else y
            y = constrain(y.reshape(*x.shape[:2], -1, arch.head_dim), "batch", "tokens", "heads")
            return norm(y) if norm and arch.qk_norm == "head" else y

        arch, (q, *own), k, v = self.arch, self.projections(x), None, None
        if arch.output_gate:  # each head's query is followed by its gate
            q, gate = jnp.split(q.reshape(*x.shape[:2], -1, 2 * arch.head_dim), 2, axis=-1)
        if own:
            k, v = heads(own[0], self.k_norm), heads(own[-1])
            v = rms_normed(v, arch.norm_epsilon).astype(x.dtype) if arch.value_norm else v
        sinks = None if self.sinks is None else self.sinks[...].astype(x.dtype).astype(jnp.float32)
        mixed, cache = mix(heads(q, self.q_norm), k, v, sinks)
        mixed = mixed * jax.nn.sigmoid(gate) if arch.output_gate else mixed
        return self.o_proj(mixed.reshape(*x.shape[:2], -1)), cache
