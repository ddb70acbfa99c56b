"""The `loss` keys that others leave without effect, and those that give another KL than the documented one."""

from collections.abc import Collection, Iterator

from ml_collections import ConfigDict

from jaxrl_llm.choices import PRESETS
from jaxrl_llm.config.methods import OFFLINE_KEYS

_CLIPS = ("clip_low", "clip_high", "dual_clip")
_STABILISERS = ("surrogate", "ratio", *_CLIPS, "dppo_mask", "dppo_delta", "score_centering")


def loss_warnings(config: ConfigDict, changed: Collection[str]) -> Iterator[str]:
    """`changed` names the keys that are not at their defaults."""
    loss, left = config.loss, [name.removeprefix("loss.") for name in changed if name.startswith("loss.")]
    for cause, options in _without_effect(config):
        if ignored := [f"loss.{option}" for option in left if option in options]:
            yield f"{cause} ignores {', '.join(ignored)}."
        left = [option for option in left if option not in options]
    if config.method == "online" and loss.advantage == "none" and loss.type != "grpo" and loss.type in PRESETS:
        yield f"With loss.advantage=none, loss.type={loss.type} changes at most the reduction and the KL."
    if config.method != "online" or loss.type in OFFLINE_KEYS or not loss.beta:
        return
    if loss.kl_in == "reward" and loss.kl_estimator != "k1":
        yield f"{loss.kl_estimator} in the reward hardly pulls towards the reference. loss.kl_estimator=k1 does."
    if loss.kl_in == "loss" and not loss.kl_times_ratio and loss.kl_estimator != "k2":
        effect = "ignores the reference" if loss.kl_estimator == "k1" else "follows KL(reference || policy)"
        yield f"Without loss.kl_times_ratio, {loss.kl_estimator} in the loss {effect}."


def _without_effect(config: ConfigDict) -> Iterator[tuple[str, Collection[str]]]:
    loss, of_type = config.loss, f"loss.type={config.loss.type}"
    reduced = {"reduction", "constant_length"}
    if loss.type in OFFLINE_KEYS:
        read = set(OFFLINE_KEYS[loss.type])
    elif config.method != "online":  # a user's loss
        read = {*reduced, "keep_reference"}
    else:
        read = set(loss).difference(*OFFLINE_KEYS.values()) | {*reduced, "beta", "mask_truncated"}
        read -= {"surrogate", "ratio", *_CLIPS} if ":" in loss.type else set()
    yield of_type, set(loss) - read - {"type", "balance_weight", "kl_times_ratio"}  # the last: older runs keep it
    if config.batch.minibatches * config.batch.epochs == 1:
        yield "A step of one update (batch.minibatches and batch.epochs are 1) clips nothing, and", _CLIPS
    if loss.advantage == "none":
        yield "With loss.advantage=none only a teacher's term is left, and it", _STABILISERS
    if (
        config.batch.minibatches * config.batch.epochs == 1
        and config.rollout.backend == "jax"
        and not config.rollout.max_lag
    ):
        yield "A step of one update on the trainer's own samples masks nothing, and", ["dppo_mask", "dppo_delta"]
    if loss.score_centering:
        yield "loss.score_centering clips nothing, and", _CLIPS
    for option, value, options in (
        ("surrogate", "cispo", ["dual_clip"]),
        ("beta", 0, ["kl_in"] if loss.keep_reference else ["kl_in", "kl_estimator"]),
        ("correction", "none", ["correction_floor", "correction_cap"]),
        ("dppo_mask", "none", ["dppo_delta"]),
        ("kl_target", 0, ["kl_horizon"]),
        ("sft_weight", 0, ["sft_on_prompt"]),
    ):
        if loss[option] == value:
            yield f"loss.{option}={value}", options
    if loss.reduction != "constant":
        yield f"loss.reduction={loss.reduction}", ["constant_length"]
