"""Score centering, which cancels the pull towards a sampler that differs from the trainer."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxrl_llm.losses.correction import bounded_weights
from jaxrl_llm.losses.inputs import LossInputs, Metrics, PerToken, bounded_exp

_LEAST_TAIL = 1e-6  # below which float32 can't tell what the likeliest tokens leave


def score_centering(
    inputs: LossInputs,
    correction: str = "none",
    *,
    floor: float = 0.0,
    cap: float = 2.0,
    trained: Bool[Array, "*tokens top"] | bool = True,
) -> tuple[PerToken, Metrics]:
    """What to add to `-A w log p`, so that a constant advantage has no expected gradient (arXiv:2609.20807).

    Its value is 0, and its gradient is `A` times the sampler's mean of `w grad log p`. That mean is exact over the
    sampler's likeliest tokens, in `inputs`. Beyond them the sampler is taken to be in proportion to the policy.
    `w` is the weight of `p / q` under a token's `correction`, `floor` and `cap`, as in `sampler_correction`, and 0 for
    those of the likeliest that would not be `trained`.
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
    top = q * trained * bounded_weights(bounded_exp(log_p - inputs.sampler_top_logprobs), correction, floor, cap)
    # Under the policy all scores average to 0, so the tail's are the negative of the others'.
    tail = p * q_tail / p_tail * bounded_weights(p_tail / q_tail, correction, floor, cap)
    centre = (stop(top - tail) * (log_p - stop(log_p))).sum(-1)
    return inputs.advantages * centre, {"centering/mass": q.sum(-1)}
