"""Episodes as the lines of a run's `rollouts/` folder, and back again for a replay."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from jaxrl_llm.data.chat.dialogue import as_written
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.rewards.interface import Score
from jaxrl_llm.rollouts.episodes import Episode, Transcript, packed_message
from jaxrl_llm.safe_text import holds_secret

Line = Mapping[str, Any]
IF_ANY = ("kept", "experts", "top", "token_rewards")  # the fields of an episode that a line has unless they are empty
_TRANSCRIPT_KEYS = ("unseen", "turn_rewards", "turn_ends", "ending", "error")  # saved beside its messages
_SMALL_COLUMNS, _SMALL_CHARACTERS = 16, 64


def episode_records(episodes: Iterable[Episode]) -> Iterator[dict[str, Any]]:
    """A line for each sequence, with its episode's number and rewards. `saved_groups` reads them back."""
    row, columns = None, {}
    for number, episode in enumerate(episodes):
        if episode.row is not row:
            row, columns = episode.row, dict(itertools.islice(_small_columns(episode.row), _SMALL_COLUMNS))
        head: dict[str, Any] = {"group": episode.group, "episode": number, "row_id": row.id, "columns": columns}
        head |= {"reward": episode.reward, "rewards": episode.rewards, **_grading(episode)}
        for own in episode.sequences:
            yield head | {
                "advantage": episode.advantage,
                "finish_reason": own.finish_reason,
                "policy_version": min(own.policy_versions),
                "prompt": own.row.prompt,
                "completion": own.text,
                **_turns(own),
                "prompt_ids": own.prompt_ids,
                "completion_ids": own.completion_ids,
                "loss_mask": own.loss_mask,
                "sampler_logprobs": own.sampler_logprobs,
                **{name: values for name in IF_ANY if (values := getattr(own, name))},
            }


def completion_record(episode: Episode, sample: int) -> dict[str, Any]:
    """A line of `generate`'s output. It keeps the row's own columns, so the file can be used as SFT data."""
    prompt = episode.row.prompt
    completion = episode.text if isinstance(prompt, str) else as_written(episode.messages)
    scores = {"reward": episode.reward, "rewards": episode.rewards, **_grading(episode)} if episode.rewards else {}
    return {
        **{name: value for name, value in episode.row.columns.items() if name not in episode.row.derived},
        "row_id": episode.row.id,
        "sample": sample,
        "prompt": prompt,
        "completion": completion,
        "finish_reason": episode.finish_reason,
        **scores,
    }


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

    by_episode = _consecutive(lines, lambda line: line.get("episode", object()))  # in format 1, a line is an episode
    return _consecutive(map(episode, by_episode), lambda x: x.group)


def _consecutive(items: Iterable[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    return [list(run) for _, run in itertools.groupby(items, key)]


def _turns(episode: Episode) -> dict[str, Any]:
    if not episode.transcript:
        return {}
    transcript: Line = episode.transcript
    return {"messages": episode.messages} | {key: transcript[key] for key in _TRANSCRIPT_KEYS if key in transcript}


def _transcript(line: Line) -> Transcript:
    saved = {key: line[key] for key in ("prompt_ids", "loss_mask", *_TRANSCRIPT_KEYS) if key in line}
    return cast(Transcript, saved | {"messages": list(map(packed_message, line["messages"]))})


def _small_columns(row: Row) -> Iterator[tuple[str, Any]]:
    """The columns that are short enough for a report to slice by, and that don't look like a secret."""
    for name, value in row.columns.items():
        is_small = isinstance(value, str | int | float) and len(str(value)) <= _SMALL_CHARACTERS
        if is_small and name not in ("question", "answer") and not holds_secret(name, str(value)):
            yield name, value


def _grading(episode: Episode) -> dict[str, Any]:
    """The gold answer, the answer that each reward found in the completion, and how any reward failed."""
    extracted = {name: score.extracted for name, score in episode.scores.items() if score.extracted is not None}
    failures = {name: score.failure for name, score in episode.scores.items() if score.failure}
    return {"answer": episode.row.columns.get("answer"), "extracted": extracted, "failures": failures}
