"""From a step's rewards to an advantage for each of its sampled tokens."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxrl_llm import losses, user_code
from jaxrl_llm.data.batch import Example
from jaxrl_llm.data.packing import power_of_two
from jaxrl_llm.errors import UserError
from jaxrl_llm.methods.method import Context
from jaxrl_llm.parallel import hosts
from jaxrl_llm.rollouts.episodes import Episode
from jaxrl_llm.rollouts.examples import Group

AdvantageFunction = Callable[..., Any]  # [groups, group_size] in and out
Advantages = list[Float[np.ndarray, " scored"]]
_whitened_returns = jax.jit(losses.whitened_returns)
_gdpo, _maxrl = jax.jit(losses.gdpo_advantages), jax.jit(losses.maxrl_advantages)


class StepRewards(NamedTuple):
    """The input of an advantage estimator. Per-token arrays hold only the sampled tokens, padded at the end."""

    groups: Sequence[Group]
    examples: Sequence[Example]
    penalties: Float[np.ndarray, "episodes #length"]
    trained: Bool[np.ndarray, " episodes"]

    @property
    def rewards(self) -> Float[np.ndarray, "groups group_size"]:
        """NaN where missing."""
        return np.array([[episode.reward for episode in group] for group in self.groups], float)

    @property
    def lengths(self) -> Int[np.ndarray, " episodes"]:
        return np.array([len(example.targets_at) for example in self.examples])

    @property
    def mask(self) -> Bool[np.ndarray, "episodes length"]:
        return (padded([np.ones(length) for length in self.lengths]) > 0) & self.trained[:, None]

    def by_token(self, shift: Callable[[np.ndarray], np.ndarray] = lambda x: x) -> Float[np.ndarray, "episodes length"]:
        """Each token's reward less its KL penalty. The last also gets `shift` of the rest of the episode's reward."""

        def of(x: Episode) -> np.ndarray:
            return np.array(x.token_rewards or [0.0] * len(x.loss_mask))[np.bool_(x.loss_mask)]

        own = padded([np.concatenate([*map(of, episode.sequences)]) for group in self.groups for episode in group])
        rewards = own - self.penalties
        rewards[np.arange(len(own)), self.lengths - 1] += shift(self.rewards.ravel() - own.sum(-1))
        return rewards

    def unpadded(self, values: Float[ArrayLike, "episodes length"]) -> Advantages:
        return [row[:length] for row, length in zip(np.asarray(values), self.lengths, strict=True)]


Estimator = Callable[[StepRewards, Context], Advantages]


def by_group(function: Callable[[np.ndarray, Sequence[Group]], ArrayLike]) -> Estimator:
    """An estimator with one advantage for each episode. `function` gets the rewards less their KL penalties."""

    def estimate(step: StepRewards, context: Context) -> Advantages:
        rewards = step.rewards - step.penalties.sum(-1).reshape(step.rewards.shape)
        advantages = np.asarray(function(rewards, step.groups))
        return [np.full(length, value, np.float32) for value, length in zip(advantages.flat, step.lengths, strict=True)]

    return estimate


def users_estimator(function: AdvantageFunction) -> Estimator:
    """Wraps a user's function of the rewards. It also gets `scores`, `rows` or `groups` if it has such a parameter."""
    parameters = list(inspect.signature(function).parameters) if callable(function) else []
    named = {"scores", "rows", "groups"}.intersection(parameters[1:])
    unbound = functools.partial(function, **dict.fromkeys(named)) if named else function
    user_code.check_takes_one_argument(unbound, "The advantage (or set loss.advantage)", "rewards")
    blame = f"loss.advantage: {user_code.name_of(function)}"

    def call(rewards: np.ndarray, groups: Sequence[Group]) -> list[list[float]]:
        names = dict.fromkeys(name for group in groups for episode in group for name in episode.scores)
        offered = {
            "scores": {name: _scores(groups, name).astype(np.float32) for name in names},
            "rows": [{"prompt": group[0].row.prompt} | group[0].row.columns for group in groups],
            "groups": groups,
        }
        advantages = np.asarray(function(jnp.asarray(rewards, jnp.float32), **{name: offered[name] for name in named}))
        if advantages.shape != rewards.shape:
            raise UserError(f"{blame} returned shape {advantages.shape} for rewards of shape {rewards.shape}.")
        advantages = np.where(np.isnan(rewards), 0.0, advantages)
        if not np.isfinite(advantages).all():
            raise UserError(f"{blame} returned NaN or infinity. A missing reward is NaN, and a tied group's std is 0.")
        return advantages.tolist()

    # Only the leader calls it, since it may be random and the hosts have to agree.
    return by_group(lambda rewards, groups: np.array(hosts.on_leader(lambda: call(rewards, groups))))


def gdpo(weights: Sequence[float] = ()) -> Estimator:
    """`weights` are those of the first rewards, in order. Any others have 1."""

    def estimate(rewards: np.ndarray, groups: Sequence[Group]) -> np.ndarray:
        scores = np.where(np.isnan(rewards), np.nan, [_scores(groups, name) for name in groups[0][0].scores])
        found = np.asarray(_gdpo(_shifted(scores), np.array([*weights, *[1.0] * (len(scores) - len(weights))])))
        # A completion that makes a reward fail gets its group's lowest advantage, so that it gains nothing by it.
        is_blamed = [[any(score.is_blamed for score in x.scores.values()) for x in group] for group in groups]
        return np.where(is_blamed & ~np.isnan(rewards), found.min(-1, keepdims=True), found)

    return by_group(estimate)


def _scores(groups: Sequence[Group], name: str) -> Float[np.ndarray, "groups group_size"]:
    return np.array([[episode.rewards.get(name) for episode in group] for group in groups], float)


def _checked_maxrl(rewards: np.ndarray, groups: Sequence[Group]) -> ArrayLike:
    for group, sample in np.argwhere(rewards < 0):
        raise UserError(
            f"loss.advantage=maxrl divides by a group's mean reward, so none may be negative. "
            f"A completion to {groups[group][sample].row.where} got {rewards[group, sample]:g}."
        )
    return _maxrl(rewards)


def padded(rows: Sequence[np.ndarray]) -> Float[np.ndarray, "rows length"]:
    length = power_of_two(max(map(len, rows)))
    return np.stack([np.pad(row, (0, length - len(row))) for row in rows])


def _shifted(rewards: np.ndarray) -> np.ndarray:
    """Subtracts each group's best reward in float64, which keeps differences that float32 would round away.

    The estimators that use this ignore a shift.
    """
    return rewards - np.fmax.reduce(rewards, axis=-1, keepdims=True)


def _built_in(function: AdvantageFunction) -> Estimator:
    compiled = jax.jit(function)
    return by_group(lambda rewards, _: compiled(_shifted(rewards)))


ESTIMATORS: dict[str, Estimator] = {
    "group": _built_in(losses.group_advantages),
    "centered": _built_in(functools.partial(losses.group_advantages, scale=False)),
    "leave_one_out": _built_in(losses.leave_one_out_advantages),
    "maxrl": by_group(_checked_maxrl),
    "whitened_returns": lambda step, _: step.unpadded(_whitened_returns(step.by_token(_shifted), step.mask)),
    "none": by_group(lambda rewards, _: np.zeros_like(rewards)),
}
