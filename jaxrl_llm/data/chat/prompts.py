"""Turns prompts into token ids."""

import dataclasses
import datetime
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxrl_llm.data.chat.template import BREAK, ChatTemplate, as_row_error
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.data.limits import LONGEST, Limit, Limits
from jaxrl_llm.data.sources.dataset import Dataset
from jaxrl_llm.data.stream import RowStream
from jaxrl_llm.envs.parsers import Parser
from jaxrl_llm.errors import UserError

T = TypeVar("T")
_SLICE_CHARACTERS = 2**16
_TOKENS_FROM_A_CUT = 64  # at most: a token that is cut in two may become several


@dataclasses.dataclass(frozen=True)
class Prompt:
    row: Row
    ids: list[int]
    cursor: int  # its place in the stream, which keys its random draws

    @property
    def continued(self) -> list[int]:
        """Its ids if it is a string, which a completion continues, and none if it is a chat."""
        return self.ids if isinstance(self.row.prompt, str) else []


class PromptEncoder:
    """The only place where text becomes ids: the sampler and the trainer both get these."""

    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        stop_ids: Sequence[int] = (),
        parser: Parser | None = None,
        date: datetime.date | None = None,
    ) -> None:
        self.tokenizer, self.vocab_size, self.stop_ids = tokenizer, vocab_size, tuple(stop_ids)
        self.template = ChatTemplate(tokenizer, stop_ids, parser, date)
        first = tokenizer.encode("a")[:1]
        is_added = first == [tokenizer.bos_token_id] and first != tokenizer.encode("a", add_special_tokens=False)[:1]
        self._bos = first if is_added else []

    def __call__(self, row: Row, limit: Limit = LONGEST) -> list[int]:
        if not isinstance(text := row.prompt, str):
            text = self.template.checked(row.conversation(text), for_reply=True)
        if not (ids := self.plain(row, text, limit)):
            raise UserError(f"{row.where}: `prompt` has no tokens.")
        limit.check(len(ids := self.with_bos(ids)))
        return ids

    def plain(self, row: Row, text: str, limit: Limit | None = None) -> list[int]:
        """The ids, with no BOS added. It skips text that is far over `limit`; the caller checks the exact length."""
        if limit and len(text) > _SLICE_CHARACTERS:  # a tokenizer takes a hundred times its input's memory
            at_least = 0
            for at in range(0, len(text), _SLICE_CHARACTERS):
                at_least += len(self.plain(row, text[at : at + _SLICE_CHARACTERS])) - _TOKENS_FROM_A_CUT
                limit.check(at_least, f"{len(text):,} characters")
        start, *rest = text.split(BREAK)
        with as_row_error(row.where):
            ids = self.tokenizer.encode(start, add_special_tokens=False, verbose=False)
        ids += [token for piece in rest for token in self.following(row, "\n", piece)]
        if max(ids, default=0) >= self.vocab_size:  # a gather would clamp it, silently
            raise UserError(f"{row.where}: the row has token {max(ids)}; the model's vocab_size is {self.vocab_size}.")
        return ids

    def following(self, row: Row, before: str, text: str, limit: Limit | None = None) -> list[int]:
        """The ids of `text` after `before`. Alone it may get a leading space; in place it may fuse with `before`."""
        for context in (before, "\n"):
            start, joint = self.plain(row, context), self.plain(row, context + text, limit)
            if joint[: len(start)] == start:
                return joint[len(start) :]
        return self.plain(row, text)

    def with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids


@dataclasses.dataclass(frozen=True)
class Rows:
    """A dataset, with how its rows become tokens and in which order."""

    dataset: Dataset
    encoder: PromptEncoder
    limits: Limits = dataclasses.field(default_factory=Limits)
    shuffle_seed: int | None = None

    def stream(self, encode: Callable[[Row, int], T]) -> RowStream[T]:
        return RowStream(self.dataset, encode, self.shuffle_seed, self.limits.max_dropped)

    def prompts(self, limit: Limit, prepare: Callable[[Row], Row] = lambda row: row) -> RowStream[Prompt]:
        return self.stream(lambda row, cursor: Prompt(row := prepare(row), self.encoder(row, limit), cursor))
