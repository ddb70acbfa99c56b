"""Which GPUs a process may use. All of it comes before JAX has looked at its devices."""

import os
import re
import socket
import subprocess
from collections.abc import Sequence

from jaxrl_llm.errors import UserError


def visible_gpus() -> list[str]:
    """Names them as CUDA_VISIBLE_DEVICES does."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [] if listed.startswith("-") else listed.replace(",", " ").split()
    return list(_uuids())


def identities() -> list[str]:
    """A unique name for each visible GPU. Where Slurm confines each task to its own GPU, every number is 0."""
    entries = visible_gpus()
    uuids = _uuids() if entries else {}
    return [uuids.get(entry, f"{entry} on {socket.gethostname()}") for entry in entries]


def share(seen: Sequence[Sequence[str]], process: int) -> list[int]:
    """Given the GPUs that each process sees, the places in its own list of those that `process` gets.

    Every GPU goes to exactly one process, and every process gets as many.
    """
    for number, theirs in enumerate(seen):
        if any(other != theirs and set(other) & set(theirs) for other in seen):
            raise UserError(
                f"Process {number} sees some of another's GPUs, but not the same ones. Give the processes of a node "
                "either the same CUDA_VISIBLE_DEVICES, which they split, or each their own."
            )
        if len(theirs) % seen.count(theirs):
            raise UserError(
                f"{seen.count(theirs)} processes can't split the {len(theirs)} GPUs that they see evenly. "
                "Run one task for each node, or for each GPU."
            )
    if len(sizes := {len(theirs) // seen.count(theirs) for theirs in seen}) > 1:
        raise UserError(f"The processes would have {sorted(sizes)} GPUs, and a mesh needs as many on each.")
    size, rank = sizes.pop(), list(seen[:process]).count(seen[process])
    return list(range(rank * size, (rank + 1) * size))


def _uuids() -> dict[str, str]:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return dict(re.findall(r"^GPU (\d+):.*\(UUID: (\S+)\)", listing, re.MULTILINE))
