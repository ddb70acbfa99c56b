"""How long `python -m jaxrl_llm.train --config=configs/grpo.py` keeps its user waiting. Other flags go to it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_CONFIG = Path(__file__).parents[1] / "configs" / "grpo.py"
_DEADLINE_SECONDS = 1800


def command(*flags: str) -> list[str]:
    return [sys.executable, "-m", "jaxrl_llm.train", f"--config={_CONFIG}", *sys.argv[1:], *flags]


def answer_seconds(flag: str, status: int) -> float:
    start = time.perf_counter()
    finished = subprocess.run(command(flag), capture_output=True, text=True, timeout=_DEADLINE_SECONDS, check=False)
    if finished.returncode != status:
        sys.exit(finished.stderr)
    return time.perf_counter() - start


def logged(metrics: Path) -> list[dict[str, float]]:
    return list(map(json.loads, metrics.read_text().split("\n")[:-1])) if metrics.exists() else []


def step_seconds(workdir: Path, cache: Path) -> tuple[float, float]:
    """From the process's start until its first step begins, and until that is logged. Then it is stopped."""
    env, metrics = os.environ | {"XDG_CACHE_HOME": str(cache)}, workdir / "metrics.jsonl"
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    env.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface"))
    step, start = 1 + max((line["step"] for line in logged(metrics)), default=0), time.perf_counter()
    process = subprocess.Popen(command(f"--config.workdir={workdir}"), stdout=sys.stderr, env=env)
    try:
        while process.poll() is None and (now := time.perf_counter() - start) < _DEADLINE_SECONDS:
            for line in logged(metrics):
                if line["step"] == step:
                    return now - line["time/step"], now
            time.sleep(0.05)
        sys.exit(f"The run didn't reach step {step}.")
    finally:
        process.terminate()
        process.wait(_DEADLINE_SECONDS)


def main() -> None:
    print("| Command | Seconds until it answers, or its first step begins | Until that step ends |\n|---|---|---|")
    print(f"| `--help` | {answer_seconds('--help', 0):.2f} | |")
    print(f"| A wrong value | {answer_seconds('--config.steps=-1', 2):.2f} | |")
    with tempfile.TemporaryDirectory() as folder:
        for name, workdir in ("First start", "a"), ("Second start", "b"), ("Resume", "b"):
            begins, ends = step_seconds(Path(folder, workdir), Path(folder, "cache"))
            print(f"| {name} | {begins:.1f} | {ends:.1f} |", flush=True)


if __name__ == "__main__":
    main()
