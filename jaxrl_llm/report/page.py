"""report.html: what is read from runs' folders, as JSON inside one page with the script that draws it."""

import base64
import datetime
import hashlib
import html
import importlib.resources
import json
import string
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm import storage
from jaxrl_llm.errors import UserError
from jaxrl_llm.report.analysis.analyse import analyse
from jaxrl_llm.report.completions import sample_completions
from jaxrl_llm.report.curves import curve, read_series, time_spent
from jaxrl_llm.run_format import ROLLOUTS, check_format
from jaxrl_llm.safe_text import redact, redact_config

FILE_NAME = "report.html"
SIGNATURE = b'<meta name="generator" content="jaxrl_llm">'


def read_run(folder: Path, name: str) -> dict[str, Any]:
    config, lines = _read_config(folder), folder / "metrics.jsonl"
    metrics = read_series(lines.read_bytes() if lines.exists() else b"")
    return {
        "name": redact(name),
        "config": config,
        "step": max((int(series.steps[-1]) for series in metrics.values()), default=0),
        "curves": {metric: curve(series) for metric, series in metrics.items()},
        "time": time_spent(metrics, evaluation_overlaps=config.get("rollout.max_lag", "0") != "0"),
        "completions": sample_completions(folder / ROLLOUTS),
        **analyse(folder, _pass_reward(config), config.get("loss.advantage") != "none"),
    }


def render(runs: Sequence[Mapping[str, Any]]) -> str:
    """The runs' text is only ever data: the script makes text nodes of it, and no other script may run."""
    assets = importlib.resources.files(__package__) / "assets"
    template, style, *scripts = (
        (assets / name).read_text("utf-8")
        for name in ("page.html", "page.css", "chart.js", "conversation.js", "analysis.js", "page.js")
    )
    written = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    data = json.dumps({"written": written, "runs": runs}, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    text = string.Template(template).substitute(
        title=html.escape(", ".join(run["name"] for run in runs)),
        data=data.replace("<", "\\u003c"),  # neither </script> nor <!-- can be spelled without it
        style=style,
        style_hash=_hash(style),
        script="".join(scripts),
        script_hash=_hash("".join(scripts)),
    )
    return text.encode("utf-8", "replace").decode()  # a lone surrogate can't be written


def write_page(path: Path, page: str) -> None:
    """Replaces an earlier report, and no other file."""
    if path.exists():
        with path.open("rb") as file:
            if (head := file.read(1024)) and SIGNATURE not in head:
                raise UserError(f"{path} exists, and is not a report. Move it, or write the report elsewhere.")
    storage.replace(path, page)


def _read_config(folder: Path) -> dict[str, str]:
    """Returns the config and the packages' versions as text, by dotted key."""
    path = folder / "config.json"
    if not path.exists():
        problem = "has no config.json" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {problem}. Name a run's folder, which is its workdir.")
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from error
    match record:
        case {"format_version": _}:
            check_format(record, path)
            if isinstance(config := record.get("config"), dict):
                return dict(_flatten(redact_config(config) | {"versions": record.get("versions", {})}))
    raise UserError(f"{path} is not a run's config. Name a run's folder, which is its workdir.")


def _pass_reward(config: Mapping[str, str]) -> float | None:
    try:
        return float(config.get("eval.pass_reward", ""))
    except ValueError:
        return None


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            is_plain = isinstance(value, str) and value.strip() and value.isprintable()
            yield prefix + key, value if is_plain else json.dumps(value, ensure_ascii=False)


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
