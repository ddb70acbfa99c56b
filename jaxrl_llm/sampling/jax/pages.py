"""Who holds each page of a KV cache, and which tokens it has. Plain Python: the arrays are elsewhere."""

import array
import collections
import dataclasses
import hashlib
from collections.abc import Sequence

from jaxrl_llm.models.kernels.paged import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclasses.dataclass(eq=False)
class Chain:
    """A sequence's tokens, and the pages that hold the keys and values of the first of them."""

    ids: list[int]
    computed: int = 0  # or being computed, in the batch that is being planned
    pages: list[int] = dataclasses.field(default_factory=list)
    _digests: list[bytes] = dataclasses.field(default_factory=lambda: [b""])

    def context(self, column: int) -> bytes:
        """A digest of all the tokens before one of its pages."""
        while (known := len(self._digests)) <= column:
            ids = array.array("i", self.ids[(known - 1) * PAGE_TOKENS : known * PAGE_TOKENS])
            self._digests.append(hashlib.blake2b(self._digests[-1] + ids.tobytes(), digest_size=16).digest())
        return self._digests[column]


class PagePool:
    """A page is shared by all the chains that begin with its tokens, and keeps them until it is needed for others.

    A page's tokens only grow, so a chain may share a part of one. To go on from there another way, it makes a copy.
    """

    def __init__(self, size: int) -> None:
        self.holders = [0] * size
        self.tokens: list[list[int]] = [[] for _ in range(size)]
        self._idle = collections.OrderedDict.fromkeys(range(size))  # the first is the next to be taken
        self._contexts: dict[int, bytes] = {}
        self._by_context: dict[bytes, dict[int, None]] = collections.defaultdict(dict)
        self._written: dict[int, int] = {}  # by the batch that is being planned, and how many tokens each had before
        self._copies: list[tuple[int, int]] = []

    @property
    def free(self) -> int:
        return len(self._idle)

    def reuse(self, chain: Chain) -> None:
        """Skips the tokens that some page has, but never the last, whose logits are needed."""
        while chain.computed < len(chain.ids) - 1:
            column, offset = divmod(chain.computed, PAGE_TOKENS)
            start = column * PAGE_TOKENS
            wanted = chain.ids[start : min(start + PAGE_TOKENS, len(chain.ids) - 1)]
            found = {
                page: _common(self.tokens[page], wanted) for page in self._by_context.get(chain.context(column), ())
            }
            for page in found.keys() & self._written.keys():
                if found[page] < len(wanted):  # it would need a copy now, of what isn't there yet
                    found[page] = min(found[page], self._written[page])
            if max(found.values(), default=0) <= offset:
                return
            self._hold(page := max(found, key=found.__getitem__))
            self._let_go(chain, column)
            chain.pages.append(page)
            chain.computed = start + found[page]

    def is_ready(self, chain: Chain) -> bool:
        """Copies are made before a batch, so a chain can't go on in it from within a page that it fills."""
        column, offset = divmod(chain.computed, PAGE_TOKENS)
        return not offset or self._written.get(chain.pages[column], offset) >= offset

    def needed(self, chain: Chain, tokens: int) -> int:
        """The free pages that room for some more tokens would take."""
        return pages_for(chain.computed + tokens) - len(chain.pages) + self._needs_copy(chain)

    def reserve(self, chain: Chain, tokens: int) -> None:
        """For the chain alone to write in this batch."""
        column, offset = divmod(chain.computed, PAGE_TOKENS)
        if self._needs_copy(chain):
            source = chain.pages[-1]
            self._let_go(chain, column)
            chain.pages.append(self._take())
            self._copies.append((source, chain.pages[-1]))
            self._written[chain.pages[-1]] = 0
        elif offset:
            self._written[chain.pages[-1]] = offset
        for _ in range(pages_for(chain.computed + tokens) - len(chain.pages)):
            chain.pages.append(self._take())
            self._written[chain.pages[-1]] = 0

    def advance(self, chain: Chain, tokens: int) -> None:
        """Its next tokens are in its pages, for others to find."""
        first, chain.computed = chain.computed // PAGE_TOKENS, chain.computed + tokens
        for column in range(first, pages_for(chain.computed)):
            page, start = chain.pages[column], column * PAGE_TOKENS
            self.tokens[page] = chain.ids[start : min(start + PAGE_TOKENS, chain.computed)]
            if page not in self._contexts:
                self._contexts[page] = context = chain.context(column)
                self._by_context[context][page] = None

    def end_batch(self) -> list[tuple[int, int]]:
        """The pages to copy before it runs, from and to."""
        copies, self._copies, self._written = self._copies, [], {}
        return copies

    def trim(self, chain: Chain) -> None:
        """Gives back what was reserved and not used."""
        self._let_go(chain, pages_for(chain.computed))

    def release(self, chain: Chain, kept: int = 0) -> None:
        """All but its first `kept` tokens."""
        self._let_go(chain, pages_for(kept))
        chain.computed = kept

    def _needs_copy(self, chain: Chain) -> bool:
        """Whether its last page goes on with other tokens, and another chain holds it."""
        if not (offset := chain.computed % PAGE_TOKENS):
            return False
        page = chain.pages[-1]
        return self.holders[page] > 1 and (len(self.tokens[page]) > offset or page in self._written)

    def _take(self) -> int:
        self._hold(page := next(iter(self._idle)))
        self.tokens[page] = []
        if (context := self._contexts.pop(page, None)) is not None:
            del self._by_context[context][page]
            if not self._by_context[context]:
                del self._by_context[context]
        return page

    def _hold(self, page: int) -> None:
        self.holders[page] += 1
        self._idle.pop(page, None)

    def _let_go(self, chain: Chain, column: int) -> None:
        """From its end, so that what fewest could share is the first to be overwritten."""
        while len(chain.pages) > column:
            self.holders[page := chain.pages.pop()] -= 1
            if not self.holders[page]:
                self._idle[page] = None
                self._idle.move_to_end(page, last=page in self._contexts)


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    if first == second:
        return len(first)
    return next(
        (n for n, (x, y) in enumerate(zip(first, second, strict=False)) if x != y), min(len(first), len(second))
    )
