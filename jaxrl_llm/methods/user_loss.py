"""A user's own loss: checked before a model is loaded, and put in place of an offline method's."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_llm import losses, user_code
from jaxrl_llm.data.batch import Batch, Counts, Groups, Metrics, Scalar
from jaxrl_llm.errors import UserError
from jaxrl_llm.losses.objective import Surrogate
from jaxrl_llm.methods.method import Method, Reduction, with_reference
from jaxrl_llm.training.outputs import Outputs

LossFunction = Surrogate


def with_user_loss(method: Method, function: LossFunction, reduce: Reduction, has_reference: bool) -> Method:
    """Replaces the method's loss. The advantage is 1 for a chosen, good or demonstrated completion, and else -1."""
    check_loss(function, has_reference)

    def loss(outputs: Outputs, batch: Batch, counts: Counts) -> tuple[Scalar, Metrics]:
        values = {**batch.values, "advantages": 2 * batch.values["label"] - 1}
        inputs = dataclasses.replace(batch, values=values, group_ids=Groups(batch, counts).slots).loss_inputs(outputs)
        per_token, metrics = function(inputs.zero_masked())
        return reduce(per_token, batch, counts), batch.means({**metrics, "entropy": outputs.entropy}, counts)

    if has_reference and method.rows:
        method = dataclasses.replace(method, prepare=with_reference, needs=("reference",))
    return dataclasses.replace(method, loss=loss)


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
