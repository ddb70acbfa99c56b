"""The rewards that an episode's own environments or agent gave it."""

import math
from collections.abc import Callable

from jaxrl_llm.rewards.adapters import RewardAdapter
from jaxrl_llm.rewards.interface import RewardInput, Score
from jaxrl_llm.rewards.scoring import Reward


def environment_reward(combine: str, has_graders: bool = False) -> Reward:
    """Each turn's reward belongs to its last token. With `last`, only that of the last answered turn counts.

    What plain tools give is no verdict on an episode, so it doesn't make up for graders that give none. An
    environment's `step` is its reward function, and the episode is blamed when it raises or is late.
    """

    def score(item: RewardInput) -> Score:
        if not (transcript := item.transcript) or transcript["turn_rewards"] is None:
            return Score()
        if transcript["ending"] == "failure" or transcript["counts"].get("outages"):
            return Score(failure="error")
        by_token = [0.0] * len(item.ids)
        turns = list(zip(transcript["turn_ends"], transcript["turn_rewards"], strict=False))
        for end, reward in turns[-1:] if combine == "last" else turns:
            by_token[end] = reward
        if transcript["counts"].get("crashes"):
            failure = "error" if transcript["counts"]["failures"] else "timeout"
            return Score(min(0.0, math.fsum(by_token)), failure=failure)
        is_aside = has_graders and transcript["has_only_tools"]
        return Score(math.fsum(by_token), extras=transcript["metadata"] or None, by_token=by_token, is_aside=is_aside)

    return _of_each("environment", score)


def agent_reward() -> Reward:
    """What the agent returned. If the agent failed, the episode is blamed, unless the policy had no part in it."""

    def score(item: RewardInput) -> Score:
        transcript = item.transcript or {}
        if "error" not in transcript:
            return Score(transcript.get("reward"), extras=transcript.get("metadata") or None)
        is_blamed = transcript["ending"] != "failure" and not transcript["counts"]["outages"]
        return Score(0.0 if is_blamed else None, failure="timeout" if transcript["counts"]["timeouts"] else "error")

    return _of_each("agent", score)


def _of_each(name: str, score: Callable[[RewardInput], Score]) -> Reward:
    return Reward(name, lambda items: list(map(score, items)), RewardAdapter("batch"))
