"""A model with its optimizer's state."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.model import Model, ModelSpec, Params
from jaxrl_llm.parallel.arrays import in_memory
from jaxrl_llm.parallel.mesh import sharding
from jaxrl_llm.training.optimizer import checked_optimizer, suited_to_stacks, with_keywords
from jaxrl_llm.training.update import Update, weight_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """A model in training, and its optimizer's state.

    Attributes:
        model: The model, with the newest weights. The trained weights are float32, so that small updates add up.
        opt_state: The optax state. An array that has a weight's name and shape is sharded like that weight.
        step: How many updates have been applied.
    """

    model: Model
    opt_state: optax.OptState
    step: Int[Array, ""]
    update: Update = dataclasses.field(repr=False, metadata={"static": True})

    @classmethod
    def create(
        cls, model: Model, optimizer: optax.GradientTransformation, *, offload: Collection[str] = ()
    ) -> "TrainState":
        """Starts training a model.

        Args:
            model: A model from `load_model`. The state takes over its weights, and the first update overwrites them.
            optimizer: Any optax transformation that includes its learning rate, such as `optax.adamw(1e-6)`. It gets
                the weights as a dict by name, with all the layers stacked in one array: see `per_layer`.
            offload: What to keep in host memory, and copy to the devices only while it is used. It may hold `optimizer`
                for the optimizer's state, and `weights` for the trained weights.

        Returns:
            The state before any update. If the model's trained weights are only shapes, so is the state.
        """
        spec, params, offload = model.spec, model.trainable, {offload} if isinstance(offload, str) else set(offload)
        if offload - {"optimizer", "weights"}:
            raise UserError(f"offload may hold optimizer and weights, not {sorted(offload)}.")
        if spec.offloaded or any(weight.dtype != jnp.float32 for weight in params.values()):
            raise UserError("This model was loaded only to be read. Load it with trainable=True.")
        optimizer = suited_to_stacks(checked_optimizer(optimizer), spec.trainable)

        def init(params: Params) -> tuple[optax.OptState, Array]:
            return optimizer.init(params), jnp.int32(0)

        lay_out = functools.partial(_lay_out, spec, "optimizer" in offload)
        rest = jax.tree.map_with_path(lay_out, jax.eval_shape(init, spec.trainable))
        update = Update(with_keywords(optimizer), spec.trainable, rest[0])
        if all(isinstance(weight, jax.Array) for weight in params.values()):
            rest = jax.jit(init, out_shardings=jax.tree.map(lambda leaf: leaf.sharding, rest))(params)
        opt_state, step = rest
        return cls(model.with_params(in_memory(params, "weights" in offload)), opt_state, step, update)

    def apply_gradients(self, grads: Params, *, value: float | None = None) -> "TrainState":
        """Makes one update. It overwrites this state's memory, so use only the returned state afterwards.

        Args:
            grads: Gradients from a `grad_fn`. They are applied as they are. To skip those that aren't finite, wrap the
                optimizer in `optax.apply_if_finite`.
            value: The loss, for an optimizer that needs it, such as one with `optax.contrib.reduce_on_plateau`.

        Returns:
            The next state.
        """
        is_offloaded = any(weight.sharding.memory_kind == "pinned_host" for weight in self.model.trainable.values())
        extra = {} if value is None else {"value": value}
        params, opt_state = self.update(in_memory(self.model.trainable, False), self.opt_state, grads, extra)
        model = self.model.with_params(in_memory(params, is_offloaded))
        return dataclasses.replace(self, model=model, opt_state=opt_state, step=self.step + 1)

    def at_step(self, step: Int[Array, ""]) -> "TrainState":
        """The same state at another step. The schedule of a built-in optimizer moves there too."""
        opt_state: Any = self.opt_state
        if isinstance(opt_state, dict) and isinstance(opt_state.get("schedule"), optax.ScaleByScheduleState):
            count = step + 0  # a copy, since an update overwrites the optimizer's state
            opt_state = opt_state | {"schedule": optax.ScaleByScheduleState(count)}
        return dataclasses.replace(self, opt_state=opt_state, step=step)


def _lay_out(spec: ModelSpec, offload: bool, path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Chooses the sharding and the memory of one array of the optimizer's state."""
    weight, layout = spec.trainable.get(weight_of(path, spec.trainable)), sharding(spec.mesh)
    # The leaf has its weight's shape, or under `per_layer` that of one layer of it.
    if weight and leaf.shape and leaf.shape == weight.shape[weight.ndim - leaf.ndim :]:
        axes = [*weight.sharding.spec, *[None] * weight.ndim][weight.ndim - leaf.ndim : weight.ndim]
        layout = weight.sharding if leaf.ndim == weight.ndim else layout.update(spec=jax.P(*axes))
    if offload and weight and leaf.ndim:
        layout = layout.with_memory_kind("pinned_host")
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=layout)
