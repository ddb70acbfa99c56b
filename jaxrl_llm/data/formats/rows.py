"""The Row, and the parser of an online method's rows."""

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl_llm.data.formats.conversation import Conversation, Messages, read_messages, read_tools, refuse
from jaxrl_llm.errors import UserError


@dataclasses.dataclass(frozen=True)
class Row:
    id: int  # its position in the source
    where: str  # for errors: the file and line
    prompt: str | Messages  # an offline row's is empty if its replies hold it, or it has none
    columns: dict[str, Any]  # everything but `prompt`, as it was read
    # Of an offline row:
    replies: tuple[str | Messages, ...] = ()
    labels: tuple[bool, ...] = ()
    template_arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    derived: tuple[str, ...] = ()  # the columns that the record had under another name

    @property
    def data_sources(self) -> list[str]:
        """The names that route it to its rewards, in lower case. open-instruct's rows may have several."""
        named = self.columns.get("data_source")
        return [
            str(name).strip().lower() for name in (named if isinstance(named, list) else [named]) if name is not None
        ]

    def conversation(self, messages: Messages) -> Conversation:
        """`messages`, with the row's tools and the arguments for its template."""
        tools = self.columns.get("tools")
        if any(isinstance(tool, str) for tool in tools or ()):
            raise refuse(self.where, "tools", "a list of JSON schemas, or of names in env.tools", tools)
        return Conversation(messages, read_tools(tools), self.template_arguments, self.where)


def make_row(index: int, where: str, record: Any) -> Row:
    columns = as_columns(where, record, may_name_tools=True)
    prompt, question = columns.pop("prompt", None), columns.get("question")
    if prompt is None:
        if question is None:
            raise UserError(
                f"{where}: the row has no `prompt` or `question`, or a null one. Its fields are {list(record)}. "
                "Name the right one in data.columns, such as question=input."
            )
        if not isinstance(question, str) or not question.strip():
            raise refuse(where, "question", "a string with some text", question)
        prompt = [{"role": "user", "content": question}]
    if not isinstance(prompt, str | list) or not prompt:
        raise refuse(where, "prompt", "a string or a list of messages, and not empty", prompt)
    if isinstance(prompt, list):
        prompt = read_messages(where, "prompt", prompt)
        if prompt[-1]["role"] == "assistant":
            raise UserError(f"{where}: `prompt` ends with an assistant turn. Remove it: that turn is the reply.")
    return Row(index, where, prompt, columns)


def as_columns(where: str, record: Any, may_name_tools: bool = False) -> dict[str, Any]:
    if not isinstance(record, Mapping):
        raise UserError(f"{where}: a row should be an object with fields such as `prompt`, not {reprlib.repr(record)}.")
    tools, kinds = record.get("tools"), (dict, str) if may_name_tools else dict
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, kinds) for tool in tools)):
        raise refuse(where, "tools", "a list of JSON schemas", tools)
    return {str(name): value for name, value in record.items()}


def as_turns(text: str | Messages, role: str = "user") -> Messages:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def shared_start(a: Sequence[Any], b: Sequence[Any]) -> int:
    """How many items the two begin with alike."""
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
