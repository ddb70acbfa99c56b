"""How long a reward's calls may take, so that those that hang can't hold a batch up for long."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_SHORTEST_SECONDS = 0.2  # a busy machine can delay any call by about this much
_MARGIN = 4  # over the slowest call that ended in time
_PATIENT, _HOPELESS = 2, 3  # in deadlines that late calls have cost the batch
_HURRIED_SHARE = 0.05


class Late(BaseException):
    """Not an Exception, which the function itself would likely catch."""


class Skipped(Late):
    """The call was never made, so its completion is not to blame."""


class Deadlines:
    """Of one batch's calls, of which `at_once` run together. Late ones cost it under `_HOPELESS + 1` times `seconds`.

    Before it gives up, it hurries the calls, though each still has ample time by the measure of those that did end.
    """

    def __init__(self, seconds: float, longest: float, at_once: int) -> None:
        self._seconds, self._longest, self._at_once = seconds, min(seconds, longest), at_once
        self._lost, self._needed, self._lock = 0.0, 0.0, threading.Lock()

    def check(self) -> None:
        """Raises `Skipped` once no more calls are to be made."""
        if self._lost >= _HOPELESS * self._at_once:
            raise Skipped

    def keep(self, call: Callable[[float], T]) -> T:
        """`call` gets its seconds, and raises `Late` after them."""
        self.check()
        seconds, start = self._longest, time.monotonic()
        if self._needed and self._lost >= _PATIENT * self._at_once:
            seconds = min(seconds, max(_HURRIED_SHARE * self._seconds, self._needed))
        try:
            result = call(seconds)
        except Late:
            with self._lock:
                self._lost += seconds / self._seconds
            raise
        with self._lock:
            self._needed = max(self._needed, _MARGIN * (time.monotonic() - start), _SHORTEST_SECONDS)
        return result
