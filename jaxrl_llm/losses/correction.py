"""Corrections for completions that were not sampled from exactly the policy being trained."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxrl_llm.choices import CORRECTIONS
from jaxrl_llm.losses.inputs import LossInputs, Metrics, PerToken, bounded_exp, check_same_shape
from jaxrl_llm.losses.reduction import sequence_sum

_LEAST_TAIL = 1e-6  # float32 can't resolve a smaller probability outside the likeliest tokens


def sampler_correction(
    inputs: LossInputs, mode: str = "token_truncate", *, floor: float = 0.0, cap: float = 2.0
) -> tuple[PerToken, Metrics]:
    """Importance weights for the mismatch between the sampler and the trainer, with metrics.

    A weight is `exp(old_logprobs - sampler_logprobs)` from `inputs`, and carries no gradient. `mode` is `none`,
    `token_truncate`, `token_mask`, `sequence_truncate` or `sequence_mask`. Its first word says whether the ratio is
    that of each token or of its whole sequence. Its second says what happens to a weight outside `[floor, cap]`:
    `truncate` moves it to the bound (arXiv:1802.01561), and `mask` makes it 0.
    """
    if mode not in CORRECTIONS:
        raise ValueError(f"Unknown correction {mode!r}; choose from {CORRECTIONS}.")
    if mode == "none":
        return jnp.ones_like(inputs.logprobs), {}
    inputs = inputs.zero_masked()
    level = mode.partition("_")[0]
    log_ratio = jax.lax.stop_gradient(inputs.old_logprobs - inputs.sampler_logprobs)
    ratio = bounded_exp(sequence_sum(log_ratio, inputs.mask, inputs.sequence_ids) if level == "sequence" else log_ratio)
    weights, outside = _bounded_weights(ratio, mode, floor, cap), (ratio < floor) | (ratio > cap)
    return weights, {"correction/weight": weights, "correction/outside": outside.astype(weights.dtype)}


def dppo_mask(
    logprobs: PerToken, sampler_logprobs: PerToken, advantages: PerToken, divergence: str = "tv", *, delta: float = 0.2
) -> Bool[Array, "*tokens"]:
    """DPPO's trust region (arXiv:2602.04879), as a mask that is True at the tokens to train.

    A token is masked if its probability has moved by more than `delta` from the sampler's, in the direction that
    `advantages` push it. The `divergence` compares two outcomes: this token, or any other. With `p` from `logprobs` and
    `q` from `sampler_logprobs`, `tv` is `|p - q|`, and `kl` is `q log(q / p) + (1 - q) log((1 - q) / (1 - p))`.
    """
    if divergence not in ("tv", "kl"):
        raise ValueError(f"Unknown divergence {divergence!r}; choose from ('tv', 'kl').")
    check_same_shape(logprobs=logprobs, sampler_logprobs=sampler_logprobs, advantages=advantages)
    log_p, log_q = jax.lax.stop_gradient((logprobs, sampler_logprobs))
    moved = jnp.abs(jnp.exp(log_p) - jnp.exp(log_q))
    if divergence == "kl":
        p_rest, q_rest = (jnp.maximum(-jnp.expm1(x), 1e-8) for x in (log_p, log_q))
        moved = jnp.exp(log_q) * (log_q - log_p) + q_rest * jnp.log(q_rest / p_rest)
    return ~((moved > delta) & (advantages * (log_p - log_q) > 0))


def score_centering(
    inputs: LossInputs,
    correction: str = "none",
    *,
    floor: float = 0.0,
    cap: float = 2.0,
    trained: Bool[Array, "*tokens top"] | bool = True,
) -> tuple[PerToken, Metrics]:
    """Score centering (arXiv:2609.20807), which cancels the pull towards a sampler that differs from the trainer.

    It returns a term to add to the loss `-A w log p`, and metrics. With that term, a constant advantage `A` has no
    expected gradient. Its value is 0, and its gradient is `A` times the mean of `w grad log p` under the sampler. That
    mean is exact over the sampler's likeliest tokens, which are in `inputs`. For the other tokens, the sampler is taken
    to be proportional to the policy.

    `w` is the importance weight that `sampler_correction` gives for a token-level `correction`, `floor` and `cap`. It
    is 0 for those of the likeliest tokens where `trained` is False.
    """
    if correction not in ("none", "token_truncate", "token_mask"):
        raise ValueError(f"Score centering needs no correction or a token's, not {correction!r}.")
    inputs, stop = inputs.zero_masked(), jax.lax.stop_gradient
    if inputs.top_logprobs is None or inputs.sampler_top_logprobs is None:
        raise ValueError("Score centering needs top_logprobs and sampler_top_logprobs.")
    q = jnp.exp(inputs.sampler_top_logprobs)
    log_p = jnp.where(q > 0, inputs.top_logprobs, 0.0)  # the sampler may have had fewer to draw from
    p = jnp.where(q > 0, jnp.exp(log_p), 0.0)
    p_tail, q_tail = (jnp.maximum(1 - x.sum(-1, keepdims=True), _LEAST_TAIL) for x in (p, q))
    top = q * trained * _bounded_weights(bounded_exp(log_p - inputs.sampler_top_logprobs), correction, floor, cap)
    # Under the policy all scores average to 0, so the tail's are the negative of the others'.
    tail = p * q_tail / p_tail * _bounded_weights(p_tail / q_tail, correction, floor, cap)
    centre = (stop(top - tail) * (log_p - stop(log_p))).sum(-1)
    return inputs.advantages * centre, {"centering/mass": q.sum(-1)}


def _bounded_weights(ratio: PerToken, mode: str, floor: float, cap: float) -> PerToken:
    if mode == "none":
        return jnp.ones_like(ratio)
    clipped = jnp.clip(ratio, floor, cap)
    return clipped if mode.endswith("truncate") else jnp.where((ratio < floor) | (ratio > cap), 0.0, ratio)
