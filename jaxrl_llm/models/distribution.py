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
    return processor(logits, previous_token, position).astype(logits.dtype) if processor else logits


def checked_processor(processor: LogitsProcessor | None, vocab_size: int) -> LogitsProcessor | None:
    if processor is None:
        return None
    logits, index = jax.ShapeDtypeStruct((vocab_size,), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
    wanted = "The logits processor should be a pure JAX function of (logits, previous_token, position)"
    try:
        hash(processor)  # it is a static argument
        result = jax.eval_shape(processor, logits, index, index)
    except Exception as error:
        raise UserError(f"{wanted}. Tracing it raised {type(error).__name__}: {error}") from error
    if getattr(result, "shape", None) != logits.shape or not jnp.issubdtype(result.dtype, jnp.floating):
        raise UserError(f"{wanted} that returns {vocab_size} new logits, not {result}.")
    return processor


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


def boundary(scores: Scores, count: Int[Array, ""]) -> Float[Array, ""]:
    """What the `count` highest scores reach, and no others. Midway, so that it holds if they are rounded otherwise."""
    last = cutoff(scores, count)
    following = jnp.where(scores < last, scores, -jnp.inf).max()
    middle = last / 2 + following / 2
    return jnp.where(count > 0, jnp.where(middle > following, middle, last), jnp.inf)
