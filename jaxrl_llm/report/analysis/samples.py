"""A bounded sample of a run's episodes, and which of them solved their prompt."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxrl_llm.report.completions import BYTES_READ, episodes_in, read_start, step_files
from jaxrl_llm.report.conversation import Json, as_text, clip, sampled, sampled_tokens, spread
from jaxrl_llm.report.curves import rounded

Values = Float[np.ndarray, " episodes"]  # NaN where there is none
Flags = Bool[np.ndarray, " episodes"]

_BYTES, _EPISODES, _FEWEST_STEPS, _MOST_STEPS = 256 << 20, 40_000, 6, 500
_GOLD_COLUMNS = ("label", "target", "solution")  # for rows without an `answer`
_ANSWER_CHARACTERS, _CALIBRATION_EPISODES, _CORRELATION = 200, 1000, 0.7
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
# Ways in which a user's reward may find the answer in a completion. Each also gets the gold answer.
_READERS: tuple[Callable[[str, str], str], ...] = (
    lambda text, gold: text[-_ANSWER_CHARACTERS:],
    lambda text, gold: "".join(_NUMBER.findall(text[-_ANSWER_CHARACTERS:])[-1:]),
    lambda text, gold: "".join(_NUMBER.findall(text[:_ANSWER_CHARACTERS])[:1]),
    lambda text, gold: "".join(text[-_ANSWER_CHARACTERS:].split()[-1:]).strip(".!*"),
    lambda text, gold: text[: len(gold)],
)


class Sample(NamedTuple):
    step: int
    group: int  # in its step
    row: int | str  # its id, or else its prompt
    prompt: str
    text: str  # all that the model wrote
    gold: str
    extracted: Json
    columns: Json
    reward: float
    rewards: dict[str, float]
    advantage: float
    tokens: int
    truncated: bool

    def as_reply(self) -> Json:
        numbers = {"reward": rounded(self.reward), "advantage": rounded(self.advantage), "tokens": self.tokens}
        rewards = {name: rounded(value) for name, value in self.rewards.items()}
        return numbers | {"text": clip(self.text), "rewards": rewards, "truncated": self.truncated}


class Verdicts(NamedTuple):
    solved: Values
    meaning: str  # of solved, for people
    answers: Sequence[str] = ()  # that the episodes gave, if those can be read


@dataclasses.dataclass
class Samples:
    """The episodes are in the order of their steps, and those of a group are next to each other."""

    items: Sequence[Sample]
    pass_reward: float | None = None

    def column(self, name: str) -> np.ndarray:
        return np.array([getattr(x, name) for x in self.items], float)

    @cached_property
    def groups(self) -> list[range]:
        sizes = (len([*group]) for _, group in itertools.groupby(self.items, lambda x: (x.step, x.group)))
        return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)])))

    @cached_property
    def rewards(self) -> dict[str, Values]:
        names = dict.fromkeys(name for x in self.items for name in x.rewards)
        return {name: np.array([x.rewards.get(name, math.nan) for x in self.items]) for name in names}

    @cached_property
    def ends(self) -> tuple[Flags, Flags]:
        """The first tenth of the steps, where a policy changes fastest, and the last quarter."""
        steps = np.unique(step := self.column("step"))
        return step <= steps[(len(steps) - 1) // 10], step >= steps[-math.ceil(len(steps) / 4)]

    @cached_property
    def verdicts(self) -> Verdicts | None:
        """Which episodes are right, by a grader that names the answer it found, or else by `_best_reading`."""
        binary = {k: x for k, x in self.rewards.items() if np.isin(x[~np.isnan(x)], (-1, 0, 1)).all()}
        named = {name for x in self.items for name in x.extracted}
        if graders := [name for name in binary if name in named]:
            values = np.fmax.reduce([binary[name] for name in graders])
            found = (next((x.extracted[name] for name in graders if name in x.extracted), "") for x in self.items)
            return Verdicts(_is(values, 1), f"{' or '.join(graders)} gives 1", list(map(as_text, found)))
        name, answers = self._best_reading()
        if self.pass_reward is not None:
            passes = _is(np.minimum(self.column("reward"), self.pass_reward), self.pass_reward)
            return Verdicts(passes, f"the reward is at least {self.pass_reward:g}", answers)
        if answers and name not in binary:
            right = [answer == x.gold if x.gold else math.nan for answer, x in zip(answers, self.items, strict=True)]
            return Verdicts(np.array(right, float), "the completion gives the row's answer", answers)
        name = name if answers else next((k for k, x in binary.items() if self._says_solved(x)), "")
        return Verdicts(_is(binary[name], 1), f"{name} gives 1", answers) if name in binary else None

    def example(self, *indices: int) -> Json:
        """Some completions of one group, as the page shows a group."""
        first, replies = self.items[indices[0]], [self.items[n].as_reply() for n in indices]
        return {"step": first.step, "prompt": clip(first.prompt), "replies": replies}

    def _says_solved(self, values: Values) -> bool:
        """Whether a reward's 1 means solved. A penalty never gives 1, or its 1 lowers the total."""
        if not (values == 1).any():
            return len(self.rewards) == 1 and not (values == -1).any()  # a lone reward that is always 0
        total = self.column("reward")
        return bool(np.nansum((values - np.nanmean(values)) * total) > 0 or np.nanmin(values) == 1)

    def _best_reading(self) -> tuple[str, list[str]]:
        """The reward that one of `_READERS` explains best, and the answers that this reader finds."""
        some = spread([n for n, x in enumerate(self.items) if x.gold], _CALIBRATION_EPISODES)
        best: tuple[float, str, Any] = (_CORRELATION, "", None)
        for read in _READERS:
            right = np.array([read(x.text.strip(), x.gold) == x.gold for x in map(self.items.__getitem__, some)])
            for name, values in self.rewards.items():
                has = ~np.isnan(own := values[some])
                varies = has.any() and right[has].std() and own[has].std()
                if varies and (correlation := np.corrcoef(right[has], own[has])[0, 1]) > best[0]:
                    best = correlation, name, read
        _, name, read = best
        return name, [read(x.text.strip(), x.gold) for x in self.items] if read else []


def read_samples(folder: Path) -> tuple[list[Sample], int]:
    """Reads evenly spaced steps, or the first groups of large ones. Also returns how many steps there are."""
    if not (files := step_files(folder)):
        return [], 0
    last = read_start(files[-1][1], BYTES_READ)  # its size shows how many steps fit the limits
    episodes = sum(1 for _ in itertools.islice(episodes_in(last), _EPISODES))
    fitting = min(_BYTES // len(last), _EPISODES // episodes) if episodes else _MOST_STEPS
    chosen = spread(files, min(max(fitting, _FEWEST_STEPS), _MOST_STEPS))
    size, count, samples = min(2 * _BYTES // len(chosen), BYTES_READ), 2 * _EPISODES // len(chosen), []
    for step, path in chosen:
        samples += [_sample(step, lines) for lines in itertools.islice(episodes_in(read_start(path, size)), count)]
    return samples, len(files)


def _sample(step: int, lines: Sequence[Json]) -> Sample:
    main, prompt = lines[-1], as_text(lines[-1].get("prompt"))
    columns, rewards, extracted = (_mapping(main.get(name)) for name in ("columns", "rewards", "extracted"))
    golds = (main.get("answer"), *map(columns.get, _GOLD_COLUMNS))
    written = (x.get("content") for line in lines for x in sampled(line) if x.get("role") == "assistant")
    return Sample(
        step=step,
        group=group if isinstance(group := main.get("group"), int) else 0,
        row=row if isinstance(row := main.get("row_id"), int) else prompt,
        prompt=prompt,
        text="\n".join(map(as_text, written)),
        gold=as_text(next((gold for gold in golds if gold is not None), None)).strip(),
        extracted=extracted,
        columns=columns,
        reward=_number(main.get("reward")),
        rewards={name: _number(x) for name, x in (rewards or {"reward": main.get("reward")}).items()},
        advantage=_number(main.get("advantage")),
        tokens=sampled_tokens(lines),
        truncated=main.get("finish_reason") == "length",
    )


def _mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _number(value: object) -> float:
    return value if isinstance(value, int | float) and abs(value) < 1e100 else math.nan


def _is(values: Values, wanted: float) -> Values:
    return np.where(np.isnan(values), np.nan, values == wanted)
