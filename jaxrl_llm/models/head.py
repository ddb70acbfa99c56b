"""The LM head, a chunk of tokens at a time, so that no tokens x vocabulary array exists forward or backward."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_llm.models.distribution import LogitsProcessor, boundary, processed
from jaxrl_llm.models.ops import MASKED_SCORE, contract, pad_to_multiple, project
from jaxrl_llm.parallel.mesh import constrain, platform

PerToken = Float[Array, "shard token"]
Weight = Float[Array, "vocab hidden"]
Logits = Float[Array, "shard token vocab"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    """The targets, and how each was drawn."""

    tokens: Int[Array, "shard token"]
    temperature: float = dataclasses.field(default=1.0, metadata={"static": True})
    kept: Int[Array, "shard token"] | None = (
        None  # then each is scored among itself and the likeliest `kept - 1` others
    )
    processor: LogitsProcessor | None = dataclasses.field(default=None, metadata={"static": True})
    context: tuple[Int[Array, "shard token"], ...] = ()  # the processor's other arguments
    cap: float = dataclasses.field(default=0.0, metadata={"static": True})  # the model's, on its logits
    others: Int[Array, "shard token top"] | None = None  # whose logprobs are wanted too, even if they were not kept


def split_hidden(hidden: Float[Array, "shard token hidden"]) -> Float[Array, "shard token hidden"]:
    """Context devices split the hidden size in place of the tokens, so that each can pick out any token."""
    return constrain(hidden, "batch", None, "tokens")


def logits(hidden: Float[Array, "shard token hidden"], weight: Weight) -> Logits:
    return constrain(project(hidden, weight, jnp.float32), "batch", None, "logits")


def capped(values: Array, cap: float) -> Array:
    """Squashed into (-cap, cap), unless that is 0."""
    return cap * jnp.tanh(values / cap) if cap else values


def logprobs_and_entropy(
    hidden: Float[Array, "shard token hidden"], weight: Weight, draws: Draws, count: Int[Array, ""], chunk_size: int = 0
) -> tuple[Array, ...]:
    """Each target's logprob and its distribution's entropy, in float32, and then the logprobs of any `others`.

    Only the first `count` tokens of each shard are wanted: chunks past them are not computed, and give 0.
    """
    tokens = hidden.shape[1]
    size = min(chunk_size or _chunk_size(weight), tokens)
    hidden, draws = jax.tree.map(lambda x: _pad(x, size), (hidden, draws))
    return tuple(x[:, :tokens] for x in _chunked(hidden, weight, draws, -(-count // size), size) if x is not None)


def compare_logits(
    compare: Callable[[Logits, Logits], PerToken],
    own: tuple[Float[Array, "shard token hidden"], Weight],
    other: tuple[Float[Array, "shard token other_hidden"], Weight],
    count: Int[Array, ""],
) -> PerToken:
    """`compare` of two models' logits, each given by its hidden states and head. Only `own` gets a gradient."""
    (hidden, weight), (other_hidden, other_weight), tokens = own, jax.lax.stop_gradient(other), own[0].shape[1]
    size = min(_chunk_size(weight), tokens)
    other = _pad(other_hidden, size), _gathered(other_weight, other_hidden)
    return _compared(_pad(hidden, size), weight, other, -(-count // size), compare, size)[:, :tokens]


def _chunk_size(weight: Weight) -> int:
    """Every chunk reads and writes the weight's whole gradient, which a faster device needs more tokens to hide."""
    return 1024 if platform() != "cpu" else 256 if len(weight) <= 2**16 else 128


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _chunked(hidden: Array, weight: Weight, draws: Draws, chunks: Array, size: int) -> tuple:
    return _forward(hidden, weight, draws, chunks, size)[0]


def _forward(hidden: Array, weight: Weight, draws: Draws, chunks: Array, size: int) -> tuple[tuple, tuple]:
    whole = _gathered(weight, hidden)

    def chunk(n: Array, outputs: tuple) -> tuple:
        own, lowest = _take(draws, n, size), None
        scores, is_target = (
            _scores(logits(_take_hidden(hidden, n, size), whole), own),
            _is_target(own.tokens, len(whole)),
        )
        if own.kept is not None:
            lowest = jax.vmap(jax.vmap(boundary))(jnp.where(is_target, -jnp.inf, scores), own.kept - 1)
        others, scores = _picked(scores, own.others), _truncated(scores, is_target, lowest)
        peak = scores.max(-1)
        shifted = scores - peak[..., None]
        weights = jnp.exp(shifted)
        total = weights.sum(-1)
        logprob = jnp.where(is_target, shifted, 0.0).sum(-1) - jnp.log(total)
        entropy = jnp.log(total) - (weights * shifted).sum(-1) / total
        log_total = peak + jnp.log(total)
        new = logprob, jax.tree.map(lambda x: x - log_total[..., None], others), entropy, log_total, lowest
        return jax.tree.map(lambda output, value: _put(output, n, value), outputs, new)

    zeros = constrain(jnp.zeros(hidden.shape[:2], jnp.float32), "batch")
    others = jax.tree.map(lambda x: constrain(jnp.zeros(x.shape, jnp.float32), "batch"), draws.others)
    start = zeros, others, zeros, zeros, None if draws.kept is None else zeros
    logprobs, others, *rest = jax.lax.fori_loop(0, chunks, chunk, start)
    return (logprobs, rest[0], others), (hidden, weight, draws, chunks, *rest)


def _backward(size: int, saved: tuple, cotangents: tuple) -> tuple[Array, Weight, None, None]:
    hidden, weight, draws, chunks, entropy, log_total, lowest = saved

    def d_logits(n: Array, values: Logits) -> Logits:
        d_logprob, d_entropy, h, log_z = (_take(a, n, size)[..., None] for a in (*cotangents[:2], entropy, log_total))
        own = _take(draws, n, size)
        (scores, to_logits), is_target = jax.vjp(lambda x: _scores(x, own), values), _is_target(own.tokens, len(weight))
        log_p = _truncated(scores, is_target, _take(lowest, n, size)) - log_z
        # d logprob / d scores = onehot - p, and d entropy / d scores = -p (log p + entropy).
        d_scores = jnp.where(is_target, d_logprob, 0.0)
        if (d_others := _take(cotangents[2], n, size)) is not None:
            d_scores += jax.vjp(lambda x: _picked(x, own.others), scores)[1](d_others)[0]
            d_logprob += d_others.sum(-1, keepdims=True)
        return to_logits(d_scores - jnp.exp(log_p) * (d_logprob + d_entropy * (log_p + h)))[0]

    return *_pull_back(d_logits, hidden, weight, chunks, size), None, None


def _scores(values: Logits, draws: Draws) -> Logits:
    """They are all finite, so that a probability of 0 times its logarithm is 0."""
    values = capped(values, draws.cap)
    if not draws.processor:
        return values / draws.temperature
    new = jax.vmap(jax.vmap(functools.partial(processed, processor=draws.processor)))(values, *draws.context)
    # A processor that goes by the logits may rule out, under other weights or rounding, a token that was drawn.
    new = jnp.where(_is_target(draws.tokens, values.shape[-1]) & (new <= MASKED_SCORE), values, new)
    return constrain(jnp.maximum(new / draws.temperature, MASKED_SCORE), "batch", None, "logits")


def _picked(scores: Logits, ids: Array | None) -> Array | None:
    return None if ids is None else jnp.take_along_axis(scores, ids, -1, mode="promise_in_bounds")


def _truncated(scores: Logits, is_target: Array, lowest: PerToken | None) -> Logits:
    return scores if lowest is None else jnp.where(is_target | (scores >= lowest[..., None]), scores, MASKED_SCORE)


_chunked.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _compared(hidden: Array, weight: Weight, other: tuple, chunks: Array, compare: Callable, size: int) -> PerToken:
    whole = _gathered(weight, hidden)

    def chunk(n: Array, result: PerToken) -> PerToken:
        theirs = logits(_take_hidden(other[0], n, size), other[1])
        return _put(result, n, compare(logits(_take_hidden(hidden, n, size), whole), theirs))

    return jax.lax.fori_loop(0, chunks, chunk, constrain(jnp.zeros(hidden.shape[:2], jnp.float32), "batch"))


def _compared_backward(
    compare: Callable, size: int, saved: tuple, cotangent: PerToken
) -> tuple[Array, Weight, None, None]:
    hidden, weight, other, chunks = saved

    def d_logits(n: Array, values: Logits) -> Logits:
        theirs = logits(_take_hidden(other[0], n, size), other[1])
        return jax.vjp(lambda values: compare(values, theirs), values)[1](_take(cotangent, n, size))[0]

    return *_pull_back(d_logits, hidden, weight, chunks, size), None, None


_compared.defvjp(lambda *arguments: (_compared(*arguments), arguments[:4]), _compared_backward)


def _pull_back(
    d_logits: Callable[[Array, Logits], Logits], hidden: Array, weight: Weight, chunks: Array, size: int
) -> tuple[Array, Weight]:
    """The gradients of `hidden` and `weight`, from `d_logits(a chunk's number, its logits)`."""
    whole = _gathered(weight, hidden)

    def chunk(n: Array, grads: tuple[Array, Array]) -> tuple[Array, Array]:
        d_hidden, d_weight = grads
        x = _take_hidden(hidden, n, size)
        d_y = d_logits(n, logits(x, whole)).astype(x.dtype)
        return (
            _put(d_hidden, n, split_hidden(contract("stv,vd->std", d_y, whole))),
            constrain(d_weight + contract("stv,std->svd", d_y, x, jnp.float32), "batch", "logits"),
        )

    # Each shard sums its own gradient of the weight, so that shards communicate once, after the loop.
    per_shard = constrain(jnp.zeros((len(hidden), *weight.shape), jnp.float32), "batch", "logits")
    d_hidden, d_weight = jax.lax.fori_loop(0, chunks, chunk, (split_hidden(jnp.zeros_like(hidden)), per_shard))
    return d_hidden, d_weight.sum(0).astype(weight.dtype)


def _gathered(weight: Weight, hidden: Array) -> Weight:
    """Once, not for each chunk. In two steps, or XLA would pass through the whole weight."""
    return constrain(constrain(weight.astype(hidden.dtype), "logits", "within_replica"), "logits")


def _pad(x: Array, size: int) -> Array:
    return pad_to_multiple(x, size, axis=1)


def _is_target(targets: Array, vocab_size: int) -> Array:
    """A comparison, where a gather would need the whole vocabulary on one device."""
    return targets[..., None] == jnp.arange(vocab_size)


def _take(arrays: Any, n: Array, size: int) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, n * size, size, axis=1), arrays)


def _take_hidden(hidden: Array, n: Array, size: int) -> Array:
    """Sliced and then gathered, where XLA would gather the whole row for each chunk."""
    return constrain(split_hidden(_take(hidden, n, size)), "batch")


def _put(x: Array, n: Array, chunk: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(x, chunk, n * chunk.shape[1], axis=1)
