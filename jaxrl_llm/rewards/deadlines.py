"""How long a reward's calls may take, so that those that hang can't hold a batch up for long."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_SHORTEST_SECONDS = 0.2  # a busy machine can delay any call by about this much
_MARGIN = 4  # over the slowest call that ended in time
_HOPELESS_ROUNDS = 10


class Late(BaseException):
    """Not an Exception, which the function itself would likely catch."""


class Deadlines:
    """Of one batch's calls, of which `at_once` run together. That many late ones make a round.

    Round n gets `seconds / n**2`, which sums to under 1.65 times `seconds`. A call is still given ample time by the
    measure of those that did end. If none does, the last calls aren't made.
    """

    def __init__(self, seconds: float, longest: float, at_once: int) -> None:
        self._seconds, self._longest, self._at_once = seconds, min(seconds, longest), at_once
        self._late, self._needed, self._lock = 0, 0.0, threading.Lock()

    def check(self) -> None:
        """Raises `Late` once no more calls are to be made."""
        if self._late >= _HOPELESS_ROUNDS * self._at_once and not self._needed:
            raise Late

    def keep(self, call: Callable[[float], T]) -> T:
        """`call` gets its seconds, and raises `Late` after them."""
        self.check()
        number, start = 1 + self._late // self._at_once, time.monotonic()
        try:
            result = call(min(self._longest, max(self._seconds / number**2, self._needed, _SHORTEST_SECONDS)))
        except Late:
            with self._lock:
                self._late += 1
            raise
        with self._lock:
            self._needed = max(self._needed, _MARGIN * (time.monotonic() - start), _SHORTEST_SECONDS)
        return result
