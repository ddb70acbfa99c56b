"""Everything that the page says about a run's rollouts: its findings, their evidence, and completions to search."""

import json
from collections.abc import Collection
from pathlib import Path

from jaxrl_llm.report.analysis.evidence import Pairs
from jaxrl_llm.report.analysis.phrases import Phrases
from jaxrl_llm.report.analysis.prompts import analyse_prompts, as_label
from jaxrl_llm.report.analysis.rewards import analyse_disagreement, analyse_length, analyse_truncation
from jaxrl_llm.report.analysis.samples import Samples, read_samples
from jaxrl_llm.report.conversation import Json, clip, spread
from jaxrl_llm.report.curves import rounded
from jaxrl_llm.run_format import EVAL_ROLLOUTS, ROLLOUTS

_SEARCHED_CHARACTERS = {"training": 450_000, "evaluation": 150_000}
_PER_GROUP, _SUSPECT_GROUPS = 8, 40


def analyse(folder: Path, pass_reward: float | None, learns_from_rewards: bool = True) -> Json:
    """Findings are about what rewards teach in training. An evaluation is shown by prompt, and can be searched."""
    found: Json = {"findings": [], "sets": {}}
    for name, files in (("training", ROLLOUTS), ("evaluation", EVAL_ROLLOUTS)):
        items, steps = read_samples(folder / files)
        if not items:
            continue
        prompts, findings = analyse_prompts(samples := Samples(items, pass_reward))
        suspects = {x["row"] for x in prompts["lists"].get("suspect", {}).get("shown", ())}
        read = {"episodes": len(items), "steps": len({x.step for x in items}), "of": steps}
        groups = _searchable(samples, suspects, _SEARCHED_CHARACTERS[name])
        found["sets"][name] = {"read": read, "prompts": prompts, "groups": groups}
        if name == "training":
            pairs = Pairs(samples)
            found["phrases"], about_phrases, holders = Phrases(samples).analyse()
            found["length"], about_length = analyse_length(pairs, holders)
            found["truncation"], about_truncation = analyse_truncation(pairs)
            found["disagreement"], about_rewards = analyse_disagreement(pairs)
            findings = about_phrases + about_length + about_rewards + findings + about_truncation
            found["findings"] = [x._asdict() for x in findings if learns_from_rewards]
    return dict(json.loads(json.dumps(found), parse_float=lambda text: rounded(float(text))))  # rounds every float


def _searchable(samples: Samples, suspects: Collection[int], characters: int) -> list[Json]:
    """The last group of each suspect row, and as many evenly spaced ones as fit."""

    def describe(group: range) -> Json:
        first = samples.items[group[0]]
        tags = {name: as_label(value) for name, value in first.columns.items()}
        row = {"row": first.row if isinstance(first.row, int) else None, "gold": clip(first.gold, 60), "columns": tags}
        return samples.example(*group[:_PER_GROUP]) | row

    def size(groups: list[range]) -> int:
        return len(json.dumps([*map(describe, groups)], ensure_ascii=False))

    latest = {row: group for group in samples.groups if (row := samples.items[group[0]].row) in suspects}
    probe = spread(samples.groups, 16)
    fitting = max(characters * len(probe) // size(probe), 2)
    chosen = {*spread([*latest.values()], min(_SUSPECT_GROUPS, fitting // 2))}
    chosen |= {*spread(samples.groups, fitting - len(chosen))}
    groups = sorted(chosen, key=lambda group: group[0])
    while len(groups) > 2 and size(groups) > 1.25 * characters:  # the probe missed the long ones
        groups = spread(groups, len(groups) * 3 // 4)
    return [*map(describe, groups)]
