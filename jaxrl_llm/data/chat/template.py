"""Writes a Conversation as a model's chat template has it, making up for what the template doesn't know."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxrl_llm.data.chat.coverage import first_missing, is_plainly_in
from jaxrl_llm.data.chat.dialect import Dialect, call_id
from jaxrl_llm.data.formats.conversation import (
    ROLES,
    Conversation,
    Message,
    Messages,
    Thought,
    each_string,
    with_system,
)
from jaxrl_llm.data.formats.rows import shared_start
from jaxrl_llm.data.stream import SkipRow
from jaxrl_llm.envs.parsers import PARSERS, Call, Parser, describe, spelt_out
from jaxrl_llm.envs.syntax.thoughts import END_THINK, HARMONY, THINK, channel_in, opened_thought
from jaxrl_llm.errors import UserError

# Lone surrogates, which no text holds. A BREAK goes inside text that looks like a special token, so that it is
# tokenised as text. A MARK stands for a message's content, to find what the template writes around it.
BREAK, MARK = "\uda7b", "\uda7c"
_ESCAPED_BREAK = ascii(BREAK)[1:-1]  # as a template's JSON has it. Code seldom names these two, unlike \udfff


class ChatTemplate:
    """Training rows and episodes both go through this, so SFT teaches the format that RL will use.

    `parser` reads the model's tool calls, if the template doesn't say how. `date` is today, for a template that asks.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Sequence[int] = (),
        parser: Parser | None = None,
        date: datetime.date | None = None,
    ) -> None:
        self._tokenizer, self._chosen_parser, self._date = tokenizer, parser, date or datetime.date.today()
        self._stops = tuple(filter(None, (tokenizer.decode([x]) for x in stop_ids if x < len(tokenizer))))
        self._sources: dict[bool, str] = {}

    @functools.cached_property
    def dialect(self) -> Dialect:
        return Dialect.probe(self._apply, channel_in(str(self._tokenizer.chat_template)))

    @functools.cached_property
    def parser(self) -> Parser:
        """The parser of tool calls: by default, the one that reads a call as the template writes it."""
        if not (parser := self._parser):
            raise UserError(
                f"The model's chat template writes a tool call as {self.dialect.written_call!r}, which none of "
                f"{', '.join(PARSERS)} reads. Set env.parser to file.py:function."
            )
        if parser.stop in self._added and parser.stop not in self._stops:
            raise UserError(
                f"The model ends its tool calls with {parser.stop}, which is not a stop token, so it would make up the "
                f"results. Add {self._added[parser.stop]} to eos_token_id in its generation_config.json."
            )
        return parser

    def render(self, chat: Conversation, for_reply: bool = False) -> str:
        """Checks nothing, so it takes whatever a model or an environment wrote. `for_reply` adds the reply's start."""
        return self._apply(self._adapted(chat), for_reply)

    def checked(self, chat: Conversation, for_reply: bool = False) -> str:
        """Raises SkipRow unless all of the chat's text is in what it returns."""
        self._check_roles(chat := self._without_sampled_marks(chat))
        text = self.render(chat, for_reply)
        if missing := self._missing(chat, text, lambda other: self.render(other, for_reply)):
            raise _left_out(missing)
        return text

    def last_turn(self, chat: Conversation) -> tuple[str, str]:
        """The sampler's prompt for the last message, and what a model would write after it. It raises as `checked`."""
        self._check_roles(chat := self._without_sampled_marks(chat))
        content = chat.messages[-1]["content"]
        if content.lstrip().startswith(THINK) and END_THINK not in content:
            raise SkipRow("a reply's thought is never closed")
        lost = ""
        for write in (self._as_rendered, self._on_channels if self.dialect.channel else self._spliced):
            prompt, reply = write(self._adapted(chat))
            is_whole = write == self._as_rendered and reply  # which takes one rendering, and not two
            again = self.render if is_whole else lambda other: "".join(write(self._adapted(other)))  # noqa: B023
            missing = self._missing(chat, prompt + reply, again)
            if not missing and (write != self._as_rendered or _has_one_thought(prompt, reply, chat.messages[-1])):
                return prompt, self._ended(reply, chat.messages[-1])
            lost = lost or missing * bool(reply)
        raise _left_out(lost or missing)

    def escaped(self, text: str) -> str:
        """Escapes an environment's text, so that none of it is taken for a special token."""
        return self._escapers["tool"](text)

    def _missing(self, chat: Conversation, text: str, write: Callable[[Conversation], str]) -> str:
        text = text.replace(BREAK, "")
        return "" if is_plainly_in(chat, text, self._source(chat)) else first_missing(chat, text, write)

    def _as_rendered(self, chat: Conversation) -> tuple[str, str]:
        prompt, whole = self._apply(chat.of(chat.messages[:-1]), True), self._apply(chat, False)
        return prompt, whole[len(prompt) :] if whole.startswith(prompt) else ""

    def _spliced(self, chat: Conversation) -> tuple[str, str]:
        """For a template whose finished turn is not what follows its own prompt. DeepSeek-R1's opens a thought in the
        prompt and removes it from the turn, and Mistral's moves the system prompt.
        """
        *earlier, turn = chat.messages
        prompt, dialect = self._apply(chat.of(earlier), True), self.dialect
        rest = {key: value for key, value in turn.items() if key != "reasoning_content"}
        head, found, ending = self._apply(chat.of([*earlier, rest | {"content": MARK}]), False).rpartition(MARK)
        if not found:
            return prompt, ""
        thought = Thought.of(turn["content"]) or Thought(
            dialect.opening, turn.get("reasoning_content", ""), dialect.closing, turn["content"]
        )
        answer = thought.answer + ending if thought.answer else ending.lstrip()
        if prompt.rstrip().endswith((THINK, dialect.opening.strip())):
            return prompt, thought.reasoning + thought.closing + answer
        has_room = END_THINK in dialect.closing and not prompt.rstrip().endswith(END_THINK)
        if (opened := prompt[shared_start(prompt, head) :].strip()) and answer.lstrip().startswith(opened):
            answer = answer.lstrip().removeprefix(opened).lstrip()
        space = "" if prompt[-1:].isspace() else head[len(head.rstrip(" ")) :]
        return prompt, space + ("".join(thought[:3]) if thought.reasoning and has_room else "") + answer

    def _on_channels(self, chat: Conversation) -> tuple[str, str]:
        """gpt-oss's template drops earlier thoughts once there is an answer. Gemma 4's may drop the turn's own, or the
        empty one that its prompt had. So the thought is written here, and the rest as in a chat's first reply.
        """
        (*earlier, turn), dialect = chat.messages, self.dialect
        prompt, reasoning = self._apply(chat.of(earlier), True), turn.get("reasoning_content", "")
        asked, empty = {"role": "user", "content": "?"}, dialect.opening + dialect.closing.lstrip()
        bare = {key: value for key, value in turn.items() if key != "reasoning_content"}
        start = self._apply(chat.of([asked]), True).removesuffix(empty).removesuffix(dialect.opening)
        if not (whole := self._apply(chat.of([asked, bare]), False)).startswith(start):
            return prompt, ""
        rest = whole[len(start) :].removeprefix(empty)
        if opened_thought(prompt):
            return prompt, (reasoning + dialect.closing if reasoning else dialect.closing.lstrip()) + rest
        has_room = reasoning and not prompt.endswith(empty)
        return prompt, (dialect.opening + reasoning + dialect.closing if has_room else "") + rest

    def _ended(self, reply: str, turn: Message) -> str:
        """GLM's turns have no end of their own: the model stops with the token that begins the next."""
        following = self.dialect.before_result if "tool_calls" in turn else self.dialect.before_user
        has_stop = not reply or any(stop in reply for stop in self._stops)
        return reply if has_stop else reply + next(filter(following.startswith, self._stops), "")

    def _adapted(self, chat: Conversation) -> Conversation:
        """Escapes the chat's text, and moves whatever the template has no place for to where it has one."""
        dialect, tools = self.dialect, each_string(self._escapers["user"], chat.tools)
        messages = [self._adapted_message(message) for message in _with_calls_paired(chat.messages)]
        if dialect.channel is HARMONY:  # whose template fails on a tool with no description
            tools = [x | {"function": {"description": ""} | x["function"]} if "function" in x else x for x in tools]
        if tools and not dialect.tools:
            messages = with_system(messages, describe(tools, self._parser))
        # A system message that the template has no place for begins the next.
        while (roles := [x["role"] for x in messages[:2]]) in (["system", "system"], ["system", "user"]):
            if dialect.systems >= roles.count("system"):
                break
            first, second, *rest = messages
            messages = [second | {"content": f"{first['content']}\n\n{second['content']}"}, *rest]
        if not dialect.results:
            runs = itertools.groupby(messages, lambda message: message["role"] == "tool")
            messages = [x for are_results, run in runs for x in ([_from_the_user(run)] if are_results else run)]
        return dataclasses.replace(chat, messages=messages, tools=tools)

    def _adapted_message(self, given: Message) -> Message:
        escape, dialect = self._escapers.get(given["role"], self._escapers["user"]), self.dialect
        message = {key: each_string(escape, value) for key, value in given.items() if key != "weight"}
        if "tool_calls" in given:  # whose strings hold no marks of calls
            message["tool_calls"] = each_string(self._escapers["user"], given["tool_calls"])
        if message["role"] != "assistant":
            return message
        if thought := Thought.of(message["content"]):
            if dialect.reasoning and "reasoning_content" not in message:
                message |= {"reasoning_content": thought.reasoning, "content": thought.answer}
            elif not thought.opening:
                message["content"] = THINK + dialect.opening.partition(THINK)[2] + message["content"]
        if not dialect.reasoning and (reasoning := message.pop("reasoning_content", "")):
            message["content"] = dialect.opening + reasoning + dialect.closing + message["content"]
        if dialect.channel is HARMONY and all(map(message.get, ("tool_calls", "reasoning_content", "content"))):
            # Its template takes the words beside a call for a thought, and refuses to have two.
            message |= {"reasoning_content": f"{message['reasoning_content']}\n\n{message['content']}", "content": ""}
        if "tool_calls" in message and not dialect.written_call:
            return spelt_out(message, self._parser)
        return message

    def _apply(self, chat: Conversation, for_reply: bool, dialect: Dialect | None = None) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(
                f"{chat.where}: the row is a chat, but the model has no chat template. "
                "Give `prompt` as a string, or set model.name to an instruction-tuned model."
            )
        messages = list(map((dialect or self.dialect).spelt, chat.messages))
        with as_row_error(chat.where):
            if "chat_template" in chat.template_arguments:  # a row is data, and doesn't get to bring code
                raise ValueError("chat_template_kwargs can't hold a chat_template")
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=chat.tools or None,
                chat_template=self._source(chat),
                add_generation_prompt=for_reply,
                tokenize=False,
                **chat.template_arguments,
            )
        return text.replace(_ESCAPED_BREAK, BREAK)

    def _source(self, chat: Conversation) -> str:
        """The template, with a `strftime_now` of ours, since transformers' reads the clock and can't be replaced."""
        if (has_tools := bool(chat.tools)) not in self._sources:
            source = self._tokenizer.get_chat_template(tools=chat.tools or None)
            if "strftime_now" in source:
                codes = sorted(set(re.findall(r"%-?[a-zA-Z]", source)))
                filled = "".join(f"|replace('{code}', {json.dumps(self._date.strftime(code))})" for code in codes)
                source = f"{{% macro strftime_now(format) %}}{{{{ format{filled} }}}}{{% endmacro %}}\n{source}"
            self._sources[has_tools] = source
        return self._sources[has_tools]

    @functools.cached_property
    def _parser(self) -> Parser | None:
        if self._chosen_parser:
            return self._chosen_parser
        if not self.dialect.written_call:  # as DeepSeek-V3's first template, though the model has tokens for calls
            known = (x for x in PARSERS.values() if x.form and x.marks and x.marks[0] in self._added)
            return next(known, PARSERS["hermes"])
        return next((x for x in PARSERS.values() if x(self.dialect.written_call) == [Call(*Dialect.CALL)]), None)

    @functools.cached_property
    def _added(self) -> dict[str, int]:
        return {x.content: token for token, x in self._tokenizer.added_tokens_decoder.items()}

    @functools.cached_property
    def _escapers(self) -> dict[str, Callable[[str], str]]:
        """By role: what escapes the added tokens that are to stay text. In a tool's result that is all of them."""
        added, dialect = self._tokenizer.added_tokens_decoder.values(), self.dialect
        control = {x.content for x in added if x.special or x.content in dialect.plain_chat} | set(self._stops)
        control -= {THINK, END_THINK}
        of_turns = dialect.plain_chat + "".join(self._stops)
        in_replies = f"{dialect.written_call}<tool_call></tool_call><|python_tag|>"
        in_replies += (dialect.opening + dialect.closing) * (not dialect.channel)
        return {
            "user": _escaper(control),
            "assistant": _escaper(x for x in control if x not in in_replies or x in of_turns),
            "tool": _escaper(self._added),
        }

    def _without_sampled_marks(self, chat: Conversation) -> Conversation:
        """Data that was made for another trainer may have replies as they were sampled: with a stop token, which the
        template writes itself, or with a thought on its channel.
        """

        def trimmed(reply: Message) -> Message:
            text = reply["content"].rstrip()
            if stop := next((x for x in self._stops if text.endswith(x) and len(x.strip()) > 1), None):
                return trimmed(reply | {"content": text.removesuffix(stop)})
            if (channel := self.dialect.channel) and text.startswith(channel.marks[0]):
                return reply | {"content": channel.with_tags(text)}
            return reply

        return chat.of([trimmed(x) if x["role"] == "assistant" else x for x in chat.messages])

    def _check_roles(self, chat: Conversation) -> None:
        """Many templates print any role, so a reply under a name that we don't know would pass for context."""
        for role in {message["role"] for message in chat.messages}.difference(ROLES):
            if self._tokenizer.chat_template and not re.search(f"['\"]{re.escape(role)}['\"]", self._source(chat)):
                raise UserError(
                    f"{chat.where}: the model's chat template doesn't know the role {role!r}. Use {', '.join(ROLES)}."
                )


@contextlib.contextmanager
def as_row_error(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(f"{where}: the model's tokenizer or chat template refused the row: {error}") from error


def _left_out(missing: str) -> SkipRow:
    fix = "data.chat_template sets another"
    if missing.endswith("reasoning"):
        fix = 'it may need data.chat_template_kwargs such as {"enable_thinking": true}'
    return SkipRow(f"the model's chat template leaves out {missing} ({fix})")


def _has_one_thought(prompt: str, reply: str, turn: Message) -> bool:
    """Whether the reply has one whole thought, or none. Tags that the turn's own words mention don't count."""
    thought = Thought.of(turn["content"])
    own = json.dumps(turn | {"content": thought.reasoning + thought.answer} if thought else turn)
    opened, closed = (reply.count(mark) - own.count(mark) for mark in (THINK, END_THINK))
    return opened + prompt.rstrip().endswith(THINK) == closed <= (not prompt.rstrip().endswith(END_THINK))


def _escaper(tokens: Iterable[str]) -> Callable[[str], str]:
    """Puts a BREAK after the first character of each of `tokens`, except runs of spaces, which are ordinary text."""
    rests: dict[str, list[str]] = {}
    for token in (x for x in (*tokens, _ESCAPED_BREAK) if len(x) > 1 and x.strip()):
        rests.setdefault(token[0], []).append(re.escape(token[1:]))
    starts = "|".join(f"{re.escape(start)}(?={'|'.join(rest)})" for start, rest in rests.items())
    return functools.partial(re.compile(starts or "(?!)").sub, rf"\g<0>{BREAK}")


def _with_calls_paired(messages: Messages) -> Messages:
    """Calls are numbered as an episode's are. Each result follows in its call's order, with that one's id and name."""
    paired: Messages = []
    waiting: list[tuple[Any, Message]] = []  # each call's given id, and what its result gets
    numbers = itertools.count()
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            given = [id for id, _ in waiting]
            results = list(run)
            places = [given.index(id) if (id := x.get("tool_call_id") or ()) in given else -1 for x in results]
            if -1 in places or len(set(places)) < len(places):
                places = list(range(len(results)))
            for place, result in sorted(zip(places, results, strict=True), key=lambda pair: pair[0]):
                named = waiting[place][1] if place < len(waiting) else {}
                paired.append({"name": "error", "tool_call_id": call_id(0)} | result | named)  # a malformed call's
            continue
        for message in run:
            calls = [(x.get("id"), x | {"id": call_id(next(numbers))}) for x in message.get("tool_calls", ())]
            waiting = [(id, {"name": x["function"]["name"], "tool_call_id": x["id"]}) for id, x in calls]
            paired.append(message | {"tool_calls": [x for _, x in calls]} if calls else message)
    return paired


def _from_the_user(results: Iterable[Message]) -> Message:
    texts = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in results)
    return {"role": "user", "content": "\n".join(texts)}
