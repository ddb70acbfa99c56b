"""From the lines that `episode_records` wrote, back to what a method reads of their episodes."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.rewards.interface import Score
from jaxrl_llm.rollouts.episodes import Episode, Transcript, packed_message
from jaxrl_llm.rollouts.metrics import IF_ANY

Line = Mapping[str, Any]


def saved_groups(lines: Iterable[Line], rows: Sequence[Row] | None, **sampling: Any) -> list[list[Episode]]:
    """Without `rows`, a row has only the columns that were saved. `sampling` is the temperature and any processor."""

    def sequence(line: Line) -> Episode:
        id, saved = line["row_id"], line.get("columns", {}) | {"answer": line["answer"]}
        row = Row(id, f"row {id}", "", saved) if rows is None else rows[id]
        return Episode(
            row=dataclasses.replace(row, prompt=line["prompt"]),
            text=line["completion"],
            sampler_logprobs=[math.nan if x is None else x for x in line["sampler_logprobs"]],
            policy_versions=[line["policy_version"]] * len(line["completion_ids"]),
            transcript=_transcript(line) if "messages" in line else None,
            **{name: line[name] for name in ("group", "prompt_ids", "completion_ids", "loss_mask", "finish_reason")},
            **{name: line[name] for name in IF_ANY if name in line},
            **sampling,
        )

    def episode(own: Sequence[Line]) -> Episode:
        (*branches, main), line = map(sequence, own), own[-1]
        main.branches, main.reward = branches, line["reward"]
        for name, value in line["rewards"].items():
            main.scores[name] = Score(value, line["extracted"].get(name), line["failures"].get(name, ""))
        return main

    return _runs(map(episode, _runs(lines, lambda line: line.get("episode", object()))), lambda x: x.group)


def _runs(items: Iterable[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    return [list(run) for _, run in itertools.groupby(items, key)]


def _transcript(line: Line) -> Transcript:
    names = "prompt_ids", "loss_mask", "unseen", "turn_rewards", "turn_ends", "ending", "error"
    saved = {name: line[name] for name in names if name in line}
    return cast(Transcript, saved | {"messages": list(map(packed_message, line["messages"]))})
