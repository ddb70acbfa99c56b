"""benchmarks/gpu.py at its tiny size, by the docs' commands: on a stock GPU image's packages, and with no network."""

import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from tests import manual, tiny

pytestmark = pytest.mark.wide

# Those of the image that get imported. It is older than pyproject.toml allows, and has none of our rarer needs.
IMAGE = """
    accelerate==1.15.0 huggingface-hub==1.33.0 jax==0.11.2 jaxtyping==0.3.11 numpy==2.5.2 safetensors==0.8.0
    tokenizers==0.23.2 torch==2.11.0 transformers==5.17.0 flax==0.12.10 optax==0.2.8 orbax-checkpoint==0.12.6
    aiohttp cloudpickle hypothesis pandas pip pyarrow pytest pytest-timeout pytest-xdist requests xxhash
"""
IMAGE_DATE = "2026-10-01"


@pytest.mark.timeout(2400)
def test_the_gpu_command_needs_only_its_wheels(tmp_path):
    python = os.environ.get("GPU_IMAGE_PYTHON") or shutil.which("python3.12")
    if not python or tiny.run([python, "-c", ""]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Needs Python 3.12. Set GPU_IMAGE_PYTHON to one.")
    venv, uv = tmp_path / "venv", [sys.executable, "-m", "uv"]
    environment = {name: x for name, x in os.environ.items() if not name.startswith(("PYTHON", "JAX_", "XLA_"))}
    environment["PATH"] = f"{venv / 'bin'}:{environment['PATH']}"

    def check(*command, status=0):
        finished = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=1500)
        assert finished.returncode == status, finished.stdout + finished.stderr
        return finished.stdout

    check(*uv, "venv", "--python", python, venv)
    check(*uv, "pip", "install", "--python", venv, "--exclude-newer", IMAGE_DATE, *IMAGE.split())
    blocks = manual.blocks(tiny.ROOT / "docs" / "benchmarks.md")
    [(download, command)] = (block.commands for block in blocks if "--wheels" in block.code)
    (tmp_path / "benchmarks").symlink_to(tiny.ROOT / "benchmarks")
    check("bash", "-c", download)
    assert sum(wheel.stat().st_size for wheel in (tmp_path / "wheels").iterdir()) < 40 << 20
    offline, results = ["unshare", "--map-root-user", "--net", "bash", "-c"], tmp_path / "results"

    check(*offline, command, status=1)
    assert "Find the device: failed" in (results / "log.txt").read_text()

    started = time.monotonic()
    printed = check(*offline, f"{command} --tiny --seconds=60", status=1)
    assert time.monotonic() - started < 80 and "| Check runs | didn't finish in time" in printed
    shutil.rmtree(results)

    printed = check(*offline, f"{command} --tiny --seconds=1400")
    shutil.rmtree(venv)  # 5 GiB
    assert (results / "results.md").read_text() in printed and "transformers 5.17.0" in printed
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.splitlines() if line.startswith("| ")]
    ran = {name: cells for name, *cells in rows[1:] if not cells[0].startswith("needs")}
    checks = [ran.pop(f"Check {name}")[0] for name in ("kernels", "sampler", "families", "runs")]
    assert all(re.fullmatch(r"ok(, \d+ (passed|skipped))+", x) and "passed" in x for x in checks), checks
    assert len(ran) == 9 and all(float(cells[2] or cells[5]) > 0 for cells in ran.values())
    norms = [float(ran[f"`train`, jaxrl_llm with {kernel}"][-1]) for kernel in ("xla", "triton")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    traces = {f"{name}.trace.json.gz" for name in ("train", "decode", "experts")}
    assert {file.name for file in results.iterdir()} == {"results.md", "profile.md", "log.txt", *traces}
