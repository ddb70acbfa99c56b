"""An episode's lines in rollouts/ as one conversation of bounded size, with each branch at the place where it forks."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from jaxrl_llm.envs.parsers import PARSERS
from jaxrl_llm.report.curves import rounded

EPISODE_CHARACTERS = 12_000
# A text's characters and a sequence's messages, tried in turn. Branches and a message's calls get a quarter of those.
_LIMITS = ((1200, 64), (600, 48), (300, 32), (200, 24), (150, 16), (100, 8), (100, 4))
_MARKED_SYNTAXES = [parser for parser in PARSERS.values() if parser.marks]
# What opens tool calls, and what closes them. In some syntaxes one such block holds several calls.
_CALL_BLOCKS = {"<tool_call>": "</tool_call>"} | {parser.marks[0]: parser.marks[-1] for parser in _MARKED_SYNTAXES}
_CALL_MARKUP = re.compile(
    "".join(rf"{re.escape(start)}.*?(?:{re.escape(end)}|\Z)|" for start, end in _CALL_BLOCKS.items())
    + r"\A\s*\{.*\}\s*\Z",  # Llama 3's call is a reply of bare JSON
    re.DOTALL,
)

Json = dict[str, Any]
T = TypeVar("T")


def conversation(lines: Sequence[Json], start: int) -> Json:
    """The last line is the main sequence, of which the first `start` messages are shown elsewhere."""
    *branches, main = (list(_annotated(line)) for line in lines)
    for characters, most in _LIMITS:
        sequences = [main, *spread(branches, most // 4)]
        items = _tree(sequences, start, characters, most)
        if len(json.dumps(items, ensure_ascii=False)) <= EPISODE_CHARACTERS:
            break
    turns = [message for line in lines for message in sampled(line) if message.get("role") == "assistant"]
    counts = {"turns": len(turns), "calls": sum(len(_calls(message)) for message in turns), "branches": len(branches)}
    return counts | {"branches_shown": len(sequences) - 1, "items": items}


def as_messages(value: object) -> list[Json]:
    return [x if isinstance(x, dict) else {"content": x} for x in (value if isinstance(value, list) else [value]) if x]


def sampled(line: Json) -> list[Json]:
    """What follows the prompt in a line's ids."""
    return as_messages(line.get("messages", {"role": "assistant", "content": line.get("completion")}))


def sampled_tokens(lines: Sequence[Json]) -> int:
    """Of an episode, without its observations."""
    masks = (line.get("loss_mask", line.get("completion_ids")) for line in lines)
    return sum(len(mask) - mask.count(0) for mask in masks if isinstance(mask, list))


def shared_length(*sequences: Sequence[Json]) -> int:
    keys = ([(message.get("role"), message.get("content")) for message in messages] for messages in sequences)
    return len(list(itertools.takewhile(lambda same: same.count(same[0]) == len(same), zip(*keys, strict=False))))


def _annotated(line: Json) -> Iterator[Json]:
    """Numbers the calls, and gives a result the number and name of its call."""
    rewards = line.get("turn_rewards") or ()
    turn_rewards, numbers = iter(rewards if any(rewards) else ()), itertools.count(1)
    titles: dict[str, str] = {}
    parts = {"prompt": line.get("prompt"), "messages": sampled(line), "unseen": line.get("unseen")}
    for part, message in ((part, x) for part, messages in parts.items() for x in as_messages(messages)):
        calls = [(id, f"#{next(numbers)} {name}", arguments) for id, name, arguments in _calls(message)]
        titles |= {str(id): title for id, title, _ in calls if id is not None}
        is_turn = part == "messages" and message.get("role") == "assistant"
        yield message | {
            "calls": calls,
            "answers": titles.get(str(message.get("tool_call_id")), message.get("name")),
            "reward": rounded(next(turn_rewards, None)) if is_turn else None,
            "unseen": part == "unseen",
        }


def _calls(message: Json) -> list[tuple[object, object, object]]:
    functions = ((call.get("id"), call.get("function", call)) for call in as_messages(message.get("tool_calls")))
    return [(id, x.get("name"), x.get("arguments")) for id, x in functions if isinstance(x, dict)]


def _tree(sequences: Sequence[list[Json]], start: int, characters: int, most: int) -> list[Json]:
    """Each sequence hangs from the first of those before it with which it shares the most."""
    forks: list[list[tuple[float, Json]]] = [[] for _ in sequences]

    def items(n: int, start: int, half: int) -> list[Json]:
        places, placed = list(range(start, len(sequences[n]))), forks[n]
        if (excess := len(places) - 2 * half) > 1:
            placed.append((start + half - 0.25, {"left_out": excess}))
            del places[half:-half]
        placed += [(place, _message(sequences[n][place], characters, most // 4)) for place in places]
        return [item for _, item in sorted(placed, key=lambda pair: pair[0])]

    for n in range(len(sequences) - 1, 0, -1):
        lengths = [shared_length(earlier, sequences[n][:-1]) for earlier in sequences[:n]]  # so that none is empty
        shared = max(lengths)
        forks[lengths.index(shared)].insert(0, (shared - 0.5, {"shared": shared, "items": items(n, shared, most // 4)}))
    return items(0, start, most // 2)


def _message(message: Json, characters: int, most_calls: int) -> Json:
    text, thought, calls = as_text(message.get("content")), as_text(message.get("reasoning_content")), message["calls"]
    if message.get("role") == "assistant":
        before, closed, after = text.partition("</think>")  # the template may have opened the thought
        if before.lstrip().startswith("<think>") or (closed and not any(start in before for start in _CALL_BLOCKS)):
            thought, text = before.lstrip().removeprefix("<think>"), after
        if calls and _calls_written(text) == len(calls):  # otherwise one wasn't parsed, and stays as it was written
            text = _CALL_MARKUP.sub("", text)
    texts = {"role": message.get("role", "prompt"), "answers": message["answers"], "thought": thought, "text": text}
    shown = {
        **{key: clip(as_text(value).strip("\n"), characters) for key, value in texts.items()},
        "calls": [[clip(title, 60), clip(_arguments(x), characters)] for _, title, x in calls[:most_calls]],
        "more_calls": len(calls[most_calls:]),
        "unseen": message["unseen"],
    }
    reward = {} if message["reward"] is None else {"reward": message["reward"]}
    return {key: value for key, value in shown.items() if value} | reward


def _calls_written(text: str) -> int:
    """How many calls the text holds, including malformed ones."""
    blocks = _CALL_MARKUP.findall(text)
    return sum(max(1, *(len(parser.parse(block)) for parser in _MARKED_SYNTAXES)) for block in blocks)


def _arguments(arguments: object) -> str:
    """Puts each argument on a line as JSON, except that code keeps its line breaks."""
    if not isinstance(arguments, dict):
        return as_text(arguments)
    return "\n".join(
        f"{name}:\n{x}" if isinstance(x, str) and "\n" in x else f"{name}: {json.dumps(x, ensure_ascii=False)}"
        for name, x in arguments.items()
    )


def as_text(value: object) -> str:
    match value:
        case None | str():
            return value or ""
        case [*parts]:
            return "\n".join(map(as_text, parts))
        case {"role": role, "content": content}:
            return f"{role}: {as_text(content)}"
        case {"content": text} | {"type": "text", "text": text}:
            return as_text(text)
    return json.dumps(value, ensure_ascii=False)


def clip(text: str, characters: int = _LIMITS[0][0]) -> str:
    """Keeps both ends, since the answer is usually last."""
    half, excess = characters // 2, len(text) - characters
    return f"{text[:half]}\n[… {excess:,} characters left out …]\n{text[-half:]}" if excess > 40 else text


def spread(items: Sequence[T], count: int) -> list[T]:
    """Picks `count` evenly spaced items, including the first and the last."""
    count = min(count, len(items))
    return [items[n * (len(items) - 1) // max(count - 1, 1)] for n in range(count)]
