"""Importance weights for completions that were not sampled from exactly the policy being trained."""

import jax
import jax.numpy as jnp

from jaxrl_llm.choices import CORRECTIONS
from jaxrl_llm.losses.inputs import LossInputs, Metrics, PerToken, bounded_exp
from jaxrl_llm.losses.reduction import sequence_sum


def sampler_correction(
    inputs: LossInputs, mode: str = "token_truncate", *, floor: float = 0.0, cap: float = 2.0
) -> tuple[PerToken, Metrics]:
    """`w = exp(old_logprobs - sampler_logprobs)`, of each token or of its whole sequence. It carries no gradient.

    It reads `inputs`. `mode` is `none`, or `token_` or `sequence_` and then what happens outside `[floor, cap]`:
    `truncate` moves a weight to the bound (arXiv:1802.01561), and `mask` makes it 0.
    """
    if mode not in CORRECTIONS:
        raise ValueError(f"Unknown correction {mode!r}; choose from {CORRECTIONS}.")
    if mode == "none":
        return jnp.ones_like(inputs.logprobs), {}
    inputs = inputs.zero_masked()
    level = mode.partition("_")[0]
    log_ratio = jax.lax.stop_gradient(inputs.old_logprobs - inputs.sampler_logprobs)
    ratio = bounded_exp(sequence_sum(log_ratio, inputs.mask, inputs.sequence_ids) if level == "sequence" else log_ratio)
    weights, outside = bounded_weights(ratio, mode, floor, cap), (ratio < floor) | (ratio > cap)
    return weights, {"correction/weight": weights, "correction/outside": outside.astype(weights.dtype)}


def bounded_weights(ratio: PerToken, mode: str, floor: float, cap: float) -> PerToken:
    if mode == "none":
        return jnp.ones_like(ratio)
    clipped = jnp.clip(ratio, floor, cap)
    return clipped if mode.endswith("truncate") else jnp.where((ratio < floor) | (ratio > cap), 0.0, ratio)
