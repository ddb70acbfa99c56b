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
    """The complete ones. A local checkpoint gets its bare number as a name only then, and one in a bucket a marker."""
    return sorted(
        int(path.name)
        for path in storage.children(folder)
        if path.name.isdecimal() and (storage.version_of(path / MARKER) if storage.is_url(folder) else path.is_dir())
    )


def names_a_checkpoint(spec: str) -> bool:
    """RUN/STEP or RUN/best, where a model could be named too."""
    name = spec.rstrip("/").rpartition("/")[2]
    if not (name.isdecimal() or name == "best"):
        return False
    named = storage.locate(spec)
    if name == "best" and named.exists():
        return False
    return named.parent.name == "checkpoints" or (named.parent / "checkpoints").is_dir()


def resolve_step(spec: str, key: str) -> tuple[str, int]:
    """The checkpoints' folder and the step, from RUN (its newest), RUN/STEP, RUN/best or a checkpoint's own folder."""
    named = storage.locate(spec)
    if steps := saved_steps(named / "checkpoints"):
        return str(named / "checkpoints"), steps[-1]
    folder = named.parent if named.parent.name == "checkpoints" else named.parent / "checkpoints"
    steps = saved_steps(folder)
    listed = f"the saved steps there are: {', '.join(map(str, steps)) or 'none'}."
    if named.name == "best" and steps:
        best = _best_step(folder.parent / "metrics.jsonl", steps[-1])
        if best in steps:
            return str(folder), best
        problem = "no trained step was evaluated" if best is None else f"the best step, {best}, was not kept"
        raise UserError(f"{key}: there is no {spec}, since {problem}. It needs checkpoint.keep_best; {listed}")
    if named.name.isdecimal() and int(named.name) in steps:
        return str(folder), int(named.name)
    raise UserError(f"{key}: there is no checkpoint {spec}. Write RUN, RUN/STEP or RUN/best; {listed}")


def eval_score(line: Mapping[str, Any]) -> float | None:
    """Of a line of metrics, by which the highest is the best."""
    sign, score = (-1, line["eval/loss"]) if "eval/loss" in line else (1, line.get("eval/reward"))
    return sign * score if score is not None and math.isfinite(score) else None


def read_metrics(path: Path) -> list[dict[str, Any]]:
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # a kill or a full disk cut it short
            lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict) and "step" in line]


def _best_step(metrics: Path, newest: int) -> int | None:
    """From the log, since a step that was saved on a signal is evaluated only after the resume."""
    trained = (line for line in read_metrics(metrics) if "time/step" in line and line["step"] <= newest)
    scores = {line["step"]: score for line in trained if (score := eval_score(line)) is not None}
    return max(scores, key=scores.__getitem__, default=None)
