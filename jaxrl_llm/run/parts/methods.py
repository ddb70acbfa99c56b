"""From a config to its method and its optimizers."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import optax
from ml_collections import FrozenConfigDict

from jaxrl_llm import losses, user_code
from jaxrl_llm.config.methods import ONLINE_PAIRS
from jaxrl_llm.config.validation import reward_weights
from jaxrl_llm.errors import UserError
from jaxrl_llm.methods.advantages import ESTIMATORS, AdvantageFunction, gdpo, users_estimator
from jaxrl_llm.methods.distill import distill
from jaxrl_llm.methods.dpo import dpo
from jaxrl_llm.methods.kto import kto
from jaxrl_llm.methods.method import Method, Reduction
from jaxrl_llm.methods.online_dpo import online_dpo
from jaxrl_llm.methods.policy_gradient import policy_gradient
from jaxrl_llm.methods.ppo import ppo
from jaxrl_llm.methods.reward_model import reward_model
from jaxrl_llm.methods.sft import sft
from jaxrl_llm.methods.user_loss import LossFunction, check_loss, with_user_loss
from jaxrl_llm.models.architecture import Scorer
from jaxrl_llm.training.optimizer import checked_optimizer, make_optimizer, make_schedule

_OFFLINE: dict[str, Callable[..., Method]] = {x.__name__: x for x in (sft, dpo, kto, distill, reward_model)}


def make_method(
    config: FrozenConfigDict,
    scorer: Scorer | None,
    loss: LossFunction | None = None,
    advantage: AdvantageFunction | None = None,
    given: Any = None,
) -> Method:
    """Each option of a built-in method is filled from the `loss` key of the same name."""
    if ":" in config.method:
        if loss or advantage:
            raise UserError("Your own method has its own loss and advantages, and takes no others.")
        return _users_method(given or user_code.load_name(config.method, "method"), config.method_options)
    keys, is_online = config.loss, config.method == "online"
    loss, advantage = loss or _named(keys, "type"), advantage or _named(keys, "advantage")
    reduce = reduction_of(config)
    options = keys.to_dict() | {"loss_type": ONLINE_PAIRS.get(keys.type, keys.type), "reduce": reduce, "scorer": scorer}
    options["several_updates"] = config.batch.minibatches * config.batch.epochs > 1
    if is_online and keys.type not in ONLINE_PAIRS:
        objective = objective_of(config)
        if loss and objective.score_centering:
            raise UserError("loss.score_centering centres the built-in surrogates, and can't know your own loss's.")
        if loss:
            check_loss(loss, has_reference=objective.beta > 0 or keys.keep_reference)
        policy = _with_options(policy_gradient, options | {"objective": objective, "surrogate": loss})
        if keys.advantage == "gae" and not advantage:
            return _with_options(ppo, options | config.critic.to_dict())(policy=policy)
        estimators = ESTIMATORS | {"gdpo": gdpo(reward_weights(config))}
        return policy(estimator=users_estimator(advantage) if advantage else estimators[keys.advantage])
    if is_online:
        method = _with_options(online_dpo, options)(pairs=_with_options(dpo, options)())
    else:
        method = _with_options(_OFFLINE[config.method], options)()
    if loss and (method.outputs or scorer):
        raise UserError(f"Your own loss gets logprobs, which method={config.method} doesn't compute.")
    return with_user_loss(method, loss, reduce, config.method != "sft" or keys.keep_reference) if loss else method


def objective_of(config: FrozenConfigDict) -> losses.Objective:
    return _with_options(losses.Objective, config.loss.to_dict())()


def reduction_of(config: FrozenConfigDict) -> Reduction:
    length = config.loss.constant_length or config.rollout.max_new_tokens * (config.method == "online")
    return Reduction(config.loss.reduction, length)


def make_optimizers(
    config: FrozenConfigDict, method: Method, given: Any = None
) -> dict[str, tuple[optax.GradientTransformation, optax.Schedule | None]]:
    """Each role's optimizer and schedule. The schedule is None for a user's optimizer that doesn't take it."""
    keys, each = config.optimizer, config.batch.minibatches * config.batch.epochs
    own = given or (user_code.load_name(keys.name, "optimizer.name") if ":" in keys.name else None)

    def make(peak: float, steps: int) -> tuple[Any, optax.Schedule | None]:
        schedule = make_schedule(keys.schedule, peak, steps * each, keys.warmup_steps * each)
        if not own:
            return _with_options(make_optimizer, keys.to_dict())(schedule=schedule), schedule
        if not callable(own):
            return checked_optimizer(own), None
        arguments = {"learning_rate": schedule} if "learning_rate" in inspect.signature(own).parameters else {}
        return checked_optimizer(_called("optimizer.name", own, arguments)), arguments.get("learning_rate")

    if not method.trains:
        return {"policy": make(keys.learning_rate, config.steps)}
    critic = make(config.critic.learning_rate, config.steps)
    return {"policy": make(keys.learning_rate, config.steps - config.critic.warmup_steps), "critic": critic}


def _users_method(found: Any, options: str) -> Method:
    if options and not callable(found):
        raise UserError("method_options are for a function that makes a Method, and this method is not a function.")
    method = _called("method", found, json.loads(options or "{}")) if callable(found) else found
    if not isinstance(method, Method):
        raise UserError(f"method should be a jaxrl_llm.Method, or a function that returns one, not {method!r}.")
    if not method.rows and method.prepare is Method.prepare:
        raise UserError("A Method needs rows, or else a prepare that makes examples of its episodes.")
    return dataclasses.replace(method)


def _called(key: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise UserError(f"{key}: {user_code.name_of(function)} can't be called with {[*arguments]}: {error}.") from None
    return function(**arguments)


def _with_options(function: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    return functools.partial(
        function, **{x: options[x] for x in inspect.signature(function).parameters if x in options}
    )


def _named(keys: FrozenConfigDict, field: str) -> Callable[..., Any] | None:
    return user_code.load_function(keys[field], f"loss.{field}") if ":" in keys[field] else None
