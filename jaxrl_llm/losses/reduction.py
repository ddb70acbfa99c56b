"""Sums over sequences, and the step from per-token values to one loss."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, ScalarLike

from jaxrl_llm.choices import REDUCTIONS
from jaxrl_llm.losses.inputs import PerToken, check_same_shape

Mask = Bool[Array, "*tokens"]
Ids = Int[Array, "*tokens"]


def sequence_sum(values: PerToken, mask: Mask, sequence_ids: Ids) -> PerToken:
    """At each token, the sum of `values` over the tokens of `mask` that have the same `sequence_ids`."""
    return _sums(values, mask, sequence_ids)[sequence_ids]


def sequence_mean(values: PerToken, mask: Mask, sequence_ids: Ids) -> PerToken:
    """At each token, the mean of `values` over the tokens of `mask` that have the same `sequence_ids`."""
    return sequence_sum(values, mask, sequence_ids) / sequence_length(mask, sequence_ids)


def sequence_length(mask: Mask, sequence_ids: Ids) -> PerToken:
    """At each token, the number of scored tokens in its sequence; at least 1, so that it can divide."""
    return jnp.maximum(sequence_sum(jnp.ones(mask.shape), mask, sequence_ids), 1)


def reduce_loss(
    values: PerToken,
    mask: Mask,
    sequence_ids: Ids,
    reduction: str = "token",
    *,
    num_tokens: ScalarLike | None = None,
    num_sequences: ScalarLike | None = None,
    constant_length: int = 0,
) -> Float[Array, ""]:
    """Sums the scored `values`, and divides by the count that `reduction` names.

    - `token`: the number of scored tokens.
    - `sequence`: each sequence's own length, then the number of sequences.
    - `constant`: `constant_length` times the number of sequences.

    The counts default to those of `mask` and `sequence_ids`, where a sequence with nothing scored doesn't count. For a
    micro-batch, pass the whole update's `num_tokens` and `num_sequences`: the results then add up to the unsplit loss.
    `Batch.reduce` does that, and also counts the sequences of an agent's episode as one.
    """
    check_same_shape(values=values, mask=mask, sequence_ids=sequence_ids)
    if num_tokens is None:
        num_tokens = mask.sum()
    if num_sequences is None:
        num_sequences = jnp.count_nonzero(_sums(jnp.ones(mask.shape), mask, sequence_ids))
    values = jnp.where(mask, values, 0.0)
    match reduction:
        case "token":
            return values.sum() / jnp.maximum(num_tokens, 1)
        case "sequence":
            return (values / sequence_length(mask, sequence_ids)).sum() / jnp.maximum(num_sequences, 1)
        case "constant" if constant_length > 0:
            return values.sum() / constant_length / jnp.maximum(num_sequences, 1)
        case "constant":
            raise ValueError("The constant reduction needs constant_length > 0.")
    raise ValueError(f"Unknown reduction {reduction!r}; choose from {REDUCTIONS}.")


def _sums(values: PerToken, mask: Mask, sequence_ids: Ids) -> Float[Array, " sequences"]:
    check_same_shape(values=values, mask=mask, sequence_ids=sequence_ids)
    return jax.ops.segment_sum(jnp.where(mask, values, 0.0).ravel(), sequence_ids.ravel(), num_segments=mask.size)
