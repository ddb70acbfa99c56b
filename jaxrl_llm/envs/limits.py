"""The config's `env` keys that bound an episode."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    max_turns: int = 8
    turn_tokens: int = 0
    observation_tokens: int = 1024
    timeout_seconds: float = 60.0
    episode_seconds: float = 600.0
    concurrency: int = 256
    max_failures: float = 0.5
    error_reward: float = 0.0
