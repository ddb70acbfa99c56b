"""Times a trainer's script in a process of its own, on the CPU and from an empty compilation cache."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

_DEADLINE_SECONDS = 3 * 3600


def measure(trainer: str, *flags: object, python: str = sys.executable) -> dict[str, Any]:
    """What `run_TRAINER.py` reports, with its median step after the first, its whole time and its peak memory."""
    script = Path(__file__).with_name(f"run_{trainer}.py")
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PLATFORMS": "cpu"}
        start = time.perf_counter()
        process = subprocess.Popen([python, script, *map(str, flags)], stdout=output, env=env)
        deadline = threading.Timer(_DEADLINE_SECONDS, process.kill)
        deadline.daemon = True
        deadline.start()
        _, status, usage = os.wait4(process.pid, 0)  # unlike wait(), reports this child's own peak memory
        seconds = time.perf_counter() - start
        deadline.cancel()
        output.seek(0)
        lines = output.read().splitlines()
    print(*lines, sep="\n", file=sys.stderr)
    if status:
        sys.exit(f"{script.name} failed with status {os.waitstatus_to_exitcode(status)}.")
    result = json.loads(lines[-1])
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    step = statistics.median(result["step_seconds"][1:] or result["step_seconds"])
    return result | {"step": step, "whole": seconds, "gib": peak_bytes / 2**30}
