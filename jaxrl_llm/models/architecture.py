"""All that the decoder needs to know of a model, whatever its family."""

import dataclasses
from typing import Any, Literal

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
    experts: Experts | None = None
    scorer: Scorer | None = None

    @property
    def layer_kinds(self) -> list[tuple[int, Rope]]:
        """Each layer's window, which is 0 if it has none, and its rotation."""
        kinds = []
        for n in range(self.num_layers):
            window, rope = (self.window, self.sliding_rope) if n in self.sliding_layers else (0, self.rope)
            if not rope:
                raise NotImplementedError(f"Layer {n} has no RoPE, and the decoder rotates in every layer.")
            kinds.append((window, rope))
        return kinds

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(rope for _, rope in self.layer_kinds))

    def differences(self, expected: "ModelConfig") -> list[str]:
        """In anything that changes a result."""
        ours, theirs = flat(self), flat(expected)
        names = (name for name in ours if name in theirs and name != "max_positions")
        return [f"{name} is {ours[name]}, not {theirs[name]}" for name in names if ours[name] != theirs[name]]

    def forward_flops(self, tokens: int, attended_pairs: int, scored_tokens: int, pairs_in_window: int = 0) -> int:
        """Matrix FLOPs of one forward pass, the LM head included. A backward pass costs twice as much."""
        mlp = 3 * self.intermediate_size
        if self.experts:
            mlp = mlp * self.experts.active + self.experts.count
        projections = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim + mlp
        pairs = self.num_layers * attended_pairs - len(self.sliding_layers) * (attended_pairs - pairs_in_window)
        layers = self.num_layers * tokens * self.hidden_size * projections + pairs * 2 * self.num_heads * self.head_dim
        return 2 * (layers + scored_tokens * self.hidden_size * (1 if self.scorer else self.vocab_size))


def flat(arch: ModelConfig) -> dict[str, Any]:
    """A part such as `rope` is there or not, and its fields are named as `rope_theta`."""
    fields: dict[str, Any] = {}
    for name, value in dataclasses.asdict(arch).items():
        parts = value if isinstance(value, dict) else {}
        fields |= {name: "set" if parts else value} | {f"{name}_{field}": x for field, x in parts.items()}
    return fields
