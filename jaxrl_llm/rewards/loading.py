"""From the entries of reward.functions, or the functions given to `fit`, to rewards that can be called."""

import dataclasses
import functools
import inspect
import os
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm import rewards, user_code
from jaxrl_llm.errors import UserError, brief
from jaxrl_llm.rewards import isolation
from jaxrl_llm.rewards.built_in import NAMES, BuiltIn, open_built_in, worker_count
from jaxrl_llm.rewards.forms import OpenRlhf, form_of
from jaxrl_llm.rewards.remote import RewardServer
from jaxrl_llm.rewards.runners import InPlace, OnEventLoop, Runner
from jaxrl_llm.rewards.samples import Options
from jaxrl_llm.rewards.scoring import Reward
from jaxrl_llm.rewards.workers import Workers

RewardFunction = Callable[..., Any]
Entry = str | RewardFunction
Entries = Sequence[Entry] | Mapping[str, Entry]  # a mapping's keys are the data sources that each one scores
_TAKEN_NAMES = ("mean", "std", "missing", "tied_groups", "errors", "timeouts", "retries")  # metrics under reward/
# What verl and open-instruct grade these sources with. Any other is itself a built-in's name.
_BY_SOURCE = {
    "openai/gsm8k": "gsm8k_strict",
    **dict.fromkeys(("lighteval/math", "digitallearninggmbh/math-lighteval", "huggingfaceh4/math-500"), "math"),
    **dict.fromkeys(("math_dapo", "math_dapo_reasoning", "strict_math"), "math"),
    "string_matcher": "exact_match",
    "rubric": "rubrics",
}


def load_rewards(
    entries: Entries,
    weights: Sequence[float] = (),
    options: Options = Options(),  # noqa: B008 (frozen)
    data_sources: Collection[str] = (),
    open_model: Callable[[str], RewardFunction | None] = lambda name: None,
) -> list[Reward]:
    """`data_sources` are those of the rows. Nothing is started until a reward is called."""
    routes = list(entries.items()) if isinstance(entries, Mapping) else list(map(split_route, entries))
    if not routes:
        raise UserError("reward.functions is empty. Name a built-in reward such as gsm8k, or file.py:function.")
    if weights and len(weights) != len(routes):
        raise UserError(f"reward.weights has {len(weights)} weights for {len(routes)} reward functions.")
    loaded: list[Reward] = []
    for (route, entry), weight in zip(routes, weights or [1.0] * len(routes), strict=True):
        sources = {source.strip().lower() for source in route.split("|") if source.strip()}
        if sources and not sources & set(data_sources):
            raise UserError(
                f"reward.functions: no row has the data_source or dataset {route!r}. "
                f"The rows have: {', '.join(sorted(data_sources)) or 'neither column'}."
            )
        for chosen, own in _by_source(sources or data_sources) if entry == "by_source" else [(entry, sources)]:
            reward = _open((isinstance(chosen, str) and open_model(chosen)) or chosen, options)
            while reward.name in _TAKEN_NAMES or any(reward.name == other.name for other in loaded):
                reward.name += f"_{len(loaded) + 1}"
            loaded.append(dataclasses.replace(reward, weight=weight, data_sources=own))
    if all(reward.data_sources for reward in loaded) or ("", "by_source") in routes:
        for source in sorted(set(data_sources).difference(*(reward.data_sources for reward in loaded))):
            raise UserError(f"reward.functions: nothing scores the rows from {source!r}. Add {source}=FUNCTION.")
    return loaded


def split_route(entry: Entry) -> tuple[str, Entry]:
    """SOURCE=ENTRY."""
    routed = (
        isinstance(entry, str) and not os.path.exists(entry.partition(":")[0]) and re.fullmatch(r"([^=:]+)=(.+)", entry)
    )
    return (routed[1], routed[2].strip()) if routed else ("", entry)


def _by_source(data_sources: Collection[str]) -> Iterator[tuple[str, set[str]]]:
    graders = {
        source: _BY_SOURCE.get(source, "math" if source.startswith("aime") else source) for source in data_sources
    }
    if not graders:
        raise UserError("reward.functions=by_source needs a data_source or dataset column.")
    for name in sorted(set(graders.values()) & set(NAMES)):
        yield name, {source for source, grader in graders.items() if grader == name}


def _open(entry: Entry, options: Options) -> Reward:
    if isinstance(entry, BuiltIn):
        return open_built_in(entry.__name__, dataclasses.replace(options, **entry.settings))
    if entry is rewards.gsm8k or entry is rewards.last_number:
        return open_built_in(entry.__name__, options)
    limits = options.timeout_seconds, options.max_failures
    if isinstance(entry, str) and entry.startswith(("http://", "https://")):
        server = RewardServer([url.strip() for url in entry.split("|")])
        runner = OnEventLoop(server, options.concurrency, "http")
        return Reward("server", server, OpenRlhf("group", server), runner, *limits, is_remote=True)
    if isinstance(entry, str) and ":" not in entry:
        return open_built_in(entry, options)
    if isinstance(entry, str):
        function, name = user_code.load_function(entry, "reward.functions"), entry.rpartition(":")[2]
    elif callable(entry):
        function, name = entry, user_code.name_of(entry)
    else:
        raise UserError(f"rewards: {reprlib.repr(entry)} is neither a function nor the name of one.")
    return Reward(name, function, form_of(function), _runner(name, entry, function, options), *limits)


def _runner(name: str, entry: Entry, function: RewardFunction, options: Options) -> Runner:
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    here: Runner = OnEventLoop(function, options.concurrency) if is_async else InPlace(function)
    stays = options.isolation == "none" or getattr(function, "uses_devices", False) is True or os.name != "posix"
    if stays or (options.isolation == "auto" and (is_async or isolation.uses_a_tracker(function))):
        return here
    if isinstance(entry, str) and (file := entry.rpartition(":")[0]).endswith(".py"):
        path = Path(file).expanduser().resolve()  # with its text as it is now, whenever a worker starts
        loader = functools.partial(user_code.load_function, f"{path}:{name}", "reward.functions", path.read_bytes())
        return Workers(lambda: loader, worker_count(options))
    if options.isolation == "auto" and isolation.shares_state(function):
        return here
    try:
        first = isolation.as_loader(function)
        follows = not isolation.shares_state(function)  # else its state is now the worker's
        return Workers(lambda: isolation.as_loader(function) if follows else first, worker_count(options))
    except Exception as error:
        if options.isolation == "auto":
            return here
        raise UserError(
            f"reward.isolation=process: {name} can't be sent to another process: {brief(error)}. "
            "Put it in a file, and name it as file.py:function."
        ) from error
