"""The decoder, of every family.

How tokens see each other is up to the caller's `attend` and `recur` functions, so the same layers serve packed training
rows and a sampler's cache.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.experts import Load, count_load
from jaxrl_llm.models.layers import Layer
from jaxrl_llm.models.lookup import take_rows
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.mixers.attention import Mix
from jaxrl_llm.models.mixers.delta_net import Recur
from jaxrl_llm.models.modules import Heads, Hidden, Linear, RMSNorm
from jaxrl_llm.models.ops import contract
from jaxrl_llm.models.rope import Rope, Rotation, rotate
from jaxrl_llm.parallel.mesh import constrain, platform

Tokens = Int[Array, "shard token"]
# (queries, keys, values, the layer's window or 0) -> (output, anything that the caller wants back from each layer)
Attend = Callable[[Heads, Heads, Heads, int], tuple[Heads, Any]]

REMAT_POLICIES = {
    "none": jax.checkpoint_policies.everything_saveable,
    "matmuls": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names("attention", "experts"),
    ),
    "attention": jax.checkpoint_policies.save_only_these_names("attention"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def rotated(attend: Attend, window: int, rotation: Rotation, query_scale: float) -> Mix:
    return lambda q, k, v: attend(rotate(q, rotation, query_scale), rotate(k, rotation), v, window)


class Decoded(NamedTuple):
    hidden: Hidden
    load: Load | None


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
        self.layers = Layer(arch, lora, experts)
        self.norm = RMSNorm(arch.norm_epsilon, arch.norm_offset, arch.hidden_size)
        labels = arch.scorer.labels if arch.scorer else 0
        has_lm_head = not (arch.tied_head or labels)
        self.lm_head = Linear((arch.vocab_size, arch.hidden_size), "vocab", "embed") if has_lm_head else None
        self.score = Linear((labels, arch.hidden_size), None, "embed", bias=labels > 1) if labels else None

    def __call__(
        self, tokens: Tokens, positions: Tokens, attend: Attend, uses: Tokens | None = None, recur: Recur | None = None
    ) -> Decoded:
        """Given how often each token counts, the experts' load is counted too.

        It scans the pattern of the layers, and within that each run of one mixer. So a layer is compiled for each run.
        """
        arch, rotations = self.arch, self.rotations(positions)
        kinds = [layer for layer in dict.fromkeys(arch.layers) if layer.rope]
        mixes = [rotated(attend, x.window, rotations[x.rope], arch.query_scale) for x in kinds if x.rope]
        # With no remat, the backward pass would keep a copy of each layer that is taken by its index.
        by_index = len(self.layers.mixers) > 1 or (platform() == "gpu" and self.remat != "none" and not self.offloaded)

        def apply(mixer: str, x: Hidden, inputs: tuple[Any, Int[Array, ""]]) -> tuple[Hidden, Load | None]:
            layer, kind = inputs
            layer = self._layer(mixer, layer) if by_index else layer
            layer = jax.device_put(layer, jax.memory.Space.Device) if self.offloaded else layer
            mix: Any = functools.partial(jax.lax.switch, kind, mixes) if mixer == "self_attn" else recur
            x, _, routing = layer(x, mix)
            return x, count_load(routing, uses) if routing and uses is not None else None

        def scan(mixer: str, x: Hidden, inputs: Any) -> tuple[Hidden, Load | None]:
            body = jax.checkpoint(functools.partial(apply, mixer), policy=REMAT_POLICIES[self.remat], prevent_cse=False)
            return jax.lax.scan(body, x, inputs)

        def period(x: Hidden, inputs: Any) -> tuple[Hidden, Load | None]:
            loads = []
            for (mixer, _), own in zip(runs, inputs, strict=True):
                x, load = scan(mixer, x, own)
                loads.append(load)
            return x, jax.tree.map(lambda *parts: jnp.concatenate(parts), *loads)

        mixers = [layer.mixer for layer in arch.layers]
        numbers = np.array([kinds.index(x) if x.rope else 0 for x in arch.layers], np.int32)
        inputs = jnp.arange(len(mixers)) if by_index else self.layers, numbers
        x, (size, runs) = self._scaled(self._embed(tokens)), _pattern(mixers)
        if len(runs) == 1:
            x, load = scan(mixers[0], x, inputs)
        else:
            by_run = [
                jax.tree.map(lambda y, own=own: y.reshape(-1, size, *y.shape[1:])[:, own], inputs) for _, own in runs
            ]
            x, load = jax.lax.scan(period, x, by_run)
            load = jax.tree.map(lambda y: y.reshape(len(mixers), -1), load)
        return Decoded(self.norm(x), load)

    def rotations(self, positions: Int[Array, "*tokens"]) -> dict[Rope, Rotation]:
        return {
            rope: rope.rotation(int(self.arch.head_dim * self.arch.rotary_share), positions) for rope in self.arch.ropes
        }

    def embed_few(self, tokens: Tokens) -> Hidden:
        """For sampling, which has few tokens, and needs no gradient."""
        return self._scaled(constrain(self.embed_tokens.weight[...][tokens].astype(self.dtype), "batch"))

    def head(self) -> Float[Array, "vocab hidden"]:
        return (self.lm_head or self.embed_tokens).weight[...]

    def reward(self, hidden: Hidden) -> Float[Array, "shard token"]:
        """A reward model's logit, in float32. For two classes it is that of the second against the first."""
        assert self.arch.scorer
        if self.score is None:
            # A gather, since JAX 0.10 can't accumulate the gradient of a static slice in place.
            row = jnp.take(self.head(), jnp.array(self.arch.scorer.token_id), axis=0)
            return contract("std,d->st", hidden.astype(jnp.float32), row.astype(jnp.float32))
        logits = self.score(hidden.astype(jnp.float32))
        return logits[..., 0] if logits.shape[-1] == 1 else logits[..., 1] - logits[..., 0]

    def _layer(self, mixer: str, number: Int[Array, ""]) -> Layer:
        """A GPU adds to a layer's gradient in place only if its index is opaque. With a scan's own it copies it."""
        number, holders = jax.lax.optimization_barrier(number), self.arch.holders(mixer)
        place = number if len(holders) == self.arch.num_layers else jnp.sum(np.array(holders) < number)
        take = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
        return self.layers.one(mixer, number, place, take)

    def _scaled(self, embeddings: Hidden) -> Hidden:
        return embeddings * self.arch.embedding_scale  # which is rounded to their type, as in transformers

    def _embed(self, tokens: Tokens) -> Hidden:
        """Each device looks up its own columns for all rows. XLA can trade those for tokens only an axis at a time."""
        replicas = jax.sharding.get_abstract_mesh().shape.get("data", 1)  # each sums its own gradient first
        take = functools.partial(take_rows, self.embed_tokens.weight[...], dtype=self.dtype)
        tokens = constrain(tokens, "replica")
        x = jax.vmap(take)(tokens.reshape(replicas, -1)) if replicas > 1 else take(tokens.ravel())
        x = constrain(x.reshape(*tokens.shape, -1), "replica", None, "embed")
        return constrain(constrain(x, "replica", "tokens", "within_replica"), "batch", "tokens")


def _pattern(mixers: list[str]) -> tuple[int, list[tuple[str, slice]]]:
    """The length of the shortest list that `mixers` repeats, and its runs of one mixer."""
    size = next(n for n in range(1, len(mixers) + 1) if mixers == mixers[:n] * (len(mixers) // n))
    runs = [(mixer, list(own)) for mixer, own in itertools.groupby(range(size), mixers.__getitem__)]
    return size, [(mixer, slice(own[0], own[-1] + 1)) for mixer, own in runs]
