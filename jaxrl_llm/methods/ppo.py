"""PPO (arXiv:1707.06347): the policy gradient, with advantages from a critic that learns beside the policy."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm import losses
from jaxrl_llm.data.batch import Batch, Counts, Example, Metrics, Scalar
from jaxrl_llm.losses.inputs import PerToken
from jaxrl_llm.methods.advantages import Advantages, StepRewards, padded
from jaxrl_llm.methods.method import Context, Method, Reduction

_gae, _whiten = jax.jit(losses.gae), jax.jit(losses.whiten)


def ppo(
    *,
    policy: Callable[..., Method],  # `policy_gradient`, with all its options but `estimator` and `needs_reward`
    reduce: Reduction,
    gamma: float = 1.0,
    gae_lambda: float = 0.95,
    whiten: bool = True,
    value_clip: float = 0.2,
    warmup_steps: int = 0,
) -> Method:
    def estimate(step: StepRewards, context: Context) -> Advantages:
        context.carry["critic_steps"] = context.carry.get("critic_steps", 0) + 1
        if context.carry["critic_steps"] <= warmup_steps:
            context.resting.add("policy")
        values = context.logprobs("critic", step.examples)
        advantages, returns = _gae(step.by_token(), padded(values), step.mask, gamma=gamma, gae_lambda=gae_lambda)
        for example, old, target in zip(step.examples, values, step.unpadded(returns), strict=True):
            example.values |= {"old_values": old, "returns": target}
        if step.trained.any():
            context.metrics |= _critic_metrics(padded(values)[step.mask], np.asarray(returns)[step.mask])
        return step.unpadded(_whiten(advantages, step.mask) if whiten else advantages)

    def all_with_gradient(examples: Sequence[Example], context: Context) -> list[Example]:
        return [dataclasses.replace(example, needs_gradient=True) for example in examples]

    def value_loss(values: PerToken, batch: Batch, counts: Counts) -> tuple[Scalar, Metrics]:
        given = (jnp.where(batch.mask, x, 0.0) for x in (values, batch.values["old_values"], batch.values["returns"]))
        per_token, metrics = losses.value_loss(*given, clip=value_clip)
        return reduce(per_token, batch, counts), batch.means(metrics, counts)

    # Without a reward there is no return for the critic to learn.
    method = policy(estimator=estimate, needs_reward=True)
    return dataclasses.replace(method, trains={"critic": Method(prepare=all_with_gradient, loss=value_loss)})


def _critic_metrics(values: np.ndarray, returns: np.ndarray) -> dict[str, float]:
    metrics = {"critic/value": float(values.mean()), "critic/return": float(returns.mean())}
    if returns.var():
        metrics["critic/explained_variance"] = float(1 - (returns - values).var() / returns.var())
    return metrics
