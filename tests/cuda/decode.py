"""Compiles one of the sampler's programs for a GPU, and prints its temporaries' bytes and its text. See conftest.py."""

import json
import sys

import jax
import jax.numpy as jnp

from jaxrl_llm.models.hf.config import read_architecture
from jaxrl_llm.models.model import make_spec
from jaxrl_llm.parallel.mesh import make_mesh
from jaxrl_llm.run.sizing.target import Target
from jaxrl_llm.run.sizing.topology import absent_devices
from tests.sampling.abstract import trace_sampler


def compiled(gpus, config, part, axes=None, **options):
    target = Target.parse(gpus)
    mesh = make_mesh(**axes or {}, devices=absent_devices(target))
    spec = make_spec(read_architecture(config), mesh, jnp.dtype("bfloat16" if target.chip.teraflops else "float32"))
    with jax.set_mesh(mesh):
        return trace_sampler(spec, part, **options).lower().compile()


if __name__ == "__main__":
    program = compiled(**json.loads(sys.argv[1]))
    print(program.memory_analysis().temp_size_in_bytes, program.as_text(), sep="\n")
