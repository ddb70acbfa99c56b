"""Stop strings, as a rule over token ids."""

import bisect
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl_llm.errors import UserError

# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_UNPRINTABLE = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTE_LEVEL = dict(enumerate(_UNPRINTABLE, start=256))


@dataclasses.dataclass(frozen=True)
class StopStrings:
    """Compares bytes, since a token may hold part of a character. Special tokens count by their text."""

    strings: tuple[str, ...]
    tokenizer: Any
    spelling: Callable[[int], bytes] = dataclasses.field(compare=False)  # of a token

    @classmethod
    def none(cls, tokenizer: Any) -> "StopStrings":
        return cls((), tokenizer, functools.cache(functools.partial(_bytes_of, tokenizer)))

    @classmethod
    def of(cls, stop: str | Sequence[str], tokenizer: Any) -> "StopStrings | None":
        strings = (stop,) if isinstance(stop, str) or not isinstance(stop, Sequence) else tuple(stop)
        if not all(isinstance(x, str) and x and not re.search("[\ud800-\udfff]", x) for x in strings):
            raise UserError(f"stop should be a string or a list of strings, with none empty, not {stop!r}.")
        return cls.none(tokenizer).plus(strings) if strings else None

    def plus(self, strings: Sequence[str]) -> "StopStrings":
        return dataclasses.replace(self, strings=(*self.strings, *strings))

    def __call__(self, ids: list[int], checked: int) -> int:
        if not self.strings:
            return 0
        wanted, start, seen = [x.encode() for x in self.strings], checked, 0
        while start and seen < max(map(len, wanted)) - 1:  # back to where a string could have begun
            start -= 1
            seen += len(self.spelling(ids[start]))
        pieces = list(map(self.spelling, ids[start:]))
        text = b"".join(pieces)
        if not (ends := [at + len(x) for x in wanted if (at := text.find(x, max(0, seen - len(x) + 1))) >= 0]):
            return 0
        return start + 1 + bisect.bisect_left([*itertools.accumulate(map(len, pieces))], min(ends))


def _bytes_of(tokenizer: Any, token: int) -> bytes:
    if not 0 <= token < len(tokenizer):  # a model's vocabulary may be padded
        return b""
    # Twice, since a decoder may drop a text's leading space.
    once, twice = (tokenizer.decode([token] * n, clean_up_tokenization_spaces=False) for n in (1, 2))
    if "\ufffd" not in twice:
        return twice[len(once) :].encode()
    spelling = tokenizer.convert_ids_to_tokens(token)
    if byte := re.fullmatch("<0x(..)>", spelling):
        return bytes.fromhex(byte[1])
    return spelling.encode() if "\ufffd" in spelling else spelling.translate(_BYTE_LEVEL).encode("latin-1", "replace")
