"""From a config to a method: its algorithm, and the form of the model that it trains."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ml_collections import FrozenConfigDict

from jaxrl_llm import losses, user_code
from jaxrl_llm.algorithms.algorithm import Algorithm, Reduction
from jaxrl_llm.algorithms.distill import Distill
from jaxrl_llm.algorithms.dpo import Dpo
from jaxrl_llm.algorithms.kto import Kto
from jaxrl_llm.algorithms.online_dpo import OnlineDpo
from jaxrl_llm.algorithms.policy_gradient import AdvantageFunction, PolicyGradient
from jaxrl_llm.algorithms.ppo import Ppo
from jaxrl_llm.algorithms.reward_model import RewardModel
from jaxrl_llm.algorithms.sft import Sft
from jaxrl_llm.algorithms.user_loss import LossFunction, with_user_loss
from jaxrl_llm.choices import PROJECTIONS
from jaxrl_llm.config.keys import split_list
from jaxrl_llm.config.methods import ONLINE_PAIRS
from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.config.validation import has_critic
from jaxrl_llm.data import formats
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import Architecture, Scorer
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.pretrained import Pretrained


def make_algorithm(
    config: FrozenConfigDict,
    scorer: Scorer | None,
    loss: LossFunction | None = None,
    advantage: AdvantageFunction | None = None,
) -> Algorithm:
    loss = loss or _named_function(config.loss, "type")
    if config.method != "online":
        algorithm = _offline(config, scorer, loss)
    elif config.loss.type in ONLINE_PAIRS:
        algorithm = _online_dpo(config, loss)
    else:
        algorithm = _policy_gradient(config, loss, advantage or _named_function(config.loss, "advantage"))
    balanced = functools.partial(dataclasses.replace, balance_weight=config.loss.balance_weight)
    return balanced(algorithm, critic=algorithm.critic and balanced(algorithm.critic))


def _policy_gradient(
    config: FrozenConfigDict, loss: LossFunction | None, advantage: AdvantageFunction | None
) -> Algorithm:
    options = config.loss
    return _from_options(
        Ppo if has_critic(config) and not advantage else PolicyGradient,
        options,
        objective=_from_options(losses.Objective, options),
        group_size=config.rollout.group_size,
        temperature=config.rollout.temperature,
        constant_length=options.constant_length or config.rollout.max_new_tokens,
        several_updates=_has_several_updates(config),
        custom_loss=loss,
        custom_advantage=advantage,
        **config.critic.to_dict(),
    ).algorithm()


def _online_dpo(config: FrozenConfigDict, loss: LossFunction | None) -> Algorithm:
    options, rollout = config.loss, config.rollout
    pairs = _from_options(Dpo, options, loss_type=ONLINE_PAIRS[options.type])
    algorithm = _from_options(
        OnlineDpo, options, pairs=pairs, temperature=rollout.temperature, several_updates=_has_several_updates(config)
    ).algorithm()
    if not loss:
        return algorithm
    reduce = Reduction(options.reduction, options.constant_length or rollout.max_new_tokens)
    return dataclasses.replace(with_user_loss(algorithm, loss, reduce, True), prepare=algorithm.prepare)


def _has_several_updates(config: FrozenConfigDict) -> bool:
    return config.batch.minibatches * config.batch.epochs > 1


def _offline(config: FrozenConfigDict, scorer: Scorer | None, loss: LossFunction | None) -> Algorithm:
    options = config.loss
    reduce = Reduction(options.reduction, options.constant_length)
    method = {"sft": Sft, "dpo": Dpo, "kto": Kto, "distill": Distill, "reward_model": RewardModel}[config.method]
    algorithm = _from_options(method, options, loss_type=options.type, reduce=reduce, scorer=scorer).algorithm()
    if config.data.template and method in (Sft, Distill):
        parse = functools.partial(formats.templated, config.data.template)
        algorithm = dataclasses.replace(algorithm, reader=algorithm.reader._replace(parse=parse))
    if loss and method not in (Sft, Dpo, Kto):
        raise UserError(f"Your own loss gets logprobs, which method={config.method} doesn't compute.")
    return with_user_loss(algorithm, loss, reduce, method is not Sft or options.keep_reference) if loss else algorithm


def policy_architecture(config: FrozenConfigDict, source: Pretrained) -> Architecture:
    if config.method != "reward_model":
        check_writes_text(source, source.arch)
        return source.arch
    eos = source.tokenizer.eos_token_id
    scorer = {
        "bradley_terry": Scorer("sequence", source.pad_id),
        "classifier": Scorer("token", eos),
        "process": Scorer("steps", separator=config.data.step_separator),
    }[config.loss.type]
    if scorer.kind == "token" and (eos is None or (source.stored.scorer and source.stored.scorer.labels)):
        raise UserError(f"loss.type=classifier reads the EOS token's logit, and {source.name} has none.")
    return dataclasses.replace(source.arch, scorer=scorer)


def check_writes_text(source: Pretrained, arch: Architecture) -> None:
    if arch.scorer:
        raise UserError(
            f"{source.key}: that is a reward model, and a language model is needed here. "
            "A reward model goes in reward.functions."
        )


def policy_lora(config: FrozenConfigDict, source: Pretrained) -> Lora | None:
    """With an imported adapter, training goes on with that one."""
    options = config.lora
    if not options.rank:
        return None
    targets = tuple(name for name in PROJECTIONS if options.targets == "all" or name in split_list(options.targets))
    asked = Lora(options.rank, options.alpha or options.rank, targets, options.base_bits)
    if not source.adapter:
        return asked
    found = dataclasses.replace(source.adapter.lora, base_bits=options.base_bits)
    for key in ("rank", "alpha", "targets"):
        if options[key] != SCHEMA[f"lora.{key}"].default and getattr(asked, key) != getattr(found, key):
            raise UserError(
                f"lora.{key}={options[key]}, but that of the adapter {source.adapter.name} is {getattr(found, key)}. "
                "Match it to go on training that adapter, or merge the adapter first: jaxrl-llm merge."
            )
    return found


def _from_options(kind: Any, options: FrozenConfigDict, **others: Any) -> Any:
    """Each of a dataclass's fields is the `loss` key of that name, or one of `others`."""
    values = options.to_dict() | others
    return kind(**{field.name: values[field.name] for field in dataclasses.fields(kind)})


def _named_function(options: FrozenConfigDict, field: str) -> Callable[..., Any] | None:
    return user_code.load_function(options[field], f"loss.{field}") if ":" in options[field] else None
