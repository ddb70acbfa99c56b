"""The built-in optimizers, and wrappers that adapt an optax transformation to stacked layers."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.hf.names import is_norm, stacked_axes

_ADAMS_RMS = 0.2  # the root mean square of a typical update of Adam


def make_schedule(kind: str, peak: float, updates: int, warmup: int = 0) -> optax.Schedule:
    warmup = 0 if kind == "constant" else warmup
    rest = max(updates - warmup, 1)
    after_warmup = {
        "cosine": optax.cosine_decay_schedule(peak, rest),
        "linear": optax.linear_schedule(peak, 0.0, rest),
    }.get(kind, optax.constant_schedule(peak))
    # The first update is not wasted at a rate of 0.
    return optax.join_schedules([lambda count: peak * (count + 1) / max(warmup, 1), after_warmup], [warmup])


def make_optimizer(
    name: str,
    schedule: optax.Schedule,
    *,
    weight_decay: float = 0.0,
    clip_norm: float = 0.0,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> optax.GradientTransformation:
    """Checkpoints hold the names of its parts. Parts without a state leave no trace, so a fork may change those."""
    parts: dict[str, Any] = {"clip": _clip(clip_norm) if clip_norm else optax.identity()}
    if name == "muon":
        parts["muon"] = muon(1.0, adam_b1=b1, adam_b2=b2, eps=eps)
        parts["sign"] = optax.scale(-1.0)  # Muon has negated the update, which the schedule does again
    elif name == "adamw":
        parts["adam"] = optax.scale_by_adam(b1, b2, eps)
    parts["decay"] = optax.add_decayed_weights(weight_decay, _is_decayed)
    return optax.named_chain(*parts.items(), ("schedule", optax.scale_by_learning_rate(schedule)))


def muon(learning_rate: optax.ScalarOrSchedule, **options: Any) -> optax.GradientTransformation:
    """Muon for each layer's and each expert's matrices, and Adam for embeddings, heads, norms and biases.

    Updates are scaled to the size of Adam's (arXiv:2502.16982), so that a learning rate for Adam suits it too.

    Args:
        learning_rate: A number or an optax schedule.
        **options: Passed to `optax.contrib.muon`, such as `beta` and `weight_decay`.

    Returns:
        An optax transformation.
    """

    def matrices(params: Mapping[str, Any]) -> dict[str, contrib.MuonDimensionNumbers | None]:
        axes = contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
        ranks = {name: getattr(x, "ndim", 0) for name, x in params.items()}  # optax also asks with some masked out
        return {name: axes if 0 < stacked_axes(name) == rank - 2 else None for name, rank in ranks.items()}

    return contrib.muon(
        learning_rate, muon_weight_dimension_numbers=matrices, **{"consistent_rms": _ADAMS_RMS} | options
    )


def per_layer(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Makes an optimizer see each layer's weights separately, and not one stacked array for all the layers.

    This matters only to an optimizer that looks at a weight's shape or norm, such as LAMB, Adafactor, or a mask by
    `ndim`. It takes longer to compile.

    Args:
        optimizer: An optax transformation. It gets a dict by name, with a list of the layers' weights in place of each
            stacked array.

    Returns:
        An optax transformation.
    """

    def unstacked(tree: Any) -> Any:
        return tree and {name: list(x) if stacked_axes(name) else x for name, x in tree.items()}

    def update(grads: Any, state: optax.OptState, params: Any = None, **extra: Any) -> tuple[Any, optax.OptState]:
        changes: Any
        changes, state = with_keywords(optimizer).update(unstacked(grads), state, unstacked(params), **extra)
        return {name: jnp.stack(x) if stacked_axes(name) else x for name, x in changes.items()}, state

    return optax.GradientTransformationExtraArgs(lambda params: optimizer.init(unstacked(params)), update)


def with_keywords(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """Makes `update` accept extra keywords. MultiSteps already passes them on, though its class doesn't say so."""
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


def checked_optimizer(given: Any) -> optax.GradientTransformation:
    if not (hasattr(given, "init") and hasattr(given, "update")):
        raise UserError(f"The optimizer should be an optax transformation, as optax.adamw(1e-6), not {given!r}.")
    return given


def suited_to_stacks(
    optimizer: optax.GradientTransformation, params: Mapping[str, Any]
) -> optax.GradientTransformation:
    """Wraps optax's own Muon in `per_layer`.

    Muon takes every array of two axes for a matrix. Here those are the stacked norms, and none of the projections.
    """
    states = jax.tree.leaves(jax.eval_shape(optimizer.init, params), lambda x: isinstance(x, contrib.MuonState))
    moments = [leaf for x in states if isinstance(x, contrib.MuonState) for leaf in jax.tree.leaves_with_path(x.mu)]
    are_matrices = [leaf.ndim > 2 or len(path) > 1 for path, leaf in moments]
    has_muon = any(isinstance(state, contrib.MuonState) for state in states)
    return per_layer(optimizer) if has_muon and not any(are_matrices) else optimizer


def _clip(limit: float) -> optax.GradientTransformation:
    """Clips by the global norm. optax's version divides, and XLA then copies each gradient. A product is fused."""
    return optax.stateless(lambda grads, _: optax.tree.scale(jnp.minimum(1.0, limit / optax.tree.norm(grads)), grads))


def _is_decayed(params: Any) -> dict[str, bool]:
    return {name: name.endswith((".weight", ".lora_A", ".lora_B")) and not is_norm(name) for name in params}
