"""GRPO, RLOO and their kin: one algorithm, set apart by an `Objective`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxrl_llm import losses, user_code
from jaxrl_llm.algorithms.algorithm import Algorithm, Carry, Reduction, Score, Shares, Totals, token_means
from jaxrl_llm.algorithms.outputs import Outputs
from jaxrl_llm.algorithms.user_loss import LossFunction, check_loss
from jaxrl_llm.data.packing import Batch, Example, power_of_two
from jaxrl_llm.errors import UserError
from jaxrl_llm.losses.objective import compose
from jaxrl_llm.parallel import hosts
from jaxrl_llm.rollout.episodes import Episode

AdvantageFunction = Callable[[Any], Any]  # [groups, group_size] in and out

_GROUP_ESTIMATORS: dict[str, AdvantageFunction] = {
    "group": jax.jit(losses.group_advantages),
    "centered": jax.jit(functools.partial(losses.group_advantages, scale=False)),
    "leave_one_out": jax.jit(losses.leave_one_out_advantages),
}
_whitened_returns = jax.jit(losses.whitened_returns)


class Rewarded(NamedTuple):
    """What a step's advantages are made from. Tokens are the scored ones alone, padded at the end."""

    episodes: Sequence[Episode]
    examples: Sequence[Example]
    rewards: Float[np.ndarray, " episodes"]  # NaN where missing
    penalties: Float[np.ndarray, "episodes #length"]
    trained: Bool[np.ndarray, " episodes"]

    @property
    def lengths(self) -> Int[np.ndarray, " episodes"]:
        return np.array([len(example.targets_at) for example in self.examples])

    @property
    def mask(self) -> Bool[np.ndarray, "episodes length"]:
        return (padded([np.ones(length) for length in self.lengths]) > 0) & self.trained[:, None]

    def by_token(self, shift: Callable[[np.ndarray], np.ndarray] = lambda x: x) -> Float[np.ndarray, "episodes length"]:
        """What belongs to no single token goes, shifted, to the last."""
        own = padded(
            [np.array(e.token_rewards or [0.0] * len(e.loss_mask))[np.array(e.loss_mask, bool)] for e in self.episodes]
        )
        rewards = own - self.penalties
        rewards[np.arange(len(own)), self.lengths - 1] += shift(self.rewards - own.sum(-1))
        return rewards

    def unpadded(self, values: Float[ArrayLike, "episodes length"]) -> list[Float[np.ndarray, " scored"]]:
        return [row[:length] for row, length in zip(np.asarray(values), self.lengths, strict=True)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyGradient:
    objective: losses.Objective
    group_size: int
    temperature: float = 1.0
    constant_length: int = 0
    mask_truncated: bool = False
    keep_reference: bool = False
    several_updates: bool = False
    kl_target: float = 0.0  # for an episode's summed KL, which the penalty's weight then adapts to
    kl_horizon: int = 10_000  # in episodes
    custom_loss: LossFunction | None = None  # replaces the surrogate
    custom_advantage: AdvantageFunction | None = None

    @property
    def needs_reference(self) -> bool:
        return self.objective.beta > 0 or self.keep_reference

    def algorithm(self) -> Algorithm:
        if self.custom_advantage:
            user_code.check_takes_one_argument(
                self.custom_advantage, "The advantage (or set loss.advantage)", "rewards"
            )
        if self.custom_loss:
            check_loss(self.custom_loss, self.needs_reference)
        return Algorithm(
            prepare=self.prepare,
            review=self.review,
            carry={"kl_scale": 1.0} if self.kl_target else {},
            outputs=lambda forward: forward["policy"].logprobs(self.temperature),
            loss=self.loss,
            needs=("reference",) * self.needs_reference,
            temperature=self.temperature,
        )

    def prepare(self, episodes: Sequence[Episode], score: Score, kl_scale: float = 1.0) -> list[Example]:
        """Also writes each episode's advantage into it. A masked reply's reward stays in its group's baseline."""
        objective = self.objective
        kl_in_reward = objective.beta > 0 and objective.kl_in == "reward"
        examples = [as_example(episode) for episode in episodes]
        trained = np.array([self.trains_on(episode) for episode in episodes])
        kept = [example for example, keep in zip(examples, trained, strict=True) if keep]

        wanted = {"reference": self.needs_reference, "policy": self.several_updates or kl_in_reward}
        for model in (model for model, needed in wanted.items() if needed):
            scored = examples if kl_in_reward else kept
            for example, values in zip(scored, score(model, scored), strict=True):
                example.values[model] = values

        penalties = kl_scale * objective.beta * self._kl(examples) if kl_in_reward else np.zeros((len(examples), 1))
        rewards = np.array([np.nan if episode.reward is None else episode.reward for episode in episodes])
        advantages = self.advantages(Rewarded(episodes, examples, rewards, penalties, trained), score)

        only_surrogate = not (self.custom_loss or objective.entropy_bonus or (objective.beta and not kl_in_reward))
        for episode, example, advantage in zip(episodes, examples, advantages, strict=True):
            episode.advantage = float(advantage[0])
            example.values["advantages"] = advantage
            example.needs_gradient = bool(advantage.any()) or not only_surrogate
        return kept

    def trains_on(self, episode: Episode) -> bool:
        return not (self.mask_truncated and episode.finish_reason == "length")

    def review(self, examples: Sequence[Example], kl_scale: float = 1.0) -> tuple[dict[str, float], Carry]:
        """The controller of Ziegler et al. (arXiv:1909.08593), for the weight of a KL penalty in the reward."""
        if not (self.kl_target and examples):
            return {}, {"kl_scale": kl_scale} if self.kl_target else {}
        kl = float(self._kl(examples).sum(-1).mean())
        error = float(np.clip(np.nan_to_num(kl / self.kl_target - 1), -0.2, 0.2))
        growth = 1 + error * min(len(examples) / self.kl_horizon, 1)
        return {"kl/beta": kl_scale * self.objective.beta, "kl/episode": kl}, {"kl_scale": kl_scale * growth}

    def loss(self, outputs: Outputs, batch: Batch, totals: Totals) -> tuple[Float[Array, ""], Shares]:
        values: Mapping[str, Any] = batch.values
        inputs = losses.LossInputs(
            logprobs=outputs.logprobs,
            old_logprobs=values["policy"] if self.several_updates else jax.lax.stop_gradient(outputs.logprobs),
            sampler_logprobs=values["sampler"],
            ref_logprobs=values.get("reference"),
            entropy=outputs.entropy,
            advantages=values["advantages"],
            mask=jnp.asarray(batch.mask),
            sequence_ids=jnp.asarray(batch.sequence_ids),
            group_ids=jnp.asarray(batch.group_ids),
        )
        per_token, metrics = (
            compose(self.custom_loss, inputs, self.objective)
            if self.custom_loss
            else losses.policy_loss(inputs, self.objective)
        )
        loss = Reduction(self.objective.reduction, self.constant_length)(per_token, batch, totals)
        gap = jnp.abs(inputs.sampler_logprobs - inputs.old_logprobs)
        return loss, token_means({**metrics, "entropy": outputs.entropy, "rollout/logprob_gap": gap}, batch, totals)

    def _kl(self, examples: Sequence[Example]) -> Float[np.ndarray, "episodes length"]:
        policy, reference = (padded([e.values[model] for e in examples]) for model in ("policy", "reference"))
        kl = losses.kl_estimate(jnp.asarray(policy), jnp.asarray(reference), self.objective.kl_estimator)
        return np.asarray(kl, np.float64)

    def advantages(self, step: Rewarded, score: Score) -> list[Float[np.ndarray, " scored"]]:
        if self.objective.advantage == "whitened_returns" and not self.custom_advantage:
            return step.unpadded(_whitened_returns(step.by_token(_from_pivot), step.mask))
        grouped = (step.rewards - step.penalties.sum(-1)).reshape(-1, self.group_size)
        if self.custom_advantage:
            function = self.custom_advantage  # it may be random, and hosts have to agree
            advantages = np.array(hosts.lead(lambda: _call_advantage(function, grouped).tolist()))
        else:
            advantages = np.asarray(_GROUP_ESTIMATORS[self.objective.advantage](_from_pivot(grouped)))
        return [np.full(length, value, np.float32) for value, length in zip(advantages.flat, step.lengths, strict=True)]


def as_example(episode: Episode) -> Example:
    sampled = np.array(episode.loss_mask, bool)
    return Example(
        tokens=np.array(episode.prompt_ids + episode.completion_ids, np.int32),
        scored=np.concatenate([np.zeros(len(episode.prompt_ids), bool), sampled]),
        group=episode.group,
        values={"sampler": np.array(episode.sampler_logprobs, np.float32)[sampled]},
    )


def padded(rows: Sequence[np.ndarray]) -> Float[np.ndarray, "rows length"]:
    length = power_of_two(max(map(len, rows)))
    return np.stack([np.pad(row, (0, length - len(row))) for row in rows])


def _from_pivot(rewards: np.ndarray) -> np.ndarray:
    """The built-in estimators ignore a shift. Made in float64, it keeps differences that float32 would round away."""
    return rewards - np.fmax.reduce(rewards, axis=-1, keepdims=True)


def _call_advantage(function: AdvantageFunction, rewards: np.ndarray) -> np.ndarray:
    advantages = np.asarray(function(jnp.asarray(rewards, jnp.float32)))
    blame = f"loss.advantage: {user_code.name_of(function)}"
    if advantages.shape != rewards.shape:
        raise UserError(f"{blame} returned shape {advantages.shape} for rewards of shape {rewards.shape}.")
    advantages = np.where(np.isnan(rewards), 0.0, advantages)
    if not np.isfinite(advantages).all():
        raise UserError(f"{blame} returned NaN or infinity. A missing reward is NaN, and a tied group's std is 0.")
    return advantages
