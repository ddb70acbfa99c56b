"""A few groups from a few of the files in rollouts/, whatever their size."""

import collections
import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from jaxrl_llm.report.curves import records, rounded

_STEPS, _GROUPS, _REPLIES, _CHARACTERS = 6, 4, 16, 1200
_BYTES_READ = 16 << 20  # of a file: some thirty replies of 16k tokens

T = TypeVar("T")


def sample_completions(rollouts: Path) -> list[dict[str, Any]]:
    """From the first step to the last. A step shows its first groups, which are as random as the data's order."""
    matches = (re.fullmatch(r"step-(\d+)\.jsonl", path.name) for path in rollouts.glob("step-*.jsonl"))
    shown = []
    for step, name in _spread(sorted((int(match[1]), match[0]) for match in matches if match), _STEPS):
        with contextlib.suppress(OSError), (rollouts / name).open("rb") as file:  # a resume may just have removed it
            if groups := _first_groups(file.read(_BYTES_READ)):
                shown.append({"step": step, "groups": groups})
    return shown


def _first_groups(lines: bytes) -> list[dict[str, Any]]:
    groups: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)
    for episode in records(lines):
        number = str(episode.get("group"))
        if number not in groups and len(groups) == _GROUPS:
            return [_group(episodes, cut_short=False) for episodes in groups.values()]
        groups[number].append(episode)
    cut_short = len(lines) == _BYTES_READ or not lines.endswith(b"\n")
    return [_group(episodes, cut_short and n == len(groups)) for n, episodes in enumerate(groups.values(), 1)]


def _group(episodes: Sequence[dict[str, Any]], cut_short: bool) -> dict[str, Any]:
    replies = sorted(map(_reply, episodes), key=lambda reply: (reply["reward"] is None, -(reply["reward"] or 0)))
    prompt = _text(episodes[0].get("prompt", ""))
    return {
        "prompt": _clip(prompt),
        "size": len(replies),
        "cut_short": cut_short,
        "replies": _spread(replies, _REPLIES),
    }


def _reply(episode: dict[str, Any]) -> dict[str, Any]:
    rewards, ids = episode.get("rewards"), episode.get("completion_ids")
    turns = [episode[key] for key in ("messages", "unseen") if episode.get(key)]
    return {
        "text": _clip(_text(turns or episode.get("completion", ""))),
        "reward": rounded(episode.get("reward")),
        "rewards": {name: rounded(score) for name, score in rewards.items()} if isinstance(rewards, dict) else {},
        "advantage": rounded(episode.get("advantage")),
        "tokens": len(ids) if isinstance(ids, list) else None,
        "truncated": episode.get("finish_reason") == "length",
    }


def _text(value: object) -> str:
    match value:
        case str():
            return value
        case [*messages]:
            return "\n".join(map(_text, messages))
        case {"role": role, "content": str(content)}:
            return f"{role}: {content}"
    return json.dumps(value, ensure_ascii=False)


def _clip(text: str) -> str:
    """Keeps both ends, since the answer is usually last."""
    half, excess = _CHARACTERS // 2, len(text) - _CHARACTERS
    return f"{text[:half]}\n[… {excess:,} characters left out …]\n{text[-half:]}" if excess > 40 else text


def _spread(items: Sequence[T], count: int) -> list[T]:
    """Evenly spaced, with the first and the last."""
    count = min(count, len(items))
    return [items[n * (len(items) - 1) // max(count - 1, 1)] for n in range(count)]
