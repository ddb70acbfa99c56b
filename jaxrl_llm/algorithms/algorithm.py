"""What the step asks of a method."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, ScalarLike

from jaxrl_llm import losses
from jaxrl_llm.algorithms.outputs import Forward
from jaxrl_llm.data.packing import Batch, Example
from jaxrl_llm.data.replies import ReplyEncoder
from jaxrl_llm.data.rows import Row
from jaxrl_llm.data.sources import Parse
from jaxrl_llm.losses.inputs import Metrics, PerToken

Forwards = Mapping[str, Forward]  # of the network that is trained, and of those that the algorithm needs
# (a network's name, examples) -> each example's logprobs, or a critic's values, without gradients
Score = Callable[[str, Sequence[Example]], list[Float[np.ndarray, " scored"]]]
# A row's share of the update's metrics. Shares add up, but for names that end in /min or /max.
Shares = dict[str, Float[Array, ""]]
Carry = dict[str, float]  # from one step to the next, and in checkpoints


class Totals(NamedTuple):
    """Counted over a whole update before it is split, so that a micro-batch contributes a sum and never a mean."""

    tokens: ScalarLike
    sequences: ScalarLike
    groups: ScalarLike
    sums: Mapping[str, ScalarLike]  # of each of the examples' values
    balance: Float[ArrayLike, "layer expert"] | None = None  # the loss of each unit of a router's probability

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Totals":
        counts = sum(len(e.targets_at) for e in examples), len(examples), len({e.group for e in examples})
        sums = {
            name: np.float32(np.concatenate([e.values[name] for e in examples]).sum()) for name in examples[0].values
        }
        return cls(np.float32(counts[0]), np.float32(counts[1]), np.float32(counts[2]), sums)


class Reader(NamedTuple):
    """How an offline method gets examples from its data."""

    parse: Parse
    encode: Callable[[Row, ReplyEncoder], list[Example]]  # one group; it may raise Unusable


@dataclasses.dataclass(frozen=True, kw_only=True)
class Algorithm:
    # On the host, once a step, given its episodes or a reader's examples: anything that needs the whole step.
    prepare: Callable[..., list[Example]] = lambda examples, score: list(examples)
    # Given what that returned: metrics of the whole step. Both also get `carry` by keyword, and this may change it.
    review: Callable[..., tuple[dict[str, float], Carry]] = lambda examples, **carry: ({}, carry)
    carry: Carry = dataclasses.field(default_factory=dict)  # at the start
    # Under jit, for a Batch: what the loss needs of the models, for each scored token.
    outputs: Callable[[Forwards], Any]
    # Under jit, for one row of those: its share of the update's loss and metrics.
    loss: Callable[[Any, Batch, Totals], tuple[Float[Array, ""], Shares]]
    reader: Reader | None = None  # None samples its data
    needs: tuple[str, ...] = ()  # networks beside the policy
    whole_groups: bool = False  # the loss needs a group in one row
    temperature: float = 1.0  # of `Score`
    balance_weight: float = 0.0  # of a mixture of experts' balance loss
    critic: "Algorithm | None" = None  # trains a network of that name on the same examples


@dataclasses.dataclass(frozen=True)
class Reduction:
    """From a loss for each token to a row's share of the update's."""

    kind: str = "token"
    constant_length: int = 0

    def __call__(self, values: PerToken, batch: Batch, totals: Totals) -> Float[Array, ""]:
        return losses.reduce_loss(
            values,
            jnp.asarray(batch.mask),
            jnp.asarray(batch.sequence_ids),
            self.kind,
            num_tokens=totals.tokens,
            num_sequences=totals.sequences,
            constant_length=self.constant_length,
        )


def token_means(metrics: Metrics, batch: Batch, totals: Totals) -> Shares:
    """A scalar stands for each token of its row."""

    def share(name: str, values: Array) -> Float[Array, ""]:
        values = jnp.asarray(values, jnp.float32)
        if name.endswith("/min"):
            return jnp.where(batch.mask, values, jnp.inf).min()
        if name.endswith("/max"):
            return jnp.where(batch.mask, values, -jnp.inf).max()
        return jnp.where(batch.mask, values, 0.0).sum() / totals.tokens

    return {name: share(name, values) for name, values in metrics.items()}
