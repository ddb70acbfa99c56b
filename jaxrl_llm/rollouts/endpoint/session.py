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
from jaxrl_llm.rollouts.endpoint.history import History
from jaxrl_llm.rollouts.endpoint.requests import ApiError, Query
from jaxrl_llm.rollouts.endpoint.responses import Choice
from jaxrl_llm.rollouts.episodes import chat_calls
from jaxrl_llm.rollouts.harness import MultiTurn
from jaxrl_llm.rollouts.recorder import Context, Exchange, Recorder
from jaxrl_llm.sampling.sampler import Completion, DrawKey, Generate, Request, SamplingParams


class Session:
    def __init__(
        self,
        harness: MultiTurn,
        sampling: SamplingParams,
        key: DrawKey,
        generate: Generate,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self._harness, self._params, self._key, self._generate = harness, sampling, key, generate
        limit = Limit(harness.max_prompt_tokens, "it is too long")
        self._history = History(harness.dialogue, limit, template_arguments or {})
        self.recorder, self.tool_calls, self.errors = Recorder(), 0, 0
        self.limit = ""  # the ending for the limit that its last request was refused by
        self.broken: asyncio.Future[Exception] = asyncio.Future()  # as by the sampler: no fault of the agent's
        self._turns: set[int] = set()  # of the draws that are recorded or under way
        self._asked = 0  # completions, with those that were hung up on
        self._waiting, self._idle_since, self._idle = 0, time.monotonic(), 0.0

    @property
    def seconds(self) -> float:
        """The agent's own: while it waited for no completion."""
        return self._idle + (0.0 if self._waiting else time.monotonic() - self._idle_since)

    @property
    def unanswered(self) -> int:
        """The completions that its client has hung up on, or still waits for."""
        return self._asked - len(self.recorder.exchanges)

    async def answer(self, query: Query) -> list[Choice]:
        """What a client has hung up on is not recorded, and its next try draws the same."""
        try:
            return await self._answer(query)
        except ApiError:
            raise
        except Exception as error:
            if not self.broken.done():
                self.broken.set_result(error)
            raise ApiError(f"The trainer failed, with a {type(error).__name__}.", "server_error", status=500) from error

    async def _answer(self, query: Query) -> list[Choice]:
        contexts = self._contexts(query)
        asked = [x for x in contexts for _ in range(query.n)]
        if self._asked + len(asked) > (most := self._harness.config.max_turns or AGENT_TURNS):
            self.limit = "turns"
            raise ApiError(f"This episode has used its env.max_turns={most} completions.", "max_turns_exceeded")
        longest = self._harness.turn_tokens(self._params)
        tokens, self.limit = min(query.max_tokens or longest, longest), ""
        requests = [x for _, context in contexts for x in self._requests(query, context.whole(), tokens)]
        completions: dict[int, Completion] = {}

        async def sample(number: int) -> None:
            [completions[number]] = await self._generate(requests[number])

        with self._sampling(requests):
            await together(map(sample, range(len(requests))))
        choices = []
        for number, ((prompt, context), request) in enumerate(zip(asked, requests, strict=True)):
            reply, shown = self._read(query, request, completion := completions[number])
            self.recorder.add(exchange := Exchange(context, completion, reply, request.key.turn), not number)
            self._history.add(query, prompt, exchange, shown, is_first=not number)
            pieces = list(map(self._harness.stops.spelling, completion.ids)) if query.logprobs else []
            choices.append(Choice(request.prompt_ids, completion, shown, pieces))
        return choices

    def _contexts(self, query: Query) -> list[tuple[str | list[int] | None, Context]]:
        history, most = self._history, self._harness.max_prompt_tokens
        found: list[tuple[str | list[int] | None, Context]]
        try:
            found = [(x, history.of_text(x) if isinstance(x, str) else history.of_ids(x)) for x in query.prompts]
            found = found or [(None, history.of_chat(query))]
            if query.most_calls != 0 and query.messages:
                self._parser  # noqa: B018 (it may refuse the template)
        except SkipRow:
            found = []
        except (UserError, RecursionError) as error:
            raise ApiError(str(error), param="messages" if query.messages else "prompt") from None
        if not found or max(lengths := [len(context.whole()) for _, context in found]) > most:
            self.limit = "tokens"
            # Clients know the first words, and then shorten their history.
            message = f"This model's maximum context length is {most} tokens for a prompt, and this one has more."
            raise ApiError(message, "context_length_exceeded", "messages" if query.messages else "prompt")
        if not min(lengths):
            raise ApiError("The prompt has no tokens.", param="prompt")
        return found

    def _requests(self, query: Query, ids: list[int], tokens: int) -> Iterator[Request]:
        """Their draws are keyed by what is asked, so the order in which different requests arrive changes none."""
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
        """The reply as rewards see it, and as the client does: with its thought and its calls apart from its words."""
        harness, ids, context = self._harness, completion.ids, list(request.prompt_ids[-16:])
        ids = ids[: len(ids) - (ids[-1] in self._params.stop_ids)]
        text = harness.decoder.text(ids, [] if query.messages else context)
        reply = {"role": "assistant", "content": (text := _cut(text, query.stop))}
        if not query.messages:
            return reply, reply
        mark, shown = harness.opened_thought(context), dict(reply)
        if (whole := THINK * bool(mark) + text).lstrip().startswith(THINK):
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
        ids_of = (f"c{zlib.crc32(str([*map(int, request.key), n]).encode()):08x}" for n in itertools.count())
        made = {"tool_calls": chat_calls([x._replace(id=next(ids_of)) for x in calls[: query.most_calls]])}
        self.tool_calls += len(made["tool_calls"])
        return reply | made, shown | made | {"content": self._parser.words(shown["content"])}

    @property
    def _parser(self) -> Parser:
        return self._harness.dialogue.encode.template.parser


def _cut(text: str, stops: tuple[str, ...]) -> str:
    return text[: min((at for stop in stops if (at := text.find(stop)) >= 0), default=len(text))]
