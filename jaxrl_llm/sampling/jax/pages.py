"""Keeps track of a KV cache's pages: which tokens each holds, and who uses it. The arrays are elsewhere."""

import array
import collections
import dataclasses
import hashlib
from collections.abc import Sequence

from jaxrl_llm.models.kernels.paged import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclasses.dataclass(eq=False)
class CachedSequence:
    """A sequence's tokens, and the pages that hold the keys and values of the first `computed` of them."""

    ids: list[int]
    prompt_tokens: int
    computed: int = 0  # this includes the tokens of the batch that is being planned
    pages: list[int] = dataclasses.field(default_factory=list)
    _digests: list[bytes] = dataclasses.field(default_factory=lambda: [b""])

    def prefix_hash(self, column: int) -> bytes:
        """A hash of all the tokens before its page number `column`."""
        while (known := len(self._digests)) <= column:
            ids = array.array("i", self.ids[(known - 1) * PAGE_TOKENS : known * PAGE_TOKENS])
            self._digests.append(hashlib.blake2b(self._digests[-1] + ids.tobytes(), digest_size=16).digest())
        return self._digests[column]


class PagePool:
    """Allocates pages, with prefix caching and copy-on-write.

    A page is shared by all the sequences that begin with its tokens, and keeps those until it is allocated again.
    Tokens are only appended to a page, so a sequence may share a part of one. It copies the page to continue
    differently.
    """

    def __init__(self, size: int) -> None:
        self.ref_counts = [0] * size
        self.tokens: list[list[int]] = [[] for _ in range(size)]
        self._idle = collections.OrderedDict.fromkeys(range(size))  # the free pages, in the order of their reuse
        self._hashes: dict[int, bytes] = {}
        self._by_hash: dict[bytes, dict[int, None]] = collections.defaultdict(dict)
        self._written: dict[int, int] = {}  # the pages that the planned batch writes, with their lengths before it
        self._copies: list[tuple[int, int]] = []

    @property
    def free(self) -> int:
        return len(self._idle)

    def reuse(self, sequence: CachedSequence) -> None:
        """Skips the tokens that are already in some page, but never the last token, whose logits are needed."""
        while sequence.computed < len(sequence.ids) - 1:
            column, offset = divmod(sequence.computed, PAGE_TOKENS)
            start = column * PAGE_TOKENS
            wanted = sequence.ids[start : min(start + PAGE_TOKENS, len(sequence.ids) - 1)]
            page, length = self._longest_match(sequence.prefix_hash(column), wanted, offset)
            if page is None:
                return
            self._add_ref(page)
            self._drop_pages(sequence, column)
            sequence.pages.append(page)
            sequence.computed = start + length

    def is_ready(self, sequence: CachedSequence) -> bool:
        """False if it stands in the middle of a page that this batch fills, since pages are copied before a batch."""
        column, offset = divmod(sequence.computed, PAGE_TOKENS)
        return not offset or self._written.get(sequence.pages[column], offset) >= offset

    def needed(self, sequence: CachedSequence, tokens: int) -> int:
        """How many free pages it takes to make room for `tokens` more."""
        return pages_for(sequence.computed + tokens) - len(sequence.pages) + self._needs_copy(sequence)

    def reserve(self, sequence: CachedSequence, tokens: int) -> None:
        """Gives it pages for `tokens` more, which no other sequence writes in this batch."""
        column, offset = divmod(sequence.computed, PAGE_TOKENS)
        if self._needs_copy(sequence):
            source = sequence.pages[-1]
            self._drop_pages(sequence, column)
            sequence.pages.append(self._take())
            self._copies.append((source, sequence.pages[-1]))
            self._written[sequence.pages[-1]] = 0
        elif offset:
            self._written[sequence.pages[-1]] = offset
        for _ in range(pages_for(sequence.computed + tokens) - len(sequence.pages)):
            sequence.pages.append(self._take())
            self._written[sequence.pages[-1]] = 0

    def advance(self, sequence: CachedSequence, tokens: int) -> None:
        """Records that its next `tokens` are in its pages, where other sequences can find them."""
        first, sequence.computed = sequence.computed // PAGE_TOKENS, sequence.computed + tokens
        for column in range(first, pages_for(sequence.computed)):
            page, start = sequence.pages[column], column * PAGE_TOKENS
            self.tokens[page] = sequence.ids[start : min(start + PAGE_TOKENS, sequence.computed)]
            if page not in self._hashes:
                self._hashes[page] = prefix_hash = sequence.prefix_hash(column)
                self._by_hash[prefix_hash][page] = None

    def end_batch(self) -> list[tuple[int, int]]:
        """Returns the (source, target) pages to copy before the batch runs."""
        copies, self._copies, self._written = self._copies, [], {}
        return copies

    def trim(self, sequence: CachedSequence) -> None:
        """Gives back what was reserved and not used."""
        self._drop_pages(sequence, pages_for(sequence.computed))

    def release(self, sequence: CachedSequence, kept: int = 0) -> None:
        """Gives back its pages, except those of its first `kept` tokens."""
        self._drop_pages(sequence, pages_for(kept))
        sequence.computed = kept

    def _longest_match(self, prefix_hash: bytes, wanted: list[int], longest: int) -> tuple[int | None, int]:
        """The page after that prefix that begins with the most of `wanted`, if that is more than `longest` tokens."""
        best, needed = None, wanted[: longest + 1]
        for page in self._by_hash.get(prefix_hash, ()):
            # One comparison rules out most. Where a chat template ends, there is a page for each prompt.
            if self.tokens[page][: longest + 1] != needed:
                continue
            if (length := _common_length(self.tokens[page], wanted)) == len(wanted):
                return page, length
            # It can't copy tokens that are not computed yet.
            if (length := min(length, self._written.get(page, length))) > longest:
                best, longest, needed = page, length, wanted[: length + 1]
        return best, longest

    def _needs_copy(self, sequence: CachedSequence) -> bool:
        """Whether its last page is shared with a sequence that continues with other tokens."""
        if not (offset := sequence.computed % PAGE_TOKENS):
            return False
        page = sequence.pages[-1]
        return self.ref_counts[page] > 1 and (len(self.tokens[page]) > offset or page in self._written)

    def _take(self) -> int:
        self._add_ref(page := next(iter(self._idle)))
        self.tokens[page] = []
        if (prefix_hash := self._hashes.pop(page, None)) is not None:
            del self._by_hash[prefix_hash][page]
            if not self._by_hash[prefix_hash]:
                del self._by_hash[prefix_hash]
        return page

    def _add_ref(self, page: int) -> None:
        self.ref_counts[page] += 1
        self._idle.pop(page, None)

    def _drop_pages(self, sequence: CachedSequence, column: int) -> None:
        """Drops its pages from `column` on. The last goes first, so the least shareable page is reused first."""
        while len(sequence.pages) > column:
            self.ref_counts[page := sequence.pages.pop()] -= 1
            if not self.ref_counts[page]:
                self._idle[page] = None
                self._idle.move_to_end(page, last=page in self._hashes)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    if first == second:
        return len(first)
    differing = (n for n, (x, y) in enumerate(zip(first, second, strict=False)) if x != y)
    return next(differing, min(len(first), len(second)))
