"""Episodes that a user's own agent plays, through the endpoint."""

import asyncio
import copy
import dataclasses
import decimal
import functools
import math
import numbers
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxrl_llm.data.chat.dialogue import cleaned
from jaxrl_llm.errors import EpisodeError, UserError, is_outage
from jaxrl_llm.parallel import hosts
from jaxrl_llm.rollouts.endpoint.server import Endpoint
from jaxrl_llm.rollouts.endpoint.session import Session
from jaxrl_llm.rollouts.episodes import Trajectory
from jaxrl_llm.rollouts.harness import MultiTurn, Start
from jaxrl_llm.rollouts.recorder import Context, Exchange
from jaxrl_llm.runners.threads import Outcome, Threads
from jaxrl_llm.safe_text import redact_message
from jaxrl_llm.sampling.sampler import Generate, Request, SamplingParams

_LIMITS = {"turns": "env.max_turns", "tokens": "the longest prompt, data.max_prompt_tokens,"}
_POLL_SECONDS, _ERROR_CHARACTERS = 0.05, 500


class Client(NamedTuple):
    """What an agent needs to reach the policy, as in `openai.OpenAI(base_url=..., api_key=...)`.

    Attributes:
        base_url: The endpoint's address, which is the same for the whole run.
        api_key: This episode's own key, which stops working when the episode ends.
        model: A name for the policy. The endpoint accepts any other too.
        seed: The same for all the episodes of a group, for whatever is random in the task.
    """

    base_url: str
    api_key: str
    model: str
    seed: int


@dataclasses.dataclass(kw_only=True)
class UserAgent(MultiTurn):
    function: Callable[[dict[str, Any], Client], Any]
    endpoint: Endpoint
    sets_tasks = True

    def open(self) -> None:
        hosts.on_leader(self.endpoint.listen)

    def close(self) -> None:
        self.endpoint.close()

    def room(self, sampling: SamplingParams, prompt_tokens: int) -> int:
        """Each request may be as long as a prompt, and then gets a whole completion."""
        return max(self.max_prompt_tokens - prompt_tokens, 0) + sampling.max_new_tokens

    async def play(self, start: Start, generate: Generate) -> Trajectory:
        await self.endpoint.start()
        row, prompt_ids = start.prompt.row, start.prompt.ids
        session = Session(self, start.sampling, start.key, generate, row.template_arguments)
        with self.endpoint.admitting(key := f"sk-{secrets.token_urlsafe(24)}", session.answer):
            client = Client(self.endpoint.url, key, self.endpoint.model, start.key.group_seed)
            outcome = await self._call(start, session, client)
        ending, error = self._ending(outcome, session)
        if ending in _LIMITS:  # the policy caused it, so it doesn't count towards env.max_failures
            where = f"The agent failed at {_LIMITS[ending]} in an episode of {row.where}"
            start.monitor.warn_once(ending, f"{where}, which gets its group's lowest reward. See env/ended/{ending}.")
        elif error:
            start.monitor.count_failure("The agent", row.where, start.key, error)
        if not session.recorder.last:  # an episode needs a token, though this one gets no reward
            [completion] = await generate(Request(prompt_ids, start.key, 1))
            reply = {"role": "assistant", "content": self.decoder.text(completion.ids)}
            session.recorder.add(Exchange(Context(None, prompt_ids, row.prompt), completion, reply, 0))
        counts = {"tool_calls": session.tool_calls, "errors": session.errors, "timeouts": int(outcome.timed_out)}
        counts["failures"] = int(ending in ("crash", "failure") and not outcome.timed_out)
        # A client that gave up on a long completion looks like an outage, which would let the policy escape its reward.
        counts["outages"] = int(ending == "crash" and not session.unanswered and is_outage(error, of_completion=True))
        own = {"error": _error_text(error, key), "metadata": {}} if error else _read_result(outcome.value)
        return session.recorder.trajectory(ending, has_requests=True, counts=counts, seconds=outcome.seconds, **own)

    async def _call(self, start: Start, session: Session, client: Client) -> Outcome:
        """Its deadline leaves out the waits for completions, which depend on the other episodes."""
        row, threads = start.prompt.row, Threads(loop="agents")
        call = functools.partial(self.function, copy.deepcopy({"prompt": row.prompt} | row.columns), client)
        running = asyncio.create_task(threads.run(call, {}, math.inf))
        either: list[asyncio.Future[Any]] = [running, session.broken]
        try:
            while not any(x.done() for x in either) and (left := self.config.episode_seconds - session.seconds) > 0:
                await asyncio.wait(either, timeout=max(left, _POLL_SECONDS), return_when=asyncio.FIRST_COMPLETED)
            if session.broken.done():
                raise session.broken.result()
            return (running.result() if running.done() else Outcome.timeout(0))._replace(seconds=session.seconds)
        finally:
            running.cancel()
            threads.close()

    def _ending(self, outcome: Outcome, session: Session) -> tuple[str, Exception | None]:
        error, ending = outcome.exception(), session.limit or "crash"
        if isinstance(error, UserError):
            raise error
        if outcome.timed_out:
            error = EpisodeError(f"it took over env.episode_seconds={self.config.episode_seconds:g}")
            ending = "time"
        elif error is None or (isinstance(outcome.error, SystemExit) and not outcome.error.code):
            error, ending = None, "answer"
        if session.recorder.last:
            return ending, error
        if session.unanswered:
            return "failure", EpisodeError("its client hung up before any completion. Raise the client's timeout")
        return "failure", error or EpisodeError("it got no completion. Does it use client.base_url and client.api_key?")


def _read_result(value: Any) -> dict[str, Any]:
    """A number is the reward. So is a dict's `reward` or `score`, whose other numbers are logged. Nothing else is."""
    key = next((x for x in ("reward", "score") if isinstance(value, Mapping) and x in value), None)
    fields = {"reward": value}
    if key:
        fields = {"reward" if name == key else cleaned(str(name)): x for name, x in value.items()}
    plain = {name: x.item() if getattr(x, "shape", None) in ((), (1,)) else x for name, x in fields.items()}
    found = {name: float(x) for name, x in plain.items() if isinstance(x, numbers.Real | decimal.Decimal)}
    if key and "reward" not in found and value[key] is not None:
        raise UserError(f"The agent returned the reward {value[key]!r:.100}, which is not a number.")
    if math.isinf(reward := found.pop("reward", math.nan)):
        raise UserError(f"The agent returned the reward {reward}. Return a finite number, or None for no reward.")
    metadata = {name: x for name, x in found.items() if math.isfinite(x)}
    return {"metadata": metadata} | ({} if math.isnan(reward) else {"reward": reward})


def _error_text(error: Exception, key: str) -> str:
    text = str(error) if isinstance(error, EpisodeError) else f"{type(error).__name__}: {error}"
    text, half = cleaned(redact_message(text.replace(key, "***"))), _ERROR_CHARACTERS // 2
    return text if len(text) <= _ERROR_CHARACTERS else f"{text[:half]} … {text[-half:]}"
