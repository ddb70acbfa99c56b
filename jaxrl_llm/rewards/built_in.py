"""The built-in rewards, for a run and as functions of their own."""

import dataclasses
import functools
import importlib.util
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl_llm import sandbox
from jaxrl_llm.envs.syntax.thoughts import opened_thought
from jaxrl_llm.errors import UserError, did_you_mean
from jaxrl_llm.rewards.adapters import RewardAdapter
from jaxrl_llm.rewards.code import passes_tests
from jaxrl_llm.rewards.graders import GRADERS
from jaxrl_llm.rewards.interface import RewardConfig, RewardInput, Score
from jaxrl_llm.rewards.judge import Judge
from jaxrl_llm.rewards.scoring import Reward, Scoring, close_rewards
from jaxrl_llm.runners.processes import Processes
from jaxrl_llm.runners.threads import Threads

_SYMBOLIC_SECONDS = 10
NAMES = (*GRADERS, "code_tests", "judge", "rubrics")


def open_built_in(name: str, config: RewardConfig) -> Reward:
    if name not in NAMES:
        raise UserError(
            f"reward.functions: {name!r} is not a built-in reward ({', '.join(NAMES)}). Name your own as "
            f"file.py:function or module:function, a reward model's folder or hub id, or a server's URL."
            f"{did_you_mean(name, NAMES)}"
        )
    reward = functools.partial(Reward, name, seconds=config.timeout_seconds, max_failures=config.max_failures)
    if name == "code_tests":
        sandbox.check(config.sandbox)
        adapter = RewardAdapter("completion", ["tests", "answer"])
        return reward(functools.partial(_tested, config), adapter, Threads(worker_count(config)))
    if name in ("judge", "rubrics"):
        judge, runner = Judge(config), Threads(config.concurrency, "http")
        function = functools.partial(_judged, judge.grade if name == "judge" else judge.by_rubrics, config)
        return reward(function, RewardAdapter("completion" if name == "judge" else "group"), runner, is_remote=True)
    grader, grade = GRADERS[name], functools.partial(_graded, name, config)
    if not grader.library:
        return reward(grade, RewardAdapter("batch", ["answer"] * bool(grader.has_gold)), has_gold=grader.has_gold)
    if importlib.util.find_spec(grader.library) is None:
        raise UserError(f"The reward {name} needs the {grader.extra} extra: pip install '.[{grader.extra}]'.")
    workers = Processes(worker_count(config), functools.partial(_warmed_up, grader.library, grade))
    return reward(
        grade, RewardAdapter("completion", ["answer"]), workers, own_seconds=_SYMBOLIC_SECONDS, has_gold=grader.has_gold
    )


def worker_count(config: RewardConfig) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return config.workers or min(16, max(2, cores))


def get(name: str, **settings: Any) -> Callable[..., Any]:
    """The built-in reward of that `name`.

    `settings` are the config's `reward` keys, its `judge` keys as `judge_url` and so on, and `max_new_tokens`.
    `sandbox` is an `envs.SandboxSettings`.
    """
    plain = {"gsm8k": gsm8k, "last_number": last_number}
    return plain[name] if name in plain and not settings else BuiltIn(name, **settings)


def last_number(completions: Sequence[Any], answer: Sequence[Any], **others: Any) -> list[float | None]:
    """For each of `completions`, 1 if its last number is its row's `answer`, else 0; None if that is not a number.

    `others` are whatever else a trainer passes, such as the rows' other columns.
    """
    return BuiltIn("last_number")(completions, list(answer), **others)


def gsm8k(completions: Sequence[Any], answer: Sequence[Any], **others: Any) -> list[float | None]:
    r"""As `last_number(completions, answer, **others)`, but a number after the last `####` or `\boxed{` comes first."""
    return BuiltIn("gsm8k")(completions, list(answer), **others)


class BuiltIn:
    """A built-in reward as a function in TRL's form. It scores a failure as a run does, but never stops for one."""

    def __init__(self, name: str, max_new_tokens: int = 0, **settings: Any) -> None:
        self.__name__, self.settings, self._max_tokens = name, settings, max_new_tokens
        self.fingerprint = repr((name, sorted(settings.items())))
        self._reward = open_built_in(name, dataclasses.replace(RewardConfig(max_failures=1.0), **settings))
        weakref.finalize(self, close_rewards, [self._reward])

    def __call__(self, completions: Sequence[Any], answer: Any = None, **columns: Any) -> list[float | None]:
        count = len(completions)
        columns = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in dict(columns, answer=answer).items()}
        lists = {name: x for name, x in columns.items() if isinstance(x, list | tuple) and len(x) == count}
        has_lengths = self._max_tokens and "completion_ids" in lists
        if self.__name__ in ("length", "overlong", "unfinished") and not has_lengths:
            raise UserError(f"Outside a run, {self.__name__} needs get(name, max_new_tokens=N), and completion_ids.")
        self._reward.adapter.check(self.__name__, lists, "these arguments")
        items = {}
        for index, completion in enumerate(completions):
            row = {name: values[index] for name, values in lists.items()}
            items[index] = RewardInput(
                prompt=(prompt := row.pop("prompts", "")),
                text=completion if isinstance(completion, str) else completion[-1]["content"],
                ids=(ids := row.pop("completion_ids", ())),
                columns=row,
                group=index,
                is_finished=len(ids) < self._max_tokens,
                is_thinking=isinstance(prompt, str) and bool(opened_thought(prompt)),
                max_tokens=self._max_tokens,
            )
        return [scores[self.__name__].value for scores in Scoring([self._reward]).finish(items)]


def _tested(config: RewardConfig, items: Sequence[RewardInput]) -> list[Score]:
    seconds = max(config.timeout_seconds - 2 * config.sandbox.seconds, config.timeout_seconds / 2)
    return [passes_tests(_answer_only(item, config), config.sandbox, seconds) for item in items]


def _graded(name: str, config: RewardConfig, items: Sequence[RewardInput]) -> list[Score]:
    grader = GRADERS[name]
    return [grader.grade(x if grader.reads_thought else _answer_only(x, config), config) for x in items]


async def _judged(ask: Callable[..., Any], config: RewardConfig, items: Sequence[RewardInput]) -> list[Score]:
    """A completion whose thought never ends is not shown. It gets 0, or less if another completion does."""
    is_shown = [_answer(item, config) is not None for item in items]
    shown = [_answer_only(item, config) for item, wanted in zip(items, is_shown, strict=True) if wanted]
    scores = await ask(shown) if shown else []
    worst, remaining = min([0.0, *(score.value or 0.0 for score in scores)]), iter(scores)
    return [next(remaining) if wanted else Score(worst) for wanted in is_shown]


def _answer(item: RewardInput, config: RewardConfig) -> str | None:
    """What follows the thought, if any. None if one never ends, or if `after_think=True` and there is none."""
    if config.after_think is False:
        return item.text
    _, is_closed, answer = item.text.rpartition("</think>")
    must_close = item.is_thinking or config.after_think is True
    return None if "<think>" in answer or (must_close and not is_closed) else answer


def _answer_only(item: RewardInput, config: RewardConfig) -> RewardInput:
    return dataclasses.replace(item, text=_answer(item, config) or "")


def _warmed_up(library: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `function` once in a new worker, so that no completion's deadline is spent on imports."""
    importlib.import_module(library)
    function(items=[RewardInput(text=r"</think>\boxed{\frac{1}{2}}", columns={"answer": "0.5"})])
    return function
