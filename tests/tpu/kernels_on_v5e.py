"""Compiles for four v5e chips, and prints each program's memory as JSON. It needs libtpu: see conftest.py."""

import json
import sys

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from jaxrl_llm.data.batch import Batch
from jaxrl_llm.models.attention import packed_attention
from jaxrl_llm.models.hf.config import read_architecture
from jaxrl_llm.models.model import Model, make_spec
from jaxrl_llm.parallel.mesh import make_mesh, sharding
from jaxrl_llm.training import outputs
from tests import tiny


def memory(mesh, function, *arguments):
    with jax.set_mesh(mesh):
        program = jax.jit(function).lower(*arguments).compile()
    sizes = {
        part: getattr(program.memory_analysis(), f"{part}_size_in_bytes")
        for part in ("temp", "argument", "host_argument")
    }
    return sizes | {"splash": program.as_text().count('custom_call_target="tpu_custom_call"')}


def attention(devices, tokens, heads=16, kv_heads=2, head=128, dtype="bfloat16"):
    """Forward and backward."""
    mesh = make_mesh(tensor=2, context=2, devices=devices)
    q, k = (
        jax.ShapeDtypeStruct((1, tokens, n, head), dtype, sharding=sharding(mesh, "batch", None, "heads"))
        for n in (heads, kv_heads)
    )
    span_end = jax.ShapeDtypeStruct((1, tokens), jnp.int32, sharding=sharding(mesh, "batch"))
    return memory(mesh, jax.grad(lambda *x: packed_attention(*x, "splash").sum(), (0, 1, 2)), q, k, k, span_end)


def scoring(devices, offloaded):
    mesh = make_mesh(fsdp=2, context=2, devices=devices)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 64}
    model = make_spec(read_architecture(tiny.CONFIG | sizes), mesh, jnp.dtype("bfloat16"), offloaded=offloaded)
    weights = {name: leaf.update(dtype=jnp.bfloat16) for name, leaf in model.abstract.items()}
    row = jax.ShapeDtypeStruct((2, 256), jnp.int32, sharding=sharding(mesh, "batch"))
    return memory(mesh, lambda *x: outputs.Forward(*x).logprobs(), Model(model, weights), Batch(*[row] * 9, {}, row))


if __name__ == "__main__":
    devices = topologies.get_topology_desc("v5e:2x2", "tpu").devices
    print(json.dumps([globals()[name](devices, **options) for name, options in json.loads(sys.argv[1])]))
