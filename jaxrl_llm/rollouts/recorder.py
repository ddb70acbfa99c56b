"""An episode's completions as a tree, and the sequences that hold each of them once."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from jaxrl_llm.data.formats.conversation import Message, Messages
from jaxrl_llm.rollouts.episodes import Trajectory, packed_experts, packed_message
from jaxrl_llm.sampling.sampler import Completion


class Context(NamedTuple):
    """What a completion is sampled from: a prompt, or an earlier exchange and what follows it."""

    parent: "Exchange | None"
    ids: list[int]
    text: str | Messages  # what `ids` spell. After a parent it is always messages
    tools: Sequence[dict[str, Any]] = ()

    def whole(self) -> list[int]:
        return (self.parent.whole() if self.parent else []) + self.ids


@dataclasses.dataclass(eq=False)
class Exchange:
    """A completion and its context: one node of the tree."""

    context: Context
    completion: Completion
    reply: Message
    turn: int  # of its DrawKey

    def path(self) -> list["Exchange"]:
        found = [self]
        while parent := found[-1].context.parent:
            found.append(parent)
        return found[::-1]

    def whole(self) -> list[int]:
        ids: list[int] = []
        for exchange in self.path():
            ids += exchange.context.ids
            ids += exchange.completion.ids
        return ids


class Recorder:
    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []
        self.last: Exchange | None = None  # the end of the main sequence

    def add(self, exchange: Exchange, is_main: bool = True) -> Exchange:
        if (experts := exchange.completion.experts) is not None and (parent := exchange.context.parent):
            # Earlier tokens keep the experts that their own turns were drawn with.
            exchange.completion = exchange.completion._replace(experts=experts[len(parent.whole()) - 1 :].copy())
        self.exchanges.append(exchange)
        self.last = exchange if is_main else self.last
        return exchange

    def trajectory(self, ending: str, has_requests: bool = False, **fields: Any) -> Trajectory:
        """`fields` go into each transcript. With `has_requests`, each also records the prompt that it began with.

        The main sequence trains on every completion on its path, and each branch on those that are still left. Which
        branch gets a shared completion doesn't depend on timing, though branches are listed in the order they ended.
        """
        assert self.last
        parents, taken = {x.context.parent for x in self.exchanges}, set[Exchange]()
        leaves = sorted((x for x in self.exchanges if x not in parents and x is not self.last), key=lambda x: x.turn)
        fields = {"opening": "", "unseen": [], "results": {}, "turn_rewards": None, "has_only_tools": False} | fields
        found = {}
        for path in (leaf.path() for leaf in (self.last, *leaves)):
            shared = len(taken.intersection(path))
            own = {"request": _request(path[: shared + 1])} if has_requests else {}
            found[path[-1]] = _sequence(path[shared:], fields | {"ending": ending} | own)
            taken.update(path)
        main, branches = found.pop(self.last), [found[x] for x in self.exchanges if x in found]
        if main.transcript and branches:
            main.transcript["branch_tokens"] = sum(len(x.completion.ids) for x in {*taken} - {*self.last.path()})
        is_cut = ending == "tokens"
        return main._replace(finish_reason="length" if is_cut else main.finish_reason, branches=branches)


def _sequence(exchanges: Sequence[Exchange], fields: dict[str, Any]) -> Trajectory:
    ids, logprobs, versions, kept, mask, ends = (list[Any]() for _ in range(6))
    messages: Messages = []
    for number, exchange in enumerate(exchanges):
        completion, between = exchange.completion, exchange.context.ids if number else []
        ids += between + completion.ids
        logprobs += [0.0] * len(between) + completion.logprobs
        versions += versions[-1:] * len(between) + completion.policy_versions
        kept += [0] * len(between) + list(completion.kept) if completion.kept else []
        mask += [0] * len(between) + [1] * len(completion.ids)
        ends.append(len(ids) - 1)
        messages += _messages([exchange]) if number else [exchange.reply]
    own = {"prompt_ids": exchanges[0].context.whole(), "loss_mask": mask, "turn_ends": ends}
    transcript: Any = fields | own | {"messages": list(map(packed_message, messages))}
    experts = packed_experts(x.completion for x in exchanges[-1].path())
    top, reason = [row for x in exchanges for row in x.completion.top], exchanges[-1].completion.finish_reason
    return Trajectory(ids, logprobs, versions, reason, transcript, kept, (), experts, top)


def _request(path: Sequence[Exchange]) -> str:
    """As JSON, all the text before the last exchange's completion, and the tools that it was shown."""
    prompt, later = path[0].context.text, [path[0].reply, *_messages(path[1:])][:-1]
    whole = prompt + "".join(x["content"] for x in later) if isinstance(prompt, str) else prompt + later
    return json.dumps({"prompt": whole, "tools": path[-1].context.tools})


def _messages(exchanges: Sequence[Exchange]) -> Messages:
    return cast(Messages, [x for exchange in exchanges for x in (*exchange.context.text, exchange.reply)])
