"""A few groups from a few of the files in rollouts/, whatever their size."""

import collections
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxrl_llm.report.conversation import (
    EPISODE_CHARACTERS,
    Json,
    as_messages,
    as_text,
    clip,
    conversation,
    sampled,
    sampled_tokens,
    shared_length,
    spread,
)
from jaxrl_llm.report.curves import records, rounded

_STEPS, _GROUPS, _REPLIES, _LONG_REPLIES = 6, 4, 16, 4
BYTES_READ = 16 << 20  # of a file: some thirty replies of 16k tokens


def step_files(folder: Path) -> list[tuple[int, Path]]:
    matches = (re.fullmatch(r"step-(\d+)\.jsonl", path.name) for path in folder.glob("step-*.jsonl"))
    return [(step, folder / name) for step, name in sorted((int(x[1]), x[0]) for x in matches if x)]


def read_start(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError:  # a resume may just have removed it
        return b""


def episodes_in(lines: bytes) -> Iterator[list[Json]]:
    """Yields each episode's lines, of which an agent's episode may have several."""
    return ([*own] for _, own in itertools.groupby(records(lines), lambda line: line.get("episode", object())))


def sample_completions(rollouts: Path) -> list[Json]:
    """Picks steps from the first to the last. Each shows its first groups, which are as random as the data's order."""
    steps = ((step, _first_groups(read_start(path, BYTES_READ))) for step, path in spread(step_files(rollouts), _STEPS))
    return [{"step": step, "groups": groups} for step, groups in steps if groups]


def _first_groups(lines: bytes) -> list[Json]:
    groups: dict[str, list[list[Json]]] = collections.defaultdict(list)
    for episode in episodes_in(lines):
        number = str(episode[-1].get("group"))
        if number not in groups and len(groups) == _GROUPS:
            return [_group(episodes, cut_short=False) for episodes in groups.values()]
        groups[number].append(episode)
    cut_short = len(lines) == BYTES_READ or not lines.endswith(b"\n")
    return [_group(episodes, cut_short and n == len(groups)) for n, episodes in enumerate(groups.values(), 1)]


def _group(episodes: Sequence[Sequence[Json]], cut_short: bool) -> Json:
    """A group's prompt is the messages that all its episodes begin with, up to the first tool call."""
    prompts = [as_messages(lines[-1].get("prompt")) for lines in episodes]
    prompt = list(itertools.takewhile(lambda x: not x.get("tool_calls"), prompts[0][: shared_length(*prompts)]))
    ranked = sorted(episodes, key=lambda lines: ((x := rounded(lines[-1].get("reward"))) is None, -(x or 0)))
    for count in (_REPLIES, _REPLIES // 2, _LONG_REPLIES):
        replies = [_reply(lines, len(prompt)) for lines in spread(ranked, count)]
        conversations = [reply.get("conversation") for reply in replies]
        if len(json.dumps(conversations, ensure_ascii=False)) <= _LONG_REPLIES * EPISODE_CHARACTERS:
            break
    return {"prompt": clip(as_text(prompt)), "size": len(episodes), "cut_short": cut_short, "replies": replies}


def _reply(lines: Sequence[Json], start: int) -> Json:
    main = lines[-1]
    own = as_messages(main.get("prompt"))[start:] + sampled(main) + as_messages(main.get("unseen"))
    is_plain = len(lines) == 1 and [(x.get("role"), x.get("tool_calls") or None) for x in own] == [("assistant", None)]
    body = {"text": clip(as_text(own[0].get("content")))} if is_plain else {"conversation": conversation(lines, start)}
    rewards = main.get("rewards")
    return {
        **body,
        **{key: clip(as_text(main[key])) for key in ("ending", "error") if main.get(key)},
        "reward": rounded(main.get("reward")),
        "rewards": {name: rounded(score) for name, score in rewards.items()} if isinstance(rewards, dict) else {},
        "advantage": rounded(main.get("advantage")),
        "tokens": sampled_tokens(lines) if isinstance(main.get("completion_ids"), list) else None,
        "truncated": main.get("finish_reason") == "length",
    }
