"""What follows a layer's mixer: an MLP, or a mixture of them. `experts.py` has a mixture's arithmetic."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxrl_llm.models import experts
from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.experts import Chosen
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.modules import Hidden, Linear, Projecting, hidden_norm, placeholder, rms_normed
from jaxrl_llm.models.ops import ACTIVATIONS, project
from jaxrl_llm.parallel.mesh import constrain


class MLP(Projecting):
    """A gated MLP. With `experts` it is that many, stacked on the axis after the layers."""

    inputs = "gate_proj", "up_proj"

    def __init__(self, arch: ModelConfig, lora: Lora | None, wide: int, experts: int = 0) -> None:
        hidden, self.activation = arch.hidden_size, arch.activation
        stack = (arch.num_layers, experts) if experts else (arch.num_layers,)
        outer, embed = ("experts", "expert_embed") if experts else (None, "embed")
        self.gate_proj, self.up_proj = (
            Linear((*stack, wide, hidden), outer, "mlp", embed, bias=arch.mlp_bias, name=name, lora=lora)
            for name in self.inputs
        )
        self.down_proj = Linear(
            (*stack, hidden, wide), outer, embed, "mlp", bias=arch.mlp_bias, name="down_proj", lora=lora
        )

    def __call__(self, x: Hidden, replayed: Chosen = None) -> tuple[Hidden, None]:
        gated = _glu(self.activation, *self.projections(x))
        return self.down_proj(constrain(gated, "batch", "tokens", "mlp")), None


class SparseMLP(nnx.Module):
    """Qwen's and DeepSeek's mixture: each expert has tensors of its own, and one more may be shared by all tokens."""

    def __init__(self, arch: ModelConfig, lora: Lora | None, kernel: str) -> None:
        assert arch.experts
        self.arch, self.kernel = arch, kernel
        self.gate, self.experts = _Router(arch), MLP(arch, lora, arch.intermediate_size, arch.experts.count)
        if arch.shared_expert_gate:
            self.shared_expert = MLP(arch, lora, arch.shared_expert_size)
            self.shared_expert_gate = Linear((arch.num_layers, 1, arch.hidden_size), None, "embed")
        elif arch.shared_expert_size:
            self.shared_experts = MLP(arch, lora, arch.shared_expert_size)

    def __call__(self, x: Hidden, replayed: Chosen) -> tuple[Hidden, experts.Routing]:
        arch, own, routing = self.arch, self.experts, self.gate.route(x, replayed)
        stacks = experts.Weights(
            own.gate_proj.merged(x.dtype), own.up_proj.merged(x.dtype), own.down_proj.merged(x.dtype)
        )
        out = experts.apply(self.kernel, functools.partial(_glu, arch.activation), x, routing, stacks)
        if arch.shared_expert_gate:
            out += jax.nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)[0]
        elif arch.shared_expert_size:
            out += self.shared_experts(x)[0]
        return out, routing

    def for_decoding(self, shards: int, is_gathered: bool) -> None:
        if self.arch.shared_expert_size:
            shared = self.shared_expert if self.arch.shared_expert_gate else self.shared_experts
            shared.for_decoding(shards, is_gathered)


class ClampedMLP(nnx.Module):
    """gpt-oss's mixture: the router and the experts have biases, and the SwiGLU's inputs are clamped."""

    def __init__(self, arch: ModelConfig, lora: Lora | None, kernel: str) -> None:
        assert arch.clamped_experts
        (self.slope, self.limit), self.kernel = arch.clamped_experts, kernel
        self.router, self.experts = _Router(arch, bias=True), _FusedExperts(arch, lora)

    def __call__(self, x: Hidden, replayed: Chosen) -> tuple[Hidden, experts.Routing]:
        def glu(gate: Array, up: Array) -> Array:
            gate = jnp.minimum(gate, self.limit)
            return gate * jax.nn.sigmoid(self.slope * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)

        routing = self.router.route(x, replayed)
        out = experts.apply(self.kernel, glu, x, routing, self.experts.stacks(x.dtype))
        return out + experts.weighted_biases(routing, self.experts.down_proj_bias[...].astype(x.dtype)), routing

    def for_decoding(self, shards: int, is_gathered: bool) -> None:
        self.experts.for_decoding(is_gathered)


class ParallelMixture(nnx.Module):
    """Gemma 4's mixture, which adds to a dense MLP's output. It reads the residual stream, through its own norms."""

    def __init__(self, arch: ModelConfig, lora: Lora | None, kernel: str) -> None:
        self.arch, self.kernel = arch, kernel
        self.router, self.experts = _ScaledRouter(arch), _FusedExperts(arch, lora)
        self.post_feedforward_layernorm_1, self.pre_feedforward_layernorm_2, self.post_feedforward_layernorm_2 = (
            hidden_norm(arch) for _ in range(3)
        )

    def __call__(self, x: Hidden, dense: Hidden, replayed: Chosen) -> tuple[Hidden, experts.Routing]:
        routing, stacks = self.router.route(x, replayed), self.experts.stacks(x.dtype)
        glu = functools.partial(_glu, self.arch.activation)
        out = experts.apply(self.kernel, glu, self.pre_feedforward_layernorm_2(x), routing, stacks)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(out), routing

    def for_decoding(self, shards: int, is_gathered: bool) -> None:
        self.experts.for_decoding(is_gathered)


class _Router(Linear):
    def __init__(self, arch: ModelConfig, bias: bool = False) -> None:
        assert arch.experts
        super().__init__((arch.num_layers, arch.experts.count, arch.hidden_size), None, "embed", bias=bias)
        self.options, self.sigmoid = arch.experts, arch.sigmoid_router
        self.e_score_correction_bias = placeholder((arch.num_layers, arch.experts.count)) if self.sigmoid else None

    def route(self, x: Hidden, replayed: Chosen) -> experts.Routing:
        """The logits are float32, so that rounding seldom changes a choice."""
        logits = project(x, self.merged(x.dtype), jnp.float32)
        logits = logits if self.bias is None else logits + self.bias[...].astype(x.dtype)
        correction = 0.0 if self.e_score_correction_bias is None else self.e_score_correction_bias[...]
        return experts.route(logits, self.options, self.sigmoid, correction, replayed)


class _ScaledRouter(nnx.Module):
    def __init__(self, arch: ModelConfig) -> None:
        self.proj, self.epsilon = _Router(arch), arch.norm_epsilon
        self.scale = placeholder((arch.num_layers, arch.hidden_size))
        self.per_expert_scale = placeholder((arch.num_layers, self.proj.options.count))

    def route(self, x: Hidden, replayed: Chosen) -> experts.Routing:
        scaled = rms_normed(x, self.epsilon) * self.scale[...].astype(x.dtype) * x.shape[-1] ** -0.5
        routing = self.proj.route(scaled.astype(x.dtype), replayed)
        scales = experts.of_chosen(self.per_expert_scale[...].astype(x.dtype), routing.chosen)
        return routing._replace(weights=routing.weights * scales)


class _FusedExperts(nnx.Module):
    """Experts whose gate and up matrices are one tensor, as in their files.

    In Gemma 4 the up matrix follows the gate. In gpt-oss their columns alternate, and all matrices are `[in, out]`.
    """

    def __init__(self, arch: ModelConfig, lora: Lora | None) -> None:
        assert arch.experts
        stack, hidden, wide = (arch.num_layers, arch.experts.count), arch.hidden_size, arch.intermediate_size
        self.is_transposed = bool(arch.clamped_experts)

        def linear(name: str, *sides: tuple[int, str]) -> Linear:
            sizes, axes = zip(*(sides[::-1] if self.is_transposed else sides), strict=True)
            return Linear((*stack, *sizes), "experts", *axes, name=name, lora=lora)

        self.gate_up_proj = linear("gate_up_proj", (2 * wide, "mlp"), (hidden, "expert_embed"))
        self.down_proj = linear("down_proj", (hidden, "expert_embed"), (wide, "mlp"))
        if self.is_transposed:
            self.gate_up_proj_bias = placeholder((*stack, 2 * wide), "experts", "mlp")
            self.down_proj_bias = placeholder((*stack, hidden), "experts", None)

    def stacks(self, dtype: jnp.dtype) -> experts.Weights:
        if hasattr(self, "split"):
            return self.split
        both, down = self.gate_up_proj.merged(dtype), self.down_proj.merged(dtype)
        if not self.is_transposed:
            gate, up = jax.lax.split(both, [down.shape[2]] * 2, axis=1)
            return experts.Weights(gate, up, down)
        gate, up = (x.swapaxes(1, 2) for x in _alternate(both))
        return experts.Weights(gate, up, down.swapaxes(1, 2), _alternate(self.gate_up_proj_bias[...].astype(dtype)))

    def for_decoding(self, is_gathered: bool) -> None:
        stacks = self.stacks(self.down_proj.weight[...].dtype)
        layout = experts.layout_of(stacks, None if is_gathered else "expert_embed")
        self.split: experts.Weights = nnx.data(jax.lax.with_sharding_constraint(stacks, layout))
        del self.gate_up_proj, self.down_proj


def _alternate(x: Array) -> tuple[Array, ...]:
    """Splits the even from the odd columns. It avoids slices, whose gradients JAX 0.10 can't add in place."""
    return jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)


def _glu(activation: str, gate: Array, up: Array) -> Array:
    return ACTIVATIONS[activation](gate) * up
