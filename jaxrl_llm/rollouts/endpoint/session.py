"""Answers one episode's requests, and records what was sampled for them."""

import array
import asyncio
import contextlib
import itertools
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl_llm.background import together
from jaxrl_llm.data.formats.conversation import Message, Thought
from jaxrl_llm.data.limits import Limit
from jaxrl_llm.data.stream import SkipRow
from jaxrl_llm.envs.interface import AGENT_TURNS, Call
from jaxrl_llm.envs.parsers import Parser
from jaxrl_llm.envs.syntax.thoughts import END_THINK, THINK
from jaxrl_llm.errors import UserError
from jaxrl_llm.rollouts.endpoint.history import History, ResolvedPrompt
from jaxrl_llm.rollouts.endpoint.requests import ApiError, Query
from jaxrl_llm.rollouts.endpoint.responses import Choice
from jaxrl_llm.rollouts.episodes import chat_calls
from jaxrl_llm.rollouts.harness import MultiTurn
from jaxrl_llm.rollouts.recorder import Exchange, Recorder
from jaxrl_llm.rollouts.text import TAIL_TOKENS
from jaxrl_llm.sampling.sampler import Completion, DrawKey, Generate, Request, SamplingParams


class Session:
    def __init__(
        self,
        harness: MultiTurn,
        sampling: SamplingParams,
        key: DrawKey,
        generate: Generate,
        template_arguments: Mapping[str, Any],
    ) -> None:
        self._harness, self._params, self._key, self._generate = harness, sampling, key, generate
        limit = Limit(harness.max_prompt_tokens, "it is too long")
        self._history = History(harness.dialogue, limit, template_arguments)
        self.recorder, self.tool_calls, self.errors = Recorder(), 0, 0
        self.limit = ""  # "turns" or "tokens", if that limit refused the last request
        self.broken: asyncio.Future[Exception] = asyncio.Future()  # gets the error if the trainer itself fails
        self._turns: set[int] = set()  # the DrawKey turns that are recorded or being sampled
        self._asked = 0  # completions, including those that the client hung up on
        self._waiting, self._idle_since, self._idle = 0, time.monotonic(), 0.0

    @property
    def seconds(self) -> float:
        """The time that the agent has taken, without its waits for completions."""
        return self._idle + (0.0 if self._waiting else time.monotonic() - self._idle_since)

    @property
    def unanswered(self) -> int:
        """The completions that its client has hung up on, or still waits for."""
        return self._asked - len(self.recorder.exchanges)

    async def answer(self, query: Query) -> list[Choice]:
        """If the client hangs up, nothing is recorded, and its next try draws the same tokens."""
        try:
            return await self._answer(query)
        except ApiError:
            raise
        except Exception as error:
            if not self.broken.done():
                self.broken.set_result(error)
            raise ApiError(f"The trainer failed, with a {type(error).__name__}.", "server_error", status=500) from error

    async def _answer(self, query: Query) -> list[Choice]:
        prompts = self._prompts(query)
        asked = [x for x in prompts for _ in range(query.n)]
        if self._asked + len(asked) > (most := self._harness.config.max_turns or AGENT_TURNS):
            self.limit = "turns"
            raise ApiError(f"This episode has used its env.max_turns={most} completions.", "max_turns_exceeded")
        longest = self._harness.turn_tokens(self._params)
        tokens, self.limit = min(query.max_tokens or longest, longest), ""
        requests = [x for prompt in prompts for x in self._requests(query, prompt.ids, tokens)]
        completions: dict[int, Completion] = {}

        async def sample(number: int) -> None:
            [completions[number]] = await self._generate(requests[number])

        with self._sampling(requests):
            await together(map(sample, range(len(requests))))
        choices = []
        for number, (prompt, request) in enumerate(zip(asked, requests, strict=True)):
            reply, shown = self._read(query, request, completion := completions[number])
            exchange = Exchange(prompt.context, completion, reply, request.key.turn)
            self.recorder.add(exchange, is_main=number == 0)
            self._history.add(prompt, exchange, shown, is_first=number == 0)
            pieces = list(map(self._harness.stops.spelling, completion.ids)) if query.logprobs else []
            choices.append(Choice(request.prompt_ids, completion, shown, pieces))
        return choices

    def _prompts(self, query: Query) -> list[ResolvedPrompt]:
        most, param = self._harness.max_prompt_tokens, "messages" if query.messages else "prompt"
        try:
            prompts = self._history.resolve(query)
            if query.messages and query.most_calls != 0:
                self._parser  # noqa: B018 (it may refuse the template)
        except SkipRow:
            prompts = []
        except (UserError, RecursionError) as error:
            raise ApiError(str(error), param=param) from None
        if not prompts or any(len(x.ids) > most for x in prompts):
            self.limit = "tokens"
            # Clients recognise the first words, and then shorten their history.
            message = f"This model's maximum context length is {most} tokens for a prompt, and this one has more."
            raise ApiError(message, "context_length_exceeded", param)
        if not all(x.ids for x in prompts):
            raise ApiError("The prompt has no tokens.", param="prompt")
        return prompts

    def _requests(self, query: Query, ids: list[int], tokens: int) -> Iterator[Request]:
        """A draw is keyed by what is asked, so it doesn't depend on the order in which different requests arrive."""
        asked = zlib.crc32(array.array("i", ids).tobytes() + ascii((query.seed, tokens, query.stop)).encode())
        turns = (zlib.crc32(repeat.to_bytes(4), asked) for repeat in itertools.count())
        for turn in itertools.islice((x for x in turns if x not in self._turns), query.n):
            self._turns.add(turn)
            yield Request(ids, self._key._replace(turn=turn), tokens, query.stop)

    @contextlib.contextmanager
    def _sampling(self, requests: list[Request]) -> Iterator[None]:
        self._idle, self._waiting, self._asked = self.seconds, self._waiting + 1, self._asked + len(requests)
        try:
            yield
        except asyncio.CancelledError:
            self._turns -= {request.key.turn for request in requests}
            raise
        finally:
            self._idle_since, self._waiting = time.monotonic(), self._waiting - 1

    def _read(self, query: Query, request: Request, completion: Completion) -> tuple[Message, Message]:
        """Returns the reply for rewards, and the one for the client, whose content has no thought and no calls."""
        harness, ids, context = self._harness, completion.ids, list(request.prompt_ids[-TAIL_TOKENS:])
        ids = ids[:-1] if ids[-1] in self._params.stop_ids else ids
        text = harness.decoder.text(ids, [] if query.messages else context)
        reply = {"role": "assistant", "content": (text := _cut(text, query.stop))}
        if not query.messages:
            return reply, reply
        mark, shown = harness.decoder.opened_thought(context), dict(reply)
        if (whole := THINK + text if mark else text).lstrip().startswith(THINK):
            thought = Thought.of(whole if END_THINK in whole else whole + END_THINK)
            shown |= {"reasoning_content": thought.reasoning, "content": thought.answer} if thought else {}
        if query.most_calls == 0:
            return reply, shown
        raw = mark + _cut(harness.dialogue.encode.tokenizer.decode(ids), query.stop)
        found = self._parser(raw, query.tools)
        calls = [call for call in found if isinstance(call, Call)]
        self.errors += len(found) - len(calls)
        if not calls or len(calls) < len(found):  # a malformed call stays text, for the agent to answer as it likes
            return reply, shown
        call_ids = (f"c{zlib.crc32(str([*map(int, request.key), n]).encode()):08x}" for n in itertools.count())
        made = {"tool_calls": chat_calls([x._replace(id=next(call_ids)) for x in calls[: query.most_calls]])}
        self.tool_calls += len(made["tool_calls"])
        return reply | made, shown | made | {"content": self._parser.words(shown["content"])}

    @property
    def _parser(self) -> Parser:
        return self._harness.dialogue.encode.template.parser


def _cut(text: str, stops: tuple[str, ...]) -> str:
    return text[: min((at for stop in stops if (at := text.find(stop)) >= 0), default=len(text))]
