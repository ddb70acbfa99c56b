"""From logits to a token, and from tokens to a completion."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.distribution import Scores, cutoff, processed
from jaxrl_llm.sampling.sampler import Completion, SamplingParams

_BLOCK = 256
_NEVER = -9999.0  # stands for a logprob of -inf, which JSON can't hold. vLLM uses the same


class Drawn(NamedTuple):
    """Arrays with the meanings of `Completion`'s fields."""

    tokens: Int[Array, "*token"]
    logprobs: Float[Array, "*token"]
    kept: Int[Array, "*token"] | None  # only if the sampling truncates
    top: Float[Array, "*token pairs"] | None = None


def draw(
    key: Key[Array, ""],
    logits: Scores,
    previous_token: Int[Array, ""],
    position: Int[Array, ""],
    sampling: SamplingParams,
) -> Drawn:
    """`position` is 0 for a completion's first token, whose `previous_token` is the prompt's last."""
    scores = processed(logits, previous_token, position, sampling.logits_processor) / (sampling.temperature or 1.0)
    scores -= scores.max()
    if sampling.truncates:
        scores = _truncated(scores, sampling)
    blocks = jnp.pad(scores, (0, -len(scores) % _BLOCK), constant_values=-jnp.inf).reshape(-1, _BLOCK)
    totals = jnp.exp(blocks).sum(-1)
    if sampling.temperature == 0:
        token = jnp.argmax(scores)
    else:  # a block of the vocabulary, then a token in it: the same distribution from far fewer random numbers
        block_key, token_key = jax.random.split(key)
        block = jax.random.categorical(block_key, jnp.log(totals), mode="high")
        token = block * _BLOCK + jax.random.categorical(token_key, blocks[block], mode="high")
    kept = jnp.sum(scores > -jnp.inf) if sampling.truncates else None
    log_total, top = jnp.log(totals.sum()), None
    if sampling.top_logprobs:
        highest, ids = jax.lax.top_k(scores, sampling.top_logprobs)
        top = jnp.concatenate([ids, jnp.maximum(highest - log_total, _NEVER)])
    return Drawn(token, scores[token] - log_total, kept, top=top)


def as_completion(drawn: Drawn, version: int, sampling: SamplingParams, has_stopped: bool) -> Completion:
    """`drawn` is on the host, and ends where the completion does: at a stop, or at its limit."""
    ids, kept = drawn.tokens.tolist(), [] if drawn.kept is None else drawn.kept.tolist()
    if sampling.logits_processor and not math.isfinite(drawn.logprobs.sum()):
        raise UserError("No token could be drawn: the logits processor returned only -inf, or a logit is NaN or +inf.")
    top, reason = [] if drawn.top is None else drawn.top.tolist(), "stop" if has_stopped else "length"
    return Completion(ids, drawn.logprobs.tolist(), [version] * len(ids), reason, kept, top=top)


def _truncated(scores: Scores, sampling: SamplingParams) -> Scores:
    """Applies min-p, top-k and top-p, in vLLM's order, to scores whose highest is 0. Ties at a cutoff are kept."""

    def without_those_below(lowest: Array | float) -> Scores:
        return jnp.where(scores < lowest, -jnp.inf, scores)

    if sampling.min_p:
        scores = without_those_below(math.log(sampling.min_p))
    if sampling.top_k:
        scores = without_those_below(cutoff(scores, min(sampling.top_k, len(scores))))
    if sampling.top_p < 1:
        weights = jnp.exp(scores)
        scores = without_those_below(cutoff(scores, sampling.top_p * weights.sum(), weights))
    return scores
