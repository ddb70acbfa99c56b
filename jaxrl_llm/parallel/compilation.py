"""XLA's options, and its cache."""

import functools
import os
import re

import jax
import jax.numpy as jnp

from jaxrl_llm import storage


def compiler_options(platform: str) -> dict[str, str | bool]:
    """For passes over a micro-batch. They would override XLA_FLAGS, so any that it names is left out."""
    named = re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", ""))
    return {name: value for name, value in _options(platform).items() if name not in named}


@functools.cache
def _options(platform: str) -> dict[str, str | bool]:
    if platform == "gpu":
        return {
            # It starts each collective ahead of matmuls that hide it. XLA itself does so only for some programs.
            "xla_gpu_enable_latency_hiding_scheduler": True,
            # cuBLAS wins nearly all of training's products, and timing Triton's against it takes most of a compilation.
            "xla_gpu_enable_triton_gemm": False,
            # Sorts a scatter's numbers, which atomics would add in another order in each run. For rows see lookup.py.
            "xla_gpu_enable_scatter_determinism_expander": True,
            # With JAX 0.11 it runs a kernel twice, to write one copy of its result straight to the stack of layers.
            "xla_gpu_enable_dynamic_slice_fusion": False,
            # With JAX 0.12 it copies a layer's gradient sums early and all at once, which for experts is gigabytes.
            "xla_disable_hlo_passes": "dynamic-slice-copy-fusion-async-wrapper",
        }
    if platform != "cpu":
        return {}
    # XLA's CPU library is fast at plain matmuls, and slow at the sums it also takes.
    options: dict[str, str | bool] = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    try:
        with jax.set_mesh(jax.sharding.Mesh(jax.local_devices(backend="cpu")[:1], ("device",))):
            jax.jit(jnp.negative).lower(0.0).compile(dict(options))
    except (ValueError, jax.errors.JaxRuntimeError):  # this release of XLA has no such option
        return {}
    return options


def enable_compilation_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has already chosen a folder for it."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(storage.cache_folder("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
