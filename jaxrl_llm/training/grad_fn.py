"""The gradient of a loss over a step's examples, summed over micro-batches."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float

from jaxrl_llm.data.batch import Batch, Counts, Example, Metrics, Scalar
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.experts import Load, balance_weights, load_metrics
from jaxrl_llm.models.model import Model, ModelSpec, Params
from jaxrl_llm.parallel.arrays import delete
from jaxrl_llm.parallel.devices import release_host_memory
from jaxrl_llm.parallel.mesh import sharding
from jaxrl_llm.training import microbatches
from jaxrl_llm.training.outputs import Forward

LossFn = Callable[[Any, Batch, Counts], tuple[Scalar, Metrics]]
OutputsFn = Callable[..., Any]  # takes the model's Forward, and those of other models by keyword
_Measured = tuple[Metrics, Load | None]  # a micro-batch's metrics, and its experts' load
_norm = jax.jit(lambda grads: optax.tree.norm(optax.tree.cast(grads, jnp.float32)))


class Fixed(NamedTuple):
    """The inputs that are the same in all the micro-batches of an update, and have no gradient."""

    base: Params  # the weights that LoRA leaves frozen
    others: Mapping[str, Model]
    counts: Counts
    balance: Float[ArrayLike, "layer expert"] | None = None  # the balance loss for a unit of router probability


class Programs(NamedTuple):
    """The jitted functions for one model. Each compiles once for each length of row."""

    zeros: jax.stages.Wrapped
    load: jax.stages.Wrapped
    measure: jax.stages.Wrapped
    accumulate: jax.stages.Wrapped


def make_grad_fn(
    loss_fn: LossFn,
    *,
    micro_tokens: int = 4096,
    outputs: OutputsFn | None = None,
    accumulate_dtype: str = "float32",
    balance_weight: float = 0.0,
) -> "GradFn":
    """Turns a loss on one micro-batch into the gradient over all of a step's examples.

    Args:
        loss_fn: A pure function `loss_fn(outputs, batch, counts)`, which `jax.jit` traces. It returns the micro-batch's
            share of the loss, and a dict with its share of each metric. `outputs` has `logprobs` and `entropy`, with a
            value for each of `batch.targets`. For a reward model or a critic, `outputs` is the array of its scores.
            Divide by `counts`, as `batch.reduce` and `batch.means` do, so that the result doesn't depend on how the
            step is split.
        micro_tokens: The tokens in a micro-batch, for each data shard. It changes memory and speed, but not the
            gradient. A longer sequence gets a larger micro-batch of its own.
        outputs: A function that makes the loss's `outputs`, for a loss that needs more than logprobs, such as whole
            distributions. It gets the model's `Forward`. Other models that are passed to `grad_fn` by keyword reach it
            as `Forward`s under the same keywords.
        accumulate_dtype: The type that gradients are summed in. `bfloat16` halves their memory, but rounds the sums.
        balance_weight: The weight of the load-balancing loss, for a mixture of experts.

    Returns:
        `grad_fn(model, examples)`, which returns the gradients of `model.trainable`, and a dict of metrics that
        includes `loss` and `grad_norm`. `grad_fn.evaluate(model, examples)` returns only the metrics, and makes no
        backward pass.
    """
    if micro_tokens < 1:
        raise UserError(f"micro_tokens should be at least 1, not {micro_tokens}.")
    return GradFn(loss_fn, micro_tokens, outputs or Forward.outputs, jnp.dtype(accumulate_dtype), balance_weight)


@dataclasses.dataclass
class GradFn:
    loss_fn: LossFn
    micro_tokens: int
    outputs: OutputsFn
    dtype: jnp.dtype
    balance_weight: float
    full_remat_above: float = math.inf  # a row of more tokens recomputes all activations, so that it fits
    _programs: dict[ModelSpec, Programs] = dataclasses.field(default_factory=dict)

    def __call__(self, model: Model, examples: Sequence[Example], **others: Model) -> tuple[Params, dict[str, float]]:
        model = model.for_jit()
        spec, params, programs = model.spec, model.trainable, self.programs(model.spec)
        if not examples:
            return programs.zeros(), {"loss": 0.0, "grad_norm": 0.0}
        fixed = fixed_of(model, examples, others)._replace(balance=self._balance(model, examples))
        release_host_memory()
        grads = programs.zeros()

        def accumulate(batch: Batch) -> _Measured:
            nonlocal grads
            own = spec.replace(remat="full") if np.shape(batch.tokens)[-1] > self.full_remat_above else spec
            grads, found = self.programs(own).accumulate(grads, params, fixed, batch)
            return found

        with_gradient, without = (examples, []) if fixed.balance is not None else _by_need_of_gradient(examples)
        try:
            results = self._run(lambda batch: programs.measure(params, fixed, batch)[1], without, spec, fixed)
            passes = 2 if spec.lora else 3  # for counting FLOPs: frozen weights halve the backward pass
            results += self._run(accumulate, with_gradient, spec, fixed, passes)
            return grads, _merged(results, spec) | {"grad_norm": float(_norm(grads))}
        except BaseException:
            delete(grads)
            raise

    def evaluate(self, model: Model, examples: Sequence[Example], **others: Model) -> dict[str, float]:
        if not examples:
            return {}
        model = model.for_jit()
        fixed, measure = fixed_of(model, examples, others), self.programs(model.spec).measure
        results = self._run(lambda batch: measure(model.trainable, fixed, batch)[1], examples, model.spec, fixed)
        return _merged(results, model.spec)

    def programs(self, spec: ModelSpec) -> Programs:
        if spec not in self._programs:
            self._programs[spec] = _make_programs(spec, self.loss_fn, self.outputs, self.dtype)
        return self._programs[spec]

    def _balance(self, model: Model, examples: Sequence[Example]) -> np.ndarray | None:
        """Counts the experts' load in a pass of its own, so that the balance loss is that of the whole update."""
        if not (self.balance_weight and (experts := model.spec.arch.experts)):
            return None
        loads = self._run(functools.partial(self.programs(model.spec).load, model), examples, model.spec)
        return self.balance_weight * balance_weights(sum(load.counts for load in loads), experts.active)

    def _run(
        self,
        function: Callable[[Batch], Any],
        examples: Sequence[Example],
        spec: ModelSpec,
        fixed: Fixed | None = None,
        passes: int = 1,
    ) -> list[Any]:
        costs = [spec.arch] * passes + [other.spec.arch for other in (fixed.others.values() if fixed else ())]
        return [result for _, result in microbatches.run(function, examples, spec.mesh, self.micro_tokens, costs)]


def _by_need_of_gradient(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """The examples that need a backward pass, and the rest. A group that has to be whole is not split between them."""
    groups = {x.group for x in examples if x.keeps_group and x.needs_gradient}
    with_gradient: list[Example] = []
    without: list[Example] = []
    for x in examples:
        (with_gradient if x.needs_gradient or (x.keeps_group and x.group in groups) else without).append(x)
    return with_gradient, without


def fixed_of(model: Model, examples: Sequence[Example], others: Mapping[str, Model]) -> Fixed:
    arch, tokens = model.spec.arch, np.concatenate([example.tokens for example in examples])
    # XLA would silently clamp such ids. A critic is exempt, since the policy's vocabulary may have more padding.
    if not arch.scorer and (odd := [x for x in (tokens.min(), tokens.max()) if not 0 <= x < arch.vocab_size]):
        raise UserError(f"An example has the token id {odd[0]}, and the model's vocab_size is {arch.vocab_size}.")
    base = {name: weight for name, weight in model.params.items() if name not in model.spec.trainable}
    return Fixed(base, {role: other.for_jit() for role, other in others.items()}, Counts.of(examples))


def _make_programs(spec: ModelSpec, loss_fn: LossFn, outputs: OutputsFn, dtype: jnp.dtype) -> Programs:
    def measure(params: Params, fixed: Fixed, batch: Batch) -> tuple[Scalar, _Measured]:
        forward = Forward(Model(spec, fixed.base | params), batch)
        found = outputs(forward, **{role: Forward(other, batch.twin or batch) for role, other in fixed.others.items()})
        returned = jax.vmap(loss_fn, (0, 0, None))(found, batch, fixed.counts)
        if not (isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[1], dict)):
            raise UserError("The loss has to return its value and a dict of metrics, which may be empty.")
        by_row, metrics = returned
        if unreduced := [name for name, x in (metrics | {"loss": by_row}).items() if jnp.ndim(x) != 1]:
            raise UserError(
                f"The loss has to return scalars, and {unreduced[0]} isn't one. See Batch.reduce and .means."
            )
        loss, load = by_row.sum(), forward.decoded.load
        if load and fixed.balance is not None:
            loss += jnp.sum(fixed.balance * load.probabilities)
        return loss, ({name: _merger(name, jnp)(x) for name, x in metrics.items()} | {"loss": loss}, load)

    def accumulate(grads: Params, params: Params, fixed: Fixed, batch: Batch) -> tuple[Params, _Measured]:
        if dtype == jnp.float32:
            at, weights = params, lambda at: at
        else:
            at, weights = grads, lambda at: jax.tree.map(_Narrowed, params, at)
        loss, backward, found = jax.vjp(lambda at: measure(weights(at), fixed, batch), at, has_aux=True)
        # Each layer's gradient is added where it belongs, so a second copy of the gradients never exists.
        sums = jax.tree.map(jax.new_ref, grads)
        backward.with_refs(sums)(jnp.ones_like(loss))  # type: ignore[attr-defined]
        return jax.tree.map(jax.freeze, sums), found

    def zeros() -> Params:
        return {name: jnp.zeros(leaf.shape, dtype) for name, leaf in spec.trainable.items()}

    layout, mesh = {name: leaf.sharding for name, leaf in spec.trainable.items()}, spec.mesh
    return Programs(
        jax.jit(zeros, out_shardings=layout),
        microbatches.jit(lambda model, batch: Forward(model, batch).decoded.load, mesh),
        microbatches.jit(measure, mesh),
        microbatches.jit(accumulate, mesh, donate_argnums=0, out_shardings=(layout, sharding(mesh))),
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Narrowed:
    """Reads as `weight`, but sends its gradient to `total`, which has a narrower type such as bfloat16.

    JAX gives a gradient the type of its input. Casting the weights would round them, and casting the gradient after the
    scan over layers would first store all of it in float32. The decoder's `weight[...]` reads this inside the scan.
    """

    weight: Array
    total: Array

    def __getitem__(self, index: Any) -> Array:
        return _first(self.weight, self.total)[index]


_first = jax.custom_jvp(lambda weight, total: weight)
_first.defjvps(None, lambda d_total, weight, *_: d_total.astype(weight.dtype))


def combine(parts: Sequence[Mapping[str, Any]], otherwise: str = "sum") -> dict[str, float]:
    """Merges metrics by name. One that ends in /min or /max gets that extreme, and the rest their sum or mean."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {
        name: float(_merger(name, np, otherwise)([float(part[name]) for part in parts if name in part]))
        for name in names
    }


def _merged(results: Sequence[_Measured], spec: ModelSpec) -> dict[str, float]:
    metrics, loads = zip(*results, strict=True)
    if not (experts := spec.arch.experts):
        return combine(metrics)
    return combine(metrics) | load_metrics(jax.tree.map(lambda *x: np.sum(x, axis=0), *loads), experts.active)


def _merger(name: str, library: Any, otherwise: str = "sum") -> Callable[..., Any]:
    return getattr(library, name[-3:] if name.endswith(("/min", "/max")) else otherwise)
