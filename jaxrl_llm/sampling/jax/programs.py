"""The sampler's compiled programs, for one model on one mesh."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxrl_llm.models.mixers.delta_net import empty_states
from jaxrl_llm.models.model import ModelSpec, Params
from jaxrl_llm.models.paged_attention import CACHE_AXES, cache_shape, copy_pages
from jaxrl_llm.parallel.arrays import Packed, to_devices, to_host
from jaxrl_llm.parallel.compilation import compiler_options
from jaxrl_llm.parallel.mesh import data_shards, sharding
from jaxrl_llm.sampling.jax.decode import Cache, Stages
from jaxrl_llm.sampling.jax.scheduler import Batch
from jaxrl_llm.sampling.jax.weights import Weights, ends, layer
from jaxrl_llm.sampling.sampler import SamplingParams

T = TypeVar("T")


class Programs:
    """They take the host's arrays, and update the caches in place."""

    def __init__(self, spec: ModelSpec, kernel: str, gather_weights: bool) -> None:
        self.spec, self.shards, self.kernel = spec, data_shards(spec.mesh), kernel
        self._ends = jax.jit(functools.partial(ends, spec, gather_weights))
        self._layer = jax.jit(functools.partial(layer, spec, gather_weights), static_argnums=0)
        pages, platform = sharding(spec.mesh, *CACHE_AXES), spec.mesh.devices.flat[0].platform
        jit = functools.partial(jax.jit, compiler_options=compiler_options(platform))
        self._zeros = jax.jit(
            functools.partial(empty_cache, spec, kernel), static_argnums=(0, 1, 2), out_shardings=pages
        )
        self._copy = jit(functools.partial(copy_pages), donate_argnums=0, out_shardings=pages)
        self._prefill: Any
        self._decode: Any
        if platform == "cpu" and spec.mesh.size == 1:
            # A CPU takes far longer over a layer than to start it, so one layer is all that it needs to compile.
            stages = Stages(self.kernel, spec.arch.query_scale, jit, _while_loop)
            self._prefill, self._decode = stages.prefill, stages.decode
        else:
            stages = Stages(self.kernel, spec.arch.query_scale, jax.jit, jax.lax.while_loop)
            self._prefill = jit(stages.prefill, donate_argnames="caches", out_shardings=pages)
            layouts = pages, sharding(spec.mesh)
            self._decode = jit(stages.decode, static_argnums=(0, 1), donate_argnames="caches", out_shardings=layouts)

    def prepare(self, params: Params) -> Weights:
        with jax.set_mesh(self.spec.mesh):
            # Waits for each. Several CPU devices deadlock when some thirty programs queue behind one with a collective.
            mixers = [x.mixer for x in self.spec.arch.layers]
            layers = [
                jax.block_until_ready(self._layer(x, params, n, mixers[:n].count(x))) for n, x in enumerate(mixers)
            ]
            return Weights(self._ends(params), layers)

    def empty(self, pages: int, states: int) -> list[Cache]:
        return [self._zeros(x.mixer, self.shards * pages, self.shards * states) for x in self.spec.arch.layers]

    def copy(self, caches: list[Cache], mixer: str, copies: Int[np.ndarray, "shard copy 2"]) -> list[Cache]:
        """Pages or states, in the layers that have that mixer."""
        numbers = self.spec.arch.holders(mixer)
        copied = dict(zip(numbers, self._call(self._copy, [caches[n] for n in numbers], uploaded=copies), strict=True))
        return [copied.get(n, cache) for n, cache in enumerate(caches)]

    def prefill(self, weights: Weights, caches: list[Cache], batch: Batch) -> list[Cache]:
        jax.block_until_ready(caches[0])  # so that the host plans one batch ahead, and no more
        return self._call(self._prefill, weights, caches, uploaded=Packed.of(batch))

    def decode(
        self, sampling: SamplingParams, steps: int, weights: Weights, caches: list[Cache], fewest: int, batch: Batch
    ) -> tuple[list[Cache], Any]:
        """With what was drawn, and each slot's count of it, on the host."""
        caches, draws = self._call(self._decode, sampling, steps, weights, caches, fewest, uploaded=Packed.of(batch))
        return caches, to_host(draws)

    def _call(self, program: Any, *arguments: Any, uploaded: Any) -> Any:
        with jax.set_mesh(self.spec.mesh):
            return program(*arguments, to_devices(uploaded, sharding(self.spec.mesh, "batch")))


def empty_cache(spec: ModelSpec, kernel: str, mixer: str, pages: int, states: int) -> Cache:
    if spec.arch.delta and mixer == "linear_attn":
        return empty_states(spec.arch.delta, states, spec.dtype)
    return jnp.zeros(cache_shape(kernel, pages, spec.arch.num_kv_heads, spec.arch.head_dim), spec.dtype)


def _while_loop(goes_on: Callable[[T], Any], body: Callable[[T], T], carry: T) -> T:
    while goes_on(carry):
        carry = body(carry)
    return carry
