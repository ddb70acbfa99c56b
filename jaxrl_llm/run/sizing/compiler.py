"""Compiles a run's step for its target, in a child process: libtpu reads its environment once, and can abort."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ml_collections import FrozenConfigDict

from jaxrl_llm.config.loading import flatten
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.run.parts.build import Sizes
from jaxrl_llm.run.sizing.choice import SizeChooser
from jaxrl_llm.run.sizing.target import Target
from jaxrl_llm.run.sizing.topology import absent_devices

_COMPILERS = {"tpu": ("libtpu", "tpu"), "gpu": ("jax_cuda13_plugin", "cuda")}  # the module, and the extra that has it
_WITHOUT_DEVICES = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # a program can't be read back without its devices
    # Without these, libtpu asks a cloud's metadata server what machine this is.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


class Compiled(NamedTuple):
    phases: dict[str, float]  # bytes on a device during each, or infinite if the compiler ran out
    sizes: Sizes | None = None
    attention: str = ""
    why_not: str = ""  # if there are no phases, and the estimate has to do


def compile_step(config: FrozenConfigDict, target: Target, longest: int, seconds: float) -> Compiled:
    platform = target.chip.platform
    if not seconds:
        return Compiled({}, why_not="--compile-seconds is 0")
    module, extra = _COMPILERS[platform]
    if not importlib.util.find_spec(module):
        name = platform.upper()
        why = f"the {name} compiler is not installed; the {extra} extra has it, and it needs no {name}"
        return Compiled({}, why_not=why)
    print(f"Compiling the step for {target.name}, which can take minutes.", file=sys.stderr, flush=True)
    try:
        child = subprocess.run(
            [sys.executable, "-m", __name__],
            input=json.dumps([flatten(config), [target.name, *target.asked], longest]),
            env=os.environ | environment(platform),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return Compiled({}, why_not=f"compiling took over {seconds:g} s, which --compile-seconds can raise")
    if child.returncode:
        lines = child.stderr.strip().splitlines() or [f"status {child.returncode}"]
        cause = next((line for line in reversed(lines) if "Error: " in line), lines[-1])
        return Compiled({}, why_not=f"compiling failed: {cause[:500]}")
    phases, sizes, attention, _ = json.loads(child.stdout.splitlines()[-1])
    return Compiled(phases, Sizes(*sizes), attention)


def environment(platform: str) -> dict[str, str]:
    """The variables of a process that compiles for absent devices."""
    if platform == "tpu":  # tuning takes most of the time, and moves little memory
        return _WITHOUT_DEVICES | {"JAX_EXEC_TIME_OPTIMIZATION_EFFORT": "-1"}
    # With no GPU to time them on, Triton's matmuls get arbitrary tiles. Calls of cuBLAS are quicker to compile.
    return _WITHOUT_DEVICES | {"XLA_FLAGS": f"--xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}"}


def compile_for(config: FrozenConfigDict, target: Target, longest: int, devices: Sequence[Any]) -> Compiled:
    chooser = SizeChooser(parts := target.parts(config, devices), longest, target.limit(config))
    sizes, phases = chooser.by_compiler()
    phases |= chooser.memory.compiled_others(chooser.grown(sizes).micro_tokens)
    return Compiled(phases, sizes, parts.policy.spec.attention)


if __name__ == "__main__":
    values, flags, longest = json.load(sys.stdin)
    target = Target.parse(*flags)
    print(json.dumps(compile_for(resolve(values), target, longest, absent_devices(target))))
