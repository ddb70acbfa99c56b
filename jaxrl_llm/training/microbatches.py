"""Runs a compiled function over examples, a micro-batch at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl_llm import interrupts
from jaxrl_llm.data.batch import Batch, Example
from jaxrl_llm.data.packing import Places
from jaxrl_llm.data.twins import pack_with_twins
from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.parallel.arrays import readable, to_devices
from jaxrl_llm.parallel.compilation import compiler_options
from jaxrl_llm.parallel.mesh import data_shards, sharding

flops = 0  # the total of all passes so far, without padding and recomputation


def jit(function: Callable[..., Any], mesh: Mesh, **options: Any) -> jax.stages.Wrapped:
    return jax.jit(function, compiler_options=compiler_options(mesh.devices.flat[0].platform), **options)


def run(
    function: Callable[[Batch], Any],
    examples: Sequence[Example],
    mesh: Mesh,
    micro_tokens: int,
    costs: Sequence[ModelConfig],
) -> list[tuple[Places, Any]]:
    """Packs the examples, calls `function` on each micro-batch, and returns the results on the host.

    A result is read only once the next micro-batch is queued behind it. So the devices are never idle, and the host is
    never so far ahead that an interrupt is late. `costs` lists the forward passes that one call is worth, to count
    FLOPs.
    """
    global flops
    all_places, results = [], []
    for batch, places in pack_with_twins(examples, data_shards(mesh), micro_tokens):
        interrupts.check()  # outside the mesh, since it may save a checkpoint with arrays of other devices
        with jax.set_mesh(mesh):
            results.append(jax.tree.map(readable, function(to_devices(batch, sharding(mesh, "batch")))))
        all_places.append(places)
        depths = np.asarray(batch.positions, np.int64)[np.asarray(batch.span_end) > 0] + 1
        counts = len(depths), int(depths.sum()), int(np.sum(batch.mask))
        done = sum(arch.forward_flops(*counts, int(depths.clip(max=arch.window).sum())) for arch in costs)
        flops += done  # a statement of its own, since the critic's thread adds to it too
        results[-2:-1] = jax.device_get(results[-2:-1])
    results[-1:] = jax.device_get(results[-1:])
    return list(zip(all_places, results, strict=True))
