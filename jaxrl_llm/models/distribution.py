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


def cutoff(scores: Scores, wanted: Array | int, weights: Scores | int = 1) -> Float[Array, ""]:
    """The threshold for top-k or top-p: the score at which `weights`, summed from the top down, reach `wanted`.

    If they never do, it is the lowest finite score. This is a bisection, since a sort is slow and needs the whole
    vocabulary on one device. Its bounds jump to the nearest score, so it takes few passes among the highest scores,
    which are far apart.
    """

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low / 2 + high / 2
        is_above = scores >= jnp.where(middle > low, middle, high)
        is_enough = jnp.where(is_above, weights, 0).sum() >= wanted
        above, below = jnp.where(is_above, scores, high).min(), jnp.where(is_above, low, scores).max()
        return jnp.where(is_enough, above, low), jnp.where(is_enough, high, below)

    high = scores.max()
    low = jnp.where(scores > -jnp.inf, scores, high).min()
    return jax.lax.while_loop(lambda bounds: bounds[0] < bounds[1], narrow, (low, high))[0]


def boundary(scores: Scores, count: Int[Array, ""]) -> Float[Array, ""]:
    """A threshold that only the `count` highest scores reach. It is midway between two scores, to survive rounding."""
    last = cutoff(scores, count)
    following = jnp.where(scores < last, scores, -jnp.inf).max()
    middle = last / 2 + following / 2
    return jnp.where(count > 0, jnp.where(middle > following, middle, last), jnp.inf)
