"""GRPO, RLOO and their variants. They are one method, and differ only in their `Objective`."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxrl_llm import losses
from jaxrl_llm.data.batch import Batch, Counts, Example, Metrics, Scalar
from jaxrl_llm.errors import UserError
from jaxrl_llm.losses.objective import Surrogate, compose
from jaxrl_llm.methods.advantages import Estimator, StepRewards, padded
from jaxrl_llm.methods.method import Context, Method, Reduction
from jaxrl_llm.rollouts.examples import Group, as_example
from jaxrl_llm.training.outputs import Outputs


def policy_gradient(
    *,
    objective: losses.Objective,
    estimator: Estimator,
    reduce: Reduction,
    surrogate: Surrogate | None = None,  # in place of the objective's
    mask_truncated: bool = False,
    needs_reward: bool = False,  # leave out the episodes that have no reward
    keep_reference: bool = False,
    several_updates: bool = False,
    kl_target: float = 0.0,  # if set, the penalty's weight adapts to keep an episode's summed KL near this
    kl_horizon: int = 10_000,  # in episodes
) -> Method:
    needs_reference = objective.beta > 0 or keep_reference
    kl_in_reward = objective.beta > 0 and objective.kl_in == "reward"
    is_flat_without_advantage = not (surrogate or objective.entropy_bonus or (objective.beta and not kl_in_reward))

    def prepare(groups: Sequence[Group], context: Context) -> list[Example]:
        """Also writes each episode's advantage into it. A masked completion's reward stays in its group's baseline."""
        episodes = [episode for group in groups for episode in group]
        if objective.score_centering and not episodes[0].top:
            raise UserError("loss.score_centering needs the sampler's likeliest tokens, which these episodes lack.")
        examples = list(map(as_example, episodes))
        trained = np.array([not (mask_truncated and episode.finish_reason == "length") for episode in episodes])
        trained &= [episode.reward is not None or not needs_reward for episode in episodes]
        kept = [example for example, keep in zip(examples, trained, strict=True) if keep]

        def add_logprobs(name: str, role: str) -> None:
            scored = examples if kl_in_reward else kept
            for example, values in zip(scored, context.logprobs(role, scored), strict=True):
                example.values[name] = values

        if needs_reference:
            add_logprobs("ref_logprobs", "reference")
        if several_updates or kl_in_reward:
            add_logprobs("old_logprobs", "policy")
        beta = objective.beta * context.carry.get("kl_scale", 1.0)
        penalties = beta * kl(examples) if kl_in_reward else np.zeros((len(examples), 1))
        advantages = estimator(StepRewards(groups, examples, penalties, trained), context)
        for episode, example, advantage in zip(episodes, examples, advantages, strict=True):
            episode.advantage = float(advantage[0])
            example.values["advantages"] = advantage
            example.needs_gradient = bool(advantage.any()) or not is_flat_without_advantage
        if kl_target and kept:
            adapt_beta(kept, context)
        return kept

    def adapt_beta(examples: Sequence[Example], context: Context) -> None:
        """The controller of Ziegler et al. (arXiv:1909.08593), for the weight of a KL penalty in the reward."""
        scale, found = context.carry.get("kl_scale", 1.0), float(kl(examples).sum(-1).mean())
        context.metrics |= {"kl/beta": scale * objective.beta, "kl/episode": found}
        if "policy" not in context.resting:
            error = float(np.clip(np.nan_to_num(found / kl_target - 1), -0.2, 0.2))
            context.carry["kl_scale"] = scale * (1 + error * min(len(examples) / kl_horizon, 1))

    def kl(examples: Sequence[Example]) -> Float[np.ndarray, "episodes length"]:
        old, ref = (
            jnp.asarray(padded([x.values[name] for x in examples])) for name in ("old_logprobs", "ref_logprobs")
        )
        return np.asarray(losses.kl_estimate(old, ref, objective.kl_estimator), np.float64)

    def loss(outputs: Outputs, batch: Batch, counts: Counts) -> tuple[Scalar, Metrics]:
        inputs = batch.loss_inputs(outputs)
        values, metrics = compose(surrogate, inputs, objective) if surrogate else losses.policy_loss(inputs, objective)
        gap = jnp.abs(inputs.sampler_logprobs - inputs.old_logprobs)
        metrics = {**metrics, "entropy": outputs.entropy, "rollout/logprob_gap": gap}
        return reduce(values, batch, counts), batch.means(metrics, counts)

    return Method(prepare=prepare, loss=loss, needs=("reference",) * needs_reference)
