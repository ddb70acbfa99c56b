"""Multi-head latent attention (arXiv:2405.04434): each head's key and value are projections of one latent vector.

Training makes those keys and values. Decoding instead moves the projections onto the queries and the outputs, so that
the cache holds only the latent and the rotary key, which all heads share.
"""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.mixers.attention import Mix
from jaxrl_llm.models.modules import Heads, Hidden, Linear, RMSNorm
from jaxrl_llm.models.ops import contract, pad_to_multiple
from jaxrl_llm.parallel.mesh import constrain

_EPSILON = 1e-6  # of its two norms, whatever the config says of the others


class LatentAttention(nnx.Module):
    def __init__(self, arch: ModelConfig, lora: Lora | None) -> None:
        assert arch.latent
        layers, hidden, heads, sizes = arch.num_layers, arch.hidden_size, arch.num_heads, arch.latent
        self.sizes, self.heads, self.head_dim, self.is_absorbed = sizes, heads, arch.head_dim, False

        def linear(name: str, out: int, size: int, *axes: str | None, bias: bool = False) -> Linear:
            return Linear((layers, out, size), *axes, bias=bias, name=name, lora=lora)

        queries = heads * (sizes.plain_dim + sizes.rotary_dim)
        if sizes.query_rank:
            self.q_a_proj = linear("q_a_proj", sizes.query_rank, hidden, None, "embed", bias=arch.qkv_bias)
            self.q_a_layernorm = RMSNorm(_EPSILON, 0.0, layers, sizes.query_rank)
            self.q_b_proj = linear("q_b_proj", queries, sizes.query_rank, "heads", "embed")
        else:
            self.q_proj = linear("q_proj", queries, hidden, "heads", "embed")
        cached, expanded = sizes.kv_rank + sizes.rotary_dim, heads * (sizes.plain_dim + sizes.value_dim)
        self.kv_a_proj_with_mqa = linear("kv_a_proj_with_mqa", cached, hidden, None, "embed", bias=arch.qkv_bias)
        self.kv_a_layernorm = RMSNorm(_EPSILON, 0.0, layers, sizes.kv_rank)
        self.kv_b_proj = linear("kv_b_proj", expanded, sizes.kv_rank, "heads", "embed")
        self.o_proj = linear("o_proj", hidden, heads * sizes.value_dim, "embed", "heads", bias=arch.output_bias)

    def __call__(self, x: Hidden, mix: Mix) -> tuple[Hidden, Any]:
        """The rotary part of a query or key goes first, since that is what `mix` turns."""
        sizes = self.sizes
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if sizes.query_rank else self.q_proj(x)
        q_plain, q_rotary = jnp.split(self._by_head(q), [sizes.plain_dim], axis=-1)
        latent, k_rotary = jnp.split(self.kv_a_proj_with_mqa(x)[:, :, None], [sizes.kv_rank], axis=-1)
        latent = self.kv_a_layernorm(latent)
        if sizes.is_interleaved:
            q_rotary, k_rotary = (_joined(y[..., ::2], y[..., 1::2]) for y in (q_rotary, k_rotary))
        if self.is_absorbed:
            q = _joined(q_rotary, contract("sthk,hkr->sthr", q_plain, self.to_keys[...]))
            mixed, cache = mix(q, _joined(k_rotary, latent), None, None)
            mixed = contract("sthr,hvr->sthv", mixed[..., sizes.rotary_dim :], self.to_values[...])
        else:
            k_plain, v = jnp.split(self._by_head(self.kv_b_proj(latent)), [sizes.plain_dim], axis=-1)
            parts = _joined(q_rotary, q_plain), _joined(k_rotary.repeat(self.heads, axis=2), k_plain), v
            q, k, v = (pad_to_multiple(y, self.head_dim, axis=3) for y in parts)  # the kernels take one size
            mixed, cache = mix(q, k, v, None)
        return self.o_proj(mixed[..., : sizes.value_dim].reshape(*x.shape[:2], -1)), cache

    def for_decoding(self, shards: int, is_gathered: bool) -> None:
        by_head = self.kv_b_proj.weight[...].reshape(self.heads, -1, self.sizes.kv_rank)
        parts = jnp.split(by_head, [self.sizes.plain_dim], axis=1)
        self.to_keys, self.to_values = (nnx.Param(constrain(x, "heads")) for x in parts)
        self.is_absorbed = True
        del self.kv_b_proj

    def _by_head(self, x: Hidden) -> Heads:
        return constrain(x.reshape(*x.shape[:2], self.heads, -1), "batch", "tokens", "heads")


def _joined(*parts: Heads) -> Heads:
    return jnp.concatenate(parts, axis=-1)
