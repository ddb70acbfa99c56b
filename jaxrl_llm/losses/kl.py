"""Estimators of KL(policy || reference) from tokens that the policy sampled."""

import jax.numpy as jnp

from jaxrl_llm.choices import KL_ESTIMATORS
from jaxrl_llm.losses.inputs import PerToken, bounded_exp, check_same_shape


def kl_estimate(logprobs: PerToken, ref_logprobs: PerToken, estimator: str = "k3") -> PerToken:
    """With `d = logprobs - ref_logprobs`: k1 is `d`, k2 is `d^2 / 2`, and k3 is `exp(-d) - 1 + d`.

    The names are from Schulman, "Approximating KL Divergence" (2020).
    """
    check_same_shape(logprobs=logprobs, ref_logprobs=ref_logprobs)
    difference = logprobs - ref_logprobs
    match estimator:
        case "k1":
            return difference
        case "k2":
            return jnp.square(difference) / 2
        case "k3":
            return bounded_exp(-difference) - 1 + difference
    raise ValueError(f"Unknown KL estimator {estimator!r}; choose from {KL_ESTIMATORS}.")
