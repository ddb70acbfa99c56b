"""Within groups: reward against length and truncation, and rewards that disagree."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxrl_llm.report.analysis.evidence import Finding, Pairs, Share
from jaxrl_llm.report.analysis.samples import Flags, Values
from jaxrl_llm.report.conversation import Json

# A reward of two values is a verdict, and longer completions may just be right more often.
_LONGER_WINS, _SURELY_WINS, _SURELY_WINS_A_VERDICT = 0.8, 0.7, 0.9
_CUT_OFF, _FINISHED_WINS, _OVERRULED = 0.25, 0.75, 0.2
_BINS, _DISAGREEMENTS = 5, 12


def analyse_length(pairs: Pairs, phrases: Sequence[Flags]) -> tuple[Json, list[Finding]]:
    """`phrases` says which completions hold each rewarded phrase. Those are held fixed, since they add length too."""
    kind = pairs.kind * 2 ** len(phrases) + sum(2**n * has for n, has in enumerate(phrases))
    longer, rows, findings = pairs.more(pairs.tokens), [], []
    alike, blamed = longer & pairs.same(kind), pairs.total
    for name, values in pairs.paid.items():
        share, levels = pairs.wins(values, alike), len(np.unique(values[~np.isnan(values)]))
        rows.append({"name": name, "all": pairs.wins(values, longer), "alike": share})
        if share.mean >= _LONGER_WINS and share.exceeds(_SURELY_WINS if levels > 2 else _SURELY_WINS_A_VERDICT):
            (early, late), blamed = (pairs.tokens[end].mean() for end in pairs.samples.ends), values
            text = (
                f"Of two completions that are otherwise alike, it prefers the longer {share} of the time, in "
                f"{share.size:,} groups. The mean length went from {early:,.1f} to {late:,.1f} tokens."
            )
            findings.append(Finding("length", f"The reward {name} pays for length", text, "length"))
    curves = {"all": _by_length(pairs, np.zeros_like(kind)), "alike": _by_length(pairs, kind)}
    example = pairs.example(alike & pairs.more(blamed), pairs.tokens[pairs.a] - pairs.tokens[pairs.b])
    return curves | {"rewards": rows, "example": example if findings else None}, findings


def analyse_truncation(pairs: Pairs) -> tuple[Json, list[Finding]]:
    cut, (early, late) = pairs.samples.column("truncated"), pairs.samples.ends
    wins, share = pairs.wins(pairs.total, pairs.less(cut)), Share(cut[late].mean(), len(set(pairs.group[late])))
    text = (
        f"{share} of the latest completions reach the limit, and a finished one beats a cut-off one {wins} of the "
        "time. The model is being taught to be short. If that is not meant, raise rollout.max_new_tokens."
    )
    finding = Finding("truncation", "Many completions are cut off, and lose for it", text, "length")
    is_found = share.exceeds(_CUT_OFF) and wins.exceeds(_FINISHED_WINS)
    return {"early": cut[early].mean(), "late": share.mean, "wins": wins}, [finding] if is_found else []


def analyse_disagreement(pairs: Pairs) -> tuple[list[Json], list[Finding]]:
    """A reward with weight 0 counts too, since it often shows what the others miss."""
    rows, findings = list[Json](), []
    for (one, x), (other, y) in itertools.combinations((pairs.samples.rewards | pairs.paid).items(), 2):
        if (share := pairs.wins(-y, pairs.more(x))).size:
            example = pairs.example(pairs.more(x) & pairs.less(y))
            rows.append({"names": [one, other], "share": share, "example": example})
    if rows and (verdicts := pairs.samples.verdicts) and verdicts.answers:
        better = pairs.more(verdicts.solved)
        if (share := pairs.share(overruled := pairs.less(pairs.total), better)).exceeds(_OVERRULED):
            name = max(pairs.paid, key=lambda name: pairs.less(pairs.paid[name])[better & overruled].sum())
            text = (
                f"A wrong answer gets a higher total than a right one {share} of the time, in {share.size:,} groups "
                "that have both. Lower its weight in reward.weights, or mend it."
            )
            findings.append(Finding("overruled", f"The reward {name} outweighs being right", text, "disagreement"))
    return sorted(rows, key=lambda row: -row["share"].mean * row["share"].size)[:_DISAGREEMENTS], findings


def _by_length(pairs: Pairs, kind: Values) -> list[float | None]:
    """The reward above that of the others of its group and kind, from the shortest completions to the longest."""
    lead = pairs.total[pairs.a] - pairs.total[pairs.b]
    among = pairs.same(kind) & ~pairs.same(pairs.tokens) & ~np.isnan(lead)
    own = pairs.a[among]
    counts, shorter, leads = (np.bincount(own, x) for x in (None, pairs.more(pairs.tokens)[among], lead[among]))
    has = counts > 0
    bins = np.minimum(shorter[has] / counts[has] * _BINS, _BINS - 1).astype(int)
    return [(leads[has] / counts[has])[bins == n].mean() if n in bins else None for n in range(_BINS)]
