"""Turns a record of any form into a Row, and refuses one with text that the model would never see."""

import dataclasses
import functools
import re
import string
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxrl_llm.data.formats import forms
from jaxrl_llm.data.formats.conversation import Messages, refuse
from jaxrl_llm.data.formats.rows import Row, as_turns, make_row
from jaxrl_llm.errors import UserError

Parse = Callable[[int, str, Any], Row]  # from a record's index, where it is, and the record
MAX_DEPTH = 64
_FOR_REWARDS = ("answer", "data_source", "dataset", "reward_model", "extra_info", *forms.GOLD)
KNOWN_COLUMNS = forms.COLUMNS.union(_FOR_REWARDS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """The user's settings for reading rows. With none, a row's form is recognised by its columns."""

    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)  # our name -> the row's, or "" to ignore
    template: str = ""  # of the prompt
    as_chat: bool = False
    system_prompt: str = ""
    template_arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fields: frozenset[str] = frozenset()  # the columns that data.template reads
    encoding: str = ""

    @property
    def known_columns(self) -> frozenset[str]:
        named = (name.partition(".")[0] for name in (*self.columns.values(), *self.fields) if name)
        return KNOWN_COLUMNS | set(map(plain_name, (*named, *template_fields(self.template))))

    def read(self, parse: Parse, index: int, where: str, record: Any) -> Row:
        if not isinstance(record, Mapping):
            return parse(index, where, record)  # which refuses it
        if _depth(record) > MAX_DEPTH:
            raise UserError(f"{where}: the row is nested more than {MAX_DEPTH} deep.")
        columns, is_online = self._renamed(where, record), parse is make_row
        aside = {name: columns.pop(name) for name, theirs in self.columns.items() if not theirs and name in columns}
        add_columns = forms.add_online_columns if is_online else forms.add_offline_columns
        add_columns(where, columns, has_template=bool(self.template or self.fields))
        if self.template:
            columns["prompt"] = fill(self.template, where, columns)[0]
        system = self._system(where, columns)
        if (self.as_chat or system) and isinstance(columns.get("prompt"), str) and columns["prompt"]:
            columns["prompt"] = as_turns(columns["prompt"])
        forms.add_gold_and_source(where, columns)

        row = parse(index, where, columns)
        arguments = columns.get("chat_template_kwargs") or {}
        if not isinstance(arguments, Mapping):
            raise refuse(where, "chat_template_kwargs", "an object", arguments)
        row = dataclasses.replace(
            row,
            prompt=self._with_system(row.prompt, system),
            columns=row.columns | {name: x for name, x in aside.items() if is_online and name != "tools"},
            template_arguments={**self.template_arguments, **{k: v for k, v in arguments.items() if v is not None}},
            derived=tuple(name for name in row.columns if name not in record),
        )
        if name := self._unused_column(row, columns, is_online):
            raise UserError(
                f"{where}: the model would never see the row's `{name}`. Say what it stands for in data.columns, as in "
                f"question={name}, or put it in data.template. If it is not for the model, add {name}= to data.columns."
            )
        return row

    def _renamed(self, where: str, record: Mapping[Any, Any]) -> dict[Any, Any]:
        """Adds our names for the record's columns. Its own names stay, for the rewards."""
        columns = dict(record)
        for name in record:
            if (plain := plain_name(name)) in KNOWN_COLUMNS and plain not in record:
                if sum(plain_name(other) == plain for other in record) == 1:
                    columns[plain] = record[name]
                elif plain not in (*self.columns, *_FOR_REWARDS):  # a reward that needs one will say so
                    raise UserError(f"{where}: two fields could be `{plain}`. Choose in data.columns: {plain}={name}.")
        for ours, theirs in self.columns.items():
            if theirs:
                columns[ours] = _field(where, forms.with_pair(record), theirs, "data.columns")
        if self.columns.get("answer") and isinstance(columns.get("reward_model"), Mapping):
            columns["reward_model"] = {**columns["reward_model"], "ground_truth": columns["answer"]}
        return columns

    def _system(self, where: str, columns: Mapping[str, Any]) -> str:
        """The system prompt to add. None is added to a string prompt that already holds the row's."""
        if not isinstance(system := self.system_prompt or columns.get("system") or "", str):
            raise refuse(
                where, "system", "a string (if it is not a system prompt, add system= to data.columns)", system
            )
        is_written = not self.system_prompt and isinstance(columns.get("prompt"), str) and system in columns["prompt"]
        return "" if is_written or not system.strip() else system

    def _with_system(self, prompt: str | Messages, system: str) -> str | Messages:
        """data.system_prompt replaces a chat's own system message, and a `system` column goes before it."""
        if isinstance(prompt, str) or not system:
            return prompt
        own = prompt[0]["content"] if prompt and prompt[0]["role"] == "system" else None
        if own and not self.system_prompt:
            system = own if system.strip() in own else f"{system}\n\n{own}"
        return [{"role": "system", "content": system}, *prompt[own is not None :]]

    def _unused_column(self, row: Row, columns: Mapping[str, Any], is_online: bool) -> str:
        """A column with text for the model that is not in the row. An online row's other text is for rewards."""
        if media := next((name for name in forms.MEDIA if name in columns and _is_given(columns[name])), ""):
            return media
        if is_online or self.template or self.fields:
            return ""
        names = [*forms.PROMPT_COLUMNS, *forms.REPLY_COLUMNS * (columns.get("chosen") is None)]
        names += ["system"] * (not self.system_prompt)
        if not row.prompt and len(row.replies) == 2:
            names += forms.likely_prompts(columns, *row.replies)
        used = [turn["content"] for part in (row.prompt, *row.replies) for turn in as_turns(part)]
        for name in filter(columns.__contains__, names):
            for text in _texts(columns[name], skip_system=bool(self.system_prompt)):
                if text not in used and _unspaced(text) not in _unspaced("".join(used)):
                    return name
        return ""


def _texts(value: Any, skip_system: bool = False) -> Iterator[str]:
    """The texts in a string, a message, or lists of those. A message's thought may have moved, so it is left out."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, skip_system)
    elif isinstance(value, Mapping) and not (skip_system and value.get("role") == "system"):
        content = value.get("content")
        yield from _texts(content.rpartition("</think>")[2] if isinstance(content, str) else value.get("value"))


def _is_given(value: Any) -> bool:
    return value is not None and not (hasattr(value, "__len__") and not len(value))


def _unspaced(text: str) -> str:
    return "".join(text.split())


@functools.lru_cache(maxsize=4096)
def plain_name(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def template_fields(template: str) -> list[str]:
    return [field for _, field, _, _ in string.Formatter().parse(template) if field is not None]


def fill(template: str, where: str, columns: Mapping[str, Any]) -> tuple[str, int]:
    """The text, and where its last field begins, with the spaces before it: tokenizers put those in front."""
    text, start = "", 0
    for literal, field, _, _ in string.Formatter().parse(template):
        if field is not None:
            field = field or ("question" if columns.get("prompt") is None else "prompt")  # as in OpenRLHF's
            if not isinstance(value := _field(where, columns, field, "data.template"), str | int | float):
                raise refuse(where, field, f"text or a number, for data.template (the row has {list(columns)})", value)
            start, literal = len(text + literal.rstrip(" ")), literal + str(value)
        text += literal
    return text, start


def _field(where: str, record: Mapping[Any, Any], name: str, key: str) -> Any:
    """Looks a field up by its name in any letter case, or by a dotted path such as extra_info.answer."""
    for candidate in (name, *(x for x in record if plain_name(x) == plain_name(name))):
        if candidate in record:
            return record[candidate]
    outer, _, inner = name.partition(".")
    if inner and isinstance(record.get(outer), Mapping):
        return _field(where, record[outer], inner, key)
    raise UserError(f"{where}: {key} names `{name}`, which the row lacks. Its fields are {list(record)}.")


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level and depth <= MAX_DEPTH:
        items = (item for x in level for item in (x if type(x) is list else x.values()))
        level, depth = [item for item in items if type(item) in (list, dict)], depth + 1
    return depth
