"""The rows of the offline methods, in TRL's columns. A row's prompt and replies are all strings or all messages."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from jaxrl_llm.data.formats.conversation import Messages, read_messages, refuse
from jaxrl_llm.data.formats.forms import has_prompt, shared_turns, shared_words
from jaxrl_llm.data.formats.layouts import fill
from jaxrl_llm.data.formats.rows import Row, as_columns, as_turns, make_row
from jaxrl_llm.errors import UserError

_WRITTEN_LABELS = {"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0}
# By the columns that give each kind away: what it is, and where it belongs.
_KINDS = {
    ("chosen", "rejected"): "a preference pair, for --config=dpo or reward_model. To imitate the better reply "
    "with sft, set data.columns=completion=chosen",
    ("completions", "labels"): "labelled steps, for --config=process_reward",
    ("completion", "label"): "a labelled reply, for --config=kto or classifier",
    ("messages", "label"): "a labelled reply, for --config=kto or classifier",
    ("completion",): "a demonstration, for --config=sft or distill",
    ("messages",): "a conversation, for --config=sft or distill",
    ("text",): "a text, for --config=sft or distill",
    ("answer",): "a prompt with its gold answer, for --config=grpo. To imitate that answer with sft, set "
    "data.columns=completion=answer",
}


def demonstration(index: int, where: str, record: Any) -> Row:
    columns = as_columns(where, record)
    completion, chosen, messages = map(columns.get, ("completion", "chosen", "messages"))
    if chosen is not None and columns.get("rejected") is not None:
        if completion == chosen:
            return _better_reply(pair(index, where, columns))
        is_chosen = isinstance(messages, list) and isinstance(chosen, list) and messages[-1:] == chosen[-1:]
        if completion is None and not is_chosen:  # UltraFeedback's `messages` is its `chosen`
            _wrong_kind(where, columns, "one reply to imitate")
    has_reply = completion is not None or messages is not None  # the label of a `text` is its class, not its quality
    if has_reply and _WRITTEN_LABELS.get(str(columns.get("label")).strip().lower()) == 0:
        fix = "if it means something else, add label= to data.columns"
        _wrong_kind(where, columns, f"only replies to imitate, and this one's `label` is false ({fix})")
    if completion is not None and has_prompt(columns):
        return _with_replies(index, where, columns, "completion")
    if messages is not None:
        messages = read_messages(where, "messages", columns["messages"])
        prompt = list(itertools.takewhile(lambda message: message["role"] != "assistant", messages))
        return Row(index, where, prompt, columns, replies=(messages[len(prompt) :],))
    if columns.get("text") is None:
        _wrong_kind(where, columns, "`messages`, `text`, `prompt` and `completion`, or data.template")
    if not isinstance(columns["text"], str):
        raise refuse(where, "text", "a string", columns["text"])
    return Row(index, where, "", columns, replies=(columns["text"],))


def templated(template: str, index: int, where: str, record: Any) -> Row:
    """The reply begins at the template's last field."""
    text, start = fill(template, where, columns := as_columns(where, record))
    return Row(index, where, text[:start], columns, replies=(text[start:],))


def pair(index: int, where: str, record: Any) -> Row:
    _require(where, columns := as_columns(where, record), "chosen", "rejected")
    if isinstance(columns.get("margin"), str):
        with contextlib.suppress(ValueError):
            columns["margin"] = float(columns["margin"])
    margin = columns.get("margin")
    if margin is not None and not (isinstance(margin, int | float) and math.isfinite(margin)):
        raise refuse(where, "margin", "a number", margin)
    chosen, rejected = (_reply(where, name, columns[name]) for name in ("chosen", "rejected"))
    if isinstance(chosen, str) != isinstance(rejected, str):
        raise UserError(f"{where}: `chosen` and `rejected` should both be strings, or both be lists of messages.")
    if isinstance(chosen, str) or isinstance(rejected, str):
        if columns.keys() & {"prompt", "question"}:  # even if its cell is empty, which is then refused
            return _with_replies(index, where, columns, "chosen", "rejected")
        return Row(index, where, "", columns, replies=(chosen, rejected))
    if has_prompt(columns) and all(reply[0]["role"] == "assistant" for reply in (chosen, rejected) if reply):
        return _with_replies(index, where, columns, "chosen", "rejected")
    # Whole conversations, which mostly hold `prompt` again. The prompt is what they share, up to a reply.
    if isinstance(columns.get("prompt"), list):
        prompt = read_messages(where, "prompt", columns["prompt"])
        if not all(message in chosen for message in prompt):
            chosen, rejected = prompt + chosen, prompt + rejected
    shared = shared_turns(chosen, rejected)
    if any(len(reply) > shared and reply[shared]["role"] != "assistant" for reply in (chosen, rejected)):
        raise UserError(f"{where}: `chosen` and `rejected` should first differ in an assistant's turn, not a prompt.")
    return Row(index, where, chosen[:shared], columns, replies=(chosen[shared:], rejected[shared:]))


def labelled(index: int, where: str, record: Any) -> Row:
    columns = as_columns(where, record)
    if columns.get("completion") is None and columns.get("messages") and columns.get("label") is not None:
        *prompt, reply = read_messages(where, "messages", columns["messages"])  # the label is of the last turn
        row = Row(index, where, prompt, columns, replies=([reply],))
    else:
        _require(where, columns, "completion", "label")
        row = _with_replies(index, where, columns, "completion")
    return dataclasses.replace(row, labels=(_label(where, "label", columns["label"]),))


def stepwise(index: int, where: str, record: Any) -> Row:
    _require(where, columns := as_columns(where, record), "completions", "labels")
    steps, labels = columns["completions"], columns["labels"]
    if not isinstance(steps, list) or not all(isinstance(step, str) for step in steps):
        raise refuse(where, "completions", "a list of strings, one for each step", steps)
    if not isinstance(labels, list) or len(labels) != len(steps):
        raise refuse(where, "labels", f"a list of {len(steps)} labels, one for each step", labels)
    checked = tuple(_label(where, f"labels[{n}]", label) for n, label in enumerate(labels))
    return dataclasses.replace(make_row(index, where, columns), replies=tuple(steps), labels=checked)


def _better_reply(row: Row) -> Row:
    chosen, rejected = row.replies
    if row.prompt or not (isinstance(chosen, str) and isinstance(rejected, str)):
        return dataclasses.replace(row, replies=(chosen,))
    prompt = shared_words(chosen, rejected)
    return dataclasses.replace(row, prompt=prompt, replies=(chosen[len(prompt) :],))


def _require(where: str, columns: Mapping[str, Any], *names: str) -> None:
    if any(columns.get(name) is None for name in names):
        _wrong_kind(where, columns, " and ".join(f"`{name}`" for name in names))


def _wrong_kind(where: str, columns: Mapping[str, Any], needs: str) -> NoReturn:
    given = [name for name, value in columns.items() if value is not None]
    kind = next((f" It looks like {kind}." for names, kind in _KINDS.items() if set(names) <= set(given)), "")
    raise UserError(f"{where}: this method needs {needs}. The row's fields are {given}.{kind}")


def _with_replies(index: int, where: str, columns: dict[str, Any], *names: str) -> Row:
    """A string beside messages becomes a message."""
    row, replies = make_row(index, where, columns), [_reply(where, name, columns[name]) for name in names]
    if all(isinstance(part, str) for part in (row.prompt, *replies)):
        return dataclasses.replace(row, replies=tuple(replies))
    return dataclasses.replace(
        row, prompt=as_turns(row.prompt), replies=tuple(as_turns(x, "assistant") for x in replies)
    )


def _reply(where: str, field: str, value: Any) -> str | Messages:
    if not isinstance(value, str | list):
        raise refuse(where, field, "a string or a list of messages", value)
    return value if isinstance(value, str) else read_messages(where, field, value)


def _label(where: str, field: str, value: Any) -> bool:
    value = _WRITTEN_LABELS.get(value.strip().lower(), value) if isinstance(value, str) else value
    if not isinstance(value, int | float | np.generic) or value not in (0, 1):
        raise refuse(where, field, "true or false, or 1 or 0", value)
    return bool(value)
