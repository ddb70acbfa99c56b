"""Advantage estimators. A reward of NaN or None is missing: it stays out of every baseline and gets advantage 0."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxrl_llm.losses.inputs import PerToken, check_same_shape

Grouped = Float[Array, "*groups group_size"]


def group_advantages(
    rewards: Float[ArrayLike, "*groups group_size"], *, scale: bool = True, epsilon: float = 1e-4
) -> Grouped:
    """GRPO's `(r - mean) / (std + epsilon)` over the last axis of `rewards`, with the unbiased std (arXiv:2402.03300).

    With `scale=False`, Dr. GRPO's `r - mean` (arXiv:2503.20783).
    """
    centred, count = _centre_groups(rewards)
    return centred / (_std(centred, count, axis=-1) + epsilon) if scale else centred


def leave_one_out_advantages(rewards: Float[ArrayLike, "*groups group_size"]) -> Grouped:
    """RLOO's `r - mean(the group's other rewards)` (arXiv:2402.14740), which is `n / (n - 1) * (r - mean)`."""
    centred, count = _centre_groups(rewards)
    return centred * count / jnp.maximum(count - 1, 1)


def gdpo_advantages(
    scores: Float[ArrayLike, "rewards *groups group_size"], weights: Float[ArrayLike, " rewards"]
) -> Grouped:
    """GDPO's advantages for several rewards (arXiv:2601.05242), where a reward's scale doesn't change its influence.

    It takes the `group_advantages` of each of `scores`, sums them with `weights`, and whitens the sum. A completion
    with no score at all is left out of the whitening.
    """
    scores = _as_floats(scores)
    total = (jnp.moveaxis(group_advantages(scores), 0, -1) * jnp.asarray(weights)).sum(-1)
    return whiten(total, ~jnp.isnan(scores).all(0))


def maxrl_advantages(rewards: Float[ArrayLike, "*groups group_size"], *, epsilon: float = 1e-6) -> Grouped:
    """MaxRL's `(r - mean) / (mean + epsilon)` (arXiv:2602.02710), for `rewards` of 0 or more.

    With rewards of 0 and 1 it maximises the logarithm of a prompt's pass rate, so hard prompts weigh more.
    """
    centred, count = _centre_groups(rewards)
    return centred / (jnp.nansum(_as_floats(rewards), -1, keepdims=True) / jnp.maximum(count, 1) + epsilon)


def whitened_returns(
    token_rewards: Float[ArrayLike, "sequences length"],
    mask: Bool[ArrayLike, "sequences length"],
    *,
    epsilon: float = 1e-4,
) -> Float[Array, "sequences length"]:
    """REINFORCE++ (arXiv:2501.03262): `token_rewards` summed from each token on, and whitened over `mask`.

    `epsilon` is added to the std.
    """
    check_same_shape(token_rewards=token_rewards, mask=mask)
    mask = jnp.asarray(mask, bool)
    rewards = jnp.where(mask, jnp.asarray(token_rewards, float), 0.0)
    returns = jnp.cumsum(rewards[..., ::-1], axis=-1)[..., ::-1]
    return whiten(returns, mask & ~jnp.isnan(rewards).any(axis=-1, keepdims=True), epsilon=epsilon)


def whiten(values: Float[ArrayLike, "*tokens"], mask: Bool[ArrayLike, "*tokens"], *, epsilon: float = 1e-4) -> PerToken:
    """`(values - mean) / (std + epsilon)` over all the tokens of `mask`, with the unbiased std."""
    check_same_shape(values=values, mask=mask)
    centred, count = _centre(jnp.asarray(values, float), jnp.asarray(mask, bool), axis=None)
    return centred / (_std(centred, count, axis=None) + epsilon)


def gae(
    token_rewards: Float[ArrayLike, "sequences length"],
    values: Float[ArrayLike, "sequences length"],
    mask: Bool[ArrayLike, "sequences length"],
    *,
    gamma: float = 1.0,
    gae_lambda: float = 0.95,
) -> tuple[Float[Array, "sequences length"], Float[Array, "sequences length"]]:
    """Generalised advantage estimation (arXiv:1506.02438): advantages `A`, and the critic's targets `A + V`.

    `A[t] = r[t] + gamma V[t+1] - V[t] + gamma lambda A[t+1]`, where `V[t]` is the value before token t is chosen and
    t+1 is the next scored token. So an observation is stepped over, and after the last token the value is 0.
    `r` is `token_rewards`, `V` is `values`, lambda is `gae_lambda`, and `mask` marks the scored tokens.
    """
    check_same_shape(token_rewards=token_rewards, values=values, mask=mask)
    mask = jnp.asarray(mask, bool)
    mask &= ~(mask & jnp.isnan(jnp.asarray(token_rewards))).any(axis=-1, keepdims=True)
    rewards, values = (jnp.where(mask, jnp.asarray(x, float), 0.0) for x in (token_rewards, values))

    def step(future: Array, token: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reward, value, is_scored = token
        advantage = jnp.where(is_scored, reward + gamma * future - value, 0.0)
        return jnp.where(is_scored, value + gae_lambda * advantage, future), advantage

    advantages = jax.lax.scan(step, jnp.zeros(len(mask)), (rewards.T, values.T, mask.T), reverse=True)[1].T
    return advantages, advantages + values


def _as_floats(rewards: ArrayLike) -> Array:
    return jnp.asarray(jax.tree.map(lambda x: jnp.nan if x is None else x, rewards, is_leaf=lambda x: x is None), float)


def _centre_groups(rewards: ArrayLike) -> tuple[Grouped, Int[Array, "*groups 1"]]:
    rewards = _as_floats(rewards)
    if rewards.ndim == 0 or rewards.shape[-1] < 2:
        raise ValueError(f"A group baseline needs a group size of at least 2 on the last axis, got {rewards.shape}.")
    return _centre(rewards, ~jnp.isnan(rewards), axis=-1)


def _centre(
    values: Float[Array, "*shape"], scored: Bool[Array, "*shape"], axis: int | None
) -> tuple[Float[Array, "*shape"], Int[Array, "..."]]:
    # The rounded mean of equal values may differ from them. Subtracting one of them first makes a tie exactly zero.
    pivot = jnp.where(scored, values, -jnp.inf).max(axis, keepdims=True)
    shifted = jnp.where(scored, values - pivot, 0.0)
    count = scored.sum(axis, keepdims=True)
    return jnp.where(scored, shifted - shifted.sum(axis, keepdims=True) / jnp.maximum(count, 1), 0.0), count


def _std(centred: Float[Array, "*shape"], count: Int[Array, "..."], axis: int | None) -> Float[Array, "..."]:
    variance = jnp.square(centred).sum(axis, keepdims=True) / jnp.maximum(count - 1, 1)
    return jnp.sqrt(jnp.maximum(variance, jnp.finfo(variance.dtype).tiny))  # sqrt has no gradient at 0
