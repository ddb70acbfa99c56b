"""metrics.jsonl as curves of bounded size, and as the time that each part of a step took."""

import array
import collections
import contextlib
import io
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson
from jaxtyping import Float

MAX_POINTS = 300
_PARTS_OF_A_STEP = ("data", "rollout", "reward", "train")


class Series(NamedTuple):
    steps: Float[np.ndarray, " n"]
    values: Float[np.ndarray, " n"]  # NaN where the metric was not finite


def records(lines: bytes) -> Iterator[dict[str, Any]]:
    """Passes over a line that a kill, a full disk or a write in progress cut short."""
    for line in io.BytesIO(lines):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(record := _parsed(line), dict):
                yield record


def _parsed(line: bytes) -> Any:
    try:
        return orjson.loads(line)
    except ValueError:  # it is quick, but refuses NaN and lone surrogates
        return json.loads(line)


def read_series(lines: bytes) -> dict[str, Series]:
    columns: dict[str, array.array[float]] = collections.defaultdict(lambda: array.array("d"))
    for record in records(lines):
        if isinstance(step := record.pop("step", None), int):
            for name, value in record.items():
                if value is None or isinstance(value, (float, int)):
                    columns[name].extend((step, math.nan if value is None else value))
    pairs = {name: np.frombuffer(column).reshape(-1, 2).T for name, column in columns.items()}
    return {name: Series(steps, np.where(np.isinf(values), np.nan, values)) for name, (steps, values) in pairs.items()}


def curve(series: Series) -> dict[str, Any]:
    """Neighbouring steps merge into one point, which keeps their extremes and counts their nulls: no spike is lost."""
    steps, values = series
    starts = np.arange(0, len(steps), math.ceil(len(steps) / MAX_POINTS))
    sizes = np.diff(starts, append=len(steps))
    nulls = np.add.reduceat(np.isnan(values), starts)
    with np.errstate(all="ignore"):
        means = np.add.reduceat(np.nan_to_num(values), starts) / (sizes - nulls)
    low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    points = [
        [int(first), rounded(mean)] + [int(last), rounded(least), rounded(most), int(missing)] * int(size > 1)
        for first, mean, last, least, most, missing, size in zip(
            steps[starts], means, steps[starts + sizes - 1], low, high, nulls, sizes, strict=True
        )
    ]
    return {"points": points, "latest": rounded(values[-1])}


def time_spent(metrics: Mapping[str, Series], evaluation_overlaps: bool) -> dict[str, Any] | None:
    """Seconds over the whole run. An evaluation that overlaps steps is left out, since it would count twice."""
    if "time/step" not in metrics:
        return None
    totals = {name: float(np.nansum(series.values)) for name, series in metrics.items() if name.startswith("time/")}
    parts = {part: totals.get(f"time/{part}", 0.0) for part in _PARTS_OF_A_STEP}
    parts["other"] = totals["time/step"] - sum(parts.values())
    parts["eval"] = 0.0 if evaluation_overlaps else totals.get("time/eval", 0.0)
    steps = np.nan_to_num(metrics["time/step"].values)
    return {
        "parts": {part: rounded(seconds) for part, seconds in parts.items() if seconds > 0},
        "first_step": rounded(steps[0]),
        "median_step": rounded(np.median(steps)),
    }


def rounded(value: object) -> float | None:
    """Rounds to six digits. Anything but a finite number becomes None."""
    return float(f"{value:.6g}") if isinstance(value, int | float) and math.isfinite(value) else None
