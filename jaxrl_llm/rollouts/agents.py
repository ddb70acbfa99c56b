"""The two kinds of agent: a single turn, and an episode with environments. Each returns its episodes' tokens."""

import functools
import hashlib
import json
from collections.abc import Callable

from jaxrl_llm.data.chat.dialect import call_id
from jaxrl_llm.data.chat.dialogue import cleaned, each_text
from jaxrl_llm.data.chat.prompts import Prompt
from jaxrl_llm.data.formats.conversation import Messages
from jaxrl_llm.envs.interface import Call, Observation, Step, as_messages
from jaxrl_llm.envs.parsers import Calls
from jaxrl_llm.envs.session import Session
from jaxrl_llm.errors import EpisodeError, UserError
from jaxrl_llm.rewards.notation import opens_thought
from jaxrl_llm.rollouts.environments import Environments
from jaxrl_llm.rollouts.episodes import Trajectory, Transcript
from jaxrl_llm.rollouts.monitor import EnvMonitor
from jaxrl_llm.sampling.sampler import Completion, DrawKey, Generate, Request, SamplingParams


async def single_turn(prompt: Prompt, key: DrawKey, generate: Generate) -> list[Trajectory]:
    """A whole group in one request, so that its prompt is computed once."""
    return [Trajectory(*x[:4], kept=x.kept) for x in await generate(Request(prompt.ids, key))]


class EnvAgent:
    """One episode. Its ids only ever grow: by a completion, and by what the template puts after one."""

    def __init__(
        self,
        envs: Environments,
        monitor: EnvMonitor,
        sampling: SamplingParams,
        decode: Callable[[Prompt, list[int]], str],
        group: int,
        prompt: Prompt,
        key: DrawKey,
    ) -> None:
        self._envs, self._monitor, self._sampling = envs, monitor, sampling
        self._group, self._prompt, self._key, self._decode = group, prompt, key, functools.partial(decode, prompt)
        self._session = Session(envs.for_row(prompt.row), envs.config)
        self._opening: Observation | None = None  # stays so if an environment fails to start
        self._prompt_ids = prompt.ids
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._kept: list[int] = []
        self._has_ended = False  # the last completion, with a stop token or string
        self._mask: list[int] = []
        self._messages: Messages = []
        self._ends: list[int] = []
        self._rewards: list[float] = []

    async def __call__(self, generate: Generate) -> list[Trajectory]:
        try:
            await self._reset()
            ending, unseen = await self._run_turns(generate)
        finally:
            await self._session.close()
        return [self._trajectory(ending, unseen)]

    async def _reset(self) -> None:
        row, session, limit = self._prompt.row, self._session, self._envs.max_prompt_tokens
        digest = hashlib.sha256(str([*map(int, self._key[:4])]).encode()).digest()  # without the sample: the group's
        self._opening = await session.start(seed=int.from_bytes(digest[:4]) >> 1)
        if self._opening:
            if ids := self._envs.dialogue.opened(row, self._opening, limit):
                self._prompt_ids = ids
            else:
                self._opening = None
                cause = "with what reset returned, the prompt is too long"
                session.fail(EpisodeError(f"{cause}: data.max_prompt_tokens is {limit}"))
        elif self._opening == "" and row.prompt[-1:] == [{"role": "user", "content": ""}]:
            raise UserError(f"{row.where}: the prompt is empty, and no environment's reset returned text for it.")
        self._monitor.check_failures(self._prompt, session)
        if self._opening is not None:
            self._monitor.check_start(self._group, self._prompt, self._opening, session.state())

    async def _run_turns(self, generate: Generate) -> tuple[str, Messages]:
        """The ending, and the answer to the last completion, which has a reward but doesn't enter the ids."""
        row, dialogue, config = self._prompt.row, self._envs.dialogue, self._envs.config
        while True:
            context, left = self._prompt_ids + self._ids, self._sampling.max_new_tokens - len(self._ids)
            key = self._key._replace(turn=len(self._ends))
            [completion] = await generate(Request(context, key, min(left, config.turn_tokens or left)))
            self._add_completion(completion)
            if self._opening is None:
                return "failure", []
            if not (step := await self._step(context, completion.ids)):
                return "answer", []
            self._rewards.append(step.reward)
            observation = [
                x | {"content": dialogue.clipped(row, x["content"], config.observation_tokens)}
                for x in as_messages(step.observation)
            ]
            if step.done or self._session.is_out_of_time:
                return "done" if step.done else "time", observation
            if len(self._ends) >= (self._session.spec.max_turns or config.max_turns):
                return "turns", observation
            between = dialogue.between(row, observation, self._has_stopped)
            if len(self._ids) + len(between) >= self._sampling.max_new_tokens:
                return "tokens", observation
            self._extend(between, [0.0] * len(between), self._versions[-1:] * len(between), sampled=False)
            self._kept += [0] * len(between) if self._kept else []
            self._messages += observation

    async def _step(self, context: list[int], ids: list[int]) -> Step | None:
        # Without the mark that the template wrote, a thought that never closes would pass for an answer.
        mark = "<think>" * opens_thought(self._envs.dialogue.encode.tokenizer.decode(context[-16:]))
        message, calls = self._messages[-1], self._calls(mark, ids[: len(ids) - self._has_stopped])
        if made := [call for call in calls if isinstance(call, Call)]:
            message["tool_calls"] = json.dumps([[call.id, call.name, call.args] for call in made])
        step = await self._session.answer(mark * ("</think>" not in message["content"]) + message["content"], calls)
        self._monitor.check_failures(self._prompt, self._session)
        return step

    def _calls(self, start: str, ids: list[int]) -> Calls:
        """From text with its special tokens, which some styles mark a call with."""
        if not self._session.spec.tools:
            return []
        calls = self._envs.parser(start + self._envs.dialogue.encode.tokenizer.decode(ids))
        numbered = enumerate(calls, start=self._session.counts["tool_calls"])
        return [x._replace(id=call_id(n)) if isinstance(x, Call) else x for n, x in numbered]

    @property
    def _has_stopped(self) -> bool:
        """With a stop token. After a stop string the turn is still open."""
        return self._ids[-1] in self._sampling.stop_ids

    def _add_completion(self, completion: Completion) -> None:
        self._extend(completion.ids, completion.logprobs, completion.policy_versions, sampled=True)
        self._kept += completion.kept
        self._has_ended = self._sampling.stop_at(completion.ids, len(completion.ids) - 1) > 0
        self._ends.append(len(self._ids) - 1)
        self._messages.append({"role": "assistant", "content": self._decode(completion.ids)})

    def _extend(self, ids: list[int], logprobs: list[float], versions: list[int], sampled: bool) -> None:
        self._ids += ids
        self._logprobs += logprobs
        self._versions += versions
        self._mask += [int(sampled)] * len(ids)

    def _trajectory(self, ending: str, unseen: Messages) -> Trajectory:
        session = self._session
        transcript = Transcript(
            opening=each_text(cleaned, self._opening or ""),
            prompt_ids=self._prompt_ids,
            loss_mask=self._mask,
            messages=self._messages,
            unseen=unseen,
            results=session.results,
            turn_ends=self._ends,
            turn_rewards=self._rewards if session.spec.arguments else None,
            has_only_tools=all(env.is_tool for env in session.spec.arguments),
            ending=ending,
            counts=dict(session.counts),
            metadata=session.metadata,
            seconds=session.seconds,
        )
        finish_reason = "stop" if self._has_ended and ending != "tokens" else "length"
        return Trajectory(self._ids, self._logprobs, self._versions, finish_reason, transcript, self._kept)
