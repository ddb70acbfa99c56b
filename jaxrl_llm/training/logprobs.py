"""Scores examples in a forward pass, without gradients."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxrl_llm.data.batch import Batch, Example
from jaxrl_llm.models.model import Model
from jaxrl_llm.training import microbatches
from jaxrl_llm.training.outputs import Forward

Logprobs = list[Float[np.ndarray, " scored"]]


def logprobs(model: Model, examples: Sequence[Example], *, micro_tokens: int = 4096) -> Logprobs:
    """Scores examples under a model, such as a reference, without gradients.

    Args:
        model: A model from `load_model`, or that of a `TrainState`. A reward model or a critic gives its score before
            each token, in place of a logprob.
        examples: Examples from `to_examples` or `load_examples`. Each is scored at its own temperature.
        micro_tokens: The tokens in a micro-batch, for each data shard. Use the same as in `make_grad_fn`: the two
            passes then round alike, so that a log-ratio starts at 0.

    Returns:
        For each example, a float32 array with a value for each token of its loss mask.
    """
    bare = [dataclasses.replace(x, values={}, twin=None) for x in examples]  # so one program serves every method
    score = functools.partial(program(model.spec.mesh), model.for_jit())
    results = microbatches.run(score, bare, model.spec.mesh, micro_tokens, [model.spec.arch])
    found = {index: rows[place] for places, rows in results for index, place in places.items()}
    sequences = (found[index] for index in range(len(found)))
    return [np.concatenate([next(sequences) for _ in range(len(x.starts) + 1)]) for x in examples]


@functools.lru_cache(maxsize=4)
def program(mesh: Mesh) -> jax.stages.Wrapped:
    def score(model: Model, batch: Batch) -> Float[Array, "shard size"]:
        forward = Forward(model, batch)
        return forward.scores() if model.spec.arch.scorer else forward.logprobs().logprobs

    return microbatches.jit(score, mesh)
