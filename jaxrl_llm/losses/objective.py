"""The policy loss, composed from its parts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_llm.choices import Objective
from jaxrl_llm.losses.correction import dppo_mask, sampler_correction, score_centering
from jaxrl_llm.losses.inputs import LossInputs, Metrics, PerToken, bounded_exp
from jaxrl_llm.losses.kl import kl_estimate, weighted_kl
from jaxrl_llm.losses.reduction import sequence_length, sequence_mean, sequence_sum
from jaxrl_llm.losses.surrogates import cispo_surrogate, clipped_surrogate

Surrogate = Callable[[LossInputs], tuple[PerToken, Metrics]]


def grpo_loss(
    inputs: LossInputs,
    *,
    surrogate: str = Objective.surrogate,
    ratio: str = Objective.ratio,
    clip_low: float = Objective.clip_low,
    clip_high: float = Objective.clip_high,
    dual_clip: float = Objective.dual_clip,
    beta: float = Objective.beta,
    kl_estimator: str = Objective.kl_estimator,
    kl_in: str = Objective.kl_in,
    kl_times_ratio: bool = Objective.kl_times_ratio,
    entropy_bonus: float = Objective.entropy_bonus,
    correction: str = Objective.correction,
    correction_floor: float = Objective.correction_floor,
    correction_cap: float = Objective.correction_cap,
    dppo_mask: str = Objective.dppo_mask,
    dppo_delta: float = Objective.dppo_delta,
    score_centering: int = Objective.score_centering,
) -> tuple[PerToken, Metrics]:
    """GRPO's loss for each token (arXiv:2402.03300), and metrics. The keywords are those of `Objective`.

    `inputs` holds the advantages, for example from `group_advantages`. Use `reduce_loss` to get one number.
    """
    objective = Objective(
        surrogate=surrogate,
        ratio=ratio,
        clip_low=clip_low,
        clip_high=clip_high,
        dual_clip=dual_clip,
        beta=beta,
        kl_estimator=kl_estimator,
        kl_in=kl_in,
        kl_times_ratio=kl_times_ratio,
        entropy_bonus=entropy_bonus,
        correction=correction,
        correction_floor=correction_floor,
        correction_cap=correction_cap,
        dppo_mask=dppo_mask,
        dppo_delta=dppo_delta,
        score_centering=score_centering,
    )
    if beta and kl_in == "reward":
        raise ValueError(
            "With kl_in='reward', beta does nothing here. Take beta * kl_estimate(..., 'k1') from the rewards before "
            "the advantages are made, or pass kl_in='loss'."
        )
    if dual_clip and surrogate == "cispo":
        raise ValueError("cispo has no dual_clip: clip_high already caps its weight.")
    return policy_loss(inputs, objective)


def rloo_loss(
    inputs: LossInputs, *, ratio: str = "sequence_sum", kl_estimator: str = "k1", kl_in: str = "reward", **options: Any
) -> tuple[PerToken, Metrics]:
    """RLOO's loss for each token (arXiv:2402.14740), and metrics. It treats the whole completion as one action.

    `inputs` holds the advantages, for example the `leave_one_out_advantages` of rewards that include any KL penalty.
    The other `options` are those of `grpo_loss`.
    """
    return grpo_loss(inputs, ratio=ratio, kl_estimator=kl_estimator, kl_in=kl_in, **options)


def policy_loss(inputs: LossInputs, objective: Objective) -> tuple[PerToken, Metrics]:
    """`correction * surrogate + beta * KL - entropy_bonus * entropy` for each token of `inputs`, with metrics.

    The loss is 0 at masked tokens. An `objective` describes a whole method, and three parts of it are left to the
    caller: its `advantage` and any KL penalty in the reward come before this call, and its `reduction` comes after.
    """
    return compose(lambda inputs: _surrogate(inputs, objective), inputs, objective)


def compose(surrogate: Surrogate, inputs: LossInputs, objective: Objective) -> tuple[PerToken, Metrics]:
    """Like `policy_loss`, with any function as the surrogate."""
    inputs = inputs.zero_masked()
    values, metrics = (_centered if objective.score_centering else _corrected)(surrogate, inputs, objective)
    penalty, penalty_metrics = _regularizers(inputs, objective)
    return values + penalty, {**metrics, **penalty_metrics}


def correction_of(inputs: LossInputs, objective: Objective) -> tuple[PerToken, Metrics]:
    floor, cap = objective.correction_floor, objective.correction_cap
    return sampler_correction(inputs, objective.correction, floor=floor, cap=cap)


def _corrected(surrogate: Surrogate, inputs: LossInputs, objective: Objective) -> tuple[PerToken, Metrics]:
    """Weights the surrogate. A weight scales only its own token's gradient, even under a sequence-level ratio."""
    if objective.correction == objective.dppo_mask == "none":
        return surrogate(inputs)
    weights, weight_metrics = correction_of(inputs, objective)
    if objective.dppo_mask != "none":
        inside = _in_trust_region(inputs.logprobs, inputs.sampler_logprobs, inputs.advantages, objective)
        weights, weight_metrics = weights * inside, weight_metrics | {"dppo/masked": ~inside}
    stop = jax.lax.stop_gradient
    logprobs, entropy = jax.tree.map(lambda x: stop(x) + weights * (x - stop(x)), (inputs.logprobs, inputs.entropy))
    values, metrics = surrogate(dataclasses.replace(inputs, logprobs=logprobs, entropy=entropy))
    return stop(weights * values) + (values - stop(values)), {**metrics, **weight_metrics}


def _centered(surrogate: Surrogate, inputs: LossInputs, objective: Objective) -> tuple[PerToken, Metrics]:
    """Adds score centering. The current policy serves as the old one, since clipping would undo the centering."""
    now = dataclasses.replace(inputs, old_logprobs=jax.lax.stop_gradient(inputs.logprobs))
    values, metrics = _corrected(surrogate, now, objective)
    options: dict[str, Any] = {"floor": objective.correction_floor, "cap": objective.correction_cap}
    if objective.dppo_mask != "none" and inputs.top_logprobs is not None:
        each: Any = inputs.top_logprobs, inputs.sampler_top_logprobs, inputs.advantages[..., None]
        own, sampled, advantages = jnp.broadcast_arrays(*each)
        options["trained"] = _in_trust_region(own, sampled, advantages, objective)
    centre, more = score_centering(inputs, objective.correction, **options)
    return values + centre, metrics | more


def _in_trust_region(logprobs: PerToken, sampled: PerToken, advantages: PerToken, objective: Objective) -> PerToken:
    return dppo_mask(logprobs, sampled, advantages, objective.dppo_mask, delta=objective.dppo_delta)


def _surrogate(inputs: LossInputs, objective: Objective) -> tuple[PerToken, Metrics]:
    mask, ids = inputs.mask, inputs.sequence_ids
    log_ratio = inputs.logprobs - inputs.old_logprobs
    if objective.ratio != "token":
        pool = sequence_mean if objective.ratio == "sequence_mean" else sequence_sum
        log_ratio = pool(log_ratio, mask, ids)
    ratio = bounded_exp(log_ratio)

    bounds = {"clip_low": objective.clip_low, "clip_high": objective.clip_high}
    if objective.surrogate == "cispo":
        values, metrics = cispo_surrogate(ratio, inputs.advantages, inputs.logprobs, **bounds)
    else:
        values, metrics = clipped_surrogate(ratio, inputs.advantages, dual_clip=objective.dual_clip, **bounds)
        if objective.ratio == "sequence_sum":
            # Every token now holds the whole completion's loss and gradient. They share it, so that it counts once.
            values /= sequence_length(mask, ids)
    return values, metrics | {"ratio/min": ratio, "ratio/max": ratio}


def _regularizers(inputs: LossInputs, objective: Objective) -> tuple[PerToken, Metrics]:
    values, metrics = jnp.zeros_like(inputs.logprobs), {}
    if inputs.ref_logprobs is not None:
        metrics["kl"] = kl_estimate(inputs.logprobs, inputs.ref_logprobs, objective.kl_estimator)
    if objective.beta and objective.kl_in == "loss":
        if inputs.ref_logprobs is None:
            raise ValueError("beta > 0 needs ref_logprobs.")
        values += objective.beta * (
            weighted_kl(inputs.logprobs, inputs.old_logprobs, inputs.ref_logprobs, objective.kl_estimator)
            if objective.kl_times_ratio
            else metrics["kl"]
        )
    if objective.entropy_bonus:
        if inputs.entropy is None:
            raise ValueError("An entropy bonus needs entropy.")
        values -= objective.entropy_bonus * inputs.entropy
    return values, metrics
