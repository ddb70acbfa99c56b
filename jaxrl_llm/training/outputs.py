"""What a model gives for each scored token of a Batch."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_llm.data.batch import Batch
from jaxrl_llm.models.decoder import Decoded, Decoder
from jaxrl_llm.models.head import Draws, logprobs_and_entropy, split_hidden
from jaxrl_llm.models.lookup import take_rows
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.modules import Hidden


class Outputs(NamedTuple):
    """What a loss gets from a language model. Each array has a value for each of `batch.targets`, and a gradient.

    Attributes:
        logprobs: The log-probability of each target.
        entropy: The entropy of the distribution that predicts each target, after any logits processor, top-k, top-p and
            min-p.
        top_logprobs: The log-probabilities of the tokens in the examples' value `top_ids`, if they have it. `Rollouts`
            records those with `top_logprobs`.
    """

    logprobs: Float[Array, "*shard size"]
    entropy: Float[Array, "*shard size"]
    top_logprobs: Float[Array, "*shard size top"] | None = None


class Forward:
    """A model's forward pass over a `Batch`. The model is traced at most once, however much is asked of it.

    An `outputs` function gets this, and can read more from it than logprobs. Its arrays have a first axis for the data
    shards, which the loss doesn't see.
    """

    def __init__(self, model: Model, batch: Batch) -> None:
        self._model, self._batch = model, batch

    @functools.cached_property
    def decoder(self) -> Decoder:
        """The Flax module, with its weights. Its `head()` is the LM head's matrix, of shape `[vocab, hidden]`.

        Gemma 4 also caps each logit x at `c tanh(x / c)`, where c is the module's `arch.logit_cap`.
        """
        return self._model.bind()

    @functools.cached_property
    def decoded(self) -> Decoded:
        """Every distinct token goes through the layers once."""
        batch, experts = self._batch, self._batch.experts if self._model.spec.router_replay else None
        inputs = batch.tokens, batch.positions, batch.span_end, batch.uses, experts
        return self.decoder(*jax.tree.map(jnp.asarray, inputs))

    @functools.cached_property
    def hidden(self) -> Hidden:
        """The final hidden states that predict `batch.targets`."""
        take = jax.vmap(functools.partial(take_rows, dtype=self.decoded.hidden.dtype))
        return split_hidden(take(split_hidden(self.decoded.hidden), jnp.asarray(self._batch.sources)))

    @property
    def scored_count(self) -> Int[Array, ""]:
        """The number of targets in the fullest row. The LM head stops there."""
        return jnp.sum(self._batch.mask, -1).max()

    def outputs(self, **others: "Forward") -> Outputs | Float[Array, "shard size"]:
        """What a loss gets by default. It asks nothing of the other models, so they are not run."""
        return self.scores() if self._model.spec.arch.scorer else self.logprobs()

    def logprobs(self) -> Outputs:
        """A language model's logprobs and entropy, computed a chunk of tokens at a time."""
        batch, kept = self._batch, self._batch.kept
        context = self._processor_context() if batch.logits_processor else ()
        kept = None if kept is None else jnp.asarray(kept)
        cap = self.decoder.arch.logit_cap
        draws = Draws(jnp.asarray(batch.targets), batch.temperature, kept, batch.logits_processor, context, cap)
        if "top_ids" in batch.values:
            draws = dataclasses.replace(draws, others=jnp.asarray(batch.values["top_ids"], jnp.int32))
        return Outputs(*logprobs_and_entropy(self.hidden, self.decoder.head(), draws, self.scored_count))

    def scores(self) -> Float[Array, "shard size"]:
        """A reward model's logit, or a critic's value, at the token before each scored one."""
        return self.decoder.reward(self.hidden)

    def _processor_context(self) -> tuple[Int[Array, "shard size"], ...]:
        """Each target's previous token, and its position in its turn. A turn is a run of scored tokens."""
        batch, index = self._batch, jnp.arange(self.hidden.shape[1])
        previous, at = (jnp.take_along_axis(x, batch.sources, axis=1) for x in (batch.tokens, batch.positions))
        is_same_turn = (jnp.diff(at, prepend=0) == 1) & (jnp.diff(batch.sequence_ids, prepend=-1) == 0)
        return previous, index - jax.lax.cummax(jnp.where(is_same_turn, 0, index), axis=1)
