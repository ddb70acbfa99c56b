"""The table of built-in rewards."""

import dataclasses
import functools
import importlib.util
import math
import os
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from jaxrl_llm import sandbox
from jaxrl_llm.errors import UserError, did_you_mean
from jaxrl_llm.rewards import choices, code, graders, latex, numbers
from jaxrl_llm.rewards.forms import Form
from jaxrl_llm.rewards.judge import Judge
from jaxrl_llm.rewards.notation import after_thought, opens_thought
from jaxrl_llm.rewards.runners import InPlace, OnEventLoop, OnThreads, Runner
from jaxrl_llm.rewards.samples import Options, Sample, Score
from jaxrl_llm.rewards.scoring import Reward, Scoring
from jaxrl_llm.rewards.workers import Workers

_SYMBOLIC_SECONDS = 10


class _Grader(NamedTuple):
    grade: Callable[[Sample, Options], Score]
    has_gold: Callable[[Sample], bool] | None = None  # whether it can read a row's answer, if it needs one
    library: str = ""  # that may hang, so it gets workers
    extra: str = ""
    reads_thought: bool = False


def _has_number(sample: Sample) -> bool:
    return numbers.gold_number(sample.gold) is not None


def _has_text(sample: Sample) -> bool:
    return bool(sample.golds)


_GRADERS = {
    "gsm8k": _Grader(graders.gsm8k, _has_number),
    "gsm8k_strict": _Grader(graders.gsm8k_strict, _has_number),
    "last_number": _Grader(graders.last_number, _has_number),
    "math": _Grader(latex.math, _has_text, library="math_verify", extra="math"),
    "multiple_choice": _Grader(choices.multiple_choice, lambda sample: bool(choices.gold_letter(sample.columns))),
    "exact_match": _Grader(graders.exact_match, _has_text),
    # Some of its tasks have no single answer.
    "reasoning_gym": _Grader(graders.reasoning_gym, library="reasoning_gym", extra="reasoning-gym"),
    "think_format": _Grader(graders.think_format, reads_thought=True),
    **{
        name: _Grader(getattr(graders, name))
        for name in ("boxed_format", "hashes_format", "length", "overlong", "unfinished")
    },
}
NAMES = (*_GRADERS, "code_tests", "judge", "rubrics")


def open_built_in(name: str, options: Options) -> Reward:
    function: Callable[..., Any]
    form: Form
    runner: Runner
    longest = math.inf
    if name not in NAMES:
        raise UserError(
            f"reward.functions: {name!r} is not a built-in reward ({', '.join(NAMES)}). Name your own as "
            f"file.py:function or module:function, a reward model's folder or hub id, or a server's URL."
            f"{did_you_mean(name, NAMES)}"
        )
    is_remote = name in ("judge", "rubrics")
    if name == "code_tests":
        sandbox.check(options.sandbox)
        function, form = functools.partial(_tested, options), _WithTests("sample")
        runner = OnThreads(function, worker_count(options))
    elif is_remote:
        judge = Judge(options)
        function = functools.partial(_judged, judge.grade if name == "judge" else judge.by_rubrics, options)
        form, runner = (
            Form("sample" if name == "judge" else "group"),
            OnEventLoop(function, options.concurrency, "http"),
        )
    else:
        grader = _GRADERS[name]
        function = functools.partial(_graded, name, options)
        form, runner = Form("batch", ["answer"] * bool(grader.has_gold)), InPlace(function)
        if grader.library:
            if importlib.util.find_spec(grader.library) is None:
                raise UserError(f"The reward {name} needs the {grader.extra} extra: pip install '.[{grader.extra}]'.")
            form, longest = _Sendable("sample", ["answer"]), _SYMBOLIC_SECONDS
            loader = functools.partial(_warmed_up, grader.library, function)
            runner = Workers(lambda: loader, worker_count(options))
    limits, has_gold = (
        (options.timeout_seconds, options.max_failures),
        _GRADERS[name].has_gold if name in _GRADERS else None,
    )
    return Reward(name, function, form, runner, *limits, is_remote=is_remote, longest=longest, has_gold=has_gold)


def worker_count(options: Options) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return options.workers or min(16, max(2, cores))


class BuiltIn:
    """As a function in TRL's form, for any thread. It counts a failure as a run does, but never stops."""

    def __init__(self, name: str, max_new_tokens: int = 0, **settings: Any) -> None:
        self.__name__, self.settings, self._max_tokens = name, settings, max_new_tokens
        self.fingerprint = repr((name, sorted(settings.items())))
        self._reward = open_built_in(name, dataclasses.replace(Options(max_failures=1.0), **settings))
        weakref.finalize(self, self._reward.runner.close)

    def __call__(self, completions: Sequence[Any], answer: Any = None, **columns: Any) -> list[float | None]:
        count = len(completions)
        columns = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in dict(columns, answer=answer).items()}
        lists = {name: x for name, x in columns.items() if isinstance(x, list | tuple) and len(x) == count}
        if self.__name__ in ("length", "overlong", "unfinished") and not (
            self._max_tokens and "completion_ids" in lists
        ):
            raise UserError(f"Outside a run, {self.__name__} needs get(name, max_new_tokens=N), and completion_ids.")
        self._reward.form.check(self.__name__, lists, "these arguments")
        samples = {}
        for index, completion in enumerate(completions):
            row = {name: values[index] for name, values in lists.items()}
            samples[index] = Sample(
                prompt=(prompt := row.pop("prompts", "")),
                text=completion if isinstance(completion, str) else completion[-1]["content"],
                ids=(ids := row.pop("completion_ids", ())),
                columns=row,
                group=index,
                is_finished=len(ids) < self._max_tokens,
                is_thinking=isinstance(prompt, str) and opens_thought(prompt),
                max_tokens=self._max_tokens,
            )
        return [scores[self.__name__].value for scores in Scoring([self._reward]).finish(samples)]


class _Sendable(Form):
    def arguments(self, samples: Sequence[Sample], columns: Any) -> dict[str, Any]:
        return {"samples": [dataclasses.replace(sample, decode=None) for sample in samples]}  # it holds the tokenizer


class _WithTests(Form):
    def check(self, name: str, columns: Collection[str], dataset: str) -> None:
        Form("sample", [] if "answer" in columns else ["tests"]).check(name, columns, dataset)


def _tested(options: Options, samples: Sequence[Sample]) -> list[Score]:
    seconds = max(options.timeout_seconds - 2 * options.sandbox.seconds, options.timeout_seconds / 2)
    return [code.passes_tests(_answer_only(sample, options), options.sandbox, seconds) for sample in samples]


def _graded(name: str, options: Options, samples: Sequence[Sample]) -> list[Score]:
    grader = _GRADERS[name]
    return [grader.grade(x if grader.reads_thought else _answer_only(x, options), options) for x in samples]


async def _judged(ask: Callable[..., Any], options: Options, samples: Sequence[Sample]) -> list[Score]:
    """A reply whose thought never ends is not shown. It gets 0, or less if another reply does."""
    is_shown = [_answer(sample, options) is not None for sample in samples]
    shown = [_answer_only(sample, options) for sample, wanted in zip(samples, is_shown, strict=True) if wanted]
    scores = await ask(shown) if shown else []
    worst, remaining = min([0.0, *(score.value or 0.0 for score in scores)]), iter(scores)
    return [next(remaining) if wanted else Score(worst) for wanted in is_shown]


def _answer(sample: Sample, options: Options) -> str | None:
    """What is graded. None if a thought never ends, or with `after_think=True` never begins."""
    if options.after_think is False:
        return sample.text
    return after_thought(sample.text, sample.is_thinking or options.after_think is True)


def _answer_only(sample: Sample, options: Options) -> Sample:
    return dataclasses.replace(sample, text=_answer(sample, options) or "")


def _warmed_up(library: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """So that no sample's deadline is spent on imports."""
    importlib.import_module(library)
    function(samples=[Sample(text=r"</think>\boxed{\frac{1}{2}}", columns={"answer": "0.5"})])
    return function
