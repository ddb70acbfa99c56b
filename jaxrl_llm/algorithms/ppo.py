"""PPO (arXiv:1707.06347): the policy gradient, with advantages from a critic that learns beside the policy."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_llm import losses
from jaxrl_llm.algorithms.algorithm import Algorithm, Carry, Reduction, Score, Shares, Totals, token_means
from jaxrl_llm.algorithms.policy_gradient import PolicyGradient, Rewarded, padded
from jaxrl_llm.data.packing import Batch, Example
from jaxrl_llm.losses.inputs import PerToken
from jaxrl_llm.rollout.episodes import Episode

_gae, _whiten = jax.jit(losses.gae), jax.jit(losses.whiten)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ppo(PolicyGradient):
    gamma: float = 1.0
    gae_lambda: float = 0.95
    whiten: bool = True
    value_clip: float = 0.2

    def algorithm(self) -> Algorithm:
        critic = Algorithm(outputs=lambda forward: forward["critic"].scores(), loss=self.critic_loss)
        return dataclasses.replace(super().algorithm(), critic=critic)

    def trains_on(self, episode: Episode) -> bool:
        """Without a reward there is no return for the critic to learn."""
        return super().trains_on(episode) and episode.reward is not None

    def advantages(self, step: Rewarded, score: Score) -> list[Float[np.ndarray, " scored"]]:
        values = score("critic", step.examples)
        options = {"gamma": self.gamma, "gae_lambda": self.gae_lambda}
        advantages, returns = _gae(step.by_token(), padded(values), step.mask, **options)
        for example, old, target in zip(step.examples, values, step.unpadded(returns), strict=True):
            example.values |= {"critic": old, "returns": target}
        return step.unpadded(_whiten(advantages, step.mask) if self.whiten else advantages)

    def review(self, examples: Sequence[Example], kl_scale: float = 1.0) -> tuple[dict[str, float], Carry]:
        metrics, carry = super().review(examples, kl_scale)
        if examples:
            values, returns = (np.concatenate([e.values[x] for e in examples]) for x in ("critic", "returns"))
            metrics |= {"critic/value": float(values.mean()), "critic/return": float(returns.mean())}
            if returns.var():
                metrics["critic/explained_variance"] = float(1 - (returns - values).var() / returns.var())
        return metrics, carry

    def critic_loss(self, values: PerToken, batch: Batch, totals: Totals) -> tuple[Float[Array, ""], Shares]:
        given = (jnp.where(batch.mask, x, 0.0) for x in (values, batch.values["critic"], batch.values["returns"]))
        per_token, metrics = losses.value_loss(*given, clip=self.value_clip)
        loss = Reduction(self.objective.reduction, self.constant_length)(per_token, batch, totals)
        return loss, token_means(metrics, batch, totals)
