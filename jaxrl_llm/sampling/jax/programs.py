"""The sampler's compiled programs, for one model on one mesh."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxrl_llm.models.kernels.choice import best_paged
from jaxrl_llm.models.kernels.paged import PAGE_TOKENS
from jaxrl_llm.models.mixers.delta_net import States, empty_states
from jaxrl_llm.models.model import ModelSpec, Params
from jaxrl_llm.models.paged_attention import CACHE_AXES, cache_shape, copy_pages, recorded
from jaxrl_llm.parallel.arrays import Packed, to_devices, to_host
from jaxrl_llm.parallel.compilation import compiler_options
from jaxrl_llm.parallel.mesh import data_shards, sharding, shards
from jaxrl_llm.sampling.jax.decode import EXPERTS, Cache, Caches, Stages
from jaxrl_llm.sampling.jax.scheduler import Batch
from jaxrl_llm.sampling.jax.weights import Weights, layer, without_layers
from jaxrl_llm.sampling.sampler import SamplingParams

T = TypeVar("T")


class Programs:
    """Each takes its batch from the host, and updates the caches in place."""

    def __init__(self, spec: ModelSpec, gather_weights: bool) -> None:
        self.spec, self.shards = spec, data_shards(spec.mesh)
        self._without_layers = jax.jit(functools.partial(without_layers, spec, gather_weights))
        self._layer = jax.jit(functools.partial(layer, spec, gather_weights), static_argnums=0)
        pages, platform = sharding(spec.mesh, *CACHE_AXES), spec.mesh.devices.flat[0].platform
        jit = functools.partial(jax.jit, compiler_options=compiler_options(platform))
        self._zeros = jax.jit(functools.partial(empty_cache, spec), static_argnums=(0, 1, 2), out_shardings=pages)
        self._copy = jit(functools.partial(copy_pages), donate_argnums=0, out_shardings=pages)
        self._recorded = jit(functools.partial(recorded))
        self._prefill: Any
        self._decode: Any
        if platform == "cpu" and spec.mesh.size == 1:
            # On a CPU a layer takes far longer to run than to dispatch, so it is enough to compile one layer.
            stages = Stages(paged_kernels(spec), jit, _while_loop)
            self._prefill, self._decode = stages.prefill, stages.decode
        else:
            stages = Stages(paged_kernels(spec), jax.jit, jax.lax.while_loop)
            self._prefill = jit(stages.prefill, donate_argnames="caches", out_shardings=pages)
            layouts = pages, sharding(spec.mesh)
            self._decode = jit(stages.decode, static_argnums=(0, 1), donate_argnames="caches", out_shardings=layouts)

    def prepare(self, params: Params) -> Weights:
        with jax.set_mesh(self.spec.mesh):
            # One at a time, since CPU devices deadlock when about thirty programs queue behind one with a collective.
            layers = {
                n: jax.block_until_ready(self._layer(name, params, place))
                for name, stack in self.spec.arch.stacks.items()
                for place, n in enumerate(stack.layers)
            }
            return Weights(self._without_layers(params), [layers[n] for n in sorted(layers)])

    def empty(self, pages: int, states: int) -> Caches:
        sizes = self.shards * pages, self.shards * states
        return {n: self._zeros(kind, *sizes) for n, kind in cache_kinds(self.spec).items()}

    def experts(self, caches: Caches, pages: Int[np.ndarray, "shard column"]) -> Int[np.ndarray, "shard token _ _"]:
        """Reads the experts that were recorded in `pages`, for one sequence of each shard."""
        found = to_host(self._call(self._recorded, caches[EXPERTS], uploaded=pages))
        return found.reshape(*found.shape[:2], self.spec.arch.num_layers, -1)

    def copy(self, caches: Caches, copies: Int[np.ndarray, "shard copy 2"], of_states: bool) -> Caches:
        """Copies slots in the recurrent layers' caches if `of_states`, and else pages in the other layers'."""
        own = {n: cache for n, cache in caches.items() if isinstance(cache, States) == of_states}
        return caches | self._call(self._copy, own, uploaded=copies)

    def prefill(self, weights: Weights, caches: Caches, batch: Batch) -> Caches:
        jax.block_until_ready(caches[0])  # so that the host plans one batch ahead, and no more
        return self._call(self._prefill, weights, caches, uploaded=Packed.of(batch))

    def decode(
        self, sampling: SamplingParams, steps: int, weights: Weights, caches: Caches, min_live: int, batch: Batch
    ) -> tuple[Caches, Any]:
        """Returns the caches, and on the host the draws with each slot's number of them."""
        caches, draws = self._call(self._decode, sampling, steps, weights, caches, min_live, uploaded=Packed.of(batch))
        return caches, to_host(draws)

    def _call(self, program: Any, *arguments: Any, uploaded: Any) -> Any:
        with jax.set_mesh(self.spec.mesh):
            return program(*arguments, to_devices(uploaded, sharding(self.spec.mesh, "batch")))


def paged_kernels(spec: ModelSpec) -> dict[str, str]:
    tensor = shards(spec.mesh, "heads")
    return {name: best_paged(spec.attention, spec.dtype, x.config, tensor) for name, x in spec.arch.stacks.items()}


def cache_kinds(spec: ModelSpec) -> dict[int, str]:
    """For each key of `Caches`, the name of its layer's stack. The cache of the experts has an empty name."""
    kinds = {n: spec.arch.layers[n].stack for n in spec.arch.cache_owners}
    return kinds | {EXPERTS: ""} if spec.router_replay else kinds


def empty_cache(spec: ModelSpec, stack: str, pages: int, states: int) -> Cache:
    arch, tensor = spec.arch, shards(spec.mesh, "heads")
    if arch.experts and not stack:
        return jnp.zeros((pages, PAGE_TOKENS, tensor, arch.num_layers * arch.experts.active), arch.experts.index_type)
    if (config := arch.stacks[stack].config).delta:
        return empty_states(config.delta, states, spec.dtype)
    return jnp.zeros(cache_shape(paged_kernels(spec)[stack], pages, config, tensor), spec.dtype)


def _while_loop(condition: Callable[[T], Any], body: Callable[[T], T], carry: T) -> T:
    while condition(carry):
        carry = body(carry)
    return carry
