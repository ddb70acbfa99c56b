"""The one decoder that serves every model family.

Calling it runs packed rows, for training. The sampler calls the same layers itself, with functions that use its caches.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl_llm.models.architecture import LayerSpec, ModelConfig
from jaxrl_llm.models.attention import packed_attention
from jaxrl_llm.models.experts import Load, count_load
from jaxrl_llm.models.head import capped
from jaxrl_llm.models.layers import Layer
from jaxrl_llm.models.lookup import take_rows
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.mixers import delta_net
from jaxrl_llm.models.mixers.attention import rotated
from jaxrl_llm.models.modules import Heads, Hidden, Linear, RMSNorm
from jaxrl_llm.models.ops import contract
from jaxrl_llm.models.pattern import scan_layers
from jaxrl_llm.models.rope import Rotation
from jaxrl_llm.parallel.mesh import constrain, platform

Tokens = Int[Array, "shard token"]
PerLayer = Float[Array, "layer shard token per_layer"]
Replayed = Int[Array, "shard token layer active"] | None  # experts, in place of the routers' own choices
SharedKV = dict[str, tuple[Heads, Heads]]  # each group's latest keys and values, for the layers that borrow them

REMAT_POLICIES = {
    "none": jax.checkpoint_policies.everything_saveable,
    "matmuls": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names("attention", "experts"),
    ),
    "attention": jax.checkpoint_policies.save_only_these_names("attention"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Decoded(NamedTuple):
    hidden: Hidden
    load: Load | None  # of the layers that have experts


class Decoder(nnx.Module):
    """Computes in `dtype`, whatever type its weights are stored in."""

    def __init__(
        self,
        arch: ModelConfig,
        dtype: jnp.dtype,
        remat: str = "none",
        lora: Lora | None = None,
        attention: str = "xla",
        offloaded: bool = False,
        experts: str = "xla",
    ) -> None:
        self.arch, self.dtype, self.remat, self.attention, self.offloaded = arch, dtype, remat, attention, offloaded
        self.embed_tokens = Linear((arch.vocab_size, arch.hidden_size), "vocab", "embed")
        self.per_layer = _LayerEmbeddings(arch) if arch.per_layer_size else None
        stacks = {name.rpartition(".")[2]: Layer(stack.config, lora, experts) for name, stack in arch.stacks.items()}
        self.layers: Any = nnx.Dict(stacks) if len(stacks) > 1 else stacks["layers"]
        self.norm = RMSNorm(arch.norm_epsilon, arch.norm_offset, arch.hidden_size)
        labels = arch.scorer.labels if arch.scorer else 0
        has_lm_head = not (arch.tied_head or labels)
        self.lm_head = Linear((arch.vocab_size, arch.hidden_size), "vocab", "embed") if has_lm_head else None
        self.score = Linear((labels, arch.hidden_size), None, "embed", bias=labels > 1) if labels else None

    def __call__(
        self, tokens: Tokens, positions: Tokens, span_end: Tokens, uses: Tokens | None = None, experts: Replayed = None
    ) -> Decoded:
        """Runs packed rows, as described in `attention.py`.

        `uses` says how many sequences share each token. With it, the experts' load is counted too.
        """
        arch, rotations = self.arch, self.rotations(positions)
        attend = functools.partial(packed_attention, span_end=span_end, kernel=self.attention, positions=positions)
        recur: Any = delta_net.packed(positions, span_end) if arch.delta else None
        # A stack's layers may differ in their window and RoPE, and choose theirs as they run.
        variants = {name: [x for x in rotations if x.stack == name] for name in arch.stacks}
        # Indexing is quicker on a GPU (see `_layer`), but without remat the backward pass would keep each layer's copy.
        by_index = len(variants) > 1 or (platform() == "gpu" and self.remat != "none" and not self.offloaded)

        def apply(stack: str, x: Hidden, borrowed: Any, inputs: Any) -> tuple[Hidden, Any, Load | None]:
            def mix(q: Heads, k: Heads | None, v: Heads | None, sinks: Array | None) -> tuple[Heads, Any]:
                mixes = [rotated(attend, each, rotations[each]) for each in variants[stack]]
                return jax.lax.switch(variant, mixes, q, *(borrowed or (k, v)), sinks), (k, v)

            (layer, variant, *own), config = inputs, arch.stacks[stack].config
            layer = self._layer(stack, layer) if by_index else layer
            layer = jax.device_put(layer, jax.memory.Space.Device) if self.offloaded else layer
            x, keys_values, routing = layer(x, recur if config.delta else mix, *own)
            load = count_load(routing, uses) if routing and uses is not None else None
            return x, {config.kv_group: keys_values} if config.kv_group and not borrowed else {}, load

        def step(
            stack: str, carry: tuple[Hidden, SharedKV], inputs: Any
        ) -> tuple[tuple[Hidden, SharedKV], Load | None]:
            (x, shared), config = carry, arch.stacks[stack].config
            body = jax.checkpoint(functools.partial(apply, stack), policy=REMAT_POLICIES[self.remat], prevent_cse=False)
            x, new, load = body(x, shared[config.kv_group] if config.borrows_kv else None, inputs)
            # Copied, or the scan would treat them as constants, whose gradients JAX 0.10 confuses with the weights'.
            return (x, jax.tree.map(jnp.copy, shared) | new), load

        x, embeddings = self.embed(tokens, _look_up)
        shared = {
            own.kv_group: (jnp.zeros((*tokens.shape, own.num_kv_heads, own.head_dim), self.dtype),) * 2
            for _, own in arch.stacks.values()
            if own.kv_group
        }
        numbers = np.array([variants[layer.stack].index(layer) for layer in arch.layers], np.int32)
        replayed = None if experts is None else constrain(jnp.moveaxis(experts, 2, 0), None, "batch", "tokens")
        inputs = jnp.arange(arch.num_layers) if by_index else self.layers, numbers, embeddings, replayed
        (x, _), load = scan_layers(step, [layer.stack for layer in arch.layers], (x, shared), inputs)
        return Decoded(self.norm(x), load)

    def embed(self, tokens: Tokens, look_up: Callable[..., Hidden]) -> tuple[Hidden, PerLayer | None]:
        """Embeds with `look_up(table, tokens, dtype)`. The scale is rounded to that type, as in transformers."""
        x = look_up(self.embed_tokens.weight[...], tokens, self.dtype) * self.arch.embedding_scale
        return x, self.per_layer(x, lambda table: look_up(table, tokens, self.dtype)) if self.per_layer else None

    def rotations(self, positions: Int[Array, "*tokens"]) -> dict[LayerSpec, Rotation | None]:
        kinds = dict.fromkeys(self.arch.layers)
        return {x: x.rope.rotation(x.config.rotary_dim, positions) if x.rope else None for x in kinds}

    def stack(self, name: str) -> Layer:
        return self.layers if name == "layers" else self.layers[name.rpartition(".")[2]]

    def head(self) -> Float[Array, "vocab hidden"]:
        return (self.lm_head or self.embed_tokens).weight[...]

    def reward(self, hidden: Hidden) -> Float[Array, "shard token"]:
        """A reward model's logit, in float32. For two classes it is that of the second against the first."""
        assert self.arch.scorer
        if self.score is None:
            # A gather, since JAX 0.10 can't accumulate the gradient of a static slice in place.
            row = jnp.take(self.head(), jnp.array(self.arch.scorer.token_id), axis=0)
            logits = contract("std,d->st", hidden.astype(jnp.float32), row.astype(jnp.float32))
            return capped(logits, self.arch.logit_cap)
        logits = self.score(hidden.astype(jnp.float32))
        return logits[..., 0] if logits.shape[-1] == 1 else logits[..., 1] - logits[..., 0]

    def _layer(self, stack: str, number: Int[Array, ""]) -> Layer:
        """Takes one layer out of its stack.

        A GPU adds to a layer's gradient in place only if XLA can't see through the index. With a scan's own, it copies.
        """
        number, own = jax.lax.optimization_barrier(number), self.arch.stacks[stack].layers
        place = number if len(own) == self.arch.num_layers else jnp.sum(np.array(own) < number)
        take = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
        return jax.tree.map(lambda x: take(x, place), self.stack(stack))


class _LayerEmbeddings(nnx.Module):
    """A token's small embedding for each layer: partly looked up, and partly a projection of its usual one."""

    def __init__(self, arch: ModelConfig) -> None:
        self.size, width = arch.per_layer_size, arch.num_layers * arch.per_layer_size
        self.embed_tokens_per_layer = Linear((arch.vocab_size, width), "vocab", "embed")
        self.per_layer_model_projection = Linear((width, arch.hidden_size), None, "embed")
        self.per_layer_projection_norm = RMSNorm(arch.norm_epsilon, 0.0, self.size)

    def __call__(self, x: Hidden, look_up: Callable[[Array], Array]) -> PerLayer:
        shape = *x.shape[:2], -1, self.size
        found = look_up(self.embed_tokens_per_layer.weight[...]).reshape(shape) * self.size**0.5
        projected = self.per_layer_model_projection(x).reshape(shape) * x.shape[-1] ** -0.5
        both = (self.per_layer_projection_norm(projected) + found) * 0.5**0.5
        return constrain(jnp.moveaxis(both, 2, 0), None, "batch", "tokens")


def _look_up(table: Float[Array, "vocab size"], tokens: Tokens, dtype: jnp.dtype) -> Hidden:
    """Each device looks up its own columns for all tokens, and then exchanges those for whole rows.

    XLA can do that exchange only one mesh axis at a time, hence the chain of constraints.
    """
    replicas = jax.sharding.get_abstract_mesh().shape.get("data", 1)  # each sums its own gradient first
    take, tokens = functools.partial(take_rows, table, dtype=dtype), constrain(tokens, "replica")
    x = jax.vmap(take)(tokens.reshape(replicas, -1)) if replicas > 1 else take(tokens.ravel())
    x = constrain(x.reshape(*tokens.shape, -1), "replica", None, "embed")
    return constrain(constrain(x, "replica", "tokens", "within_replica"), "batch", "tokens")
