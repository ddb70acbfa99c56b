"""Each prompt's solve rate over time, slices by the rows' columns, and labels that look wrong."""

import collections
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_llm.report.analysis.evidence import Finding, Share
from jaxrl_llm.report.analysis.phrases import WORD
from jaxrl_llm.report.analysis.samples import Sample, Samples, Values
from jaxrl_llm.report.conversation import Json, spread

_BINS, _SHOWN, _CHARACTERS, _SLICE_VALUES, _SLICES, _TRAITS = 16, 200, 160, 12, 8, 5
_TRIES, _AGREED = 4, 0.75  # a prompt's latest completions, and how many of them give one wrong answer
_MASTERED, _SUSPECTS, _CLEAR_CUT, _HOPELESS = 0.6, 0.02, 0.6, 0.9


class Prompt(NamedTuple):
    last: Sample
    indices: np.ndarray  # of its episodes that have a score
    rate: float | None  # of its latest tries, if the second half of the run has enough
    usual: str  # the wrong answer that most of those tries agree on


def analyse_prompts(samples: Samples) -> tuple[Json, list[Finding]]:
    """Without verdicts, the reward stands in for the solve rate."""
    verdicts, step = samples.verdicts, samples.column("step")
    values, steps = verdicts.solved if verdicts else samples.column("reward"), np.unique(step)
    bins = np.array_split(steps, min(_BINS, len(steps)))
    place = np.searchsorted([some[-1] for some in bins], step)
    prompts = _prompts(samples, values)
    suspects, traits, findings = _wrong_labels(prompts) if verdicts else ([], [], [])

    def describe(prompt: Prompt) -> Json:
        own, last = prompt.indices, prompt.last
        counts, sums = (np.bincount(place[own], x, len(bins)) for x in (None, values[own]))
        return {
            "row": last.row if isinstance(last.row, int) else None,
            "text": "…" * (len(last.prompt) > _CHARACTERS) + last.prompt[-_CHARACTERS:],  # a shared part comes first
            "gold": last.gold[:40],
            "usual": prompt.usual[:40],
            "tries": len(own),
            "mean": values[own].mean(),
            "cells": [float(f"{x / n:.3g}") if n else None for x, n in zip(sums, counts, strict=True)],
        }

    lists: dict[str, list[Prompt]] = {"suspect": suspects, "never": [], "sometimes": [], "always": []}
    for mean, prompt in sorted(((values[x.indices].mean(), x) for x in prompts), key=lambda pair: pair[0]):
        lists[{0: "never", 1: "always"}.get(mean, "sometimes") if verdicts else "sometimes"].append(prompt)
    return {
        "meaning": verdicts and verdicts.meaning,
        "bins": [[int(some[0]), int(some[-1])] for some in bins],
        "lists": {k: {"size": len(x), "shown": [*map(describe, spread(x, _SHOWN))]} for k, x in lists.items() if x},
        "traits": traits,
        "slices": _slices(samples, values),
    }, findings


def _prompts(samples: Samples, values: Values) -> list[Prompt]:
    by_row, late = collections.defaultdict(list), samples.ends[1]
    answers = samples.verdicts.answers if samples.verdicts else ()
    for n in np.flatnonzero(~np.isnan(values)).tolist():
        by_row[samples.items[n].row].append(n)
    cut, solved, middle = samples.column("truncated") > 0, late & (values == 1), np.median(samples.column("step"))
    # The answer of a cut-off completion counts only if most of the right ones are cut off too.
    is_whole = ~cut | (2 * np.sum(cut & solved) > solved.sum())
    prompts = []
    for indices in by_row.values():
        last = samples.items[indices[-1]]
        latest = [n for n in indices if late[n] or samples.items[n].step == last.step >= middle]
        wrong = [answers[n] for n in latest if answers and not values[n]]
        [(usual, count)] = collections.Counter(wrong).most_common(1) or [("", 0)]
        is_usual = wrong and count >= _AGREED * len(latest) and any(is_whole[n] for n in indices if answers[n] == usual)
        rate = float(values[latest].mean()) if len(latest) >= _TRIES else None
        prompts.append(Prompt(last, np.array(indices), rate, usual if is_usual else ""))
    return prompts


def _wrong_labels(prompts: Sequence[Prompt]) -> tuple[list[Prompt], list[Json], list[Finding]]:
    """A model that has learnt its task is sure of the true answer where a label is wrong. It can be as sure on a kind
    of prompt that it has not learnt, but those prompts have something in common, and so are set aside."""
    rates = {x.last.row: x.rate for x in prompts if x.rate is not None}
    if (hopeless := Share([*rates.values()].count(0) / max(len(rates), 1), len(rates))).exceeds(_HOPELESS):
        text = (
            f"{hopeless} of the latest {len(rates):,} prompts got no right answer, so there is little to learn from. "
            "Read some completions: does the reward find their answers? If so, start with easier prompts."
        )
        return [], [], [Finding("unsolved", "Almost no prompt is solved", text, "prompts")]
    tried = [x for x in prompts if x.last.row in rates]
    is_unsolved = {row: rate < 0.5 for row, rate in rates.items()}
    rest, traits = _without_hard_kinds(tried, is_unsolved)
    unsolved = [x for x in rest if is_unsolved[x.last.row]]
    suspects = [x for x in unsolved if x.usual and x.last.gold]
    share = Share(len(suspects) / max(len(rest), 1), len(rest))
    is_mastered = sum(is_unsolved.values()) <= (1 - _MASTERED) * len(tried)
    if not (is_mastered and share.exceeds(_SUSPECTS) and len(suspects) >= _CLEAR_CUT * len(unsolved)):
        return [], traits, []
    text = (
        f"On {len(suspects):,} of {len(rest):,} prompts ({share}) the model keeps giving one answer that is marked "
        f"wrong, while it solves {len(rest) - len(unsolved):,} of the others. No word or length sets these prompts "
        "apart. Check their labels, and how the reward compares answers."
    )
    title = f"{len(suspects):,} prompts seem to have wrong labels"
    return suspects, traits, [Finding("labels", title, text, "prompts")]


def _without_hard_kinds(
    prompts: list[Prompt], is_unsolved: Mapping[int | str, bool]
) -> tuple[list[Prompt], list[Json]]:
    """Sets aside the prompts of each trait that goes with failure: a word, a size of number, or a length."""
    lengths = np.quantile([len(x.last.prompt) for x in prompts] or [0], [0.5, 0.75, 0.85, 0.9, 0.95]).astype(int)
    traits, found = {}, list[Json]()
    for text, row in ((x.last.prompt, x.last.row) for x in prompts):
        traits[row] = {f"with “{word[:40]}”" for word in set(WORD.findall(text[-2000:].lower()))}
        traits[row] |= {f"with a number of {len(digits)} digits" for digits in re.findall(r"\d+", text[-2000:])}
        traits[row] |= {f"of over {length:,} characters" for length in lengths if len(text) > length}
    while prompts and len(found) < _TRAITS:
        rows = [x.last.row for x in prompts]
        sizes = collections.Counter(itertools.chain(*map(traits.__getitem__, rows)))
        failed = collections.Counter(trait for row in rows if is_unsolved[row] for trait in traits[row])
        usual = sum(map(is_unsolved.__getitem__, rows)) / len(rows)
        shares = {trait: Share(count / sizes[trait], sizes[trait]) for trait, count in failed.items()}
        hard = [(x.mean**2 * x.size, k) for k, x in shares.items() if x.mean >= 0.5 and x.exceeds(usual, len(sizes))]
        if not hard:
            break
        found.append({"trait": (trait := max(hard)[1]), "unsolved": shares[trait]})
        prompts = [x for x in prompts if trait not in traits[x.last.row]]
    return prompts, found


def _slices(samples: Samples, values: Values) -> list[Json]:
    """Splits the results by each of the rows' columns that has only a few values."""
    columns: dict[str, dict[str, list[int]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for group in samples.groups:
        for name, value in samples.items[group[0]].columns.items():
            columns[name][as_label(value)] += group

    def describe(label: str, own: list[int]) -> Json:
        scored = (values[own][end[own] & ~np.isnan(values[own])] for end in samples.ends)
        early, late = (x.mean() if len(x) else None for x in scored)
        prompts, tokens = len({samples.items[n].row for n in own}), np.mean([samples.items[n].tokens for n in own])
        return {"value": label, "prompts": prompts, "early": early, "late": late, "tokens": round(tokens)}

    few = [(name, found) for name, found in columns.items() if 1 < len(found) <= _SLICE_VALUES][:_SLICES]
    return [{"column": name, "values": [describe(*item) for item in sorted(found.items())]} for name, found in few]


def as_label(value: object) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:64]
