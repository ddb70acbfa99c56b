"""What an agent sampled, and the episode that it makes with its row and its rewards."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from jaxrl_llm.array_text import array_as_text
from jaxrl_llm.data.formats.conversation import Message, Messages
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.envs.interface import Call
from jaxrl_llm.envs.results import unpack
from jaxrl_llm.rewards.interface import Scores
from jaxrl_llm.sampling.sampler import Completion

ENDINGS = ("answer", "done", "turns", "tokens", "time", "failure", "crash")


class Transcript(TypedDict):
    """What happened in an episode of several turns. Its ids and messages are those of one sequence."""

    opening: str | Messages  # what reset added to the prompt
    prompt_ids: list[int]
    loss_mask: list[int]
    messages: Messages  # those in the ids; tool_calls is JSON text, since msgpack has no huge integers
    unseen: Messages  # the answer to the last completion
    results: dict[str, str]  # by the call's id: what rewards get for a tool's message, as JSON text
    turn_ends: list[int]  # where each completion's last token is
    turn_rewards: list[float] | None  # of the completions that were answered; None if the row has no environment
    has_only_tools: bool  # only functions or the sandbox, which give no verdict
    ending: str  # one of ENDINGS
    counts: dict[str, int]
    metadata: dict[str, float]
    seconds: float  # spent in its environments, or by its agent
    snapshot: NotRequired[str | None]  # of an instance of TRL's class; empty if it failed
    # Only for a user's agent:
    request: NotRequired[str]  # as JSON, the `prompt` that the sequence began with, and its `tools`
    reward: NotRequired[float]  # that it returned
    error: NotRequired[str]  # that it ended with
    branch_tokens: NotRequired[int]  # sampled in the other sequences


class Trajectory(NamedTuple):
    """An episode's tokens after the prompt. Plain data, since it goes to other hosts and into checkpoints."""

    ids: list[int]
    logprobs: list[float]  # 0 at observations
    policy_versions: list[int]
    finish_reason: str
    transcript: Transcript | None = None
    kept: Sequence[int] = ()  # as a Completion's, and 0 at observations
    branches: Sequence[Any] = ()  # the episode's other sequences: each a Trajectory, or a list of its fields
    experts: str = ""  # as a Completion's, through `packed_experts`
    top: Sequence[list[float]] = ()  # as a Completion's, for the sampled tokens alone


class Turn(NamedTuple):
    prompt_ids: list[int]
    completion_ids: list[int]
    logprobs: list[float]
    versions: list[int]


@dataclasses.dataclass(kw_only=True)
class Episode:
    """One completion of a prompt, or all the turns of an environment or an agent, and its reward.

    It carries its own row, so a reward can't meet another's labels. Its text is only for rewards and people.

    Attributes:
        row: Its `prompt`, and its other `columns`.
        prompt_ids: The tokens that it was sampled from.
        completion_ids: All that follow, observations included.
        loss_mask: For each of those, 1 if the policy sampled it.
        finish_reason: `stop`, or `length` if it was cut off.
        text: The text of its last completion.
        branches: If an agent rewrote its history or called helpers, its other sequences, each an episode with no reward
            of its own. The fields above are then of the sequence that has its last request.
        reward: The weighted sum of its `rewards`, or None if it has none.
    """

    row: Row
    group: int
    prompt_ids: list[int]
    completion_ids: list[int]
    # One value for each of completion_ids.
    loss_mask: list[int]  # 1 where the policy sampled the token
    sampler_logprobs: list[float]
    policy_versions: list[int]
    finish_reason: str
    text: str  # of its last completion
    temperature: float = 1.0  # that it was sampled at
    kept: Sequence[int] = ()  # with top-k, top-p or min-p, for each of completion_ids
    experts: str = ""  # with router replay, as a Trajectory's
    top: Sequence[list[float]] = ()  # with top_logprobs, for each sampled token: those ids, and then their logprobs
    logits_processor: Callable[..., Any] | None = None
    transcript: Transcript | None = None
    branches: Sequence["Episode"] = ()
    scores: Scores = dataclasses.field(default_factory=dict)
    reward: float | None = None
    token_rewards: Sequence[float] = ()  # the part of `reward` that belongs to single tokens
    advantage: float = 0.0  # of its first sampled token

    @property
    def rewards(self) -> dict[str, float | None]:
        return {name: score.value for name, score in self.scores.items()}

    @property
    def sequences(self) -> list["Episode"]:
        """Its `branches`, and then itself. Each sampled token is in the loss mask of just one."""
        return [*self.branches, self]

    @property
    def turns(self) -> list[Turn]:
        """For each completion: the `prompt_ids` that it followed, its `completion_ids`, `logprobs` and `versions`."""
        turns, start = [turn for branch in self.branches for turn in branch.turns], 0
        for last in self.transcript["turn_ends"] if self.transcript else [len(self.completion_ids) - 1]:
            own = slice(self.loss_mask.index(1, start), start := last + 1)
            context = self.prompt_ids + self.completion_ids[: own.start]
            turns.append(Turn(context, self.completion_ids[own], self.sampler_logprobs[own], self.policy_versions[own]))
        return turns

    @property
    def messages(self) -> Messages:
        """The messages after the prompt, with tool calls in transformers' chat format."""

        def with_calls(message: dict[str, Any]) -> dict[str, Any]:
            calls = chat_calls(Call(name, args, id) for id, name, args in json.loads(message.get("tool_calls", "[]")))
            return message | {"tool_calls": calls} if calls else message

        if not self.transcript:
            return [{"role": "assistant", "content": self.text}]
        return list(map(with_calls, self.transcript["messages"]))

    @property
    def results(self) -> dict[str, Any]:
        """What its tools returned, by the call's id. An episode from a checkpoint of format 1 has none."""
        packed = self.transcript.get("results", {}) if self.transcript else {}
        return {id: unpack(text) for id, text in packed.items() if text}


def chat_calls(calls: Iterable[Call]) -> list[dict[str, Any]]:
    """The calls in transformers' chat format."""
    return [{"type": "function", "id": x.id, "function": {"name": x.name, "arguments": x.args}} for x in calls]


def packed_message(message: Message) -> Message:
    """The message with its tool calls as JSON text, as a transcript holds it."""
    calls = [[x["id"], x["function"]["name"], x["function"]["arguments"]] for x in message.get("tool_calls", ())]
    return message | {"tool_calls": json.dumps(calls)} if calls else message


def packed_experts(completions: Iterable[Completion]) -> str:
    """Joins the completions' experts into one array, as text. It is empty without router replay."""
    parts = [x.experts for x in completions if x.experts is not None]
    return array_as_text(np.concatenate(parts)) if parts else ""


def is_tied(group: Sequence[Episode]) -> bool | None:
    """Whether all of the group's rewards are equal, or None if it has fewer than two to compare."""
    rewards = [episode.reward for episode in group if episode.reward is not None]
    return len(set(rewards)) == 1 if len(rewards) > 1 else None
