"""An episode's completions as a tree, and the sequences that hold each of them once."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrl_llm.data.formats.conversation import Message, Messages
from jaxrl_llm.rollouts.episodes import Trajectory, packed_experts, packed_message
from jaxrl_llm.sampling.sampler import Completion


class Context(NamedTuple):
    """What a completion is sampled from: a prompt, or an earlier exchange and what follows it."""

    parent: "Exchange | None"
    ids: list[int]
    text: str | Messages  # of `ids`. After a parent it is messages
    tools: Sequence[dict[str, Any]] = ()

    def whole(self) -> list[int]:
        return (self.parent.whole() if self.parent else []) + self.ids


@dataclasses.dataclass(eq=False)
class Exchange:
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
        self.last: Exchange | None = None  # of the main sequence

    def add(self, exchange: Exchange, is_main: bool = True) -> Exchange:
        if (experts := exchange.completion.experts) is not None and (parent := exchange.context.parent):
            # Earlier tokens keep the experts that their own turns were drawn with.
            exchange.completion = exchange.completion._replace(experts=experts[len(parent.whole()) - 1 :].copy())
        self.exchanges.append(exchange)
        self.last = exchange if is_main else self.last
        return exchange

    def trajectory(self, ending: str, names_prompts: bool = False, **fields: Any) -> Trajectory:
        """`fields` are of its transcript. With `names_prompts`, its sequences don't begin with the row's prompt.

        The main sequence has all the completions on its way, and each branch those that no other has yet. Branches
        are in the order of their ends, but which of them has a completion doesn't depend on when they were sampled.
        """
        assert self.last
        parents, taken = {x.context.parent for x in self.exchanges}, set[Exchange]()
        leaves = sorted((x for x in self.exchanges if x not in parents and x is not self.last), key=lambda x: x.turn)
        fields = {"opening": "", "unseen": [], "results": {}, "turn_rewards": None, "has_only_tools": False} | fields
        found = {}
        for path in (leaf.path() for leaf in (self.last, *leaves)):
            shared = len(taken.intersection(path))
            own = {"request": _request(path[: shared + 1])} if names_prompts else {}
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
    """All the text before the last one's completion, and its tools."""
    prompt, later = path[0].context.text, [path[0].reply, *_messages(path[1:])][:-1]
    whole = prompt + "".join(x["content"] for x in later) if isinstance(prompt, str) else prompt + later
    return json.dumps({"prompt": whole, "tools": path[-1].context.tools})


def _messages(exchanges: Sequence[Exchange]) -> Messages:
    found: list[Any] = [x for exchange in exchanges for x in (*exchange.context.text, exchange.reply)]
    return found
