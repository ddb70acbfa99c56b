"""One episode's environments. Text in and text out: what goes wrong in them becomes an observation."""

import asyncio
import collections
import contextlib
import copy
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

from jaxrl_llm.envs import main_thread, snapshots, trl
from jaxrl_llm.envs.interface import Call, EnvConfig, Observation, Step, ToolError, as_messages, read_opening, read_step
from jaxrl_llm.envs.pool import Full, Lease
from jaxrl_llm.envs.registry import EnvSpec, EpisodeSpec
from jaxrl_llm.envs.results import ToolResult
from jaxrl_llm.envs.syntax.calls import Calls
from jaxrl_llm.envs.tools import check_arguments
from jaxrl_llm.errors import EpisodeError, UserError, did_you_mean, is_outage
from jaxrl_llm.runners.threads import Threads
from jaxrl_llm.safe_text import redact_message

_RESET_GRACE_SECONDS = 10  # how long a close waits for a reset under way, which may still be opening things
_PAUSE_SECONDS = 0.25  # before a server that was full is asked again


class Session:
    def __init__(self, spec: EpisodeSpec, config: EnvConfig) -> None:
        self.spec, self._config, self._thread = spec, config, Threads(loop="envs")
        self.seconds = 0.0  # spent in the environments
        self._leases: dict[EnvSpec, Lease] = {}
        self._resetting: asyncio.Task[Any] | None = None
        self.results: dict[str, str] = {}  # what rewards get for each call, packed, by the call's id
        self.counts = collections.Counter(tool_calls=0, errors=0, failures=0, timeouts=0)
        self.metadata: dict[str, float] = {}
        self.failure: Exception | None = None  # the environment's own fault, and not the model's
        self.raised: BaseException | None = None  # what a function tool raised, which may be its fault or the model's
        self.is_scored = bool(spec.arguments)  # whether its environments' rewards count
        self.snapshot = "" if any(env.is_trls for env in spec.arguments) else None  # stays "" if it can't be taken

    @property
    def is_out_of_time(self) -> bool:
        return self.seconds >= self._config.episode_seconds

    async def start(self, seed: int) -> Observation | None:
        """Resets the environments. Returns what they add to the prompt, or None if one failed to start."""
        openings = []
        try:
            for env, arguments in self.spec.arguments.items():
                given = ({"seed": seed} if env.takes_seed else {}) | copy.deepcopy(arguments)
                read = trl.read_opening if env.is_trls else read_opening
                openings.append(read(env.name, await self._start(env, given)) or "")
        except UserError:
            raise
        except Exception as error:
            self.fail(error)
            return None
        texts = [opening for opening in openings if isinstance(opening, str)]
        if len(texts) == len(openings):
            return "\n\n".join(filter(None, texts))
        return [message for opening in openings if opening for message in as_messages(opening)]

    def state(self) -> dict[str, Any]:
        """The attributes that should match within a group: not floats, which are often clocks, nor other objects."""
        found = ((env, getattr(trl.unwrapped(x.instance), "__dict__", {})) for env, x in self._leases.items())
        return {f"{env.name}.{k}": repr(v) for env, fields in found for k, v in fields.items() if _is_plain(v)}

    async def answer(self, completion: str, calls: Calls) -> Step | None:
        """Runs the calls in order, until one ends the episode. Returns None if nothing takes this completion."""
        if not calls:
            return await self._step(completion) if self.spec.text else None
        observations: list[dict[str, Any]] = []
        steps = []
        for call in calls:
            self.counts["tool_calls"] += 1
            steps.append(step := await self._step(call))
            names = {"name": call.name, "tool_call_id": call.id} if isinstance(call, Call) else {}
            for message in as_messages(step.observation, "tool"):
                observations.append({"role": "tool", **names} | message if message["role"] == "tool" else message)
            if step.done or self.is_out_of_time:
                break
        return Step(observations, math.fsum(step.reward for step in steps), steps[-1].done)

    async def finish(self) -> float | None:
        """After the last turn, takes the snapshot of TRL's classes and returns the sum of their `get_reward`s."""
        rewards = []
        try:
            for env, instance in ((env, x.instance.instance) for env, x in self._leases.items() if env.is_trls):
                if not self.snapshot:
                    self.snapshot = await self._call(env, functools.partial(snapshots.take, instance))
                if not env.is_tool:
                    rewards.append(trl.read_reward(env.name, await self._call(env, instance.get_reward)))
        except UserError:
            raise
        except Exception as error:
            self.fail(error)
            self.counts["outages" if is_outage(error, of_completion=True) else "crashes"] += 1
            return None
        if given := [reward for reward in rewards if reward is not None]:
            return math.fsum(given)
        self.is_scored &= not rewards or bool(self.failure)
        return None

    def fail(self, error: Exception) -> None:
        self.counts["timeouts" if _timed_out(error) else "failures"] += 1
        self.failure = error

    async def close(self) -> None:
        """Runs to its end even if it is cancelled, as happens when another episode fails."""
        closing = asyncio.create_task(self._close())
        try:
            await asyncio.shield(closing)
        finally:
            await asyncio.wait([closing])

    async def _close(self) -> None:
        try:
            if self._resetting and not self._resetting.done():
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(self._resetting, _RESET_GRACE_SECONDS)
            for env in reversed([*self._leases]):
                await self._give_back(env)
        finally:
            self._thread.close()

    async def _give_back(self, env: EnvSpec) -> None:
        if not env.pool.keep(lease := self._leases[env]):
            await lease.close(env.name, env.needs_main_thread, self._config.timeout_seconds)
            env.pool.drop(lease)
        del self._leases[env]

    async def _start(self, env: EnvSpec, arguments: dict[str, Any]) -> Any:
        """Takes an instance and resets it. Only the wait for a server that other clients have filled has a deadline."""
        # TRL's classes count on being reused: they open things in the constructor, and have no way to close them.
        is_reusable = env.is_trls or bool(self._config.reuse and env.reset and not env.is_tool)
        limit, waited = self._config.concurrency if is_reusable and self._config.reuse else math.inf, 0.0
        while True:
            new = Lease(Threads(loop="envs") if is_reusable else self._thread, is_reusable)
            self._leases[env] = await env.pool.take(new, limit)
            self._resetting = asyncio.create_task(self._reset(env, arguments))
            try:
                return await asyncio.shield(self._resetting)
            except Full as full:
                env.pool.limit = full.limit
                if waited >= (seconds := self._config.timeout_seconds):
                    raise EpisodeError(f"{full}, even after env.timeout_seconds={seconds:g}") from full
            await self._give_back(env)
            await asyncio.sleep(_PAUSE_SECONDS)
            waited += _PAUSE_SECONDS

    async def _reset(self, env: EnvSpec, arguments: dict[str, Any]) -> Any:
        lease = self._leases[env]

        def make() -> Any:
            instance = lease.instance = env.make()
            return instance.setup() if callable(getattr(instance, "setup", None)) else None  # open-instruct's

        if lease.instance is None:
            await self._timed(env, make)
        return await self._timed(env, lambda: lease.instance.reset(**arguments)) if env.reset else None

    async def _step(self, action: str | Call | ToolError) -> Step:
        spent, env = self.seconds, None
        try:
            env = self._receiver(action)
            instance = self._leases[env].instance
            # open-instruct's text environments have a method of their own for text.
            method = getattr(instance, "text_step", instance.step) if isinstance(action, str) else instance.step
            result = await self._timed(env, functools.partial(method, copy.deepcopy(action)))
            if isinstance(result, ToolResult) and isinstance(action, Call):
                self.results[action.id], result = result.packed, Step(result.text)
            step = read_step(env.name, result)
        except UserError:
            raise
        except ToolError as error:
            self.counts["errors"] += 1
            if error.__cause__ and not isinstance(error.__cause__, ToolError):
                self.raised = error.__cause__
            return self._error(action, str(error), str(error.__cause__ or error))
        except Exception as error:
            # A call that merely came too late in its episode is no fault of the environment's.
            if not (self.is_out_of_time and spent > self._config.episode_seconds / 2):
                self.fail(error)
                if is_outage(error, of_completion=True):
                    self.counts["outages"] += 1
                elif env and not env.is_tool:  # the turn's reward is lost
                    self.counts["crashes"] += 1
            cause = "it took too long." if _timed_out(error) else f"{type(error).__name__}: {error}"
            return self._error(action, cause, cause)
        numeric = {str(k): float(v) for k, v in (step.metadata or {}).items() if isinstance(v, numbers.Real)}
        self.metadata |= {name: value for name, value in numeric.items() if math.isfinite(value)}
        return step

    def _error(self, action: str | Call | ToolError, for_model: str, for_rewards: str) -> Step:
        if isinstance(action, Call):
            self.results[action.id] = ToolResult.of({"error": redact_message(for_rewards)}).packed
        return Step(redact_message(f"Error: {for_model}"), self._config.error_reward)

    def _receiver(self, action: str | Call | ToolError) -> EnvSpec:
        if isinstance(action, ToolError):
            raise action
        if isinstance(action, str):
            assert self.spec.text
            return self.spec.text
        if action.name not in (known := self.spec.tools):
            hint = did_you_mean(action.name, known) or f" The tools are: {', '.join(known)}."
            raise ToolError(f"there is no tool {action.name!r}.{hint}")
        env, definition = known[action.name]
        check_arguments(definition, action)
        return env

    async def _timed(self, env: EnvSpec, function: Callable[[], Any]) -> Any:
        """Calls within the episode's remaining time. A tool that turns out to need the main thread is tried there."""
        on_main_thread = env.needs_main_thread
        try:
            return await self._call(env, function, left=self._config.episode_seconds - self.seconds)
        except Exception as error:
            if on_main_thread or not main_thread.is_wrong_thread(error):
                raise
            if env.is_trls or not env.is_tool:  # whose state the call may have changed
                raise UserError(
                    f"The environment {env.name} only works on the main thread: {error}. "
                    "Give its class `needs_main_thread = True`."
                ) from error
        env.needs_main_thread = True
        return await self._timed(env, function)

    async def _call(self, env: EnvSpec, function: Callable[[], Any], left: float = math.inf) -> Any:
        lease, timeout = self._leases[env], self._config.timeout_seconds
        runner = main_thread.runner if env.needs_main_thread else lease.thread
        was_healthy, lease.is_healthy = lease.is_healthy, False  # it stays false if this call is cancelled
        outcome = await runner.run(function, {}, min(timeout, left))
        lease.is_healthy = was_healthy and isinstance(outcome.error, ToolError | None)
        self.seconds += outcome.seconds
        if outcome.timed_out:
            key = "timeout_seconds" if timeout <= left else "episode_seconds"
            raise EpisodeError(f"{env.name} took over env.{key}={getattr(self._config, key):g}") from outcome.error
        if error := outcome.exception():
            raise error
        return outcome.value


def _timed_out(error: Exception) -> bool:
    return isinstance(error, EpisodeError) and isinstance(error.__cause__, TimeoutError)


def _is_plain(value: Any, depth: int = 3) -> bool:
    if isinstance(value, list | tuple | dict) and depth and len(value) <= 100:
        return all(_is_plain(x, depth - 1) for x in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, numbers.Integral | str) or getattr(value, "ndim", 0) > 0
