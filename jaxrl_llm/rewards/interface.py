"""What goes into a reward, what comes out, and the settings that the built-in ones read."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrl_llm.sandbox import Settings

Messages = list[dict[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardInput:
    """A completion with its own row."""

    prompt: str | Messages = ""
    text: str  # in an episode, the last completion
    messages: Messages | None = None  # all that an episode added to the prompt
    results: Mapping[str, Any] | None = None  # by the call's id: what TRL gives for a tool's message
    transcript: Mapping[str, Any] | None = None  # of an episode with environments
    ids: Sequence[int] = ()
    columns: Mapping[str, Any]
    data_sources: Sequence[str] = ()
    where: str = "a row"
    group: int = 0
    is_finished: bool = True
    is_training: bool = False
    is_thinking: bool = False  # the prompt ends by opening a thought
    max_tokens: int = 0
    # The prompt, and the prompt with the completion, as the model saw them.
    decode: Callable[[], tuple[str, str]] | None = None

    @property
    def gold(self) -> Any:
        """The row's gold answer. Tables write a missing one as NaN."""
        gold = self.columns.get("answer")
        return None if _is_nan(gold) else gold

    @property
    def golds(self) -> list[Any]:
        """Each right answer, since a row may list several. A blank one would match a completion that gives none."""
        listed = self.gold if isinstance(self.gold, list) else [self.gold]
        return [gold for gold in listed if gold is not None and not _is_nan(gold) and str(gold).strip()]

    def completion(self, has_results: bool) -> str | Messages:
        """In TRL's form. A tool's message holds its result with `has_results`, and else the text that the model saw."""
        if isinstance(self.prompt, str):
            return self.text
        results = self.results if has_results and self.results else {}
        return [
            message | {"content": results.get(message.get("tool_call_id", ""), message["content"])}
            for message in self.messages or [{"role": "assistant", "content": self.text}]
        ]


def _is_nan(value: Any) -> bool:
    return isinstance(value, numbers.Real) and value != value


class Score(NamedTuple):
    """Plain data, since it goes to other hosts and into checkpoints."""

    value: float | None = None  # None: this reward doesn't apply, or failed through no fault of the completion's
    extracted: str | None = None  # the answer that a grader found in the completion
    failure: str = ""  # "error" or "timeout"
    extras: Mapping[str, float] | None = None  # only logged
    by_token: Sequence[float] | None = None  # they add up to `value`
    is_retried: bool = False  # after its batch's call failed
    is_aside: bool = False  # it adds to the other scores, but can't stand in for them

    @property
    def is_blamed(self) -> bool:
        """It failed, and the completion may have made it fail."""
        return bool(self.failure) and self.value is not None


Scores = dict[str, Score]  # by the reward's name


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardConfig:
    """The config's `reward` keys, its `judge` keys with that prefix, and its `sandbox`."""

    timeout_seconds: float = 180.0
    max_failures: float = 0.5
    isolation: str = "auto"
    workers: int = 0
    concurrency: int = 64
    after_think: bool | str = "auto"
    overlong_tokens: int = 0
    judge_url: str = ""
    judge_model: str = ""
    judge_criteria: str = ""
    judge_max_tokens: int = 1024
    judge_new_rubrics: int = 0
    sandbox: Settings = dataclasses.field(default_factory=Settings)
