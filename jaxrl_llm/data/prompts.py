"""Turns prompts into token ids."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxrl_llm.data.rows import Messages, Row
from jaxrl_llm.data.sources import Dataset
from jaxrl_llm.data.stream import RowStream, Unusable, first_rows
from jaxrl_llm.errors import UserError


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

    def __call__(self, row: Row) -> list[int]:
        text = row.prompt if isinstance(row.prompt, str) else self.render(row, row.prompt, for_reply=True)
        if not (ids := self.plain(row, text)):
            raise UserError(f"{row.where}: `prompt` has no tokens.")
        return self.with_bos(ids)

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

    def plain(self, row: Row, text: str) -> list[int]:
        with _blaming(row):
            ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if max(ids, default=0) >= self._vocab_size:  # a gather would clamp it, silently
            raise UserError(f"{row.where}: the row has token {max(ids)}; the model's vocab_size is {self._vocab_size}.")
        return ids

    def following(self, row: Row, before: str, text: str) -> list[int]:
        """Alone, `text` may get a leading space from the tokenizer; in place, it may fuse with the end of `before`."""
        for context in (before, "\n"):
            start, joint = self.plain(row, context), self.plain(row, context + text)
            if joint[: len(start)] == start:
                return joint[len(start) :]
        return self.plain(row, text)

    def with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids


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
            ids = encode(row := prepare(row))
            check_prompt_length(len(ids), max_tokens)
            return Prompt(row, ids, cursor)

        for row in first_rows(dataset):
            encode(prepare(row))
        super().__init__(dataset, prompt, shuffle_seed)


def check_prompt_length(tokens: int, limit: int) -> None:
    if tokens > limit:
        raise Unusable(f"its prompt is longer than data.max_prompt_tokens={limit}", f" ({tokens} tokens)")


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
