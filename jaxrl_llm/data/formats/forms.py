"""Other projects' rows. Each form is a few lines that add our columns to its own, which stay for the rewards."""

import re
from collections.abc import Mapping
from typing import Any

from jaxrl_llm.data.formats.conversation import Messages, from_json, read_messages, refuse
from jaxrl_llm.data.formats.rows import as_turns, shared_start
from jaxrl_llm.data.formats.spellings import respelt

Columns = dict[str, Any]
# Our columns, each with the other names that it is looked for under.
_NAMES = {"system": ("system_prompt",)}
_CHATS = ("messages", "conversations", "conversation")
_OFFLINE_NAMES = {
    "chosen": ("chosen_messages", "chosen_response", "preferred_output"),
    "rejected": ("rejected_messages", "rejected_response", "non_preferred_output"),
    "label": ("kto_tag",),
}
_QUESTIONS, _INPUTS, _OUTPUTS = ("problem", "query", "instruction"), ("input", "context"), ("output", "response")
_ONLINE_JSON = ("tools", "chat_template_kwargs")  # columns that a table gives as JSON text
_JSON = (*_ONLINE_JSON, "labels", "completions")
_PAIR = ("chosen", "rejected")
GOLD = ("ground_truth", "verified_answer", "solution")  # tried after `answer` and verl's `reward_model`
MEDIA = ("image", "images", "videos", "audios")
PROMPT_COLUMNS = ("prompt", "question", *_CHATS, "history", *_QUESTIONS, *_INPUTS)
REPLY_COLUMNS = ("completion", *_OUTPUTS)
COLUMNS = frozenset((*PROMPT_COLUMNS, *REPLY_COLUMNS, *GOLD, *_JSON, "text", "margin")).union(
    *((ours, *theirs) for ours, theirs in (_NAMES | _OFFLINE_NAMES).items())
)


def add_online_columns(where: str, columns: Columns, has_template: bool) -> None:
    """If the row has a prompt, its other columns are left as they are, since they are for the rewards."""
    _add_names(columns, _NAMES)
    _parse_json(where, columns, *_ONLINE_JSON)
    _respell(where, columns, "prompt")
    if has_template or has_prompt(columns):
        return
    _add_messages(where, columns)
    if isinstance(messages := columns.get("messages"), list):  # open-instruct's may end with a demonstration
        columns["prompt"] = messages[:-1] if _ends_with_a_reply(messages) else messages
    elif not _add_alpaca(where, columns, is_online=True) and (pair := with_pair(columns)).keys() >= {*_PAIR}:
        columns["prompt"] = _pairs_prompt(where, pair) or None


def add_offline_columns(where: str, columns: Columns, has_template: bool) -> None:
    _add_names(columns, _NAMES | _OFFLINE_NAMES)
    _parse_json(where, columns, *_JSON)
    _respell(where, columns, "prompt", "completion", *_PAIR)
    _add_messages(where, columns)
    is_pair, messages = columns.get("chosen") is not None, columns.get("messages")
    if _lists_its_tools(messages, columns.get("tools")):
        del columns["tools"]
    if columns.get("text") is not None and not is_pair and columns.get("completion") is None:
        return  # Alpaca's original file has a `text` beside its other columns
    if has_template:
        has_reply_apart = True
    elif has_prompt(columns):
        is_whole = columns.get("instruction") is not None and columns.get("prompt") is not None  # it may hold the reply
        has_reply_apart = not is_whole and not (isinstance(messages, list) and _ends_with_a_reply(messages))
    elif isinstance(messages, list):
        has_reply_apart = not _ends_with_a_reply(messages)
        if has_reply_apart and (is_pair or first(columns, *REPLY_COLUMNS)):  # a ShareGPT pair
            columns["prompt"] = messages
    else:
        has_reply_apart = _add_alpaca(where, columns, is_online=False)
    if has_reply_apart and not is_pair:
        _add_names(columns, {"completion": _OUTPUTS})
        _respell(where, columns, "completion")


def add_gold_and_source(where: str, columns: Columns) -> None:
    if columns.get("answer") is None:
        verl = columns.get("reward_model")
        if isinstance(verl, str) and verl.startswith("{") and "ground_truth" in verl:
            verl = from_json(where, "reward_model", verl)
        named = verl.get("ground_truth") if isinstance(verl, Mapping) else None, *map(columns.get, GOLD)
        if (gold := next((value for value in named if value is not None), None)) is not None:
            columns["answer"] = gold
    _add_names(columns, {"data_source": ("dataset",)})


def has_prompt(columns: Mapping[str, Any]) -> bool:
    return columns.get("prompt") is not None or columns.get("question") is not None


def first(columns: Mapping[str, Any], *names: str) -> str:
    """The first of `names` that the row has, if any."""
    return next((name for name in names if columns.get(name) is not None), "")


def shared_turns(chosen: Messages, rejected: Messages) -> int:
    """How many of two whole conversations' messages are their prompt."""
    shared = shared_start(chosen, rejected)
    while shared and chosen[shared - 1]["role"] == "assistant":
        shared -= 1
    return shared


def shared_words(chosen: str, rejected: str) -> str:
    """What two whole texts begin with, up to hh-rlhf's last reply, or to the space before the word they differ in."""
    start = chosen[: shared_start(chosen, rejected)]
    if turns := re.match(r".*\n\nAssistant:(?!.*\n\nHuman:)", start, re.DOTALL):
        return turns[0]
    return start[: len(start) - len(re.match(r"[\w']*\s*", start[::-1], re.ASCII)[0])]  # type: ignore[index]


def likely_prompts(columns: Mapping[str, Any], chosen: str | Messages, rejected: str | Messages) -> list[str]:
    """For a pair of texts with no prompt: the other columns that look more like one than their common start does."""
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        return []
    start = shared_words(chosen, rejected)
    longest = len(start) * bool(re.search(r"[\n:?.!\uff1f\uff1a\u3002]", start))  # a few shared words are no prompt
    texts = {name: x for name, x in columns.items() if isinstance(x, str) and x not in (chosen, rejected)}
    return [name for name, x in texts.items() if len(x) > longest and not re.fullmatch(r"[\w.:/@#+-]*", x, re.ASCII)]


def with_pair(record: Mapping[str, Any]) -> Columns:
    """A copy that also has `chosen` and `rejected`, if the record calls them something else."""
    _add_names(columns := dict(record), {name: _OFFLINE_NAMES[name] for name in _PAIR})
    return columns


def _add_names(columns: Columns, names: Mapping[str, tuple[str, ...]]) -> None:
    for ours, theirs in names.items():
        if not columns.keys().isdisjoint(theirs) and (name := first(columns, ours, *theirs)):
            columns[ours] = columns[name]


def _parse_json(where: str, columns: Columns, *names: str) -> None:
    for name in names:
        if isinstance(text := columns.get(name), str) and text.lstrip()[:1] in "[{":
            columns[name] = from_json(where, name, text) if text.strip() else None


def _respell(where: str, columns: Columns, *names: str) -> None:
    for name in names:
        if name in columns:
            columns[name] = respelt(where, name, columns[name])


def _ends_with_a_reply(messages: list[Any]) -> bool:
    return bool(messages) and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant"


def _lists_its_tools(messages: Any, tools: Any) -> bool:
    """Hermes's rows have their schemas twice: in a column, and between tags in the system message."""
    system = messages[0] if tools and isinstance(tools, list) and messages and isinstance(messages, list) else None
    if not isinstance(system, dict) or system.get("role") != "system":
        return False
    listed = str(system.get("content")).partition("<tools>")[2].rpartition("</tools>")[0]
    schemas = [x.get("function") or x if isinstance(x, dict) else None for x in tools]
    return all(isinstance(x, dict) and any(f"{q}{x.get('name')}{q}" in listed for q in "'\"") for x in schemas)


def _add_messages(where: str, columns: Columns) -> None:
    request = columns.get("input")
    if isinstance(request, str) and re.match(r'\s*\{\s*"messages":', request) and "preferred_output" in columns:
        request = from_json(where, "input", request)  # from a table's cell
    elif isinstance(request, list) and request and isinstance(request[0], dict) and "role" in request[0]:
        request = None if first(columns, *_CHATS, *_QUESTIONS) else {"messages": request}  # Nemotron's
    if isinstance(request, Mapping) and "messages" in request:  # OpenAI's preference files
        columns.update({key: request[key] for key in ("messages", "tools") if key in request}, input=None)
    _respell(where, columns, *_CHATS)
    if isinstance(columns.get(name := first(columns, *_CHATS)), list):
        columns["messages"] = columns[name]
        _add_names(columns, {"tools": ("functions",)})  # OpenAI's older name
        _parse_json(where, columns, "tools")


def _add_alpaca(where: str, columns: Columns, is_online: bool) -> bool:
    """Makes a prompt of `history`, the instruction, and its input on the next line. Returns whether it made one.

    Online, a `problem` or a `query` stands alone, since a column such as `input` may hold its tests.
    """
    question = first(columns, *_QUESTIONS)
    names = [question] if is_online and question != "instruction" else [question, first(columns, *_INPUTS)]
    texts = {name: str(x) if type(x := columns[name]) is int else x for name in names if name}
    for name, text in texts.items():
        if not isinstance(text, str):
            raise refuse(where, name, "a string", text)
    if not texts:
        return False
    columns["question"] = "\n".join(text for text in texts.values() if text.strip())
    _parse_json(where, columns, "history")
    if history := columns.get("history"):
        if not isinstance(history, list) or not all(isinstance(x, list) and len(x) == 2 for x in history):
            raise refuse(where, "history", "a list of [instruction, response] pairs", history)
        turns = [{"role": role, "content": x} for pair in history for role, x in zip(("user", "assistant"), pair)]  # noqa: B905
        turns += as_turns(columns.pop("question"))
        if not is_online and (output := first(columns, *REPLY_COLUMNS)):  # the earlier responses are trained on too
            columns["messages"] = respelt(where, "history", [*turns, {"role": "assistant", "content": columns[output]}])
            return False
        columns["prompt"] = respelt(where, "history", turns)
    return True


def _pairs_prompt(where: str, columns: Columns) -> str | Messages:
    """What an online method samples from, for a row that is a preference pair."""
    if isinstance(columns.get("input"), str):
        return as_turns(columns["input"])
    chosen, rejected = (respelt(where, name, columns[name]) for name in _PAIR)
    if isinstance(chosen, str) and isinstance(rejected, str):
        return "" if likely_prompts(columns, chosen, rejected) else shared_words(chosen, rejected)
    chosen, rejected = read_messages(where, "chosen", chosen), read_messages(where, "rejected", rejected)
    return chosen[: shared_turns(chosen, rejected)]
