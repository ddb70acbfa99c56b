"""An episode with environments. Its ids only ever grow: by a completion, and by what the template puts after one."""

from jaxrl_llm.data.chat.dialect import call_id
from jaxrl_llm.data.chat.dialogue import cleaned, each_text
from jaxrl_llm.data.formats.conversation import Messages
from jaxrl_llm.envs.interface import ENV_TURNS, Call, Observation, Step, as_messages
from jaxrl_llm.envs.session import Session
from jaxrl_llm.envs.syntax.calls import Calls
from jaxrl_llm.envs.syntax.thoughts import END_THINK, THINK
from jaxrl_llm.errors import EpisodeError, UserError
from jaxrl_llm.rollouts.episodes import Trajectory, chat_calls
from jaxrl_llm.rollouts.harness import MultiTurn, Start
from jaxrl_llm.rollouts.recorder import Context, Exchange, Recorder
from jaxrl_llm.sampling.sampler import Generate, Request


class EnvAgent:
    def __init__(self, harness: MultiTurn, start: Start, session: Session) -> None:
        self._harness, self._start, self._session, self._row = harness, start, session, start.prompt.row
        self._opening: Observation | None = None  # stays so if an environment fails to start
        self._recorder = Recorder()
        self._rewards: list[float] = []

    async def __call__(self, generate: Generate) -> Trajectory:
        session = self._session
        try:
            ending, unseen = await self._run_turns(await self._reset(), generate)
            if ending != "failure" and (reward := await session.finish()) is not None:
                self._rewards += [0.0] * (len(self._recorder.exchanges) - len(self._rewards))
                self._rewards[-1] += reward
            self._start.monitor.check_session(self._row.where, session)
        finally:
            await session.close()
        return self._recorder.trajectory(
            ending,
            opening=each_text(cleaned, self._opening or ""),
            unseen=unseen,
            results=session.results,
            turn_rewards=self._rewards if session.is_scored else None,
            snapshot=session.snapshot,
            has_only_tools=all(env.is_tool for env in session.spec.arguments),
            counts=dict(session.counts),
            metadata=session.metadata,
            seconds=session.seconds,
        )

    async def _reset(self) -> list[int]:
        """The prompt's ids."""
        (group, prompt, key, _, monitor), row, session = self._start, self._row, self._session
        self._opening, ids, limit = await session.start(seed=key.group_seed), None, self._harness.max_prompt_tokens
        if self._opening and not (ids := self._harness.dialogue.opened(row, self._opening, limit)):
            self._opening, cause = None, "with what reset returned, the prompt is too long"
            session.fail(EpisodeError(f"{cause}: data.max_prompt_tokens is {limit}"))
        elif self._opening == "" and row.prompt[-1:] == [{"role": "user", "content": ""}]:
            raise UserError(f"{row.where}: the prompt is empty, and no environment's reset returned text for it.")
        monitor.check_session(row.where, session)
        if self._opening is not None:
            monitor.check_start(group, row.where, self._opening, session)
        return ids or prompt.ids

    async def _run_turns(self, prompt_ids: list[int], generate: Generate) -> tuple[str, Messages]:
        """The ending, and the answer to the last completion, which has a reward but doesn't enter the ids."""
        row, harness, sampling, recorder = self._row, self._harness, self._start.sampling, self._recorder
        context, left = Context(None, prompt_ids, row.prompt), sampling.max_new_tokens
        while True:
            ids, key = context.whole(), self._start.key._replace(turn=len(recorder.exchanges))
            [completion] = await generate(Request(ids, key, min(left, harness.turn_tokens(sampling))))
            text = harness.decoder.text(completion.ids, self._start.prompt.continued)
            exchange = recorder.add(Exchange(context, completion, {"role": "assistant", "content": text}, key.turn))
            stop = {completion.ids[-1]} & {*sampling.stop_ids}  # none after a stop string, where the turn is open
            if self._opening is None:
                return "failure", []
            if not (step := await self._step(exchange, harness.opened_thought(ids), bool(stop))):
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
        ids, text = exchange.completion.ids, exchange.reply["content"]
        calls = self._calls(mark, ids[: len(ids) - has_stopped])
        if made := [call for call in calls if isinstance(call, Call)]:
            exchange.reply["tool_calls"] = chat_calls(made)
        step = await self._session.answer(THINK * bool(mark and END_THINK not in text) + text, calls)
        self._start.monitor.check_session(self._row.where, self._session)
        return step

    def _calls(self, start: str, ids: list[int]) -> Calls:
        """From text with its special tokens, which some styles mark a call with."""
        if not self._session.spec.tools:
            return []
        encode = self._harness.dialogue.encode
        calls = encode.template.parser(start + encode.tokenizer.decode(ids), self._row.columns["tools"])
        numbered = enumerate(calls, start=self._session.counts["tool_calls"])
        return [x._replace(id=call_id(n)) if isinstance(x, Call) else x for n, x in numbered]
