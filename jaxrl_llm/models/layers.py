"""A decoder layer: a mixer, which is attention or a recurrence, and an MLP, with their norms."""

from collections.abc import Callable
from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.experts import Chosen, Routing
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.mixers.attention import Attention
from jaxrl_llm.models.mixers.delta_net import GatedDeltaNet
from jaxrl_llm.models.mixers.latent import LatentAttention
from jaxrl_llm.models.mlps import MLP, ClampedMLP, ParallelMixture, SparseMLP
from jaxrl_llm.models.modules import Hidden, Linear, hidden_norm, placeholder
from jaxrl_llm.models.ops import ACTIVATIONS
from jaxrl_llm.parallel.mesh import constrain

LayerEmbeddings = Float[Array, "shard token per_layer"] | None
# The norms before and after the mixer, and before and after the MLP.
_NORMS = {
    "before": ("input_layernorm", "", "post_attention_layernorm", ""),
    "after": ("", "post_attention_layernorm", "", "post_feedforward_layernorm"),
    "both": ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
}


class Layer(nnx.Module):
    """Built as a whole stack, from that stack's config. It is called with one layer's slice of each weight."""

    def __init__(self, arch: ModelConfig, lora: Lora | None, experts_kernel: str) -> None:
        self.mixer, self.norms = "linear_attn" if arch.delta else "self_attn", _NORMS[arch.norms]
        mixer = GatedDeltaNet if arch.delta else LatentAttention if arch.latent else Attention
        setattr(self, self.mixer, mixer(arch, lora))
        for name in filter(None, self.norms):
            setattr(self, name, hidden_norm(arch))
        self.mlp: MLP | SparseMLP | ClampedMLP
        if arch.experts and not arch.parallel_mlp_size:
            self.mlp = (ClampedMLP if arch.clamped_experts else SparseMLP)(arch, lora, experts_kernel)
        else:
            self.mlp = MLP(arch, lora, arch.parallel_mlp_size or arch.intermediate_size)
        self.mixture = ParallelMixture(arch, lora, experts_kernel) if arch.parallel_mlp_size else None
        self.per_layer = _EmbeddingGate(arch, lora) if arch.per_layer_size else None
        self.layer_scalar = placeholder((arch.num_layers, 1)) if arch.layer_scalar else None

    def __call__(
        self, x: Hidden, mix: Callable[..., Any], embeddings: LayerEmbeddings, replayed: Chosen = None
    ) -> tuple[Hidden, Any, Routing | None]:
        """`mix` is passed to the mixer, and says how tokens see each other. `replayed` overrides the router."""
        norms = [getattr(self, name) if name else lambda x: x for name in self.norms]
        mixed, cache = getattr(self, self.mixer)(norms[0](x), mix)
        x = constrain(x + norms[1](mixed), "batch", "tokens")
        out, routing = self.mlp(norms[2](x), replayed)
        out, routing = self.mixture(x, out, replayed) if self.mixture else (out, routing)
        x = x + norms[3](out)
        x = x + self.per_layer(x, embeddings) if self.per_layer else x
        x = x if self.layer_scalar is None else x * self.layer_scalar[...].astype(x.dtype)
        return constrain(x, "batch", "tokens"), cache, routing

    def for_decoding(self, shards: int, is_gathered: bool) -> None:
        """Rearranges a layer without an adapter in place, so that decoding doesn't redo it for each token.

        `shards` is the number of devices that split its heads. `is_gathered` says that its hidden size isn't split.
        """
        for part in filter(None, (getattr(self, self.mixer), self.mlp, self.mixture)):
            part.for_decoding(shards, is_gathered)


class _EmbeddingGate(nnx.Module):
    """Gemma 4's gate, which mixes in the token's embedding for this layer."""

    def __init__(self, arch: ModelConfig, lora: Lora | None) -> None:
        layers, hidden, size, self.activation = arch.num_layers, arch.hidden_size, arch.per_layer_size, arch.activation
        self.per_layer_input_gate = Linear(
            (layers, size, hidden), None, "embed", name="per_layer_input_gate", lora=lora
        )
        self.per_layer_projection = Linear(
            (layers, hidden, size), "embed", None, name="per_layer_projection", lora=lora
        )
        self.post_per_layer_input_norm = hidden_norm(arch)

    def __call__(self, x: Hidden, embeddings: LayerEmbeddings) -> Hidden:
        assert embeddings is not None
        gated = ACTIVATIONS[self.activation](self.per_layer_input_gate(x)) * embeddings
        return self.post_per_layer_input_norm(self.per_layer_projection(gated))
