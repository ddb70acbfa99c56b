"""The one step: pack, score, accumulate gradients over micro-batches, update."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxrl_llm.algorithms.algorithm import Algorithm, Shares, Totals
from jaxrl_llm.algorithms.outputs import Forward
from jaxrl_llm.background import Poll
from jaxrl_llm.data.packing import Batch, Example
from jaxrl_llm.learner.logprob_cache import LogprobCache
from jaxrl_llm.learner.optimizer import Optimizer, Trained, TrainState, Update
from jaxrl_llm.learner.passes import Passes
from jaxrl_llm.models.experts import Load, balance_weights, load_metrics
from jaxrl_llm.models.model import Model, Network
from jaxrl_llm.parallel.devices import release_host_memory
from jaxrl_llm.parallel.mesh import sharding

Networks = Mapping[str, Network]
Measured = tuple[Shares, Load | None]  # of a micro-batch


class Learner:
    """Trains one network. It has the weights that never change, and functions that compile once for each row size."""

    def __init__(self, model: Model, algorithm: Algorithm, optimizer: Optimizer, micro_tokens: int) -> None:
        self._name, self._model = optimizer.network, model
        self.frozen: dict[str, Network] = {self._name: Network(model, {})}  # the trained network's are LoRA's base
        self.cached: dict[str, LogprobCache] = {}  # in place of a frozen network
        self.passes, self._algorithm = Passes(model.mesh, micro_tokens), algorithm
        layout = jax.tree.map(lambda leaf: leaf.sharding, optimizer.abstract_state(model))
        replicated = sharding(model.mesh)

        def score(network: Network, batch: Batch) -> Float[Array, "shard size"]:
            forward = Forward(network, batch)
            return forward.scores() if network.model.arch.scorer else forward.logprobs(algorithm.temperature).logprobs

        def load(network: Network, batch: Batch) -> Load | None:
            return Forward(network, batch).decoded.load

        def measure(
            params: Trained, frozen: Networks, batch: Batch, totals: Totals
        ) -> tuple[Float[Array, ""], Measured]:
            forward = {name: Forward(network, batch) for name, network in _join(frozen, params).items()}
            by_row, shares = jax.vmap(algorithm.loss, (0, 0, None))(algorithm.outputs(forward), batch, totals)
            loss, load = by_row.sum(), forward[optimizer.network].decoded.load
            if load and totals.balance is not None:
                loss += jnp.sum(totals.balance * load.probabilities)
            return loss, ({name: _merger(name, jnp)(x) for name, x in shares.items()} | {"loss": loss}, load)

        def accumulate(
            grads: Trained, params: Trained, frozen: Networks, batch: Batch, totals: Totals
        ) -> tuple[Trained, Measured]:
            if optimizer.accumulate_dtype == "float32":
                at, weights = params, lambda at: at
            else:
                at, weights = grads, lambda at: jax.tree.map(_Narrowed, params, at)
            loss, backward, found = jax.vjp(lambda at: measure(weights(at), frozen, batch, totals), at, has_aux=True)
            # Each layer's gradient is added where it belongs, so a second copy of the gradients never exists.
            sums = jax.tree.map(jax.new_ref, grads)
            backward.with_refs(sums)(jnp.ones_like(loss))  # type: ignore[attr-defined]
            return jax.tree.map(jax.freeze, sums), found

        def zero_grads(params: Trained) -> Trained:
            return optax.tree.zeros_like(params, optimizer.accumulate_dtype)

        jit = self.passes.jit
        self._score, self._load, self._measure = jit(score), jit(load), jit(measure)
        self._zero_grads = jax.jit(zero_grads, out_shardings=layout.params)
        self._apply = Update(optimizer, layout)
        self.accumulate = jit(accumulate, donate_argnums=0, out_shardings=(layout.params, replicated))

    def trained(self, state: TrainState) -> Network:
        return _join(self.frozen, state.params)[self._name]

    def logprobs(
        self, network: Network, examples: Sequence[Example], poll: Poll = lambda: None
    ) -> list[Float[np.ndarray, " scored"]]:
        """Packed as for the update, so that the two passes round alike and a log-ratio starts at 0."""
        return self.passes.per_token(self._score, network, examples, poll, self._algorithm.whole_groups)

    def score(
        self, state: TrainState, poll: Poll, name: str, examples: Sequence[Example]
    ) -> list[Float[np.ndarray, " scored"]]:
        """Given its first two arguments, an algorithm's `Score`."""
        if name in self.cached:
            return self.cached[name].read(examples)
        return self.logprobs(_join(self.frozen, state.params)[name], examples, poll)

    def measure(self, state: TrainState, examples: Sequence[Example], poll: Poll = lambda: None) -> dict[str, float]:
        """The loss and metrics that an update would report, but for any balance loss."""
        return self._metrics(self._forward(state, examples, Totals.of(examples), poll)) if examples else {}

    def update(
        self,
        state: TrainState,
        examples: Sequence[Example],
        poll: Poll = lambda: None,
        last_use: Callable[[], None] = lambda: None,
    ) -> tuple[TrainState, dict[str, float]]:
        """One optimizer update. It takes over `state`'s memory only after `last_use`. No examples change nothing."""
        if not examples:
            last_use()
            return state, {"skipped": 1.0}
        totals = Totals.of(examples)._replace(balance=self._balance(state, examples, poll))
        release_host_memory()
        grads = self._zero_grads(state.params)

        def accumulate(batch: Batch) -> Measured:
            nonlocal grads
            grads, found = self.accumulate(grads, state.params, self.frozen, batch, totals)
            return found

        all_learn = totals.balance is not None or self._name != "policy"
        results = self._forward(state, [e for e in examples if not (e.needs_gradient or all_learn)], totals, poll)
        backward = 1 if self._model.lora else 2  # frozen weights need no gradient
        results += self._run(accumulate, [e for e in examples if e.needs_gradient or all_learn], 1 + backward, poll)
        metrics = self._metrics(results)
        last_use()
        state, info = self._apply(state, grads, np.float32(metrics["loss"]))
        norm, rate, applied = map(float, jax.device_get(info))
        return state, metrics | {"grad_norm": norm, "learning_rate": rate, "skipped": 1 - applied}

    def lower(self, state: TrainState, batch: Batch, totals: Totals) -> dict[str, Callable[[], jax.stages.Lowered]]:
        """A step's programs by name, for arguments and frozen networks that may be abstract. Call them in the mesh."""
        grads, arguments = self._zero_grads.eval_shape(state.params), (state.params, self.frozen, batch, totals)
        reference = self.frozen.get("reference")
        return {
            "scoring": lambda: (
                self._score.lower(reference, batch._replace(values={}))
                if reference
                else self._measure.lower(*arguments)
            ),
            "gradient": lambda: self.accumulate.lower(grads, *arguments),
            "update": lambda: self._apply.lower(state, grads, np.float32(0)),
        }

    def _forward(self, state: TrainState, examples: Sequence[Example], totals: Totals, poll: Poll) -> list[Measured]:
        return self._run(lambda batch: self._measure(state.params, self.frozen, batch, totals)[1], examples, 1, poll)

    def _balance(self, state: TrainState, examples: Sequence[Example], poll: Poll) -> np.ndarray | None:
        """It takes a pass of its own, so that the loss is that of the whole update, however that is split."""
        if not (self._algorithm.balance_weight and (experts := self._model.arch.experts)):
            return None
        loads = self._run(lambda batch: self._load(self.trained(state), batch), examples, 1, poll)
        return self._algorithm.balance_weight * balance_weights(sum(load.counts for load in loads), experts.active)

    def _metrics(self, results: Sequence[Measured]) -> dict[str, float]:
        shares, loads = zip(*results, strict=True)
        experts = self._model.arch.experts
        return combine(shares) | (load_metrics(Load(*np.sum(loads, axis=0)), experts.active) if experts else {})

    def _run(self, function: Callable[[Batch], Any], examples: Sequence[Example], passes: int, poll: Poll) -> list[Any]:
        names = [self._name] * passes + ["teacher"] * ("teacher" in self.frozen)
        costs = [self.frozen[name].model.arch for name in names]
        return self.passes.run(function, examples, costs, poll, self._algorithm.whole_groups)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Narrowed:
    """Reads as `weight`, but its gradient goes to `total`, in that one's type.

    A gradient has the type of what it belongs to. A cast would round the weights, and one made outside the scan over
    layers would leave a whole float32 gradient. This is read inside it, by the decoder's `weight[...]`.
    """

    weight: Array
    total: Array

    def __getitem__(self, index: Any) -> Array:
        return _first(self.weight, self.total)[index]


_first = jax.custom_jvp(lambda weight, total: weight)
_first.defjvps(None, lambda d_total, weight, *_: d_total.astype(weight.dtype))


def combine(parts: Sequence[dict[str, Any]], otherwise: str = "sum") -> dict[str, float]:
    """Merges metrics by name: the extreme for one that ends in /min or /max, else the sum or mean of its values."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {
        name: float(_merger(name, np, otherwise)([float(part[name]) for part in parts if name in part]))
        for name in names
    }


def _merger(name: str, library: Any, otherwise: str = "sum") -> Callable[..., Any]:
    return getattr(library, name[-3:] if name.endswith(("/min", "/max")) else otherwise)


def _join(frozen: Networks, params: Trained) -> dict[str, Network]:
    return {name: Network(network.model, network.params | params.get(name, {})) for name, network in frozen.items()}
