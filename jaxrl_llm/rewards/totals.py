"""From each function's scores to a completion's reward. A completion gains nothing by making its reward fail."""

import math
from collections.abc import Mapping, Sequence

from jaxrl_llm.rewards.interface import Score, Scores

Weights = Mapping[str, float]  # by the reward's name


def with_stand_ins(scores: Sequence[Score], weight: float) -> list[Score]:
    """One function's scores for a batch. A completion that made it fail gets the worst one, or 0 if that is worse.

    So do the numbers that are logged beside the score, which keeps the completion in their means.
    """
    if not any(score.is_blamed for score in scores):
        return list(scores)
    worst = (max if weight < 0 else min)(0.0, *(score.value for score in scores if score.value is not None))
    extras: dict[str, float] = {}
    for score in scores:
        extras |= {key: min(value, extras.get(key, 0.0)) for key, value in (score.extras or {}).items()}
    return [x._replace(value=worst, extras=extras or None, by_token=None) if x.is_blamed else x for x in scores]


def totals(group: Sequence[Scores], weights: Weights) -> list[float | None]:
    """A completion that is blamed for any failure gets its group's lowest, whatever the other functions gave it."""
    sums = [_total(scores, weights) for scores in group]
    lowest = min((value for value in sums if value is not None), default=None)
    return [lowest if _is_blamed(scores) else value for scores, value in zip(group, sums, strict=True)]


def total_by_token(scores: Scores, weights: Weights) -> list[float]:
    """The part of a completion's total that per-token rewards gave; empty if there is none."""
    rows = [[weight * x for x in row] for name, weight in weights.items() if (row := scores[name].by_token)]
    return [] if _is_blamed(scores) else [math.fsum(column) for column in zip(*rows, strict=True)]


def _total(scores: Scores, weights: Weights) -> float | None:
    """The weighted sum of the scores that apply. None if none does, or if an outage kept one away."""
    terms = [weight * value for name, weight in weights.items() if (value := scores[name].value) is not None]
    applies = any(score.value is not None and not score.is_aside for score in scores.values())
    is_whole = not any(score.failure and score.value is None for score in scores.values())
    return math.fsum(terms) if applies and is_whole else None


def _is_blamed(scores: Scores) -> bool:
    return any(score.is_blamed for score in scores.values())
