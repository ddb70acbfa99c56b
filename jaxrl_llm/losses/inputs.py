"""What a loss is given, and what it returns."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

PerToken = Float[Array, "*tokens"]
Metrics = dict[str, PerToken]

# exp(20) is far outside any clip range, and its square still fits float32.
_MAX_LOG_RATIO = 20.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LossInputs:
    """The input of a policy loss, with one value for each completion token.

    The trainer's arrays are flat, with the sequences packed one after another. All have the same shape, except that the
    last two have one more axis. A sequence is always whole, but a group may be split between calls.

    Attributes:
        logprobs: Each token's log-probability under the policy being trained. They carry the gradient.
        old_logprobs: The same under the policy as it was before this step's first update.
        sampler_logprobs: The same as the sampler reported them.
        ref_logprobs: The same under the reference model, or None if there is none.
        entropy: The entropy of the policy's next-token distribution. It carries the gradient.
        advantages: Each token's advantage.
        mask: True where a token is scored.
        sequence_ids: The index of each token's sequence, from 0 to below `mask.size`.
        group_ids: The group of each token's sequence.
        top_logprobs: For score centering, the policy's log-probabilities of the sampler's likeliest tokens. They carry
            the gradient.
        sampler_top_logprobs: The sampler's log-probabilities of those same tokens.
    """

    logprobs: PerToken
    old_logprobs: PerToken
    sampler_logprobs: PerToken
    ref_logprobs: PerToken | None
    entropy: PerToken | None
    advantages: PerToken
    mask: Bool[Array, "*tokens"]
    sequence_ids: Int[Array, "*tokens"]
    group_ids: Int[Array, "*tokens"]
    top_logprobs: Float[Array, "*tokens top"] | None = None
    sampler_top_logprobs: Float[Array, "*tokens top"] | None = None

    @classmethod
    def from_padded(
        cls,
        logprobs: Float[ArrayLike, "sequences length"],
        advantages: Float[ArrayLike, " sequences"] | Float[ArrayLike, "sequences length"],
        mask: Bool[ArrayLike, "sequences length"],
        *,
        old_logprobs: Float[ArrayLike, "sequences length"] | None = None,
        sampler_logprobs: Float[ArrayLike, "sequences length"] | None = None,
        ref_logprobs: Float[ArrayLike, "sequences length"] | None = None,
        entropy: Float[ArrayLike, "sequences length"] | None = None,
        group_size: int = 1,
    ) -> Self:
        """Makes the inputs from padded arrays that have one row for each sequence.

        `logprobs`, `mask` and the optional `ref_logprobs` and `entropy` have a value for each token. `advantages` has
        one for each token or for each row. Every `group_size` rows form a group. Without `old_logprobs` the batch is
        on-policy, and without `sampler_logprobs` the sampler is taken to agree with the old policy.
        """
        logprobs, advantages, mask = jnp.asarray(logprobs), jnp.asarray(advantages), jnp.asarray(mask, bool)
        if logprobs.ndim != 2 or advantages.shape not in (logprobs.shape, logprobs.shape[:1]):
            raise ValueError(
                "Expected logprobs [sequences, length] and advantages [sequences] or [sequences, length], "
                f"got {logprobs.shape} and {advantages.shape}."
            )
        old = jax.lax.stop_gradient(logprobs if old_logprobs is None else jnp.asarray(old_logprobs))
        rows = jnp.indices(logprobs.shape)[0]
        return cls(
            logprobs=logprobs,
            old_logprobs=old,
            sampler_logprobs=old if sampler_logprobs is None else jnp.asarray(sampler_logprobs),
            ref_logprobs=None if ref_logprobs is None else jnp.asarray(ref_logprobs),
            entropy=None if entropy is None else jnp.asarray(entropy),
            advantages=advantages if advantages.ndim == 2 else advantages[rows],
            mask=mask,
            sequence_ids=rows,
            group_ids=rows // group_size,
        )

    def zero_masked(self) -> Self:
        """A copy with 0 at every masked token. A NaN there would reach the gradient, even if it is multiplied by 0."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        check_same_shape(**{name: x[..., 0] if "top_" in name else x for name, x in given.items()})
        mask = jnp.asarray(self.mask)
        return jax.tree.map(
            lambda x: jnp.where(mask[..., None] if x.ndim > mask.ndim else mask, x, jnp.zeros_like(x)), self
        )


def check_same_shape(**arrays: ArrayLike) -> None:
    """Broadcasting [n] against [n, 1] gives a wrong loss and no error, so shapes must be equal."""
    shapes = {name: jnp.shape(array) for name, array in arrays.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"These must have one shape: {shapes}")


def bounded_exp(log_ratio: PerToken) -> PerToken:
    return jnp.exp(clip_value(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))


def clip_value(x: PerToken, low: float, high: float) -> PerToken:
    """Clips the value, and passes the gradient straight through: a guard against overflow must not stop learning."""
    moving = jnp.where(jnp.isfinite(x), x, 0.0)
    return jax.lax.stop_gradient(jnp.clip(x, low, high)) + (moving - jax.lax.stop_gradient(moving))
