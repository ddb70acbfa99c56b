"""The rewards that an episode's environments gave, as one more reward function."""

import math
from collections.abc import Sequence

from jaxrl_llm.rewards.forms import Form
from jaxrl_llm.rewards.runners import InPlace
from jaxrl_llm.rewards.samples import Options, Sample, Score
from jaxrl_llm.rewards.scoring import Reward


def environment_reward(combine: str, has_graders: bool = False) -> Reward:
    """Each turn's reward belongs to its reply's last token. With `last`, only that of the last answered turn counts.

    What plain tools give is no verdict on an episode, so it doesn't make up for graders that give none. An
    environment's `step` is its reward function, and the episode answers for it when it raises or is late.
    """

    def score(sample: Sample) -> Score:
        if not (played := sample.played) or played["turn_rewards"] is None:
            return Score()
        if played["ending"] == "failure" or played["counts"].get("outages"):
            return Score(failure="error")
        by_token, turns = [0.0] * len(sample.ids), list(zip(played["turn_ends"], played["turn_rewards"], strict=False))
        for end, reward in turns[-1:] if combine == "last" else turns:
            by_token[end] = reward
        if played["counts"].get("crashes"):
            return Score(min(0.0, math.fsum(by_token)), failure="error" if played["counts"]["failures"] else "timeout")
        is_aside = has_graders and played["has_only_tools"]
        return Score(math.fsum(by_token), extras=played["metadata"] or None, by_token=by_token, is_aside=is_aside)

    def function(samples: Sequence[Sample]) -> list[Score]:
        return list(map(score, samples))

    return Reward("environment", function, Form("batch"), InPlace(function), Options().timeout_seconds, 0.0)
