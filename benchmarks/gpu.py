"""Checks and measures this machine's GPU, with no network and within a deadline.

    python benchmarks/gpu.py results

First tests/gpu checks whole runs, each kind of layer, the sampler and the kernels, side by side. Then accelerator.py
times each workload with the GPU to itself, the most important first. The folder gets results.md, profile.md, log.txt
and three traces, as they come. The exit status is 1 if anything failed or didn't finish.
"""

import argparse
import asyncio
import collections
import contextlib
import dataclasses
import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import accelerator
import psutil
from accelerator import COLUMNS, Figures, table_row

ROOT = Path(__file__).resolve().parents[1]
FUSED = "mosaic", "triton"
CHECKS = "runs", "families", "sampler", "kernels"  # the files of tests/gpu
# By name: the size, prompts, replies to each, tokens in a prompt, in a reply and in a micro-batch, and what is timed.
FLAGS = "size", "prompts", "group-size", "prompt-tokens", "new-tokens", "micro-tokens", "parts"
WORKLOADS = {
    "train": ("qwen3-0.6b", 4, 1, 1, 16383, 16384, "train"),
    "decode": ("qwen3-0.6b", 32, 8, 256, 256, 16384, "decode"),
    "grpo": ("qwen3-0.6b", 32, 8, 256, 256, 8192, "grpo"),
    "experts": ("qwen3-30b-a3b", 8, 1, 1, 4095, 4096, "train"),
}
TINY_WORKLOADS = {
    "train": ("tiny", 2, 1, 1, 127, 128, "train"),
    "decode": ("tiny", 2, 4, 16, 16, 128, "decode"),
    "grpo": ("tiny", 2, 4, 16, 16, 128, "grpo"),
    "experts": ("tiny-moe", 2, 1, 1, 63, 64, "train"),
}
# Of the whole time, at most: for the tests, and for one timing. So what hangs can't starve the rest.
_CHECKS_SHARE, _TIMING_SHARE = 0.5, 0.3
_LOG_CHARACTERS = 400_000  # of each process
# For processes that share the GPU. JAX's own allocator takes most of it at once, and never gives any back.
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
_ON_CPU = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


@dataclasses.dataclass
class Job:
    """A process, and its row of the table."""

    name: str
    arguments: list[str]  # Python's
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    need: str = ""  # that this device doesn't meet
    outcome: str = "didn't start in time"
    printed: str = ""
    seconds: float = 0.0
    cells: list[str] = dataclasses.field(default_factory=lambda: [""] * (len(COLUMNS) + 1))

    def row(self) -> str:
        tests = collections.Counter(re.findall(r"^\[gw\d+\] \[ *\d+%\] ([A-Z]+) ", self.printed, re.MULTILINE))
        counts = "".join(f", {count} {word.lower()}" for word, count in tests.items())
        outcome = f"needs {self.need}" if self.need else self.outcome + counts
        return table_row(self.name, outcome, f"{self.seconds:.0f}", *self.cells)

    async def run(self, deadline: float, log: Path) -> None:
        if self.need or (start := time.monotonic()) >= deadline:
            return
        with tempfile.TemporaryFile("w+", errors="replace") as output:  # a pipe would stay open in stray children
            options = {"cwd": ROOT, "env": os.environ | self.variables, "stdout": output, "stderr": output}
            process = await asyncio.create_subprocess_exec(sys.executable, *self.arguments, **options)
            try:
                await asyncio.wait_for(process.wait(), deadline - start)
            except TimeoutError:
                pass
            finally:
                status, self.seconds = process.returncode, time.monotonic() - start
                if status is None:
                    await kill(process)
                output.seek(0)
                self.printed = output.read()
                self.outcome = outcome(status, self.printed)
                with log.open("a") as file:
                    file.write(f"==== {self.name}: {self.outcome}\n{self.printed[-_LOG_CHARACTERS:]}\n")
        print(f"{self.name}: {self.outcome}, in {self.seconds:.0f} s", file=sys.stderr, flush=True)


async def kill(process: asyncio.subprocess.Process) -> None:
    """With its workers. It waits, so that their memory is free for the next job."""
    children = []
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, TimeoutError):
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        await asyncio.wait_for(process.wait(), 5)
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    await asyncio.to_thread(psutil.wait_procs, children, timeout=5)


def outcome(status: int | None, printed: str) -> str:
    if status is None:
        return "didn't finish in time"
    errors = re.findall(r"^(?:E +)?([\w.]*Error: .*)", printed, re.MULTILINE) or printed.splitlines() or [""]
    return f"failed with status {status} ({errors[-1][:200].replace('|', '/')})" if status else "ok"


def describe_device(is_tiny: bool) -> None:
    """In a process of its own, since JAX keeps a GPU that it has once used."""
    import jax

    from jaxrl_llm.models.kernels.choice import best_attention, unmet_need
    from jaxrl_llm.parallel.devices import compute_dtype, peak_flops

    # By name: where JAX sees no GPU it falls back to the CPU, whatever JAX_PLATFORMS says.
    device, dtype = jax.devices("cpu" if is_tiny else "cuda")[0], compute_dtype("auto")
    size = (TINY_WORKLOADS if is_tiny else WORKLOADS)["train"][0]
    place = device, dtype, accelerator.SIZES[size]["head_dim"]
    found = {"kind": device.device_kind, "dtype": str(dtype), "peak_flops": peak_flops(dtype)}
    found |= {"default": best_attention(*place), "needs": {name: unmet_need(name, *place) for name in FUSED}}
    found["versions"] = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch", "transformers")]
    print(json.dumps(found))


def plan_check(name: str, scratch: Path) -> Job:
    cores = os.cpu_count() or 1
    workers = max(1, min(4, cores // 4))
    pytest = ["-m", "pytest", f"tests/gpu/test_{name}.py", f"-n{workers}", "-m", "", "-vrP", "--tb=short"]
    pytest += ["--durations=0", "--color=no", "--timeout=0", "-p", "no:cacheprovider", f"--basetemp={scratch / name}"]
    threads = {"OMP_NUM_THREADS": str(max(1, cores // (2 * workers)))}  # torch would take every core in each worker
    # Whole runs keep JAX's own allocator, whose limit they plan for.
    return Job(f"Check {name}", pytest, threads | (_SHARING if name != "runs" else {}))


def plan_timings(device: dict[str, Any], workloads: dict[str, tuple], scratch: Path) -> dict[tuple[str, str], Job]:
    """By workload and attention kernel, which is `torch` for the baseline. In the order in which they run."""

    def timing(workload: str, kernel: str) -> Job:
        flags = [f"--{flag}={value}" for flag, value in zip(FLAGS, workloads[workload], strict=True)]
        command = ["benchmarks/accelerator.py", *flags, f"--dtype={device['dtype']}"]
        if kernel == "torch":
            repeats, peer = 1 if workload == "decode" else 3, "TRL" if workload == "grpo" else "transformers + torch"
            return Job(f"`{workload}`, {peer}", [*command, "--side=torch", f"--repeats={repeats}"])
        command += ["--side=jax", f"--attention={kernel}"]
        command += [f"--profile={scratch / workload / kernel}"] * (workload != "grpo")
        return Job(f"`{workload}`, jaxrl_llm with {kernel}", command, need=device["needs"].get(kernel, ""))

    default = device["default"]
    order = [("train", default), ("decode", default), ("train", "torch")]
    order += [*(("train", kernel) for kernel in FUSED if kernel != default), ("experts", default)]
    order += [("grpo", default), ("grpo", "torch"), ("decode", "torch"), ("experts", "torch")]
    return {key: timing(*key) for key in order}


def results(device: dict[str, Any], workloads: dict[str, tuple], jobs: list[Job]) -> str:
    lines = [f"{device['kind']}, in {device['dtype']}, with {', '.join(device['versions'])}.", ""]
    for name, (size, prompts, replies, prompt, new, _, part) in workloads.items():
        rows = f"a step of {prompts} rows of {prompt + new} tokens, with no shared prefix"
        samples = f"{replies} replies of {new} tokens to each of {prompts} prompts of {prompt}"
        layers = accelerator.SIZES[size]["num_hidden_layers"]
        work = {"train": rows, "decode": samples, "grpo": f"a whole step on {samples}"}[part]
        lines.append(f"- `{name}`: {size} with {layers} layers; {work}.")
    lines.append("- transformers multiplies experts in their weights' float32, even where all else is in bfloat16.")
    lines.append(
        "- For `grpo`, the trainer's figures include sampling. TRL samples from float32 weights, without vLLM."
    )
    header = "Job", "Outcome", "Seconds", *COLUMNS, "Gradient norm"
    return "\n".join([*lines, "", table_row(*header), "|---" * len(header) + "|", *(job.row() for job in jobs), ""])


async def check_and_time(args: argparse.Namespace, scratch: Path, deadline: float) -> bool:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    workloads, log = TINY_WORKLOADS if args.tiny else WORKLOADS, args.output / "log.txt"
    describe = f"import sys; sys.path.append('benchmarks'); import gpu; gpu.describe_device({args.tiny})"
    await (probe := Job("Find the device", ["-c", describe], _SHARING)).run(deadline, log)
    if probe.outcome != "ok":
        print(f"See {log}. Without a GPU, pass --tiny.", file=sys.stderr)
        return False
    device = json.loads(next(line for line in probe.printed.splitlines() if line.startswith('{"kind": ')))
    checks = [plan_check(name, scratch) for name in CHECKS if name in args.only]
    timings = {key: job for key, job in plan_timings(device, workloads, scratch).items() if key[0] in args.only}
    jobs = [*checks, *timings.values()]

    def write() -> None:
        (args.output / "results.md").write_text(results(device, workloads, jobs))

    async def check(job: Job, until: float) -> None:
        await job.run(until, log)
        write()

    write()
    if checks:
        until = min(deadline, time.monotonic() + _CHECKS_SHARE * args.seconds) if timings else deadline
        await asyncio.gather(*(check(job, until) for job in checks))
    for (workload, kernel), job in timings.items():
        await job.run(min(deadline, time.monotonic() + _TIMING_SHARE * args.seconds), log)
        if run := Figures.last_in(job.printed):
            run.peak_flops = device["peak_flops"] if run.device == device["kind"] else 0.0
            job.cells = accelerator.cells(run, accelerator.parse_arguments(job.arguments[1:]))
            job.cells.append(f"{run.grad_norm:.4g}" if run.grad_norm else "")
            job.outcome += f", but on {run.device}" * (run.device != device["kind"])
        write()
        for table in (scratch / workload / kernel).glob("*/kernels.md"):
            with (args.output / "profile.md").open("a") as file:
                file.write(f"## {job.name}\n\n{table.read_text()}\n\n")
            for trace in table.parent.rglob("*.trace.json.gz") if kernel == device["default"] else ():
                shutil.copy(trace, args.output / f"{workload}.trace.json.gz")
    print((args.output / "results.md").read_text())
    return all(job.need or job.outcome == "ok" for job in jobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="a new or empty folder")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels to use before the installed packages")
    parser.add_argument("--seconds", type=float, default=900, help="the deadline for it all")
    parser.add_argument("--only", nargs="+", choices=[*CHECKS, *WORKLOADS], default=[*CHECKS, *WORKLOADS])
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU, at a tiny size")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    if any(args.output.glob("*.md")):
        parser.error(f"{args.output} already has results. Name another folder.")
    if args.wheels and not any(args.wheels.glob("*.whl")):
        parser.error(f"{args.wheels} has no wheels.")
    args.output.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        paths = [str(ROOT), f"{scratch}/packages"]
        if args.wheels:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", paths[1], *args.wheels.glob("*.whl")], check=True, timeout=args.seconds)
        sys.path[:0] = paths
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
        os.environ |= _ON_CPU if args.tiny else {"JAX_PLATFORMS": "cuda,cpu"}  # the tests default to the CPU
        os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{scratch}/xla")
        is_whole = asyncio.run(check_and_time(args, Path(scratch), deadline))
    sys.exit(0 if is_whole else 1)


if __name__ == "__main__":
    main()
