"""Attention's projections. Which keys a query sees is the caller's `mix`: a packed row's, or a paged cache's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.modules import Heads, Hidden, Linear, Projecting, RMSNorm
from jaxrl_llm.parallel.mesh import constrain

# Unrotated (queries, keys, values) -> (output, anything that the caller wants back)
Mix = Callable[[Heads, Heads, Heads], tuple[Heads, Any]]


class Attention(Projecting):
    INPUTS = "q_proj", "k_proj", "v_proj"

    def __init__(self, arch: ModelConfig, layers: int, lora: Lora | None) -> None:
        hidden, self.head_dim, self.is_gated = arch.hidden_size, arch.head_dim, arch.output_gate
        queries, keys = arch.num_heads * arch.head_dim, arch.num_kv_heads * arch.head_dim
        self.q_proj, self.k_proj, self.v_proj = (
            Linear((layers, size, hidden), "heads", "embed", bias=arch.qkv_bias, name=name, lora=lora)
            for name, size in (("q_proj", queries * (1 + self.is_gated)), ("k_proj", keys), ("v_proj", keys))
        )
        self.o_proj = Linear(
            (layers, hidden, queries), "embed", "heads", bias=arch.output_bias, name="o_proj", lora=lora
        )
        self.q_norm, self.k_norm = (
            RMSNorm(arch.norm_epsilon, arch.norm_offset, layers, arch.head_dim if arch.qk_norm == "head" else size)
            if arch.qk_norm
            else None
            for size in (queries, keys)
        )
        self.qk_norm = arch.qk_norm

    def __call__(self, x: Hidden, mix: Mix) -> tuple[Hidden, Any]:
        def heads(y: Hidden, norm: RMSNorm | None = None) -> Heads:
            y = norm(y) if norm and self.qk_norm == "whole" else y
            y = constrain(y.reshape(*x.shape[:2], -1, self.head_dim), "batch", "tokens", "heads")
            return norm(y) if norm and self.qk_norm == "head" else y

        q, k, v = self.projections(x)
        if self.is_gated:  # each head's query is followed by its gate
            q, gate = jnp.split(q.reshape(*x.shape[:2], -1, 2 * self.head_dim), 2, axis=-1)
        mixed, kept = mix(heads(q, self.q_norm), heads(k, self.k_norm), heads(v))
        mixed = mixed * jax.nn.sigmoid(gate) if self.is_gated else mixed
        return self.o_proj(mixed.reshape(*x.shape[:2], -1)), kept
