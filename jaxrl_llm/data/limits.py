"""How long a row may be, and how many rows may be lost."""

import dataclasses
from typing import NamedTuple

from jaxrl_llm.data.stream import SkipRow
from jaxrl_llm.errors import UserError


class Limit(NamedTuple):
    tokens: int
    reason: str  # for dropping a row that is over it
    is_requested: bool = False  # the user set it, and so asked for the rows over it to be left out

    def check(self, tokens: int, size: str = "") -> None:
        """`size` describes the row, if `tokens` is only a lower bound."""
        if tokens > self.tokens:
            raise SkipRow(self.reason, f" ({size or f'{tokens} tokens'})", self.is_requested)


LONGEST = Limit(2**20, f"it is longer than {2**20:,} tokens")  # where nothing else is a limit


class Longest(NamedTuple):
    """The longest prompt so far, or offline the longest sequence or pair, which a micro-batch has to hold whole."""

    tokens: int
    where: str = ""


@dataclasses.dataclass(frozen=True)
class Limits:
    """A length of -1 follows the model's context, and 0 is no limit."""

    context: int = LONGEST.tokens
    max_prompt_tokens: int = -1
    max_tokens: int = -1
    max_dropped: float = 0.05

    def of_prompts(self, new_tokens: int = 0, key: str = "rollout.max_new_tokens") -> Limit:
        """The limit that leaves room for `new_tokens`, which the setting `key` asks for. An offline row needs none."""
        if (tokens := self.max_prompt_tokens) >= 0:
            return (
                Limit(tokens, f"its prompt is longer than data.max_prompt_tokens={tokens}", True) if tokens else LONGEST
            )
        if not new_tokens:
            return self.of_rows()
        if new_tokens >= self.context:
            raise UserError(
                f"{key}={new_tokens} leaves no room for a prompt in the model's context of {self.context} tokens. "
                "Lower it, or set data.max_prompt_tokens to go past the context."
            )
        reason = f"its prompt and {key}={new_tokens} are over the model's context of {self.context}"
        return Limit(self.context - new_tokens, reason)

    def of_rows(self) -> Limit:
        if (tokens := self.max_tokens) >= 0:
            return Limit(tokens, f"it is longer than data.max_tokens={tokens}", True) if tokens else LONGEST
        return Limit(self.context, f"it is longer than the model's context of {self.context}")
