"""Draws a row less often if it is always or never solved."""

import base64
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_llm.data.sources.dataset import Dataset
from jaxrl_llm.rollouts.episodes import is_tied
from jaxrl_llm.rollouts.examples import Group

_GROWTH, _MOST_TIES = 4, 16


class Curriculum:
    """A row whose last n groups were all tied is drawn once in `_GROWTH**n` epochs, but at least once in `longest`.

    Each place in the stream is decided once. So a resume asks for the same rows that were sampled ahead, whatever
    rewards have come in since.
    """

    def __init__(self, dataset: Dataset, longest: int) -> None:
        self._epoch, self._longest = len(dataset.ids), longest
        self._ties = np.zeros(dataset.ids.max() + 1, np.uint8)  # each row's consecutive tied groups
        self._decided, self._skipped = 0, set[int]()  # the first undecided cursor, and the skipped ones still ahead

    def skips(self, cursor: int, id: int) -> bool:
        if cursor >= self._decided:
            self._decided, period = cursor + 1, min(_GROWTH ** int(self._ties[id]), self._longest)
            if (cursor // self._epoch + id) % period:  # with the id, so that rows take turns
                self._skipped.add(cursor)
        return cursor in self._skipped

    def see(self, group: Group) -> None:
        """A group with under two rewards tells nothing."""
        if (tied := is_tied(group)) is not None:
            id = group[0].row.id
            self._ties[id] = min(self._ties[id] + 1, _MOST_TIES) if tied else 0

    def pass_to(self, cursor: int) -> int:
        """How many rows were skipped since the last call, before `cursor`."""
        before, self._skipped = len(self._skipped), {x for x in self._skipped if x >= cursor}
        return before - len(self._skipped)

    @property
    def tied_rows(self) -> int:
        return int(np.count_nonzero(self._ties))

    def get_state(self) -> dict[str, Any]:
        ties = base64.b64encode(zlib.compress(self._ties.tobytes(), level=1)).decode()
        return {"ties": ties, "decided": self._decided, "skipped": sorted(self._skipped)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._ties = np.frombuffer(zlib.decompress(base64.b64decode(state["ties"])), np.uint8).copy()
        self._decided, self._skipped = state["decided"], set(state["skipped"])
