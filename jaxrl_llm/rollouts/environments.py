"""Episodes in which the policy takes turns with a run's environments and tools."""

import dataclasses

from jaxrl_llm.data.chat.dialect import call_id
from jaxrl_llm.data.chat.dialogue import cleaned, each_text
from jaxrl_llm.data.formats.conversation import Messages
from jaxrl_llm.data.formats.rows import Row, as_turns
from jaxrl_llm.envs.interface import ENV_TURNS, Call, Observation, Step, as_messages
from jaxrl_llm.envs.registry import EnvRegistry, EpisodeSpec
from jaxrl_llm.envs.session import Session
from jaxrl_llm.envs.syntax.calls import Calls
from jaxrl_llm.envs.syntax.thoughts import END_THINK, THINK
from jaxrl_llm.errors import EpisodeError, UserError
from jaxrl_llm.rollouts.episodes import Trajectory, chat_calls
from jaxrl_llm.rollouts.harness import MultiTurn, Start
from jaxrl_llm.rollouts.recorder import Context, Exchange, Recorder
from jaxrl_llm.sampling.sampler import Generate, Request


@dataclasses.dataclass(kw_only=True)
class Environments(MultiTurn):
    registry: EnvRegistry
    sets_tasks: bool = True  # false if it has only tools
    needs_grader: bool = False

    def for_row(self, row: Row) -> EpisodeSpec:
        return self.registry.for_row(row.where, row.prompt, row.columns)

    def prepare(self, row: Row) -> Row:
        """Makes the prompt a chat, and adds the definitions of the row's tools."""
        spec = self.for_row(row)
        if not spec.arguments:
            return row
        if tools := [definition for _, definition in spec.tools.values()]:
            self.dialogue.encode.template.parser  # noqa: B018 (it may refuse the template)
            row = dataclasses.replace(row, columns=row.columns | {"tools": tools})
        return dataclasses.replace(row, prompt=as_turns(row.prompt))

    def close(self) -> None:
        self.registry.close(self.config.timeout_seconds)

    async def play(self, start: Start, generate: Generate) -> Trajectory:
        return await _EnvEpisode(self, start).play(generate)


class _EnvEpisode:
    """Its ids only ever grow: by a completion, and by the observation and template text that follow one."""

    def __init__(self, harness: Environments, start: Start) -> None:
        self._harness, self._start, self._row = harness, start, start.prompt.row
        self._session = Session(harness.for_row(self._row), harness.config)
        self._recorder = Recorder()
        self._rewards: list[float] = []

    async def play(self, generate: Generate) -> Trajectory:
        session = self._session
        try:
            opening, prompt_ids = await self._reset()
            ending, unseen = await self._run_turns(prompt_ids, generate, has_started=opening is not None)
            if ending != "failure" and (reward := await session.finish()) is not None:
                self._rewards += [0.0] * (len(self._recorder.exchanges) - len(self._rewards))
                self._rewards[-1] += reward
            self._start.monitor.check_session(self._row.where, session)
        finally:
            await session.close()
        return self._recorder.trajectory(
            ending,
            opening=each_text(cleaned, opening or ""),
            unseen=unseen,
            results=session.results,
            turn_rewards=self._rewards if session.is_scored else None,
            snapshot=session.snapshot,
            has_only_tools=all(env.is_tool for env in session.spec.arguments),
            counts=dict(session.counts),
            metadata=session.metadata,
            seconds=session.seconds,
        )

    async def _reset(self) -> tuple[Observation | None, list[int]]:
        """What `reset` returned, or None if an environment failed to start, and the ids of the prompt with it."""
        (group, prompt, key, _, monitor), row, session = self._start, self._row, self._session
        opening, ids, limit = await session.start(seed=key.group_seed), None, self._harness.max_prompt_tokens
        if opening and not (ids := self._harness.dialogue.opened(row, opening, limit)):
            opening, cause = None, "with what reset returned, the prompt is too long"
            session.fail(EpisodeError(f"{cause}: data.max_prompt_tokens is {limit}"))
        elif opening == "" and row.prompt[-1:] == [{"role": "user", "content": ""}]:
            raise UserError(f"{row.where}: the prompt is empty, and no environment's reset returned text for it.")
        monitor.check_session(row.where, session)
        if opening is not None:
            monitor.check_start(group, row.where, opening, session)
        return opening, ids or prompt.ids

    async def _run_turns(self, prompt_ids: list[int], generate: Generate, has_started: bool) -> tuple[str, Messages]:
        """Returns the ending and the last observation, which has a reward but is left out of the ids."""
        row, harness, sampling, recorder = self._row, self._harness, self._start.sampling, self._recorder
        context, left = Context(None, prompt_ids, row.prompt), sampling.max_new_tokens
        while True:
            ids, key = context.whole(), self._start.key._replace(turn=len(recorder.exchanges))
            [completion] = await generate(Request(ids, key, min(left, harness.turn_tokens(sampling))))
            text = harness.decoder.text(completion.ids, self._start.prompt.continued)
            exchange = recorder.add(Exchange(context, completion, {"role": "assistant", "content": text}, key.turn))
            stop = {completion.ids[-1]} & {*sampling.stop_ids}  # empty after a stop string, which leaves the turn open
            if not has_started:  # an episode needs a completion, though this one gets no reward
                return "failure", []
            if not (step := await self._step(exchange, harness.decoder.opened_thought(ids), bool(stop))):
                return "answer", []
            self._rewards.append(step.reward)
            observation = [
                x | {"content": harness.dialogue.clipped(row, x["content"], harness.config.observation_tokens)}
                for x in as_messages(step.observation)
            ]
            if step.done or self._session.is_out_of_time:
                return "done" if step.done else "time", observation
            if len(recorder.exchanges) >= (self._session.spec.max_turns or harness.config.max_turns or ENV_TURNS):
                return "turns", observation
            context = Context(exchange, harness.dialogue.between(row, observation, stop), observation)
            if (left := left - len(completion.ids) - len(context.ids)) <= 0:
                return "tokens", observation

    async def _step(self, exchange: Exchange, mark: str, has_stopped: bool) -> Step | None:
        """`mark` is the opening of a thought, if the template wrote one before this completion."""
        ids, text = exchange.completion.ids, exchange.reply["content"]
        calls = self._calls(mark, ids[:-1] if has_stopped else ids)
        if made := [call for call in calls if isinstance(call, Call)]:
            exchange.reply["tool_calls"] = chat_calls(made)
        step = await self._session.answer(THINK + text if mark and END_THINK not in text else text, calls)
        self._start.monitor.check_session(self._row.where, self._session)
        return step

    def _calls(self, mark: str, ids: list[int]) -> Calls:
        """Decodes with special tokens, since some models mark their calls with them."""
        if not self._session.spec.tools:
            return []
        encode = self._harness.dialogue.encode
        calls = encode.template.parser(mark + encode.tokenizer.decode(ids), self._row.columns["tools"])
        numbered = enumerate(calls, start=self._session.counts["tool_calls"])
        return [x._replace(id=call_id(n)) if isinstance(x, Call) else x for n, x in numbered]
