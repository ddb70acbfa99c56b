"""Shares with a test of significance, and the comparisons within groups that most of them come from."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxrl_llm.report.analysis.samples import Flags, Samples, Values
from jaxrl_llm.report.conversation import Json

Chosen = Bool[np.ndarray, " pairs"]

_CHANCE = 0.01  # that a share passes a test when its true value is at the level
_NEIGHBOURS = 7  # so a group of eight has all its pairs, and a large one not too many


class Finding(NamedTuple):
    kind: str
    title: str
    text: str
    evidence: str  # the id of a part of the page


class Share(NamedTuple):
    """The mean of independent values from 0 to 1, one for each group or prompt."""

    mean: float = 0.0
    size: int = 0

    def exceeds(self, level: float, tests: int = 1) -> bool:
        """Whether the true mean is surely above `level`, by Chernoff-Hoeffding with Bonferroni's correction."""
        if not self.mean > level > 0:
            return False
        divergence = sum(p * math.log(p / q) for p, q in ((self.mean, level), (1 - self.mean, 1 - level)) if p > 0)
        return bool(self.size * divergence >= math.log(tests / _CHANCE))

    def __str__(self) -> str:
        return f"{self.mean:.0%}"


class Pairs:
    """Two completions of one prompt in one step, in both orders. Only such differences teach a policy anything."""

    def __init__(self, samples: Samples) -> None:
        self.samples, self.total, self.tokens = samples, samples.column("reward"), samples.column("tokens")
        self.group = np.repeat(np.arange(len(samples.groups)), list(map(len, samples.groups)))
        near = [np.flatnonzero(self.group[gap:] == self.group[:-gap]) for gap in range(1, _NEIGHBOURS + 1)]
        first, second = np.concatenate(near), np.concatenate([x + gap for gap, x in enumerate(near, 1)])
        self.a, self.b = np.concatenate([first, second]), np.concatenate([second, first])

    def more(self, values: Values | Flags) -> Chosen:
        return values[self.a] > values[self.b]

    def less(self, values: Values | Flags) -> Chosen:
        return values[self.a] < values[self.b]

    def same(self, values: np.ndarray) -> Chosen:
        return values[self.a] == values[self.b]

    def share(self, wins: Chosen, among: Chosen) -> Share:
        """A group's pairs aren't independent, so each group counts once."""
        groups = self.group[self.a[among]]
        counts, won = np.bincount(groups), np.bincount(groups, wins[among])
        each = won[counts > 0] / counts[counts > 0]
        return Share(float(each.mean()), len(each)) if len(each) else Share()

    def wins(self, values: Values, among: Chosen) -> Share:
        """How often the first has the higher value, where they differ."""
        more = self.more(values)
        return self.share(more, among & (more | self.less(values)))

    def example(self, among: Chosen, fit: np.ndarray | None = None) -> Json | None:
        """The pair with the highest `fit`, or the latest."""
        if not len(chosen := np.flatnonzero(among)):
            return None
        best = chosen[np.argmax((self.a if fit is None else fit)[chosen])]
        return self.samples.example(self.a[best], self.b[best])

    @cached_property
    def right(self) -> Values:
        """Whether it gave the right answer, as far as that can be told from its text."""
        if (verdicts := self.samples.verdicts) and verdicts.answers:
            is_graded = any(x.extracted for x in self.samples.items)
            golds = [answer == x.gold for answer, x in zip(verdicts.answers, self.samples.items, strict=True)]
            return np.nan_to_num(verdicts.solved) if is_graded else np.array(golds, float)
        return np.array([bool(x.gold) and x.gold in x.text for x in self.samples.items], float)

    @cached_property
    def kind(self) -> np.ndarray:
        """Completions of one kind are both right or both wrong, and both finished or both cut off."""
        found = [sum(word in x.text for word in x.gold.split()[:16]) for x in self.samples.items]
        return self.right + 2 * self.samples.column("truncated") + 4 * np.array(found)

    @cached_property
    def paid(self) -> dict[str, Values]:
        """Each reward that moves the total, with the sign of its weight. The lines don't hold the weights."""
        rewards, has = self.samples.rewards, ~np.isnan(self.total)
        table = np.nan_to_num(np.stack(list(rewards.values()), 1)[has])
        weights = np.linalg.lstsq(table, self.total[has])[0]
        return {
            name: np.sign(weight) * values
            for (name, values), weight, column in zip(rewards.items(), weights, table.T, strict=True)
            if has.any() and abs(weight) * column.std() > 0.01 * self.total[has].std() + 1e-9
        }
