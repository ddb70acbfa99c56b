"""Turns prompts into token ids."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxrl_llm.data.rows import Messages, Row
from jaxrl_llm.data.sources import Dataset
from jaxrl_llm.data.stream import RowStream, Unusable, first_rows
from jaxrl_llm.errors import UserError

_SLICE_CHARACTERS = 2**16
_TOKENS_FROM_A_CUT = 64  # at most: a token that is cut in two may become several


class Limit(NamedTuple):
    tokens: int
    reason: str  # for dropping a row that is over it

    @classmethod
    def of_prompts(cls, tokens: int) -> "Limit":
        return cls(tokens, f"its prompt is longer than data.max_prompt_tokens={tokens}") if tokens else LONGEST

    @classmethod
    def of_rows(cls, tokens: int) -> "Limit":
        return cls(tokens, f"it is longer than data.max_tokens={tokens}") if tokens else LONGEST

    def check(self, tokens: int) -> None:
        if tokens > self.tokens:
            raise Unusable(self.reason, f" ({tokens} tokens)")


LONGEST = Limit(2**20, f"it is longer than {2**20:,} tokens")  # where the config sets no limit


@dataclasses.dataclass(frozen=True)
class Prompt:
    row: Row
    ids: list[int]
    cursor: int  # its place in the stream, which keys its random draws


class PromptEncoder:
    """The only place where text becomes ids: the sampler and the trainer both get these."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self.tokenizer, self._vocab_size = tokenizer, vocab_size
        first = tokenizer.encode("a")[:1]
        is_added = first == [tokenizer.bos_token_id] and first != tokenizer.encode("a", add_special_tokens=False)[:1]
        self._bos = first if is_added else []

    def __call__(self, row: Row, limit: Limit = LONGEST) -> list[int]:
        text = row.prompt if isinstance(row.prompt, str) else self.render(row, row.prompt, for_reply=True)
        if not (ids := self.plain(row, text, limit)):
            raise UserError(f"{row.where}: `prompt` has no tokens.")
        limit.check(len(ids := self.with_bos(ids)))
        return ids

    def render(self, row: Row, messages: Messages, for_reply: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{row.where}: the row is a chat, but the model has no chat template. "
                "Give `prompt` as a string, or set model.name to an instruction-tuned model."
            )
        tools = row.tools
        with _blaming(row):
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=for_reply, tokenize=False, **_template_arguments(row)
            )

    def plain(self, row: Row, text: str, limit: Limit | None = None) -> list[int]:
        """Refuses text that is far over `limit`. The caller checks the exact length."""
        if limit and len(text) > _SLICE_CHARACTERS:  # a tokenizer takes a hundred times its input's memory
            at_least = 0
            for start in range(0, len(text), _SLICE_CHARACTERS):
                at_least += len(self._ids(row, text[start : start + _SLICE_CHARACTERS])) - _TOKENS_FROM_A_CUT
                if at_least > limit.tokens:
                    raise Unusable(limit.reason, f" ({len(text):,} characters)")
        ids = self._ids(row, text)
        if max(ids, default=0) >= self._vocab_size:  # a gather would clamp it, silently
            raise UserError(f"{row.where}: the row has token {max(ids)}; the model's vocab_size is {self._vocab_size}.")
        return ids

    def following(self, row: Row, before: str, text: str, limit: Limit | None = None) -> list[int]:
        """Alone, `text` may get a leading space from the tokenizer; in place, it may fuse with the end of `before`."""
        for context in (before, "\n"):
            start, joint = self.plain(row, context), self.plain(row, context + text, limit)
            if joint[: len(start)] == start:
                return joint[len(start) :]
        return self.plain(row, text)

    def with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    def _ids(self, row: Row, text: str) -> list[int]:
        with _blaming(row):
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


class PromptStream(RowStream[Prompt]):
    def __init__(
        self,
        dataset: Dataset,
        encode: PromptEncoder,
        max_tokens: int,
        shuffle_seed: int | None,
        prepare: Callable[[Row], Row] = lambda row: row,
    ) -> None:
        def prompt(row: Row, cursor: int) -> Prompt:
            row = prepare(row)
            return Prompt(row, encode(row, Limit.of_prompts(max_tokens)), cursor)

        for row in first_rows(dataset):
            with contextlib.suppress(Unusable):
                prompt(row, 0)
        super().__init__(dataset, prompt, shuffle_seed)


def _template_arguments(row: Row) -> Mapping[str, Any]:
    if "chat_template" in row.template_arguments:  # a row is data, and doesn't get to bring code
        raise ValueError("chat_template_kwargs can't hold a chat_template")
    return row.template_arguments


@contextlib.contextmanager
def _blaming(row: Row) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(f"{row.where}: the model's tokenizer or chat template refused the row: {error}") from error
