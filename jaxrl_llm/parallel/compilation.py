"""XLA's options, and its cache."""

import functools

import jax
import jax.numpy as jnp

from jaxrl_llm import storage


@functools.cache
def compiler_options(platform: str) -> dict[str, str]:
    """For passes over a micro-batch. XLA's CPU library is fast at plain matmuls, and slow at the sums it also takes."""
    if platform != "cpu":
        return {}
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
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
