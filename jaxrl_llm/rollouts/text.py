"""From completions' ids to the text that rewards and people read."""

import itertools
from collections.abc import Sequence
from typing import Any

from jaxrl_llm.envs.parsers import PARSERS
from jaxrl_llm.envs.syntax.thoughts import END_THINK, THINK, channel_in, opened_thought

_MARKS = {THINK, END_THINK, *(mark for parser in PARSERS.values() for mark in parser.marks)}
_HEAD_TOKENS = 8  # enough to show how a completion joins its prompt
TAIL_TOKENS = 16  # enough to hold the opening of a thought


class TextDecoder:
    """Leaves out special tokens, except the marks of thoughts and calls. A thought's channel becomes <think> tags."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, added = tokenizer, tokenizer.added_tokens_decoder
        channel = channel_in({x.content for x in added.values()})
        marks, self._with_tags = ({*_MARKS, *channel.marks}, channel.with_tags) if channel else (_MARKS, str)
        special = {x.content: token for token, x in added.items() if x.special}
        self._hidden = {token for text, token in special.items() if text not in marks}
        self._has_special_marks = bool(special.keys() & marks)
        # With BPE, transformers only adds a check of each id in Python. The backend uses all cores, without the GIL.
        is_bpe = hasattr(tokenizer, "backend_tokenizer") and type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
        self._decode_batch = tokenizer.backend_tokenizer.decode_batch if is_bpe else tokenizer.batch_decode

    def text(self, ids: list[int], continued: Sequence[int] = ()) -> str:
        return self.texts([(ids, continued)])[0]

    def texts(self, completions: Sequence[tuple[list[int], Sequence[int]]]) -> list[str]:
        """Takes pairs of a completion's ids and, if it continues a string prompt, that prompt's ids."""
        found = map(self._with_tags, self._decode([ids for ids, _ in completions]) if completions else [])
        return [" " * self._loses_space(*completion) + x for completion, x in zip(completions, found, strict=True)]

    def opened_thought(self, context: Sequence[int]) -> str:
        """The mark that opens a thought, if `context` ends with one. Else an unclosed thought passes for an answer."""
        return opened_thought(self._tokenizer.decode(list(context[-TAIL_TOKENS:])))

    def _loses_space(self, ids: list[int], continued: Sequence[int]) -> bool:
        """SentencePiece drops a text's leading space, which the continuation of a string has to keep."""
        if not (last := list(continued[-1:])):
            return False
        head = [*itertools.islice(itertools.filterfalse(self._hidden.__contains__, ids), _HEAD_TOKENS)]
        start, alone, joint = self._decode([last, head, last + head])
        return joint == f"{start} {alone}"

    def _decode(self, sequences: list[list[int]]) -> list[str]:
        if self._has_special_marks:
            sequences = [[*itertools.filterfalse(self._hidden.__contains__, ids)] for ids in sequences]
        return self._decode_batch(sequences, skip_special_tokens=not self._has_special_marks)
