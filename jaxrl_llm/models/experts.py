"""A mixture of experts that drops no token: rows are sorted by expert, and multiplied in groups of any size.

The devices of `mesh.expert` each hold some of the experts. They share their tokens, each works on those that chose its
own, and the results are summed back to where they came from.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Float, Int

from jaxrl_llm.models.architecture import Experts, SigmoidRouter
from jaxrl_llm.models.kernels.grouped import Groups, Stack
from jaxrl_llm.models.lookup import take_rows
from jaxrl_llm.models.ops import contract, pad_to_multiple
from jaxrl_llm.parallel.mesh import MESH_AXES, spec

Chosen = Int[Array, "shard token active"] | None
Glu = Callable[[Array, Array], Array]  # combines the outputs of the gate and up matrices


class Weights(NamedTuple):
    gate: Stack
    up: Stack
    down: Stack
    biases: tuple[Float[Array, "expert wide"], ...] = ()  # of the gate and up matrices


class Routing(NamedTuple):
    probabilities: Float[Array, "shard token expert"]
    chosen: Int[Array, "shard token active"]
    weights: Float[Array, "shard token active"]
    preferred: Chosen  # the router's own choices, if `chosen` was replayed


class Load(NamedTuple):
    """How much each expert was used. These are sums over tokens, so those of micro-batches add up."""

    counts: Float[ArrayLike, "*layer expert"]
    probabilities: Float[ArrayLike, "*layer expert"]
    overruled: Float[ArrayLike, "*layer"] | None = None  # replayed choices that the router wouldn't have made


def route(
    logits: Float[Array, "shard token expert"],
    experts: Experts,
    sigmoid: SigmoidRouter | None = None,
    bias: Float[ArrayLike, " expert"] = 0.0,
    replayed: Chosen = None,
) -> Routing:
    """Chooses and weights each token's experts.

    `replayed` choices replace the router's own (arXiv:2510.11370). The router still weights them, and so still learns.
    """
    scores = jax.nn.sigmoid(logits) if sigmoid else jax.nn.softmax(logits)
    ranked = jax.lax.stop_gradient(_in_best_groups(scores + bias, sigmoid) if sigmoid else scores)
    own = jax.lax.top_k(ranked, experts.active)[1]
    chosen, preferred = (own, None) if replayed is None else (replayed.astype(own.dtype), own)
    weights = of_chosen(scores[..., None, :], chosen)
    weights = (_shares(weights) if experts.normalize else weights) * (sigmoid.scale if sigmoid else 1)
    return Routing(_shares(scores) if sigmoid else scores, chosen, weights, preferred)


def of_chosen(values: Float[Array, "*token expert"], chosen: Array) -> Float[Array, "shard token active"]:
    """The values of the chosen experts. It avoids a gather, whose gradient a GPU would sum in a varying order."""
    return jnp.where(chosen[..., None] == jnp.arange(values.shape[-1]), values, 0).sum(-1)


def _in_best_groups(scores: Float[Array, "*token expert"], router: SigmoidRouter) -> Float[Array, "*token expert"]:
    """A group's score is that of its best two experts together."""
    if router.kept_groups == router.groups:
        return scores
    by_group = scores.reshape(*scores.shape[:-1], router.groups, -1)
    best = jax.lax.top_k(jax.lax.top_k(by_group, 2)[0].sum(-1), router.kept_groups)[1]
    is_kept = jax.nn.one_hot(best, router.groups, dtype=bool).any(-2)
    return jnp.where(is_kept[..., None], by_group, -jnp.inf).reshape(scores.shape)


def _shares(x: Array) -> Array:
    return x / jnp.maximum(x.sum(-1, keepdims=True), 1e-18)  # the gradient squares this floor, which still fits float32


def weighted_biases(routing: Routing, biases: Float[Array, "expert hidden"]) -> Float[Array, "shard token hidden"]:
    """What the biases of the experts' down matrices add."""
    by_expert = (jax.nn.one_hot(routing.chosen, len(biases)) * routing.weights[..., None]).sum(-2)
    return contract("ste,ed->std", by_expert.astype(biases.dtype), biases)


def count_load(routing: Routing, uses: Int[Array, "shard token"]) -> Load:
    picks = jax.nn.one_hot(routing.chosen, routing.probabilities.shape[-1]).sum(-2)
    counts, probabilities = (contract("st,ste->e", uses.astype(jnp.float32), x) for x in (picks, routing.probabilities))
    if routing.preferred is None:
        return Load(counts, probabilities)
    is_overruled = (routing.chosen[..., None] != routing.preferred[..., None, :]).all(-1)
    return Load(counts, probabilities, (is_overruled * uses[..., None]).sum(dtype=jnp.float32))


def balance_weights(counts: Float[ArrayLike, "layer expert"], active: int) -> Float[np.ndarray, "layer expert"]:
    """Coefficients of a Load's probabilities, in the balance loss of Switch Transformers (arXiv:2101.03961).

    That loss is the mean over layers of `E sum(f p)`, where E is the number of experts, f is the share of tokens that
    chose an expert, and p is its mean probability. Given a whole update's counts it is linear, so each micro-batch can
    add its own part.
    """
    counts = np.asarray(counts, np.float64)
    (layers, experts), tokens = counts.shape, counts.sum(-1, keepdims=True) / active
    return (experts * counts / tokens**2 / layers).astype(np.float32)


def load_metrics(load: Load, active: int) -> dict[str, float]:
    counts = np.asarray(load.counts)
    relative = counts / counts.mean(-1, keepdims=True)
    return {
        "experts/balance_loss": float((balance_weights(counts, active) * load.probabilities).sum()),
        "experts/load/max": float(relative.max()),
        "experts/load/min": float(relative.min()),
        "experts/idle": float((counts == 0).mean()),
    } | ({} if load.overruled is None else {"experts/overruled": float(np.sum(load.overruled) / counts.sum())})


def apply(
    kernel: str, glu: Glu, x: Float[Array, "shard token hidden"], routing: Routing, stacks: Weights
) -> Float[Array, "shard token hidden"]:
    mesh, inputs = jax.sharding.get_abstract_mesh(), (x, routing.chosen, routing.weights)
    devices = 1 if mesh.empty else mesh.shape["expert"]
    through = functools.partial(_apply_local, kernel, devices, glu)
    if mesh.empty:
        return through(*inputs, stacks)
    rows, layout = spec("batch", "tokens"), layout_of(stacks, None)
    local = jax.shard_map(
        functools.partial(_on_a_device, through), in_specs=(rows, rows, rows, layout), out_specs=rows, check_vma=False
    )
    # Without this, JAX 0.12 tries to add the gradient of uncast weights in place through the shard_map, and fails.
    stacks = jax.lax.with_sharding_constraint(stacks, layout)
    padded, chosen, weights = (pad_to_multiple(y, mesh.shape["context"], axis=1) for y in inputs)
    return local(padded, chosen, weights, stacks)[:, : x.shape[1]]


def layout_of(stacks: Weights, embed_axis: str | None) -> Any:
    wide, narrow = spec("experts", "mlp", embed_axis), spec("experts", embed_axis, "mlp")
    return Weights(wide, wide, narrow, (spec("experts", "mlp"),) * len(stacks.biases))  # type: ignore[arg-type]


def _on_a_device(through: Callable[..., Array], x: Array, chosen: Array, weights: Array, stacks: Weights) -> Array:
    axis = MESH_AXES["experts"]
    x, chosen, weights = jax.lax.all_gather((x, chosen, weights), axis, tiled=True)
    own = through(x, chosen - jax.lax.axis_index(axis) * len(stacks.gate), weights, stacks)
    return jax.lax.psum(jax.lax.psum_scatter(own, axis, tiled=True), MESH_AXES["mlp"])


def _apply_local(
    kernel: str, devices: int, glu: Glu, x: Array, chosen: Array, weights: Array, stacks: Weights
) -> Array:
    """Applies the experts that this device holds. A choice of any other expert adds nothing."""
    groups = Groups.of(chosen.ravel(), len(stacks.gate))
    multiply = functools.partial(groups.multiply, kernel, devices=devices)
    rows = groups.sort(x.reshape(-1, x.shape[-1]).repeat(chosen.shape[-1], axis=0))
    wide = [checkpoint_name(multiply(rows, stack), "experts") for stack in (stacks.gate, stacks.up)]
    for n, biases in enumerate(stacks.biases):
        is_used = jnp.arange(len(rows)) < groups.sizes.sum()  # the other slots' gradients may be anything
        own = take_rows(biases.astype(jnp.float32), jnp.where(is_used, groups.sort(chosen.ravel()), 0), x.dtype)
        wide[n] += jnp.where(is_used[:, None], own, 0)
    # Weighted before the last product, whose result the backward pass then neither keeps nor computes again.
    hidden = (glu(*wide) * groups.sort(weights.reshape(-1, 1))).astype(x.dtype)
    return groups.unsort(multiply(hidden, stacks.down)).reshape(*weights.shape, -1).sum(-2)
