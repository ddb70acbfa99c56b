"""Trains what a config describes."""

import contextlib
import copy
import dataclasses
import logging
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxrl_llm.config.defaults import without_task_limits
from jaxrl_llm.config.keys import split_list
from jaxrl_llm.config.loading import complete, flatten, override
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.export import export
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.arrays import delete
from jaxrl_llm.parallel.cluster import joined
from jaxrl_llm.parallel.compilation import enable_compilation_cache
from jaxrl_llm.report.loggers import Logger, find_logger
from jaxrl_llm.rollouts.loading import listed
from jaxrl_llm.rollouts.rollouts import Rollouts
from jaxrl_llm.run.checkpoints.migration import defaults_to_keep
from jaxrl_llm.run.identify import of_parts
from jaxrl_llm.run.loop import Counters, train
from jaxrl_llm.run.parts.build import Given, Parts
from jaxrl_llm.run.parts.checks import check_parts
from jaxrl_llm.run.parts.models import load_models
from jaxrl_llm.run.run import Run
from jaxrl_llm.run.sizing.choice import with_fitting_sizes


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run. It holds no device memory.

    Attributes:
        workdir: The run's folder.
        export: The final model, as a Hugging Face folder.
        steps_trained: The steps that this call trained. After a resume that is fewer than `steps`.
        metrics: The lines of `metrics.jsonl`.
    """

    workdir: Path
    export: Path
    steps_trained: int
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)


def fit(
    config: ConfigDict,
    *,
    rewards: Any = None,
    train_data: Any = None,
    eval_data: Any = None,
    loss: Any = None,
    advantage: Any = None,
    method: Any = None,
    optimizer: Any = None,
    loggers: Sequence[Logger | str] = (),
    env: Any = None,
    tools: Any = None,
    agent: Any = None,
    logits_processor: Any = None,
) -> Result:
    """Trains to `config.steps`, resuming from the newest checkpoint in `config.workdir` if there is one.

    Each keyword replaces a config key. SIGTERM and Ctrl-C save the run, and then raise `SystemExit` and
    `KeyboardInterrupt`. On several hosts, every host makes the same call.

    Args:
        config: From `get_config`.
        rewards: For `reward.functions`: a function or a name, a list of them, or a dict by data source.
        train_data: For `data.train`: a list of dicts, a `datasets.Dataset`, a pandas frame, or a dict of named ones.
        eval_data: For `data.eval`, in the same forms as `train_data`.
        loss: For `loss.type`: a pure function of `losses.LossInputs`.
        advantage: For `loss.advantage`: a function of the rewards, `[groups, group_size]`. It also gets whichever of
            `scores`, `rows` and `groups` it names.
        method: For `method`: a `Method`, or a function of `method_options` that returns one.
        optimizer: For `optimizer.name`: any optax transformation, which is used as it is, with no clipping added. Or a
            function that returns one, which gets the config's schedule if it takes a `learning_rate`.
        loggers: More loggers than those of `log.loggers`. They are closed at the end.
        env: For `env.name`: a class or a name, a list of them, or a dict by name.
        tools: For `env.tools`: functions, classes or names, in the same forms as `env`.
        agent: For `agent.function`: a function of `(row, client)`, which may be `async`.
        logits_processor: For `rollout.logits_processor`: a pure JAX function of `(logits, previous_token, position)`.

    Returns:
        Where the run and its export are, and its metrics.

    Raises:
        UserError: For a mistake in any of these, before the weights are loaded where that is possible.
    """
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"fit takes a config, not {config!r}. Get one from jaxrl_llm.get_config.")
    has_own_task = any(part is not None for part in (rewards, train_data, env, tools, agent))
    config = complete(config)
    if agent is not None:  # before the config is flattened, since other keys' defaults depend on it
        config = override(copy.deepcopy(config), {"agent.function": "fit:argument", "agent.command": ""})
    values = _values(config, "data.train" if has_own_task else "" if eval_data is None else "data.eval")
    functions = {"method": method, "optimizer.name": optimizer, "rollout.logits_processor": logits_processor}
    values |= {key: "fit:argument" for key, x in functions.items() if x is not None}
    frozen = resolve(values, custom_advantage=advantage is not None)
    rewards, env, tools = (x if x is None else listed(x) for x in (rewards, env, tools))
    loggers = [*loggers, *split_list(frozen.log.loggers)]
    for logger in loggers:
        find_logger(logger)
    with joined(frozen.hosts.timeout_seconds):
        enable_compilation_cache()
        try:
            given = Given(
                rewards, train_data, eval_data, loss, advantage, env, tools, method, optimizer, logits_processor, agent
            )
            return _fit(Parts(frozen, given), loggers)
        except BaseException as error:
            _release_arrays(error)
            raise


def _values(config: ConfigDict, replaced: str) -> dict[str, Any]:
    """The config by dotted keys. `replaced` is the data key, if any, whose built-in task the caller has replaced."""
    values, kept = flatten(without_task_limits(config, replaced) if replaced else config), defaults_to_keep(config)
    if older := [f"{name}={value}" for name, value in kept.items() if value != values[name]]:
        logging.getLogger(__name__).warning("This run keeps the defaults that it began with: %s.", ", ".join(older))
    return values | kept


def _fit(parts: Parts, loggers: Sequence[Logger | str]) -> Result:
    check_parts(parts)
    parts = with_fitting_sizes(parts)
    config, counters = parts.pinned_config, Counters()
    saving, log, data = config.checkpoint, config.log, parts.data
    run = Run(
        config.workdir,
        save_every=saving.every,
        save_minutes=saving.minutes,
        keep=saving.keep,
        keep_every=saving.keep_every,
        keep_best=saving.keep_best,
        fork=saving.fork,
        loggers=loggers,
        samples=log.samples,
        rollout_groups=log.rollout_groups,
        profile=[int(step) for step in split_list(log.profile)],
        timeout_seconds=config.hosts.timeout_seconds,
        config=config.to_dict(),
        fingerprint=of_parts(parts),
    )
    with contextlib.ExitStack() as last, run, data if isinstance(data, Rollouts) else contextlib.nullcontext():
        models, first = load_models(parts, run.start.progress, run.start.holds), run.start.progress.step
        last.callback(lambda: delete((models.states, models.frozen)))
        models.states = run.restore(models.states, data, counters)
        if isinstance(data, Rollouts):
            data.start(models.states["policy"].model, version=first)
        run.begin(config.steps)
        run.note(_banner(parts, run))
        try:
            train(parts, run, models, counters)
        except BaseException as error:
            run.rescue(error)  # before the servers are stopped, which may take long
            raise
        if saving.keep_best and (best := run.best_step) is not None:
            run.note(f"Step {best} had the best evaluation: {run.path / 'best'}")
        for role, folder in (("policy", run.folder.export), ("critic", run.folder.critic)):
            if (state := models.states.get(role)) and state.model.source:
                export(state.model, state.model.source.tokenizer, folder, dtype=config.export.dtype)
        run.note(f"Exported step {config.steps} to {run.folder.export}")
        return Result(run.path, run.folder.export, config.steps - first, run.metrics())


def _banner(parts: Parts, run: Run) -> str:
    config, checkpoint = parts.config, run.start.checkpoint
    mesh = " x ".join(f"{axis} {size}" for axis, size in parts.mesh.shape.items())
    where = f" on {hosts.count()} hosts" if hosts.count() > 1 else ""
    where += f", and {parts.critic_mesh.size} more for the critic" if parts.critic_mesh else ""
    name = "Your method" if ":" in config.method else config.loss.type
    if config.method == "online" and config.teacher.name:
        name = "On-policy distillation" if config.loss.advantage == "none" else f"{name} with a teacher"
    return (
        f"{name} on {parts.source.name}, {parts.dtype}, {jax.devices()[0].device_kind} ({mesh}){where}, in {run.path}\n"
        + f"Micro-batches of {parts.sizes.micro_tokens:,} tokens, with model.remat={parts.sizes.remat}.\n"
        + (f"Resuming from {checkpoint.path}. " if checkpoint else "")
        + "The first steps compile, and take longer."
    )


def _release_arrays(error: BaseException) -> None:
    """A notebook keeps the last traceback, whose frames hold weights and caches. Clears all but the user's frames."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] in ("jaxrl_llm", "jax"):
            with contextlib.suppress(RuntimeError):  # fit's own, which is still running
                frame.clear()
