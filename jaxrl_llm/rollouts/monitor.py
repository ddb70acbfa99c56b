"""Checks that a group's episodes start alike, and that not too many of a batch's episodes fail."""

import logging
import traceback
from typing import Any

from jaxrl_llm.envs.interface import Observation
from jaxrl_llm.envs.session import Session
from jaxrl_llm.errors import EpisodeError, UserError


class Monitor:
    """`max_failures` is a share of `episodes`. `warned` has the topics that the run has warned of."""

    def __init__(self, episodes: int, max_failures: float, warned: set[str]) -> None:
        self._episodes, self._max_failures, self._warned = episodes, max_failures, warned
        self._starts: dict[int, tuple[Observation, dict[str, Any]]] = {}  # of each group's first episode
        self._failed: set[object] = set()

    def check_start(self, group: int, where: str, opening: Observation, session: Session) -> None:
        """Episodes are compared within their group, which means nothing if some had an easier start."""
        first_opening, first_state = self._starts.setdefault(group, (opening, state := session.state()))
        began, fix = f"Two episodes of {where} began", "In reset, draw only from its `seed` argument."
        if opening != first_opening:
            message = f"{began} differently, with {str(first_opening)[:200]!r} and {str(opening)[:200]!r}. {fix}"
            if session.snapshot is None:
                raise UserError(message)
            self.warn_once("opening", message)  # TRL's classes know no seed, and TRL trains on such groups
        for name in (name for name, value in state.items() if first_state.get(name, value) != value):
            self.warn_once(name, f"{began} with different values of {name}. Is it part of the task? {fix}")

    def check_session(self, where: str, session: Session) -> None:
        if raised := session.raised:
            message = f"A tool raised an error in an episode of {where}. The model is shown it, as it will be others"
            self.warn_once("raised", f"{message}, which env/errors counts:\n{_describe(raised)}")
        if session.failure and session not in self._failed:
            self.count_failure("An environment", where, session, session.failure)

    def count_failure(self, who: str, where: str, episode: object, error: Exception) -> None:
        self._failed.add(episode)
        if len(self._failed) <= self._max_failures * self._episodes:
            message = f"{who} failed in an episode of {where}. Later failures are only counted"
            self.warn_once("failed", f"{message}, in env/failures and env/timeouts: {_describe(error)}")
            return
        summary = (
            f"{who} failed in {len(self._failed)} of a batch's {self._episodes} episodes, more than "
            f"env.max_failures={self._max_failures:g} allows. The last was of {where}"
        )
        if isinstance(error, EpisodeError):
            raise EpisodeError(f"{summary}: {error}.") from None
        error.add_note(f"{summary}.")
        raise error

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logging.getLogger(__name__).warning("%s", message)


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, EpisodeError) else "".join(traceback.format_exception(error)).rstrip()
