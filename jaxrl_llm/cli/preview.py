"""What `check` shows: a run's data and rewards as training would see them, with no weights loaded."""

import contextlib
import itertools
import reprlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxrl_llm.cli.preview_rewards import on_gold, on_typed
from jaxrl_llm.data.batch import Example
from jaxrl_llm.data.chat.prompts import Prompt
from jaxrl_llm.data.chat.replies import ReplyEncoder
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.data.packing import room_needed
from jaxrl_llm.data.sources.dataset import Dataset, shared_prompts
from jaxrl_llm.data.stream import HELD_OUT, SkipRow, strict_rows
from jaxrl_llm.errors import UserError
from jaxrl_llm.rewards.scoring import Reward, close_rewards
from jaxrl_llm.rollouts.environments import Environments
from jaxrl_llm.rollouts.harness import MultiTurn
from jaxrl_llm.rollouts.rollouts import Rollouts
from jaxrl_llm.run.parts.build import Parts
from jaxrl_llm.safe_text import redact_message

Dropped = dict[str, list[int]]  # the rows' ids, by the reason
_IDS_LISTED = 10
_MALFORMED = "it is malformed"
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 100


class Preview:
    """Its methods yield lines of text, and raise UserError for whatever would stop a run at its start."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._scorer, self._reader = parts, parts.policy.spec.arch.scorer, parts.reader
        self._datasets, self._limits = parts.datasets, parts.limits
        self._harness = parts.harness
        self._replies = ReplyEncoder(parts.encoder, self._limits.of_prompts(), self._limits.of_rows())

    def summary(self, rows: int, gold_rows: int) -> Iterator[str]:
        with self._rewards() as rewards:
            for key, dataset in zip(("data.train", "data.eval"), self._datasets, strict=True):
                if not dataset:
                    yield f"{key}: none\n"
                    continue
                yield f"{key}: {len(dataset.ids):,} rows of {dataset.name}"
                usable = yield from self._survey(dataset, rows)
                if isinstance(self._harness, Environments):
                    yield from _first_episode(self._harness, usable[0])
                golden = [self._harness.prepare(row) for row in usable if row.columns.get("answer") is not None]
                golden = golden[:: -(-len(golden) // gold_rows) or 1]
                for reward in rewards[: -1 if isinstance(self._harness, MultiTurn) else None]:  # its own is last
                    yield "  " + on_gold(self._parts, reward, dataset, golden)
                yield ""
        if held_out := self._datasets.held_out:
            shared = shared_prompts(self._datasets.train, held_out)
            first = f", as {shared[0][1].where} with {shared[0][0].where}" if shared else ""
            count = f"{len(shared):,} of {len(held_out.ids):,}"
            yield f"Overlap: {count} evaluation rows share a prompt with training{first}"

    def row(self, id: int | None, completions: Sequence[str] = ()) -> Iterator[str]:
        """Of data.train; by default the first that is usable. `completions` are the replies of one episode."""
        train, held_out = self._datasets
        if id is None:
            id = next(self._usable(train, train.ids, {}))[0].id
        if not 0 <= id < len(train.rows):
            raise UserError(f"--row {id}: {train.name} has the rows 0 to {len(train.rows) - 1}.")
        yield from _fields(f"Row {id}", row := train.rows[id])
        if id not in train.ids:
            is_held = held_out and held_out.rows is train.rows and id in held_out.ids
            yield f"  It is not trained on, but {'held out' if is_held else 'left out by data.amounts or held_out'}."
        try:
            examples = self._encode(row)
        except SkipRow as skip:
            if completions:
                raise UserError(f"{row.where} is dropped, so no reply to it is ever scored: {skip}.") from None
            yield f"  It is dropped, because {skip}."
            return
        yield from self._shown(examples)
        if completions:
            with self._rewards():
                assert isinstance(self._parts.data, Rollouts)
                runner = self._parts.data.runner
                prompt = Prompt(self._harness.prepare(row), self._sequence(examples[0])[0], id)
                yield from on_typed(runner, self._parts.encoder, prompt, completions)
        elif isinstance(self._harness, Environments):
            yield from _first_episode(self._harness, row)

    def write(self, write: Callable[[list[dict[str, Any]]], None]) -> Iterator[str]:
        """Passes on each sequence of each training row, once however often data.amounts repeats it."""
        train, sequences = self._datasets.train, 0
        dropped: Dropped = {}
        for row, examples in self._usable(train, ids := np.unique(train.ids), dropped):
            for example in examples:
                tokens, mask = self._sequence(example)
                record = {"row_id": row.id, "where": redact_message(row.where), "input_ids": tokens, "loss_mask": mask}
                if "label" in example.values:
                    labels = example.values["label"].astype(int).tolist()
                    record["label"] = labels if self._scorer and self._scorer.kind == "steps" else labels[0]
                write([record])
            sequences += len(examples)
        lost = sum(map(len, dropped.values()))
        yield f"Wrote {sequences:,} sequences. Of {len(ids):,} training rows, {lost:,} are dropped and have no line"
        yield from _reasons(train, dropped)

    @contextlib.contextmanager
    def _rewards(self) -> Iterator[list[Reward]]:
        rewards = self._parts.rewards
        try:
            yield rewards
        finally:
            close_rewards(rewards)

    def _encode(self, row: Row) -> list[Example]:
        if self._reader:
            return self._reader.encode(row, self._replies)
        limit = self._limits.of_prompts(self._parts.config.rollout.max_new_tokens)
        ids = self._parts.encoder(self._harness.prepare(row), limit)
        return [Example(np.array([*ids, -1]), np.arange(len(ids) + 1) == len(ids))]

    def _sequence(self, example: Example) -> tuple[list[int], list[int]]:
        """Its ids and mask. A prompt's example, and a reward model's, end in a token that only holds a place."""
        ids, mask = example.tokens.tolist(), example.loss_mask.astype(int).tolist()
        if not self._reader:
            return ids[:-1], mask[:-1]
        return (ids[:-1], mask[1:]) if self._scorer else (ids, mask)

    def _usable(self, dataset: Dataset, ids: Iterable[int], dropped: Dropped) -> Iterator[tuple[Row, list[Example]]]:
        """As in training, a malformed row is an error among the first, and later it is dropped."""
        first, is_empty = strict_rows(dataset), True
        for id in map(int, ids):
            try:
                if dataset.withholds(row := dataset.rows[id]):
                    raise SkipRow(HELD_OUT)
                examples = self._encode(row)
            except SkipRow as skip:
                dropped.setdefault(skip.reason, []).append(id)
            except UserError:
                if id in first:
                    raise
                dropped.setdefault(_MALFORMED, []).append(id)
            else:
                is_empty = False
                yield row, examples
        if is_empty:
            reasons = "; ".join(map(str.strip, _reasons(dataset, dropped)))
            raise UserError(f"Every row of {dataset.name} that was tried is dropped: {reasons}.")

    def _survey(self, dataset: Dataset, most: int) -> Generator[str, None, list[Row]]:
        """Returns the rows that are usable, of those that it tried."""
        if len(dataset.parts) > 1:
            yield from (f"  {name}: {len(ids):,}" for name, ids in dataset.parts.items())
        total, usable, lengths = len(dataset.ids), list[Row](), []
        ids = dataset.ids[np.linspace(0, total - 1, min(most or total, total), dtype=int)]
        dropped: Dropped = {}
        for row, examples in self._usable(dataset, ids, dropped):
            if not usable:
                yield from _fields("The first usable row", row)
                yield from self._shown(examples)
            usable.append(row)
            scored = sum(len(example.targets_at) for example in examples)
            lengths.append((int(examples[0].targets_at[0]), scored, room_needed(examples)))
        yield f"  Of {len(ids):,} rows tried, {len(ids) - len(usable):,} would be dropped"
        yield from _reasons(dataset, dropped)
        columns = ["Prompt tokens"] + ["Scored tokens", "Tokens in a micro-batch"] * bool(self._reader)
        for name, values in zip(columns, zip(*lengths, strict=True), strict=False):
            low, median, high, top = np.percentile(values, [0, 50, 95, 100], method="higher")
            yield f"  {name}: least {low}, median {median}, 95% {high}, most {top}"
        return usable

    def _shown(self, examples: Sequence[Example]) -> Iterator[str]:
        """Text is shown by repr(), so that line breaks are seen and a terminal obeys nothing in it."""
        for ids, mask in map(self._sequence, examples):
            yield "  A sequence, with its loss mask:"
            for bit, run in itertools.groupby(zip(mask, ids, strict=True), lambda pair: pair[0]):
                yield f"    {bit}  {self._parts.source.tokenizer.decode([token for _, token in run])!r}"
        if not self._reader:
            yield "    1  (the sampled reply)"


def _fields(title: str, row: Row) -> Iterator[str]:
    yield f"  {title}, {row.where}:"
    for name, value in row.columns.items():
        yield f"    {name!r}{' (derived)' * (name in row.derived)}: {_short.repr(value)}"


def _reasons(dataset: Dataset, dropped: Dropped) -> Iterator[str]:
    for reason, ids in dropped.items():
        where = "" if reason == _MALFORMED else f", as {dataset.rows[ids[0]].where}"
        listed = ", ".join(map(str, ids[:_IDS_LISTED])) + ", ..." * (len(ids) > _IDS_LISTED)
        yield f"    {len(ids):,} because {reason}{where} (--row {listed})"


def _first_episode(envs: Environments, row: Row) -> Iterator[str]:
    """No environment is reset, so the observation is made up."""
    setup = envs.for_row(row := envs.prepare(row))
    for kind, arguments in setup.arguments.items():
        tools = [name for name, (owner, _) in setup.tools.items() if owner is kind]
        yield f"  Environment {kind.name} gets {', '.join(tools) or 'text'}; its reset gets {_short.repr(arguments)}"
    for sender in [{"role": "user"}] * bool(setup.text) + [{"role": "tool", "name": x} for x in [*setup.tools][:1]]:
        ids = envs.dialogue.between(row, [sender | {"content": "OBSERVATION"}], envs.dialogue.encode.stop_ids)
        yield f"  Between two replies, with a mask of 0: {envs.dialogue.encode.tokenizer.decode(ids)!r}"
