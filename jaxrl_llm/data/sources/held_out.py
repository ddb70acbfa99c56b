"""Chooses the rows to evaluate on, a whole prompt at a time."""

import collections
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxrl_llm.data.formats.rows import Row, shared_start

# A pair's replies may begin with the same words, so their prompt ends at the last turn, sentence or word.
_PROMPT_OF_TEXTS = re.compile(r".*\nAssistant:|.*[.?!:\n]|.*\s", re.DOTALL)
_SAMPLE_SLACK = 100  # with fewer rows than this, a sample can't tell how many others share their prompts


def prompt_key(row: Row) -> int:
    """Equal for rows with the same prompt, within this process. A string equals a chat of that one message."""
    prompt: Any = row.prompt
    first: Any = row.replies[0] if row.replies else None
    if isinstance(first, str) and not prompt:
        shared = first[: shared_start(first, row.replies[1])] if len(row.replies) > 1 else ""
        prompt = found[0] if (found := _PROMPT_OF_TEXTS.match(shared)) else first
    elif isinstance(first, list) and all(turn["role"] != "user" for turn in prompt):  # the assistant speaks first
        prompt = [*prompt, *first[: next((n + 1 for n, turn in enumerate(first) if turn["role"] == "user"), None)]]
    texts = [prompt] if isinstance(prompt, str) else [str(turn.get("content")) for turn in prompt]
    return hash(tuple(map(str.strip, texts)))


def choose_held_out(
    order: np.ndarray, count: int, known: Mapping[int, int], read_key: Callable[[int], int | None]
) -> tuple[set[int], set[int | None]]:
    """About `count` ids from the start of `order`, with the known ones of the same prompts; and those prompts' keys.

    `known` has the `prompt_key` of all the rows or of a sample, by id. A sample estimates how many rows share each
    prompt, so that training loses about `count` rows without the others being read.
    """
    groups: dict[int | None, list[int]] = collections.defaultdict(list)
    for id, key in known.items():
        groups[key].append(id)
    if len(groups) == 1:  # the prompt is not what tells these rows apart, as in an environment's
        return set(order[:count].tolist()), set()
    sampled = len(known) / len(order)
    room = max(count * sampled + _SAMPLE_SLACK * (1 - sampled), min(map(len, groups.values())))
    ids, prompts, used = set[int](), set[int | None](), 0
    for id in map(int, order):
        if len(ids) >= count or used >= room:
            break
        if len(group := groups.get(prompt := known.get(id) or read_key(id), [])) <= room:
            if prompt not in prompts:
                prompts.add(prompt)
                ids.update(group)
                used += len(group)
            ids.add(id)
    return ids, prompts
