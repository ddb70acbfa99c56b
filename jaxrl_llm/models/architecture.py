"""All that the decoder needs to know of a model, whatever its family."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from jaxrl_llm.models.rope import Rope


@dataclasses.dataclass(frozen=True)
class Scorer:
    """How a reward model turns a hidden state into a number.

    - `sequence`: a head of one output, read at the last token that isn't `token_id`, the padding.
    - `steps`: a head of two classes, wrong and right, read at the `separator` that ends each step.
    - `token`: no new head, but the logit of `token_id` at the last token.
    """

    kind: Literal["sequence", "steps", "token"]
    token_id: int | None = None
    separator: str = "\n"

    @property
    def labels(self) -> int:
        """The outputs of its own head."""
        return {"sequence": 1, "steps": 2, "token": 0}[self.kind]


@dataclasses.dataclass(frozen=True)
class Experts:
    """A mixture of experts. Each expert is an MLP of the model's `intermediate_size`."""

    count: int
    active: int  # how many each token uses
    normalize: bool  # a token's weights are scaled to sum to 1

    @property
    def index_type(self) -> str:
        return "uint8" if self.count <= 256 else "uint16"


@dataclasses.dataclass(frozen=True)
class SigmoidRouter:
    """DeepSeek-V3's router (arXiv:2412.19437). It chooses from a token's best groups of experts, with a bias."""

    groups: int
    kept_groups: int
    scale: float  # multiplies the chosen experts' weights


@dataclasses.dataclass(frozen=True)
class Delta:
    """The sizes of a gated delta net, which is a recurrent layer in place of attention."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the convolution's kernel size
    max_beta: float = 1.0
    is_split: bool = False  # its queries, keys and values each have a projection and a convolution

    @property
    def channels(self) -> int:
        """The size of one key head's query, key and values together."""
        return 2 * self.key_dim + self.value_heads // self.key_heads * self.value_dim


@dataclasses.dataclass(frozen=True)
class Latent:
    """The sizes of multi-head latent attention, whose keys and values come from one short vector for each token."""

    query_rank: int  # 0 is a plain projection
    kv_rank: int
    plain_dim: int  # the part of a query or key that RoPE leaves alone
    rotary_dim: int
    value_dim: int
    is_interleaved: bool  # RoPE pairs neighbouring dimensions, and not the two halves


class Override(NamedTuple):
    """Fields of a ModelConfig that have other values in some layers."""

    layers: tuple[int, ...]
    fields: tuple[tuple[str, Any], ...]


def override(layers: Iterable[int], **fields: Any) -> tuple[Override, ...]:
    return (Override(own, tuple(fields.items())),) if (own := tuple(layers)) else ()


class Stack(NamedTuple):
    """The layers whose weights have the same names and shapes. Each weight is one array for all these layers."""

    layers: tuple[int, ...]
    config: "ModelConfig"  # with their overrides, and with their count as `num_layers`


class LayerSpec(NamedTuple):
    stack: str
    config: "ModelConfig"  # its stack's
    window: int  # 0 is none
    rope: Rope | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_epsilon: float
    activation: str
    tied_head: bool
    rope: Rope | None  # for the layers with full attention
    sliding_rope: Rope | None = None
    sliding_layers: tuple[int, ...] = ()
    window: int = 0  # how many tokens a query sees in a sliding layer, including itself
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: Literal["", "head", "whole"] = ""  # over each head, or over all of them together
    norms: Literal["before", "after", "both"] = "before"  # where they are, around attention and the MLP
    norm_offset: float = 0.0  # added to a norm's weight
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # in addition to the usual 1 / sqrt(head_dim)
    rotary_share: float = 1.0  # the fraction of a head that RoPE rotates, from its start
    output_gate: bool = False  # a sigmoid gate on each attention head's output
    sinks: bool = False  # each head has a learnt score, which takes part in its softmax and has no value
    value_norm: bool = False  # the values get an RMS norm that has no weight
    keys_as_values: bool = False  # one projection makes both
    kv_group: str = ""  # names the layers that share keys and values
    borrows_kv: bool = False  # it has no keys or values, and reads those of the last layer in its group that has them
    latent: Latent | None = None
    delta: Delta | None = None
    experts: Experts | None = None
    sigmoid_router: SigmoidRouter | None = None
    shared_expert_size: int = 0  # the size of an expert that every token goes through
    shared_expert_gate: bool = False
    clamped_experts: tuple[float, float] | None = None  # the slope and the limit of gpt-oss's SwiGLU
    parallel_mlp_size: int = 0  # Gemma 4's experts are beside an MLP of this size, and not in its place
    per_layer_size: int = 0  # the size of a token's extra embedding for each layer
    layer_scalar: bool = False  # a stored number multiplies each layer's whole output
    logit_cap: float = 0.0
    overrides: tuple[Override, ...] = ()  # `delta` and `experts` are set if any layer has them, and these unset them
    scorer: Scorer | None = None

    @functools.cached_property
    def stacks(self) -> dict[str, Stack]:
        """By the prefix of their weights' names. If there are several, each is named after its first layer."""
        kinds: dict[ModelConfig, list[int]] = {}
        for n in range(self.num_layers):
            fields = dict(field for each in self.overrides if n in each.layers for field in each.fields)
            kinds.setdefault(dataclasses.replace(self, **fields, overrides=()), []).append(n)
        stacks = [Stack(tuple(own), dataclasses.replace(kind, num_layers=len(own))) for kind, own in kinds.items()]
        return {f"layers.like_{x.layers[0]}" if len(stacks) > 1 else "layers": x for x in stacks}

    @functools.cached_property
    def layers(self) -> list[LayerSpec]:
        specs = {}
        for name, (layers, config) in self.stacks.items():
            for n in layers:
                window, rope = (self.window, self.sliding_rope) if n in self.sliding_layers else (0, self.rope)
                specs[n] = LayerSpec(name, config, window, None if config.delta else rope)
        return [specs[n] for n in range(self.num_layers)]

    @functools.cached_property
    def cache_owners(self) -> list[int]:
        """For each layer, the number of the layer whose cache it reads. That is itself, unless it borrows."""
        lenders = {x.config.kv_group: n for n, x in enumerate(self.layers) if not x.config.borrows_kv}
        return [lenders[x.config.kv_group] if x.config.borrows_kv else n for n, x in enumerate(self.layers)]

    @property
    def rotary_dim(self) -> int:
        return self.latent.rotary_dim if self.latent else int(self.head_dim * self.rotary_share)

    @property
    def fuses_experts(self) -> bool:
        """Whether its files hold a layer's experts as one tensor, with their gate and up matrices joined."""
        return bool(self.clamped_experts or self.parallel_mlp_size)

    def differences(self, expected: "ModelConfig") -> list[str]:
        """Describes each field that differs from `expected` and changes the model's results."""
        ours, theirs = flat(self), flat(expected)
        names = (name for name in ours if name in theirs and name != "max_positions")
        return [f"{name} is {ours[name]}, not {theirs[name]}" for name in names if ours[name] != theirs[name]]

    def forward_flops(self, tokens: int, attended_pairs: int, scored_tokens: int, pairs_in_window: int = 0) -> int:
        """Matrix FLOPs of one forward pass, the LM head included. A backward pass costs twice as much."""
        total = scored_tokens * self.hidden_size * (1 if self.scorer else self.vocab_size)
        for _, own, window, _ in self.layers:
            total += tokens * (own._mixer_products + own._mlp_products + 3 * self.hidden_size * self.per_layer_size)
            head = own.latent.plain_dim + own.rotary_dim + own.latent.value_dim if own.latent else 2 * own.head_dim
            total += 0 if own.delta else (pairs_in_window if window else attended_pairs) * own.num_heads * head
        return 2 * total

    @property
    def _mixer_products(self) -> int:
        if delta := self.delta:  # as a recurrence, which reads its state twice and writes it once
            projections = delta.key_heads * delta.channels + 2 * delta.value_heads * (delta.value_dim + 1)
            return self.hidden_size * projections + 3 * delta.value_heads * delta.key_dim * delta.value_dim
        if latent := self.latent:
            down = latent.query_rank + latent.kv_rank + latent.rotary_dim + self.num_heads * latent.value_dim
            query = (latent.query_rank or self.hidden_size) * (latent.plain_dim + latent.rotary_dim)
            up = query + latent.kv_rank * (latent.plain_dim + latent.value_dim)
            return self.hidden_size * down + self.num_heads * up
        kv_heads = 0 if self.borrows_kv else (2 - self.keys_as_values) * self.num_kv_heads
        return self.hidden_size * ((2 + self.output_gate) * self.num_heads + kv_heads) * self.head_dim

    @property
    def _mlp_products(self) -> int:
        active, router = (self.experts.active, self.experts.count) if self.experts else (1, 0)
        width = active * self.intermediate_size + self.shared_expert_size + self.parallel_mlp_size
        return self.hidden_size * (3 * width + router)


def flat(arch: ModelConfig) -> dict[str, Any]:
    """The fields by name. A nested part such as `rope` becomes "set", and its fields get names like `rope_theta`."""
    fields: dict[str, Any] = {}
    for name, value in dataclasses.asdict(arch).items():
        parts = value if isinstance(value, dict) else {}
        fields |= {name: "set" if parts else value} | {f"{name}_{field}": x for field, x in parts.items()}
    return fields
