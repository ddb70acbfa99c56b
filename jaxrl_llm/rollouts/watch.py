"""Notices when a run's completions have little or nothing to teach."""

import dataclasses
import logging
from collections.abc import Sequence

from jaxrl_llm.data.sources.dataset import Dataset
from jaxrl_llm.data.tasks import TASKS
from jaxrl_llm.errors import RewardError, UserError
from jaxrl_llm.rollouts.episodes import Episode, is_tied

# Both have to be reached, since by chance a small batch may hold only rows that no reward suits.
_UNREWARDED_STEPS, _UNREWARDED_GROUPS = 3, 16
_TASK_TOKENS = 12  # enough for a built-in task's answer
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class RewardWatch:
    """Stops a run whose steps get no reward. Every host has the same episodes, so all stop together."""

    last_version: int | None = None  # where it is known, a run that ends without any reward is stopped too
    _has_had_reward: bool = False
    _steps: int = 0
    _groups: int = 0

    def see(self, episodes: Sequence[Episode], version: int) -> None:
        if any(episode.reward is not None for episode in episodes):
            self._has_had_reward, self._steps, self._groups = True, 0, 0
            return
        self._steps += 1
        self._groups += len({episode.group for episode in episodes})
        is_long = self._steps >= _UNREWARDED_STEPS and self._groups >= _UNREWARDED_GROUPS
        if is_long or (version == self.last_version and not self._has_had_reward):
            raise no_reward(episodes, f" for {self._steps} step(s), so nothing is learnt")
        _log.warning("%s", no_reward(episodes))


class TieWatch:
    """Warns once, if every group has been tied since the start. Later ties may only mean that the task is learnt."""

    def __init__(self) -> None:
        self._is_quiet, self._steps, self._groups = False, 0, 0

    def see(self, groups: Sequence[Sequence[Episode]], cursor: int) -> None:
        """`cursor` is where in the data the step began."""
        if self._is_quiet:
            return
        ties = [tied for tied in map(is_tied, groups) if tied is not None]
        is_resumed = cursor > 0 and not self._steps
        self._is_quiet = is_resumed or not all(ties)
        self._steps, self._groups = self._steps + 1, self._groups + len(ties)
        if not self._is_quiet and self._steps >= _UNREWARDED_STEPS and self._groups >= _UNREWARDED_GROUPS:
            self._is_quiet = True
            _log.warning(
                "In each of the first %d groups, all completions got the same reward, so none beat another. Check the "
                "reward with `jaxrl-llm check`, or give partial credit. The task may also be too easy or too hard.",
                self._groups,
            )


def no_reward(episodes: Sequence[Episode], when: str = "") -> RewardError | UserError:
    """A RewardError if a reward failed, since the same command may work after an outage. Else a UserError."""
    start, where = f"No completion got a reward{when}", episodes[0].row.where
    if failed := {name for episode in episodes for name, score in episode.scores.items() if score.failure}:
        return RewardError(f"{start}: {' and '.join(sorted(failed))} failed.")
    names = " and ".join(name for name, score in episodes[0].scores.items() if score.value is None)
    return UserError(
        f"{start}: {names} returned only None or NaN, as for {where}. Does reward.functions suit the data?"
    )


class LengthWatch:
    """Warns once, when most of a batch's completions are cut off at `limit`, which the setting `key` gave."""

    def __init__(self, key: str, limit: int, dataset: Dataset, is_meant: bool = False) -> None:
        self._key, self._limit = key, limit
        # The built-in tasks are for learning to answer briefly, so there a short limit is meant.
        self._is_quiet = is_meant or (dataset.name in TASKS and limit >= _TASK_TOKENS)

    def see(self, episodes: Sequence[Episode]) -> None:
        cut = [episode for episode in episodes if episode.finish_reason == "length"]
        if not self._is_quiet and 2 * len(cut) > len(episodes):
            self._is_quiet = True
            turns = " or at env.turn_tokens" * any(x.transcript and x.transcript["ending"] != "tokens" for x in cut)
            message = "%d of %d completions were cut off at %s=%d%s, so their ends are missing. Raise the limit, "
            message += "unless a right answer fits in it."
            _log.warning(message, len(cut), len(episodes), self._key, self._limit, turns)
