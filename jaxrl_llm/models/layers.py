"""A decoder's layers: each is a mixer and an MLP, with their norms."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrl_llm.models import experts
from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.mixers.attention import Attention
from jaxrl_llm.models.mixers.delta_net import GatedDeltaNet
from jaxrl_llm.models.modules import Hidden, Linear, Projecting, RMSNorm
from jaxrl_llm.models.ops import ACTIVATIONS, project
from jaxrl_llm.parallel.mesh import constrain

_MIXERS = {"self_attn": Attention, "linear_attn": GatedDeltaNet}
# The norms before and after the mixer, and before and after the MLP.
_NORMS = {
    "before": ("input_layernorm", "", "post_attention_layernorm", ""),
    "after": ("", "post_attention_layernorm", "", "post_feedforward_layernorm"),
    "both": ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
}


class MLP(Projecting):
    """Or several experts, stacked on the next axis."""

    INPUTS = "gate_proj", "up_proj"

    def __init__(self, arch: ModelConfig, lora: Lora | None, wide: int, experts: int = 0) -> None:
        hidden, self.activation = arch.hidden_size, arch.activation
        stack = (arch.num_layers, experts) if experts else (arch.num_layers,)
        outer, embed = ("experts", "expert_embed") if experts else (None, "embed")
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
        self.options, self.kernel = arch.experts, kernel
        self.experts = MLP(arch, lora, arch.intermediate_size, arch.experts.count)
        if arch.shared_expert_size:
            self.shared_expert = MLP(arch, lora, arch.shared_expert_size)
            self.shared_expert_gate = Linear((arch.num_layers, 1, arch.hidden_size), None, "embed")
        self.gate = Linear((arch.num_layers, arch.experts.count, arch.hidden_size), None, "embed")

    def __call__(self, x: Hidden) -> tuple[Hidden, experts.Routing]:
        routing = experts.route(project(x, self.gate.merged(x.dtype), jnp.float32), self.options)
        own = self.experts
        weights = (linear.merged(x.dtype) for linear in (own.gate_proj, own.up_proj, own.down_proj))
        fed = experts.apply(self.kernel, ACTIVATIONS[own.activation], x, routing, *weights)
        if hasattr(self, "shared_expert"):
            fed += jax.nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)[0]
        return fed, routing


class Layer(nnx.Module):
    """Built as all the layers, with a stack for each part that holds those which have it. `one` of them is called."""

    def __init__(self, arch: ModelConfig, lora: Lora | None, experts_kernel: str) -> None:
        self.mixers, self.norms = tuple(name for name in _MIXERS if arch.holders(name)), _NORMS[arch.norms]
        for name in self.mixers:
            setattr(self, name, _MIXERS[name](arch, len(arch.holders(name)), lora))
        self.mlp = SparseMLP(arch, lora, experts_kernel) if arch.experts else MLP(arch, lora, arch.intermediate_size)
        for name in filter(None, self.norms):
            setattr(self, name, RMSNorm(arch.norm_epsilon, arch.norm_offset, arch.num_layers, arch.hidden_size))

    def one(self, mixer: str, number: Any, place: Any, take: Callable[[Any, Any], Any]) -> Self:
        """The layer of that `number`, which has that `place` among those with its mixer. `take` indexes a stack."""
        layer = jax.tree.map(lambda x: x, self)
        for name in set(self.mixers) - {mixer}:
            delattr(layer, name)
        for name in (mixer, "mlp", *filter(None, self.norms)):
            index = place if name == mixer else number
            setattr(layer, name, jax.tree.map(lambda x, index=index: take(x, index), getattr(self, name)))
        layer.mixers = (mixer,)
        return layer

    def __call__(self, x: Hidden, mix: Callable[..., Any]) -> tuple[Hidden, Any, experts.Routing | None]:
        """`mix` is what its mixer takes."""
        norms, [mixer] = [getattr(self, name) if name else lambda x: x for name in self.norms], self.mixers
        mixed, kept = getattr(self, mixer)(norms[0](x), mix)
        x = constrain(x + norms[1](mixed), "batch", "tokens")
        fed, routing = self.mlp(norms[2](x))
        return constrain(x + norms[3](fed), "batch", "tokens"), kept, routing

    def fuse(self, shards: int, embed_axis: str | None) -> None:
        """For decoding, in place, on one layer with no adapter. See `Fused`."""
        for part in getattr(self, self.mixers[0]), self.mlp, getattr(self.mlp, "shared_expert", None):
            if isinstance(part, Projecting):
                part.fuse(shards, embed_axis)
