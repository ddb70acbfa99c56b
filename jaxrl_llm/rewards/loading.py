"""From the entries of reward.functions, or the functions given to `fit`, to a run's rewards."""

import dataclasses
import functools
import inspect
import logging
import os
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm import user_code
from jaxrl_llm.errors import UserError, brief
from jaxrl_llm.rewards.adapters import OpenRlhfAdapter, adapter_for
from jaxrl_llm.rewards.built_in import NAMES, BuiltIn, gsm8k, last_number, open_built_in, worker_count
from jaxrl_llm.rewards.interface import RewardConfig, RewardInput
from jaxrl_llm.rewards.remote import RewardServer
from jaxrl_llm.rewards.scoring import Reward
from jaxrl_llm.runners.processes import Processes
from jaxrl_llm.runners.threads import Runner, Threads

RewardFunction = Callable[..., Any]
Entry = str | RewardFunction
Entries = Sequence[Entry] | Mapping[str, Entry]  # a mapping's keys are the data sources that each one scores
_TAKEN_NAMES = ("mean", "std", "missing", "tied_groups", "errors", "timeouts", "retries")  # metrics under reward/
_ROWS_NAMED = 3  # of those whose gold answer can't be read
_TRACKERS = {"wandb", "mlflow", "trackio", "comet_ml", "tensorboardX"}  # a worker would find them not set up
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
    config: RewardConfig = RewardConfig(),  # noqa: B008 (frozen)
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
            reward = _open((isinstance(chosen, str) and open_model(chosen)) or chosen, config)
            while reward.name in _TAKEN_NAMES or any(reward.name == other.name for other in loaded):
                reward.name += f"_{len(loaded) + 1}"
            loaded.append(dataclasses.replace(reward, weight=weight, data_sources=own))
    if all(reward.data_sources for reward in loaded) or ("", "by_source") in routes:
        for source in sorted(set(data_sources).difference(*(reward.data_sources for reward in loaded))):
            raise UserError(f"reward.functions: nothing scores the rows from {source!r}. Add {source}=FUNCTION.")
    return loaded


def check_golds(rewards: Sequence[Reward], rows: Sequence[RewardInput], dataset: str) -> None:
    """Names the rows whose gold answer a grader can't read, and refuses a dataset that has no others."""
    for reward in rewards:
        own = reward.route(dict(enumerate(rows))).values()
        if not (reward.has_gold and (unread := [row for row in own if not reward.has_gold(row)])):
            continue
        cases = "; ".join(f"{row.where}: {reprlib.repr(row.gold)}" for row in unread[:_ROWS_NAMED])
        message = (
            f"The reward {reward.name} can't read the answer of {len(unread):,} of {len(own):,} rows checked in "
            f"{dataset}, and gives their completions no score. {cases}. Fix the rows, or choose another reward."
        )
        if len(unread) == len(rows) and len(rewards) == 1:
            raise UserError(message)
        logging.getLogger(__name__).warning("%s", message)


def split_route(entry: Entry) -> tuple[str, Entry]:
    """The two sides of SOURCE=ENTRY. Any other entry has an empty source."""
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


def _open(entry: Entry, config: RewardConfig) -> Reward:
    if isinstance(entry, BuiltIn):
        return open_built_in(entry.__name__, dataclasses.replace(config, **entry.settings))
    if entry is gsm8k or entry is last_number:
        return open_built_in(entry.__name__, config)
    limits = config.timeout_seconds, config.max_failures
    if isinstance(entry, str) and entry.startswith(("http://", "https://")):
        server = RewardServer([url.strip() for url in entry.split("|")])
        requests = Threads(config.concurrency, "http")
        return Reward("server", server, OpenRlhfAdapter("group", server), requests, *limits, is_remote=True)
    if isinstance(entry, str) and ":" not in entry:
        return open_built_in(entry, config)
    if isinstance(entry, str):
        function, name = user_code.load_function(entry, "reward.functions"), entry.rpartition(":")[2]
    elif callable(entry):
        function, name = entry, user_code.name_of(entry)
    else:
        raise UserError(f"rewards: {reprlib.repr(entry)} is neither a function nor the name of one.")
    adapter = adapter_for(function)
    runner = None if adapter.uses_devices else _runner(name, entry, function, config)
    return Reward(name, function, adapter, runner, *limits)


def _runner(name: str, entry: Entry, function: RewardFunction, config: RewardConfig) -> Runner | None:
    """By default, only what a worker can load by its name goes to one. Anything else may use the program's state."""
    source = entry.rpartition(":")[0] if isinstance(entry, str) else ""
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    is_loadable = source.endswith(".py") or (user_code.is_library(source) and inspect.isfunction(function))
    in_workers = config.isolation == "process" or (
        config.isolation == "auto" and is_loadable and not (is_async or _imports_a_tracker(function))
    )
    if not in_workers or os.name != "posix":
        return Threads(config.concurrency) if is_async else None
    if is_loadable:
        # A worker that starts later gets the file's text as it is now.
        path = Path(source).expanduser().resolve() if source.endswith(".py") else None
        spec, text = f"{path or source}:{name}", path.read_bytes() if path else None
        load = functools.partial(user_code.load_function, spec, "reward.functions", text)
        return Processes(worker_count(config), load)
    try:
        (workers := Processes(worker_count(config))).pack(function)
    except Exception as error:
        raise UserError(
            f"reward.isolation=process: {name} can't be sent to another process: {brief(error)}. "
            "Put it in a file, and name it as file.py:function."
        ) from error
    return workers


def _imports_a_tracker(function: RewardFunction) -> bool:
    values = getattr(function, "__globals__", {}).values()
    homes = (x.__name__ if inspect.ismodule(x) else getattr(x, "__module__", "") for x in values)
    return any(str(home).partition(".")[0] in _TRACKERS for home in homes)
