"""What the JAX sampler and training both do to logits, so that they use one distribution."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_llm.errors import UserError

Scores = Float[Array, " vocab"]
LogitsProcessor = Callable[[Scores, Int[Array, ""], Int[Array, ""]], Scores]  # with the previous token and the position


def processed(
    logits: Scores, previous_token: Int[Array, ""], position: Int[Array, ""], processor: LogitsProcessor | None
) -> Scores:
    if processor is None:
        return logits
    result = processor(logits, previous_token, position)
    if (shape := getattr(result, "shape", None)) != logits.shape:
        found = type(result).__name__ if shape is None else f"the shape {shape}"
        raise UserError(f"A logits processor has to return an array like its logits, {logits.shape}, not {found}.")
    return result.astype(logits.dtype)


def cutoff(scores: Scores, wanted: Array | int, worth: Scores | int = 1) -> Float[Array, ""]:
    """The lowest of the fewest highest scores whose `worth` adds up to `wanted`, or else the lowest that is finite.

    A bisection, since a sort is slow and needs the whole vocabulary on one device. Its bounds move on to the nearest
    score, so it takes few passes where the scores are far apart, as the highest are.
    """

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low / 2 + high / 2
        is_above = scores >= jnp.where(middle > low, middle, high)
        is_enough = jnp.where(is_above, worth, 0).sum() >= wanted
        above, below = jnp.where(is_above, scores, high).min(), jnp.where(is_above, low, scores).max()
        return jnp.where(is_enough, above, low), jnp.where(is_enough, high, below)

    high = scores.max()
    low = jnp.where(scores > -jnp.inf, scores, high).min()
    return jax.lax.while_loop(lambda bounds: bounds[0] < bounds[1], narrow, (low, high))[0]
