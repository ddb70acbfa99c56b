"""The sampler's programs, traced with no arrays, so that they can be compiled for devices that aren't here."""

import functools

import jax
import numpy as np

from jaxrl_llm.models.paged_attention import CACHE_AXES
from jaxrl_llm.parallel.arrays import Packed
from jaxrl_llm.parallel.mesh import sharding
from jaxrl_llm.sampling.jax import weights
from jaxrl_llm.sampling.jax.programs import Programs, empty_cache
from jaxrl_llm.sampling.jax.scheduler import Scheduler
from jaxrl_llm.sampling.jax.sizes import choose_sizes
from jaxrl_llm.sampling.sampler import SamplingParams


def results(function, *arguments):
    compiled = jax.jit(function).lower(*arguments).compile()
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), compiled.out_info)


def trace_sampler(spec, part, requests=32, samples=8, longest=2048, cache_tokens=262144, is_turn=False):
    sampling = SamplingParams(samples=samples, max_new_tokens=longest // 2, stop_ids=(0,), is_turn=is_turn)
    arch = spec.arch
    sizes = choose_sizes(spec, cache_tokens, sampling, requests, longest, longest // 2)
    programs = Programs(spec, True)
    decoder = results(lambda x: weights.without_layers(spec, True, x), spec.abstract)
    layers, caches = {}, {}
    for stack in arch.stacks:
        layers[stack] = results(lambda x, stack=stack: weights.layer(spec, True, stack, x, 0), spec.abstract)
        counts = programs.shards * sizes.pages, programs.shards * sizes.states
        cache = jax.eval_shape(functools.partial(empty_cache, spec, stack, *counts))
        caches[stack] = jax.tree.map(lambda x: x.update(sharding=sharding(spec.mesh, *CACHE_AXES)), cache)
    owned = {n: caches[arch.layers[n].stack] for n in arch.cache_owners}
    state = weights.Weights(decoder, [layers[x.stack] for x in arch.layers]), owned
    shape = sizes.prefill if part == "prefill" else sizes.decode[0]
    idle = Scheduler(1, sizes.states).batch(shape, sizes.columns)
    packed = Packed.of(jax.tree.map(lambda x: np.stack([x] * programs.shards), idle))
    batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(spec.mesh, "batch")), packed
    )
    if part == "prefill":
        return programs._prefill.trace(*state, batch)
    return programs._decode.trace(sampling, shape.steps, *state, np.int32(1), batch)
