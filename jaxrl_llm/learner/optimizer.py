"""The training state, and the update that optax makes to it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int
from ml_collections import ConfigDict

from jaxrl_llm.config.keys import split_list
from jaxrl_llm.models.model import Model, Params
from jaxrl_llm.parallel.mesh import sharding

Trained = dict[str, Params]  # by the network's name


class TrainState(NamedTuple):
    """float32 throughout, so that updates below bfloat16's resolution add up. Its paths are the checkpoint format."""

    params: Trained
    optimizers: dict[str, Any]
    updates: Int[Array, ""]  # those that were applied: the schedule's clock


class UpdateInfo(NamedTuple):
    grad_norm: Float[Array, ""]  # before clipping
    learning_rate: Float[Array, ""]
    applied: Bool[Array, ""]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The learning rate is kept out of optax's state, so that a fork may change the schedule."""

    direction: optax.GradientTransformation  # treats each weight by itself
    schedule: optax.Schedule
    clip_norm: float = 0.0
    offload: bool = False  # the moments live in the hosts' memory
    accumulate_dtype: str = "float32"  # of the gradients that it is given
    network: str = "policy"  # the one that it trains

    def abstract_state(self, model: Model) -> TrainState:
        """Shapes and shardings. A moment is laid out like the weight it is named after."""

        def lay_out(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            layout = model.shardings.get(getattr(path[-1], "key", ""), sharding(model.mesh))
            if self.offload and path[0].name == "optimizers" and leaf.ndim:
                layout = layout.with_memory_kind("pinned_host")
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=layout)

        return jax.tree.map_with_path(lay_out, jax.eval_shape(self._init, {self.network: model.trainable}))

    def init(self, model: Model, weights: Params) -> TrainState:
        """Takes over the memory of `weights`."""
        layout = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state(model))
        return jax.jit(self._init, out_shardings=layout, donate_argnums=0)({self.network: weights})

    def assess(self, updates: Array, grads: Trained, loss: Float[Array, ""]) -> tuple[Array, UpdateInfo]:
        """The part of an update that needs the whole gradient."""
        norm = jnp.asarray(optax.tree.norm(optax.tree.cast(grads, jnp.float32)))
        finite = jnp.isfinite(norm) & jnp.isfinite(loss)
        return updates + finite, UpdateInfo(norm, jnp.asarray(self.schedule(updates), jnp.float32), finite)

    def advance(self, params: Trained, optimizers: Any, grads: Trained, info: UpdateInfo) -> tuple[Trained, Any]:
        """The rest, for any of the weights."""
        grads = optax.tree.cast(grads, jnp.float32)
        if self.clip_norm:
            grads = optax.tree.scale(jnp.minimum(1.0, self.clip_norm / info.grad_norm), grads)
        if self.offload:
            optimizers = jax.device_put(optimizers, jax.memory.Space.Device)
        moved, kept = {}, {}
        for name, weights in params.items():
            direction, kept[name] = self.direction.update(grads[name], optimizers[name], weights)
            moved[name] = jax.tree.map(lambda weight, change: weight - info.learning_rate * change, weights, direction)
        return moved, kept

    def _init(self, params: dict[str, Any]) -> TrainState:
        return TrainState(
            params, {name: self.direction.init(weights) for name, weights in params.items()}, jnp.int32(0)
        )


class Update:
    """One update, in the memory of the state that it is given, or none at all if the loss or gradient isn't finite.

    The host makes that choice: a program that may return the old state keeps copies of it. Offloaded moments get a
    program for each weight, since in one program XLA fetches many weights' moments at once.
    """

    def __init__(self, optimizer: Optimizer, layout: TrainState) -> None:
        names = tuple(layout.params[optimizer.network])
        self._network, self._offload = optimizer.network, optimizer.offload
        self._assess = jax.jit(optimizer.assess, donate_argnums=0, out_shardings=layout.updates)
        # Not host memory: a checkpoint that is still being written may be reading that in place.
        donated = (0,) if optimizer.offload else (0, 1)
        self._advance = {
            part: jax.jit(optimizer.advance, donate_argnums=donated, out_shardings=_only(part, layout[:2]))
            for part in ([(name,) for name in names] if optimizer.offload else [names])
        }

    def __call__(self, state: TrainState, grads: Trained, loss: Float[ArrayLike, ""]) -> tuple[TrainState, UpdateInfo]:
        updates, info = self._assess(state.updates, grads, loss)
        if not info.applied:
            return state._replace(updates=updates), info
        parts = []
        for names, advance in self._advance.items():
            weights, moments, part = _only(names, (state.params, state.optimizers, grads))
            parts.append(jax.block_until_ready(advance(weights, moments, part, info)))
            if self._offload:
                for moment in filter(jnp.ndim, jax.tree.leaves(moments)):
                    moment.delete()
        params, optimizers = _joined(parts)
        return TrainState(params, optimizers, updates), info

    def lower(self, state: TrainState, grads: Trained, loss: Float[ArrayLike, ""]) -> jax.stages.Lowered:
        """The largest of its programs."""
        names = max(self._advance, key=lambda names: sum(grads[self._network][name].size for name in names))
        info = self._assess.eval_shape(state.updates, grads, loss)[1]
        return self._advance[names].lower(*_only(names, (state.params, state.optimizers, grads)), info)


def _by_weight(part: Any) -> bool:
    return isinstance(part, dict) and all("." in key for key in part)


def _only(names: tuple[str, ...], tree: Any) -> Any:
    """What belongs to these weights, and what belongs to none, such as Adam's count."""
    return jax.tree.map(lambda x: {name: x[name] for name in names} if _by_weight(x) else x, tree, is_leaf=_by_weight)


def _joined(trees: list[Any]) -> Any:
    def join(*parts: Any) -> Any:
        return {name: x for part in parts for name, x in part.items()} if _by_weight(parts[0]) else parts[0]

    return jax.tree.map(join, *trees, is_leaf=_by_weight)


def make_optimizer(
    options: ConfigDict, steps: int, updates_per_step: int = 1, memory: ConfigDict | None = None
) -> Optimizer:
    """`options` and `memory` are the config's `optimizer` and `memory` sections."""
    parts: list[tuple[str, Any]] = []
    if options.name == "adamw":
        parts.append(("adam", optax.scale_by_adam(options.b1, options.b2, options.eps)))
    parts.append(("decay", optax.add_decayed_weights(options.weight_decay, _is_decayed)))

    peak = options.learning_rate
    warmup = 0 if options.schedule == "constant" else options.warmup_steps * updates_per_step
    rest = max(steps * updates_per_step - warmup, 1)
    after_warmup = {
        "cosine": optax.cosine_decay_schedule(peak, rest),
        "linear": optax.linear_schedule(peak, 0.0, rest),
    }.get(options.schedule, optax.constant_schedule(peak))
    # The first update is not wasted at a rate of 0.
    schedule = optax.join_schedules([lambda count: peak * (count + 1) / max(warmup, 1), after_warmup], [warmup])
    optimizer = Optimizer(optax.named_chain(*parts), schedule, options.clip_norm)
    if not memory:
        return optimizer
    offload = "optimizer" in split_list(memory.offload)
    return dataclasses.replace(optimizer, offload=offload, accumulate_dtype=memory.accumulate_dtype)


def _is_decayed(params: Any) -> dict[str, bool]:
    return {name: not name.endswith(("norm.weight", ".bias")) for name in params}
