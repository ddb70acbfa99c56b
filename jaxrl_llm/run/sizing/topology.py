"""Devices that aren't here. XLA compiles for them as it does for real ones, but nothing can run on them."""

import importlib.metadata
from collections.abc import Sequence

import jax
from jax.experimental import topologies

from jaxrl_llm.parallel.devices import Chip
from jaxrl_llm.run.sizing.memory import GIB
from jaxrl_llm.run.sizing.target import Target

# By compute capability: a multiprocessor's float32 lanes, its threads, and its KiB of shared memory, in all and for
# one block. Then the usual GHz and MiB of L2 cache, which only guide XLA's guesses of what is faster.
_ARCHITECTURES = {
    "7.5": (64, 1024, 64, 64, 1.59, 4),
    "8.0": (64, 2048, 164, 163, 1.41, 40),
    "8.6": (128, 1536, 100, 99, 1.70, 6),
    "8.9": (128, 1536, 100, 99, 2.04, 48),
    "9.0": (128, 2048, 228, 227, 1.98, 50),
    "10.0": (128, 2048, 228, 227, 1.97, 126),
    "10.3": (128, 2048, 228, 227, 2.03, 126),
}


def absent_devices(target: Target) -> Sequence[jax.Device]:
    """All of the target's devices, host by host. It needs the `tpu` or the `cuda` extra, and no driver."""
    if target.chip.platform == "tpu":
        options = {"chip_config_name": "megacore"} if target.name.startswith("v4:") else {}  # one to a chip, as served
        return topologies.get_topology_desc(target.name, "tpu", **options).devices
    shape = f"{target.hosts}x1x{target.per_host}"  # islands of fast links, the hosts of each, and a host's GPUs
    return topologies.get_topology_desc(platform="cuda", target_config=_described(target.chip), topology=shape).devices


def _described(gpu: Chip) -> str:
    """As XLA's GpuTargetConfigProto."""
    lanes, threads, shared, shared_by_block, ghz, cache = _ARCHITECTURES[gpu.capability]
    major, minor = map(int, gpu.capability.split("."))
    cudnn = importlib.metadata.version("nvidia-cudnn-cu13").split(".")
    name = f"NVIDIA {gpu.kind.replace('.*', ' ')}"
    return f"""
        platform_name: "CUDA" device_description_str: "{name}"
        dnn_version_info {{ major: {cudnn[0]} minor: {cudnn[1]} }}
        gpu_device_info {{
            name: "{name}" dnn_version: "{cudnn[0]}.{cudnn[1]}.0" driver_version: "13.0.0" runtime_version: "13.0.0"
            cuda_compute_capability {{
                major: {major} minor: {minor} {"feature_extension: ACCELERATED_FEATURES" * (major >= 9)}
            }}
            core_count: {gpu.multiprocessors} fpus_per_core: {lanes} clock_rate_ghz: {ghz}
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {threads}
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            shared_memory_per_block: {48 << 10} shared_memory_per_block_optin: {shared_by_block << 10}
            shared_memory_per_core: {shared << 10} l2_cache_size: {cache << 20}
            memory_bandwidth: {gpu.bandwidth * 10**9} device_memory_size: {int(gpu.gib * GIB)}
        }}"""
