"""All that the decoder needs to know of a model, whatever its family."""

import dataclasses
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
    """Each is an MLP of the architecture's `intermediate_size`."""

    count: int
    active: int  # for each token
    normalize: bool  # a token's weights are scaled to sum to 1


@dataclasses.dataclass(frozen=True)
class Delta:
    """The gated delta nets that some layers have in place of attention."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """Of a key head: its query, its key and its values."""
        return 2 * self.key_dim + self.value_heads // self.key_heads * self.value_dim


class LayerSpec(NamedTuple):
    mixer: str  # Hugging Face's name for its module
    window: int = 0  # 0 is none
    rope: Rope | None = None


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
    rope: Rope | None  # of the layers that see everything, if there are any
    sliding_rope: Rope | None = None
    sliding_layers: tuple[int, ...] = ()
    window: int = 0  # the tokens that a query sees in those, itself included
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: Literal["", "head", "whole"] = ""  # over each head, or over all of them together
    norms: Literal["before", "after", "both"] = "before"  # attention and the MLP
    norm_offset: float = 0.0  # added to a norm's weight
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # beside the usual 1 / sqrt(head_dim)
    rotary_share: float = 1.0  # of a head that RoPE turns, from its start
    output_gate: bool = False  # on each head of attention
    experts: Experts | None = None
    shared_expert_size: int = 0  # of one that every token goes through, behind a gate of its own
    delta: Delta | None = None
    scorer: Scorer | None = None

    @property
    def layers(self) -> list[LayerSpec]:
        specs = [LayerSpec("self_attn", 0, self.rope)] * self.num_layers
        for n in self.sliding_layers:
            specs[n] = LayerSpec("self_attn", self.window, self.sliding_rope)
        for n in self.delta.layers if self.delta else ():
            specs[n] = LayerSpec("linear_attn")
        return specs

    def holders(self, module: str) -> list[int]:
        """The layers that have it, and so are in its stack."""
        is_mixer = module in ("self_attn", "linear_attn")
        return [n for n, layer in enumerate(self.layers) if not is_mixer or layer.mixer == module]

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(layer.rope for layer in self.layers if layer.rope))

    def differences(self, expected: "ModelConfig") -> list[str]:
        """In anything that changes a result."""
        ours, theirs = flat(self), flat(expected)
        names = (name for name in ours if name in theirs and name != "max_positions")
        return [f"{name} is {ours[name]}, not {theirs[name]}" for name in names if ours[name] != theirs[name]]

    def forward_flops(self, tokens: int, attended_pairs: int, scored_tokens: int, pairs_in_window: int = 0) -> int:
        """Matrix FLOPs of one forward pass, the LM head included. A backward pass costs twice as much."""
        mlp, attending = 3 * self.intermediate_size, len(self.holders("self_attn"))
        if self.experts:
            mlp = mlp * self.experts.active + self.experts.count + 3 * self.shared_expert_size
        attention = ((2 + self.output_gate) * self.num_heads + 2 * self.num_kv_heads) * self.head_dim
        each = self.hidden_size * (self.num_layers * mlp + attending * attention)
        if delta := self.delta:  # as a recurrence, which reads its state twice and writes it once
            projections = delta.key_heads * delta.channels + 2 * delta.value_heads * (delta.value_dim + 1)
            each += len(delta.layers) * (
                self.hidden_size * projections + 3 * delta.value_heads * delta.key_dim * delta.value_dim
            )
        pairs = attending * attended_pairs - len(self.sliding_layers) * (attended_pairs - pairs_in_window)
        layers = tokens * each + pairs * 2 * self.num_heads * self.head_dim
        return 2 * (layers + scored_tokens * self.hidden_size * (1 if self.scorer else self.vocab_size))


def flat(arch: ModelConfig) -> dict[str, Any]:
    """A part such as `rope` is there or not, and its fields are named as `rope_theta`."""
    fields: dict[str, Any] = {}
    for name, value in dataclasses.asdict(arch).items():
        parts = value if isinstance(value, dict) else {}
        fields |= {name: "set" if parts else value} | {f"{name}_{field}": x for field, x in parts.items()}
    return fields
