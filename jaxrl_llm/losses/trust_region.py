"""DPPO's trust region, which goes by how much probability has moved and not by a ratio."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxrl_llm.losses.inputs import PerToken, check_same_shape


def dppo_mask(
    logprobs: PerToken, sampler_logprobs: PerToken, advantages: PerToken, divergence: str = "tv", *, delta: float = 0.2
) -> Bool[Array, "*tokens"]:
    """False where a token has moved over `delta` from the sampler, the way that `advantages` push (arXiv:2602.04879).

    The `divergence` is between two outcomes: this token, or any other. With `p` from `logprobs` and `q` from
    `sampler_logprobs`, `tv` is `|p - q|`, and `kl` is `q log(q / p) + (1 - q) log((1 - q) / (1 - p))`.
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
