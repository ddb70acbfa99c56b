"""The metrics of a batch of episodes, in training and in evaluation."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence

from jaxrl_llm.rollouts.episodes import ENDINGS, Episode


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Means are over the episodes that have the score. A mean of nothing is left out."""
    groups = _rewards_by_group(episodes)
    rewards = [reward for group in groups for reward in group]
    lengths = [sum(sum(x.loss_mask) for x in episode.sequences) for episode in episodes]
    metrics = {
        "reward/missing": 1 - len(rewards) / len(episodes),
        "reward/errors": _failures(episodes, "error"),
        "reward/timeouts": _failures(episodes, "timeout"),
        "reward/retries": sum(score.is_retried for episode in episodes for score in episode.scores.values()),
        "rollout/length": statistics.fmean(lengths),
        "rollout/length/max": max(lengths),
        "rollout/truncated": statistics.fmean(episode.finish_reason == "length" for episode in episodes),
    }
    if rewards:
        metrics["reward/mean"], metrics["reward/std"] = statistics.fmean(rewards), statistics.pstdev(rewards)
        metrics["reward/tied_groups"] = statistics.fmean(min(group) == max(group) for group in groups)
    return metrics | _by_function(episodes, "reward") | _of_environments(episodes)


def eval_metrics(
    episodes: Sequence[Episode], sizes: Mapping[str, int], has_passes: bool = False, pass_reward: float | None = None
) -> dict[str, float]:
    """For all the prompts, and for each set if there are several. `sizes` has each set's prompt count, in order."""

    def of(some: Sequence[Episode]) -> dict[str, float]:
        metrics = _evaluated(some)
        passes = pass_at_k(some, pass_reward) if has_passes and "eval/reward" in metrics else {}
        return metrics | {f"eval/{name}": value for name, value in passes.items()}

    metrics, start, samples = of(episodes), 0, len(episodes) // sum(sizes.values())
    for name, size in sizes.items() if len(sizes) > 1 else ():
        own = of(episodes[start : (start := start + size * samples)])
        metrics |= {key.replace("eval/", f"eval/{name}/", 1): value for key, value in own.items()}
    return metrics


def _evaluated(episodes: Sequence[Episode]) -> dict[str, float]:
    """A prompt's samples aren't independent, so the mean and its standard error are over prompts."""
    both, means = episode_metrics(episodes), [statistics.fmean(group) for group in _rewards_by_group(episodes)]
    metrics = {"eval/length": both["rollout/length"], "eval/truncated": both["rollout/truncated"]}
    metrics |= {f"eval/{name}": both[f"reward/{name}"] for name in ("missing", "errors", "timeouts")}
    if means:
        metrics["eval/reward"] = statistics.fmean(means)
    if len(means) > 1:
        metrics["eval/reward_stderr"] = statistics.stdev(means) / math.sqrt(len(means))
    metrics |= {f"eval/{name}": value for name, value in both.items() if name.startswith("env/")}
    return metrics | _by_function(episodes, "eval/reward")


def _of_environments(episodes: Sequence[Episode]) -> dict[str, float]:
    """Means over the episodes, except that failures and timeouts are totals."""
    if not (found := [episode.transcript for episode in episodes if episode.transcript]):
        return {}
    sequences = [x.transcript for episode in episodes for x in episode.sequences if x.transcript]
    return {
        "env/turns": sum(len(x["turn_ends"]) for x in sequences) / len(found),
        "env/observation_tokens": sum(x["loss_mask"].count(0) for x in sequences) / len(found),
        **({"env/sequences": len(sequences) / len(found)} if "request" in found[0] else {}),
        **{f"env/{name}": statistics.fmean(x["counts"][name] for x in found) for name in ("tool_calls", "errors")},
        **{f"env/{name}": sum(x["counts"][name] for x in found) for name in ("failures", "timeouts")},
        **{f"env/ended/{ending}": statistics.fmean(x["ending"] == ending for x in found) for ending in ENDINGS},
        "time/env": max(x["seconds"] for x in found),
    }


def has_verdict(episode: Episode) -> bool:
    """Whether it has a single score of 1 for right, or 0 or -1 for wrong. Having no reward at all also counts."""
    return episode.reward is None or _grades(episode) in ([1], [0], [-1])


def pass_at_k(episodes: Sequence[Episode], least: float | None) -> dict[str, float]:
    """The chance that one of k completions passes, estimated without bias from n >= k (arXiv:2107.03374).

    To pass is to have a reward of at `least`, or without that a verdict of right, and to have made no reward fail.
    k is each power of two, and n itself. A prompt with fewer than k scored completions doesn't count towards that k.
    """
    failures = collections.defaultdict(list)
    for episode in episodes:
        if any(score.is_blamed for score in episode.scores.values()):
            failures[episode.group].append(True)
        elif episode.reward is not None:
            failures[episode.group].append(_grades(episode) != [1] if least is None else episode.reward < least)
    counts = [(len(group), sum(group)) for group in failures.values()]
    most = max(n for n, _ in counts)
    return {
        f"pass@{k}": statistics.fmean(1 - math.comb(failed, k) / math.comb(n, k) for n, failed in counts if n >= k)
        for k in sorted({most, *(2**power for power in range(most.bit_length()))})
    }


def _grades(episode: Episode) -> list[float]:
    return [score.value for score in episode.scores.values() if score.value is not None and not score.is_aside]


def _rewards_by_group(episodes: Sequence[Episode]) -> list[list[float]]:
    groups = collections.defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            groups[episode.group].append(episode.reward)
    return list(groups.values())


def _by_function(episodes: Sequence[Episode], prefix: str) -> dict[str, float]:
    values = collections.defaultdict(list)
    for name, score in (item for episode in episodes for item in episode.scores.items()):
        if score.value is not None:
            values[f"{prefix}/{name}"].append(score.value)
        for key, extra in (score.extras or {}).items():
            values[f"{prefix}/{name}/{key}"].append(extra)
    return {name: statistics.fmean(found) for name, found in values.items()}


def _failures(episodes: Sequence[Episode], kind: str) -> int:
    return sum(score.failure == kind for episode in episodes for score in episode.scores.values())
