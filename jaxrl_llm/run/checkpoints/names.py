"""Which folders are checkpoints, and what they are called. The launchers ask too, so this imports no JAX."""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl_llm import storage
from jaxrl_llm.errors import UserError

MARKER = "commit_success.txt"  # Orbax's


def saved_steps(folder: Path) -> list[int]:
    """The complete checkpoints. A local one is renamed to its step at the end, and one in a bucket gets a marker."""
    return sorted(
        int(path.name)
        for path in storage.children(folder)
        if path.name.isdecimal() and (storage.version_of(path / MARKER) if storage.is_url(folder) else path.is_dir())
    )


def names_a_checkpoint(spec: str) -> bool:
    """Whether a model's name is RUN/STEP or RUN/best."""
    name = spec.rstrip("/").rpartition("/")[2]
    if not (name.isdecimal() or name == "best"):
        return False
    named = storage.locate(spec)
    if name == "best" and named.exists():
        return False
    return named.parent.name == "checkpoints" or (named.parent / "checkpoints").is_dir()


def resolve_step(spec: str, key: str) -> tuple[str, int, bool]:
    """The checkpoints' folder, the step that is named or else the newest, and whether `spec` is RUN/best."""
    named = storage.locate(spec)
    if steps := saved_steps(named / "checkpoints"):
        return str(named / "checkpoints"), steps[-1], False
    folder = named.parent if named.parent.name == "checkpoints" else named.parent / "checkpoints"
    steps = saved_steps(folder)
    if named.name == "best" and steps:
        return str(folder), steps[-1], True
    if named.name.isdecimal() and int(named.name) in steps:
        return str(folder), int(named.name), False
    raise UserError(f"{key}: there is no checkpoint {spec}. Write RUN/STEP or RUN/best; {listing(steps)}")


def listing(steps: list[int]) -> str:
    return f"the saved steps there are: {', '.join(map(str, steps)) or 'none'}."


def eval_score(line: Mapping[str, Any]) -> float | None:
    """The evaluation's result in a line of metrics, signed so that higher is better."""
    sign, score = (-1, line["eval/loss"]) if "eval/loss" in line else (1, line.get("eval/reward"))
    return sign * score if score is not None and math.isfinite(score) else None


def read_metrics(path: Path) -> list[dict[str, Any]]:
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # a kill or a full disk cut it short
            lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict) and "step" in line]


def logged_score(metrics: Path, step: int) -> float | None:
    return next((eval_score(x) for x in read_metrics(metrics) if x["step"] == step and "time/step" in x), None)
