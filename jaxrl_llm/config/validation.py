"""Checks a config, and freezes it for a run."""

import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from jaxrl_llm.config.keys import split_list
from jaxrl_llm.config.loading import flatten, override
from jaxrl_llm.config.methods import LOSS_TYPES, ONLINE_PAIRS
from jaxrl_llm.config.schema import SCHEMA, USUAL_MICRO_TOKENS, default_config
from jaxrl_llm.errors import UserError, did_you_mean
from jaxrl_llm.sampling.vllm.command import check_vllm_processor, check_vllm_temperature


def resolve(
    config: ConfigDict | Mapping[str, Any], custom_advantage: bool = False, training: bool = True
) -> FrozenConfigDict:
    """Returns a checked, frozen copy. It needs no model, data or device."""
    config = override(default_config(), flatten(config))
    check_values(flatten(config))
    _check_together(config)
    if training and config.method == "online":
        _check_online(config, custom_advantage or ":" in config.loss.advantage)
    elif training and ":" not in config.method:
        _check_offline(config)
    return FrozenConfigDict(config)


def check_values(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if (rule := SCHEMA[name].rule) and not rule.holds(value):
            hint = did_you_mean(str(value), rule.text.removeprefix("one of ").split(", "))
            raise UserError(f"{name} should be {rule.text}, not {value!r}.{hint} ({SCHEMA[name].help})")


def check_users_method(config: ConfigDict, is_online: bool, has_teacher: bool) -> None:
    """The checks that `resolve` has to skip for a user's method, since they depend on the loaded `Method`."""
    if has_teacher != bool(config.teacher.name):
        raise UserError("A method that needs a teacher, and teacher.name, go together. Set both, or neither.")
    if is_online:
        _check_sampling(config)
    else:
        _check_offline(config)


def reward_weights(config: ConfigDict) -> list[float]:
    try:
        weights = [float(weight) for weight in split_list(config.reward.weights)]
        if all(map(math.isfinite, weights)):
            return weights
    except ValueError:
        pass
    raise UserError(f"reward.weights should be comma-separated numbers, not {config.reward.weights!r}.")


def has_agent(config: ConfigDict) -> bool:
    return bool(config.agent.function or config.agent.command)


def has_critic(config: ConfigDict) -> bool:
    return config.method == "online" and config.loss.advantage == "gae" and config.loss.type not in ONLINE_PAIRS


def sampled_unit(config: ConfigDict, prompt_tokens: int) -> int:
    """The most tokens that must fit in one micro-batch: a prompt and its completion, or a pair of completions."""
    return prompt_tokens + config.rollout.max_new_tokens * (1 + (config.loss.type in ONLINE_PAIRS))


def _check_together(config: ConfigDict) -> None:
    method, loss_type, mesh, is_built_in = config.method, config.loss.type, config.mesh, ":" not in config.method
    owner = next((name for name, types in LOSS_TYPES.items() if loss_type in types and name != method), None)
    if is_built_in and config.method_options:
        raise UserError(f"method_options are for your own method. Those of method={method} are the loss keys.")
    if is_built_in and owner:
        raise UserError(
            f"loss.type={loss_type} belongs to method={owner}, and this config's is {method}, with "
            f"{', '.join(LOSS_TYPES[method])}. Start from --config={'grpo' if owner == 'online' else owner}."
        )
    if ":" in loss_type and method in ("distill", "reward_model"):
        raise UserError(f"loss.type: your own loss gets logprobs, which method={method} doesn't compute.")
    if is_built_in and method != "online" and (method == "distill") != bool(config.teacher.name):
        raise UserError("method=distill and teacher.name go together. Set both, or neither.")
    if config.agent.function and config.agent.command:
        raise UserError("Set only one of agent.function and agent.command.")
    if config.lora.base_bits and not config.lora.rank:
        raise UserError("lora.base_bits freezes the weights that it quantises, so it needs a lora.rank above 0.")
    if config.eval.samples > 1 and config.eval.temperature == 0:
        raise UserError(
            f"eval.samples={config.eval.samples} greedy completions would all be equal. Set eval.temperature."
        )
    if config.rollout.backend == "vllm":
        check_vllm_processor(config.rollout.logits_processor)
        check_vllm_temperature("eval.temperature", config.eval.temperature)
    if list(mesh.values()).count(-1) > 1:
        raise UserError("Only one of mesh.data, mesh.fsdp, mesh.tensor, mesh.context and mesh.expert may be -1.")


def _check_offline(config: ConfigDict) -> None:
    batch, loss, method = config.batch, config.loss, config.method
    for what, is_given in {
        "rollout.backend and rollout.max_lag don't": config.rollout.backend != "jax" or config.rollout.max_lag,
        "a logits processor doesn't": config.rollout.logits_processor,
        "rollout.curriculum doesn't": config.rollout.curriculum,
        "env.name and env.tools don't": config.env.name or config.env.tools,
        "an agent doesn't": has_agent(config),
    }.items():
        if is_given:
            raise UserError(f"method={method} samples nothing, so {what} apply.")
    if batch.minibatches * batch.epochs > 1:
        raise UserError(
            f"batch.minibatches and batch.epochs reuse sampled completions, and method={method} has none. "
            "For N passes over the data, set steps to N x its rows / batch.size."
        )
    if method in ("dpo", "kto") and not loss.beta and ":" not in loss.type:
        raise UserError(f"loss.beta=0 leaves loss.type={loss.type} without a gradient. Its usual value is 0.1.")
    if method == "kto" and batch.size < 2:
        raise UserError(f"The baseline of loss.type={loss.type} comes from a step's other rows. Raise batch.size.")
    if loss.reduction == "constant" and not loss.constant_length:
        raise UserError(f"With method={method}, loss.reduction=constant needs loss.constant_length.")


def _check_online(config: ConfigDict, custom_advantage: bool) -> None:
    rollout, loss, has_pairs = config.rollout, config.loss, config.loss.type in ONLINE_PAIRS
    if has_pairs and not (loss.beta and rollout.group_size > 1 and not custom_advantage):
        raise UserError(
            f"loss.type={loss.type} compares a group's best and worst completion. It needs a rollout.group_size of at "
            "least 2 and a loss.beta above 0, such as 0.1, and takes no advantage function."
        )
    if loss.kl_target and not has_pairs and not (loss.beta and loss.kl_in == "reward"):
        raise UserError("loss.kl_target adapts a penalty in the reward. Set loss.kl_in=reward, and loss.beta above 0.")
    if rollout.group_size < 2 and loss.advantage not in ("whitened_returns", "gae", "none") and not custom_advantage:
        raise UserError(
            "rollout.group_size=1 makes every advantage zero, since a completion is compared with its group. "
            "Use a group size of at least 2, or loss.type=reinforce_pp or ppo."
        )
    by_token = loss.ratio == "token" and not loss.correction.startswith("sequence")
    if loss.score_centering and (has_pairs or not by_token):
        raise UserError(
            "loss.score_centering needs a policy gradient with loss.ratio=token, and no sequence's correction."
        )
    if has_pairs and config.teacher.name:
        raise UserError(f"A teacher needs a policy gradient, which loss.type={loss.type} is not. Unset teacher.name.")
    if loss.advantage == "none" and not (config.teacher.name or custom_advantage or has_pairs or ":" in loss.type):
        raise UserError("loss.advantage=none ignores the rewards, so the run needs a teacher. Set teacher.name.")
    if loss.advantage in ("none", "gdpo", "maxrl") and loss.beta and loss.kl_in == "reward" and not custom_advantage:
        raise UserError(f"loss.advantage={loss.advantage} has no place for a KL in the reward. Set loss.kl_in=loss.")
    _check_sampling(config)


def _check_sampling(config: ConfigDict) -> None:
    batch, rollout, has_pairs = config.batch, config.rollout, config.loss.type in ONLINE_PAIRS
    if config.reference.cache:
        raise UserError("reference.cache is for the offline methods: sampled completions are never the same twice.")
    completions, budget = sampled_unit(config, 0), batch.micro_tokens or USUAL_MICRO_TOKENS
    if completions >= budget and not batch.grow:
        raise UserError(
            f"A prompt and {'2 x ' * has_pairs}rollout.max_new_tokens = {completions} can't fit "
            f"batch.micro_tokens={budget}. Raise that, set batch.grow=true, or shorten the completions."
        )
    if batch.size % batch.minibatches:
        raise UserError(f"batch.minibatches={batch.minibatches} must divide batch.size={batch.size}.")
    if rollout.ignore_eos and not rollout.stop and config.loss.mask_truncated:
        raise UserError(
            "rollout.ignore_eos truncates every completion, so loss.mask_truncated would leave none. Unset one."
        )
    if rollout.top_k == 1:
        raise UserError("rollout.top_k=1 makes every completion of a group the same. Use 0, or at least 2.")
    if rollout.backend == "vllm":
        check_vllm_temperature("rollout.temperature", rollout.temperature)
    if rollout.in_flight and not (rollout.backend == "vllm" and rollout.max_lag):
        raise UserError("rollout.in_flight needs rollout.backend=vllm and rollout.max_lag of at least 1.")
    if rollout.curriculum and rollout.group_size < 2:
        raise UserError("rollout.curriculum compares the rewards within a group. Raise rollout.group_size.")
    if rollout.max_refills and rollout.group_size < 2:
        raise UserError("With rollout.group_size=1 every group is tied, so rollout.max_refills would replace them all.")
