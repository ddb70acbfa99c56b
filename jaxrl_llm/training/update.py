"""An optimizer's update, compiled to work in place, even if its state is offloaded to host memory."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.interpreters import partial_eval

from jaxrl_llm.models.model import Params

_Leaves = dict[int, Any]  # by index: the weights, and then the arrays of the optimizer's state
_ANY_LOSS = {"value": 0.0}


def weight_of(path: Any, names: Collection[str]) -> str:
    """The name of the weight that a leaf belongs to. Empty for one such as Adam's count."""
    return next((key for entry in path if (key := getattr(entry, "key", "")) in names), "")


class Update:
    """Usually one program. An offloaded state gets one for each weight, or XLA would fetch all of it at once.

    A part is the set of leaves that one program updates.
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformationExtraArgs,
        params: Mapping[str, jax.ShapeDtypeStruct],
        opt_state: Any,
    ) -> None:
        paths, self._tree = jax.tree.flatten_with_path((params, opt_state))
        self._optimizer, self._shapes = optimizer, dict(enumerate(leaf for _, leaf in paths))
        self._on_host = {n for n, leaf in self._shapes.items() if leaf.sharding.memory_kind == "pinned_host"}
        owners = [weight_of(path, params) for path, _ in paths]
        parts = [{n for n, owner in enumerate(owners) if owner == name} for name in (*params, "")]
        if not (self._on_host and self._are_independent(parts, params)):
            parts = [set(self._shapes)]
        self._programs = [(part, self._jit(part)) for part in parts if part]

    def __call__(self, params: Params, opt_state: Any, grads: Params, extra: Mapping[str, Any]) -> tuple[Params, Any]:
        leaves = dict(enumerate(jax.tree.leaves((params, opt_state))))
        for part, program in self._programs:
            updated = jax.block_until_ready(program(*self._split(part, leaves), grads, extra))
            for n in part & self._on_host:
                leaves[n].delete()
            leaves |= updated
        return jax.tree.unflatten(self._tree, leaves.values())

    def lower(self, grads: Mapping[str, Any]) -> jax.stages.Lowered:
        """Lowers the largest of its programs, to measure its memory."""
        part, program = max(self._programs, key=lambda each: sum(self._shapes[n].size for n in each[0]))
        return program.lower(*self._split(part, self._shapes), grads, _ANY_LOSS)

    def _jit(self, part: set[int]) -> jax.stages.Wrapped:
        shardings = {n: self._shapes[n].sharding for n in part}
        return jax.jit(functools.partial(self._updated, part), donate_argnums=0, out_shardings=shardings)

    def _split(self, part: set[int], leaves: _Leaves) -> tuple[_Leaves, _Leaves]:
        """The leaves to donate, and the rest. Host memory is never donated, since a checkpoint may be reading it."""
        donated = part - self._on_host
        return {n: leaves[n] for n in donated}, {n: leaf for n, leaf in leaves.items() if n not in donated}

    def _updated(
        self, part: set[int], donated: _Leaves, rest: _Leaves, grads: Params, extra: Mapping[str, Any]
    ) -> _Leaves:
        """Traces the whole update, and returns only `part`. JAX drops the computation of the rest."""
        leaves = donated | rest
        leaves |= {n: jax.device_put(leaves[n], jax.memory.Space.Device) for n in self._on_host}
        params, opt_state = jax.tree.unflatten(self._tree, [leaves[n] for n in sorted(leaves)])
        changes, opt_state = self._optimizer.update(optax.tree.cast(grads, jnp.float32), opt_state, params, **extra)
        updated = jax.tree.leaves((optax.apply_updates(params, changes), opt_state))
        return {n: updated[n] for n in part}

    def _are_independent(self, parts: list[set[int]], grads: Mapping[str, Any]) -> bool:
        """Whether no part reads what an earlier one has overwritten. Clipping reads only the gradients."""
        whole = functools.partial(self._updated, set(self._shapes), {})
        jaxpr = jax.make_jaxpr(whole)(self._shapes, grads, _ANY_LOSS).jaxpr
        overwritten: set[int] = set()
        for part in parts:
            _, is_read = partial_eval.dce_jaxpr(jaxpr, [n in part for n in self._shapes])
            if any(is_read[n] for n in overwritten):
                return False
            overwritten |= part
        return True
