"""Losses on pairs of completions, and on completions that are labelled good or bad. The results are unreduced."""

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, sigmoid
from jaxtyping import Array, Bool, Float

from jaxrl_llm.choices import SMOOTHED, WITH_REFERENCE, WITHOUT_REFERENCE
from jaxrl_llm.losses.inputs import check_same_shape, clip_value

PerPair = Float[Array, "*pairs"]
PerCompletion = Float[Array, "*completions"]
_BY_LENGTH = ("ipo", "sigmoid_norm", "simpo", "orpo")
_SIMPO_GAMMA = 0.5


def dpo_loss(
    chosen: PerPair,
    rejected: PerPair,
    ref_chosen: PerPair | None = None,
    ref_rejected: PerPair | None = None,
    *,
    loss_type: str = "sigmoid",
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    simpo_gamma: float = _SIMPO_GAMMA,
    chosen_length: PerPair | None = None,
    rejected_length: PerPair | None = None,
) -> tuple[PerPair, dict[str, PerPair]]:
    """DPO (arXiv:2305.18290) and its variants, from each completion's summed logprobs. Returns losses and metrics.

    `chosen` and `rejected` are the policy's sums, and `ref_chosen` and `ref_rejected` the reference's. `chosen_length`
    and `rejected_length` count their tokens, for the values of `loss_type` that need them.

    A completion's reward is `beta * (logprob - reference logprob)`. `simpo`, `orpo` and `cpo` use no reference; they
    leave out their SFT term. `ipo`, `sigmoid_norm`, `simpo` and `orpo` divide by the completion's length. With `w` and
    `l` the rewards of the chosen and the rejected completion, `m = w - l` and `s` the sigmoid:

    - `sigmoid`, `sigmoid_norm`, `cpo`: `-(1 - e) log s(m) - e log s(-m)`, where `e` is `label_smoothing`
    - `simpo`: the same of `m - simpo_gamma`
    - `robust`: `(-(1 - e) log s(m) + e log s(-m)) / (1 - 2 e)`
    - `ipo`: `((m - 1/2) / beta) ** 2`
    - `hinge`: `max(0, 1 - m)`
    - `bco_pair`: `-log s(w) - log s(-l)`
    - `apo_zero`: `s(-w) + s(l)`
    - `apo_down`: `s(w) + s(-m)`
    - `orpo`: `-beta log s(log odds(chosen) - log odds(rejected))`
    """
    if loss_type not in WITH_REFERENCE + WITHOUT_REFERENCE:
        raise ValueError(f"Unknown loss_type {loss_type!r}; choose from {WITH_REFERENCE + WITHOUT_REFERENCE}.")
    if not 0 <= label_smoothing < 0.5:
        raise ValueError(f"label_smoothing should be at least 0 and below 0.5, not {label_smoothing}.")
    if label_smoothing and loss_type not in SMOOTHED:
        raise ValueError(f"{loss_type} has no label_smoothing; {SMOOTHED} have.")
    if loss_type != "simpo" and simpo_gamma != _SIMPO_GAMMA:
        raise ValueError(f"simpo_gamma is for simpo, not {loss_type}.")
    check_same_shape(chosen=chosen, rejected=rejected)
    if loss_type in WITH_REFERENCE:
        if ref_chosen is None or ref_rejected is None:
            raise ValueError(f"{loss_type} needs ref_chosen and ref_rejected.")
        check_same_shape(chosen=chosen, ref_chosen=ref_chosen, ref_rejected=ref_rejected)
        chosen, rejected = chosen - jax.lax.stop_gradient(ref_chosen), rejected - jax.lax.stop_gradient(ref_rejected)
    if loss_type in _BY_LENGTH:
        if chosen_length is None or rejected_length is None:
            raise ValueError(f"{loss_type} needs chosen_length and rejected_length.")
        check_same_shape(chosen=chosen, chosen_length=chosen_length, rejected_length=rejected_length)
        chosen, rejected = chosen / jnp.maximum(chosen_length, 1), rejected / jnp.maximum(rejected_length, 1)

    won, lost = beta * chosen, beta * rejected
    margin = won - lost
    match loss_type:
        case "sigmoid" | "sigmoid_norm" | "cpo":
            loss = binary_cross_entropy(margin, 1 - label_smoothing)
        case "simpo":
            loss = binary_cross_entropy(margin - simpo_gamma, 1 - label_smoothing)
        case "robust":
            loss = binary_cross_entropy(margin, (1 - label_smoothing) / (1 - 2 * label_smoothing))
        case "ipo":
            loss = jnp.square(chosen - rejected - 0.5 / beta)
        case "hinge":
            loss = jax.nn.relu(1 - margin)
        case "bco_pair":
            loss = -log_sigmoid(won) - log_sigmoid(-lost)
        case "apo_zero":
            loss = sigmoid(-won) + sigmoid(lost)
        case "apo_down":
            loss = sigmoid(won) + sigmoid(-margin)
        case _:
            loss = -beta * log_sigmoid(_log_odds(chosen) - _log_odds(rejected))
    return loss, pair_metrics(won, lost)


def bradley_terry_loss(
    chosen: PerPair, rejected: PerPair, *, margin: PerPair | float = 0.0, center_weight: float = 0.0
) -> tuple[PerPair, dict[str, PerPair]]:
    """The loss of a reward model on each pair's scores, and metrics.

    It is `-log sigmoid(chosen - rejected - margin) + center_weight * (chosen + rejected) ** 2`.
    """
    check_same_shape(chosen=chosen, rejected=rejected, **({"margin": margin} if jnp.ndim(margin) else {}))
    loss = -log_sigmoid(chosen - rejected - margin) + center_weight * jnp.square(chosen + rejected)
    return loss, pair_metrics(chosen, rejected)


def kto_loss(
    logprobs: PerCompletion,
    ref_logprobs: PerCompletion,
    desirable: Bool[Array, "*completions"],
    *,
    baseline: PerCompletion | float = 0.0,
    beta: float = 0.1,
    loss_type: str = "kto",
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> tuple[PerCompletion, dict[str, PerCompletion]]:
    """KTO (arXiv:2402.01306) and BCO (arXiv:2404.04656), from each completion's summed logprobs.

    With `z = beta * (logprobs - ref_logprobs - baseline)`, negated unless a completion is `desirable`, the `loss_type`
    `kto` is `sigmoid(-z)` and `bco` is `-log sigmoid(z)`, times `desirable_weight` or `undesirable_weight`. KTO's
    baseline estimates the KL from the reference; BCO's is midway between the two labels' mean log-ratios. It returns
    the losses and metrics.
    """
    if loss_type not in ("kto", "bco"):
        raise ValueError(f"Unknown loss_type {loss_type!r}; choose from ('kto', 'bco').")
    per_completion = {"baseline": baseline} if jnp.ndim(baseline) else {}
    check_same_shape(logprobs=logprobs, ref_logprobs=ref_logprobs, desirable=desirable, **per_completion)
    log_ratio = logprobs - jax.lax.stop_gradient(ref_logprobs)
    margin = jnp.where(desirable, beta, -beta) * (log_ratio - jax.lax.stop_gradient(baseline))
    loss = jax.nn.sigmoid(-margin) if loss_type == "kto" else -jax.nn.log_sigmoid(margin)
    metrics = {"accuracy": (margin > 0).astype(jnp.float32), "margin": margin}
    return jnp.where(desirable, desirable_weight, undesirable_weight) * loss, metrics


def binary_cross_entropy(logits: Float[Array, "*any"], label: Float[Array, "*any"] | float) -> Float[Array, "*any"]:
    return -label * log_sigmoid(logits) - (1 - label) * log_sigmoid(-logits)


def pair_metrics(chosen: PerPair, rejected: PerPair) -> dict[str, PerPair]:
    accuracy = (chosen > rejected).astype(jnp.float32)
    return {"accuracy": accuracy, "margin": chosen - rejected, "chosen_reward": chosen, "rejected_reward": rejected}


def _log_odds(logprob: PerPair) -> PerPair:
    logprob = clip_value(logprob, -jnp.inf, -1e-7)  # a certain completion would have infinite odds
    return logprob - jnp.log(-jnp.expm1(logprob))
