"""Warnings about settings that are allowed but seldom meant, such as a key that the others leave without effect."""

from collections.abc import Collection, Iterator

from ml_collections import ConfigDict

from jaxrl_llm.choices import PRESETS
from jaxrl_llm.config.loading import flatten, get_config, override
from jaxrl_llm.config.methods import OFFLINE_KEYS
from jaxrl_llm.config.validation import has_critic

_CLIPS = ("clip_low", "clip_high", "dual_clip")
_STABILISERS = ("surrogate", "ratio", *_CLIPS, "dppo_mask", "dppo_delta", "score_centering")


def config_warnings(config: ConfigDict) -> Iterator[str]:
    rollout = config.rollout
    if config.optimizer.warmup_steps and config.optimizer.schedule == "constant":
        yield "optimizer.schedule=constant ignores optimizer.warmup_steps. warmup_constant uses it."
    sources = ("method", "loss.type", "rollout.backend", "rollout.max_lag")
    defaults = flatten(override(get_config(), {name: flatten(config)[name] for name in sources}))
    changed = [name for name, value in flatten(config).items() if value != defaults[name]]
    if not config.lora.rank and any(name.startswith("lora.") for name in changed):
        yield "lora.rank=0 trains every weight, and ignores the other lora keys."
    if ":" not in config.method and not has_critic(config) and any(name.startswith("critic.") for name in changed):
        yield "Only loss.type=ppo, or loss.advantage=gae, has a critic, so the critic keys are ignored."
    unread = [name for name in changed if name.startswith("teacher.") and name != "teacher.name"]
    if unread and not (config.method == "online" and config.teacher.name):
        yield f"Only method=online with a teacher.name reads {', '.join(unread)}."
    if has_critic(config) and config.critic.warmup_steps >= config.steps:
        yield "critic.warmup_steps covers the whole run, so a new critic leaves the policy untrained."
    yield from _of_loss(config, changed) if ":" not in config.method else ()
    if config.method != "online" and ":" not in config.method:
        return
    if config.sandbox.backend == "bubblewrap" and "sandbox.image" in changed:
        yield "sandbox.backend=bubblewrap runs the system's programs, and ignores sandbox.image."
    if config.sandbox.seconds >= config.env.timeout_seconds and "sandbox.seconds" in changed:
        yield "sandbox.seconds is not below env.timeout_seconds, so a model's endless loop would count as a failure."
    if rollout.backend == "jax" and (rollout.urls or rollout.urls_file):
        yield "rollout.backend=jax ignores the servers that are listed. Set rollout.backend=vllm to use them."


def _of_loss(config: ConfigDict, changed: Collection[str]) -> Iterator[str]:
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
    """Yields each cause, with the `loss` keys that it leaves without effect."""
    loss, has_one_update = config.loss, config.batch.minibatches * config.batch.epochs == 1
    reduced = {"reduction", "constant_length"}
    if loss.type in OFFLINE_KEYS:
        read = set(OFFLINE_KEYS[loss.type])
    elif config.method != "online":  # a user's loss
        read = {*reduced, "keep_reference"}
    else:
        read = set(loss).difference(*OFFLINE_KEYS.values()) | {*reduced, "beta", "mask_truncated"}
        read -= {"surrogate", "ratio", *_CLIPS} if ":" in loss.type else set()
    read |= {"type", "balance_weight", "kl_times_ratio"}  # a run from an older release keeps its own kl_times_ratio
    yield f"loss.type={loss.type}", set(loss) - read
    if has_one_update:
        yield "A step of one update (batch.minibatches and batch.epochs are 1) clips nothing, and", _CLIPS
    if loss.advantage == "none":
        yield "With loss.advantage=none only a teacher's term is left, and it", _STABILISERS
    if has_one_update and config.rollout.backend == "jax" and not config.rollout.max_lag:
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
