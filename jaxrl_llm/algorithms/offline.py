"""What the offline methods share. A row of data is a group, and each example's `label` is 1 if it is good, else 0."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_llm.algorithms.algorithm import Forwards, Score, Shares, Totals
from jaxrl_llm.algorithms.outputs import Outputs
from jaxrl_llm.data.packing import Batch, Example
from jaxrl_llm.data.stream import Unusable
from jaxrl_llm.losses.inputs import PerToken

PerGroup = Float[Array, " groups"]


class Groups:
    """The whole groups of one row of a Batch, as slots. There are as many slots as tokens; most are empty."""

    def __init__(self, batch: Batch, totals: Totals) -> None:
        ids, self._mask, self._total = jnp.asarray(batch.group_ids), jnp.asarray(batch.mask), totals.groups
        self.slots = jnp.cumsum(jnp.diff(ids, prepend=ids[:1]) != 0)
        self.tokens = self.sum(jnp.ones(ids.shape))

    def sum(self, values: PerToken, where: PerToken | bool = True) -> PerGroup:
        counted = jnp.where(jnp.logical_and(self._mask, where), values, 0.0)
        return jax.ops.segment_sum(counted, self.slots, len(counted), indices_are_sorted=True)

    def constant(self, values: PerToken) -> PerGroup:
        """Of a value that a group's tokens share."""
        return self.sum(values) / jnp.maximum(self.tokens, 1)

    def mean(self, values: PerGroup) -> Float[Array, ""]:
        """This row's share of the mean over the update's groups."""
        return jnp.where(self.tokens > 0, values, 0.0).sum() / self._total

    def means(self, metrics: Mapping[str, PerGroup]) -> Shares:
        return {name: self.mean(values) for name, values in metrics.items()}


def with_values(examples: Sequence[Example], **values: float) -> list[Example]:
    """Copies, with more values that are the same at each scored token."""
    return [
        dataclasses.replace(
            example,
            values=example.values | {k: np.full(len(example.targets_at), v, np.float32) for k, v in values.items()},
        )
        for example in examples
    ]


def with_reference(examples: Sequence[Example], score: Score) -> list[Example]:
    scored = zip(examples, score("reference", examples), strict=True)
    return [dataclasses.replace(example, values=example.values | {"reference": x}) for example, x in scored]


def policy_logprobs(forward: Forwards) -> Outputs:
    return forward["policy"].logprobs()


def check_distinct(chosen: Sequence[Example], rejected: Sequence[Example]) -> None:
    if [example.tokens.tolist() for example in chosen] == [example.tokens.tolist() for example in rejected]:
        raise Unusable("`chosen` and `rejected` are identical as tokens")
