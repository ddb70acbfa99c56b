"""What the JSON in run folders and checkpoints has in common."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import UserError

FORMAT_VERSION = 3
ROLLOUTS, EVAL_ROLLOUTS = "rollouts", "eval_rollouts"  # folders of a run, with a file for each step


def step_file(step: int) -> str:
    return f"step-{step:06d}.jsonl"


def check_format(record: Mapping[str, Any], path: Path) -> None:
    if record["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {record['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade jaxrl_llm."
        )


def finite_or_null(value: Any) -> Any:
    """Replaces NaN and infinity with None, since JSON has neither."""
    if isinstance(value, Mapping):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
