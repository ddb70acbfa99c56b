"""A user's own loss: checked before a model is loaded, and put in place of an offline method's."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_llm import losses, user_code
from jaxrl_llm.algorithms.algorithm import Algorithm, Reduction, Shares, Totals, token_means
from jaxrl_llm.algorithms.offline import Groups, with_reference
from jaxrl_llm.algorithms.outputs import Outputs
from jaxrl_llm.data.packing import Batch
from jaxrl_llm.errors import UserError
from jaxrl_llm.losses.objective import Surrogate

LossFunction = Surrogate


def with_user_loss(algorithm: Algorithm, function: LossFunction, reduce: Reduction, has_reference: bool) -> Algorithm:
    """The advantage is 1 for a reply that is chosen, good or demonstrated, and else -1."""
    check_loss(function, has_reference)

    def loss(outputs: Outputs, batch: Batch, totals: Totals) -> tuple[Float[Array, ""], Shares]:
        values: dict[str, Any] = dict(batch.values)
        own = jax.lax.stop_gradient(outputs.logprobs)
        inputs = losses.LossInputs(
            logprobs=outputs.logprobs,
            old_logprobs=values.get("policy", own),
            sampler_logprobs=values.get("sampler", own),
            ref_logprobs=values.get("reference"),
            entropy=outputs.entropy,
            advantages=2 * values["label"] - 1,
            mask=jnp.asarray(batch.mask),
            sequence_ids=jnp.asarray(batch.sequence_ids),
            group_ids=Groups(batch, totals).slots,
        )
        per_token, metrics = function(inputs.zero_masked())
        return reduce(per_token, batch, totals), token_means({**metrics, "entropy": outputs.entropy}, batch, totals)

    if has_reference:
        algorithm = dataclasses.replace(algorithm, prepare=with_reference, needs=("reference",))
    return dataclasses.replace(algorithm, loss=loss)


def check_loss(function: LossFunction, has_reference: bool) -> None:
    """Traces a user's loss once, so that its mistakes show before a model is loaded."""
    user_code.check_takes_one_argument(function, "The loss (or set loss.type)", "a LossInputs")
    tokens = 8
    real, whole, flag = (jax.ShapeDtypeStruct((tokens,), dtype) for dtype in (jnp.float32, jnp.int32, bool))
    fields: dict[str, Any] = {field.name: real for field in dataclasses.fields(losses.LossInputs)}
    fields |= {"mask": flag, "sequence_ids": whole, "group_ids": whole, "ref_logprobs": real if has_reference else None}
    blame = f"The loss {user_code.name_of(function)}"
    try:
        result = jax.eval_shape(function, losses.LossInputs(**fields))
    except Exception as error:
        hint = "" if has_reference else " (ref_logprobs is None unless loss.keep_reference is set or loss.beta > 0.)"
        raise UserError(f"{blame} failed under jax.jit: {type(error).__name__}: {error}{hint}") from error
    match result:
        case (jax.ShapeDtypeStruct() as values, dict() as metrics) if values.shape == (tokens,) and all(
            getattr(metric, "shape", None) in ((), (tokens,)) for metric in metrics.values()
        ):
            return
    raise UserError(
        f"{blame} should return (values, metrics): an unreduced value for each token, and a dict of per-token "
        f"arrays or scalars. For {tokens} tokens it returned shapes {jax.tree.map(lambda x: x.shape, result)}."
    )
