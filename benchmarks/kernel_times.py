"""Where a device's time goes, from a jax.profiler trace: `python benchmarks/kernel_times.py RUN/profile`."""

import collections
import re
import sys
from pathlib import Path

from jax.profiler import ProfileData


def kernel_times(folder: Path, count: int = 30) -> str:
    """A table of the newest trace's longest kernels on its first GPU. Numbered copies of a kernel count as one."""
    trace = ProfileData.from_file(str(max(folder.rglob("*.xplane.pb"))))
    streams = (line for plane in trace.planes if plane.name == "/device:GPU:0" for line in plane.lines)
    events = [event for line in streams if line.name.startswith("Stream") for event in line.events]
    if not events:
        return "The trace has no GPU kernels."
    nanoseconds, calls = collections.Counter(), collections.Counter()
    for event in events:
        name = re.sub(r"_\d+$", "", event.name)[:90]
        nanoseconds[name] += event.duration_ns
        calls[name] += 1
    span = max(event.end_ns for event in events) - min(event.start_ns for event in events)
    rows = [f"| {ns / 1e6:.1f} | {calls[name]} | {name} |" for name, ns in nanoseconds.most_common(count)]
    total = f"| {nanoseconds.total() / 1e6:.1f} | {len(events)} | all, in {span / 1e6:.1f} ms |"
    return "\n".join(["| ms | Calls | Kernel |", "|---|---|---|", total, *rows])


if __name__ == "__main__":
    print(kernel_times(Path(sys.argv[1])))
