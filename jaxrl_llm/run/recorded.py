"""The config that a checkpoint or an export was trained with, for `eval` and `replay`."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxrl_llm import storage
from jaxrl_llm.config.loading import flatten, get_config, override, parse
from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.data.sources.locations import split_sources
from jaxrl_llm.errors import UserError
from jaxrl_llm.parallel import hosts
from jaxrl_llm.run.checkpoints.checkpointer import find_checkpoint
from jaxrl_llm.run.checkpoints.fingerprint import CODE_KEYS, GIVEN, MODEL_KEYS, RunFingerprint
from jaxrl_llm.run.checkpoints.names import names_a_checkpoint, saved_steps
from jaxrl_llm.run.model_source import located

EVAL_ROWS = "the rows of data.eval"  # in a run's fingerprints
_KEYS = ("method", "seed", "model.dtype", "env.parser", "batch.micro_tokens", "batch.grow", "eval.max_rows")
_SECTIONS = ("data.", "loss.", "lora.")
# The code that a step may run once it has its batch, and fit's argument for each.
_OF_A_STEP = {"method": "method", "loss.type": "loss", "loss.advantage": "advantage", "optimizer.name": "optimizer"}
_OF_A_STEP["rollout.logits_processor"] = "logits_processor"
_LOSS = ("loss.", "teacher.loss", "teacher.weight", "teacher.hint")
Values = dict[str, Any]


def find_run(model: str) -> RunFingerprint | None:
    """The fingerprint of the run that made `model`, if that is RUN/STEP, RUN/export or RUN/export/adapter."""
    if names_a_checkpoint(model):
        return find_checkpoint(model, "eval").fingerprint
    export = re.fullmatch(r"(.*)/export(/adapter)?/*", model if storage.is_url(model) else os.path.abspath(model))
    if export and hosts.on_leader(lambda: saved_steps(storage.locate(export[1]) / "checkpoints")):
        return find_checkpoint(export[1], "eval").fingerprint
    return None


def loss_keys(run: RunFingerprint, model: str) -> dict[str, Any]:
    """The keys that reproduce the run's loss. A checkpoint may be untrusted, so code that it names is never run."""
    values = {key: run.config[key] for key in SCHEMA if key in _KEYS + MODEL_KEYS or key.startswith(_SECTIONS)}
    if f"{GIVEN}loss" in run.fingerprints or any(":" in values.get(key, "") for key in CODE_KEYS):
        raise UserError(f"{model} was trained with code of your own. Give its --config, or sample with --reward.")
    del values["data.chat_template"]  # the model has it
    return _located(run, values)


def replayed_keys(run: RunFingerprint, given: Mapping[str, Any], runs_code: bool) -> tuple[Values, Values]:
    """Returns the run's keys with those `given` for both sides of a replay, and the changes to its loss."""
    if run.config["method"].startswith(GIVEN):
        raise UserError("This run was made by a loop of your own, and replay repeats only the steps of fit.")
    values = _located(run, {key: parse(key, run.config[key]) for key in SCHEMA})
    values["data.chat_template"] = located(run.directory, values["data.chat_template"])
    values["reference.cache"] = ""  # which would be written to
    lost = {
        key for key, name in _OF_A_STEP.items() if values[key] == "fit:argument" or GIVEN + name in run.fingerprints
    }
    if unnamed := lost - given.keys():
        key = min(unnamed)
        raise UserError(f"The run's {_OF_A_STEP[key]} was given to fit. Name it with --config.{key}=file.py:function.")
    named = [*(key for key in _OF_A_STEP if key not in lost), *["env.parser"] * (values["method"] != "online")]
    for key in (key for key in named if ":" in values[key]):
        if not runs_code:
            raise UserError(f"The run's {key} is {values[key]}. If you trust that code, pass --run-code.")
        file, _, function = values[key].rpartition(":")
        values[key] = f"{located(run.directory, file)}:{function}"
    if re.search("https?://", values["teacher.name"]) and not (runs_code or "teacher.name" in given):
        raise UserError(
            f"The run's teacher.name is {values['teacher.name']}, which would be sent TEACHER_API_KEY. "
            "If you trust that server, name it with --config.teacher.name."
        )
    values["env.parser"] = values["env.parser"] if "env.parser" in named else SCHEMA["env.parser"].default
    changes = {key: parse(key, value) for key, value in given.items() if key.startswith(_LOSS) and key not in lost}
    for key in given.keys() - changes.keys() - lost - {*MODEL_KEYS, "data.train", "data.eval", "data.chat_template"}:
        if not SCHEMA[key].may_change and parse(key, given[key]) != values[key]:
            raise UserError(f"A replay can change the loss keys, and not {key}. For that, fork the run.")
    values |= {key: parse(key, value) for key, value in given.items() if key not in changes}
    if changes.get("loss.score_centering", 0) not in (0, values["loss.score_centering"]):
        raise UserError("loss.score_centering needs the sampler's likeliest tokens, so a replay can only turn it off.")
    return values, changes and _with_followers(values, changes) | changes


def _with_followers(values: Values, changes: Values) -> Values:
    """Adds the keys that the run left at their defaults, and whose defaults follow `changes`, as a preset's do."""
    config = override(get_config(), {k: x for k, x in values.items() if k == "loss.type" or not k.startswith(_LOSS)})
    while was_set := next((key for key in values if key.startswith(_LOSS) and config[key] != values[key]), None):
        override(config, {was_set: values[was_set]})
    return {key: x for key, x in flatten(override(config, changes)).items() if x != values[key]}


def _located(run: RunFingerprint, values: Values) -> Values:
    values |= {key: located(run.directory, values[key]) for key in MODEL_KEYS}
    for key in ("data.train", "data.eval", "teacher.name"):
        named = (re.fullmatch(r"([\w.|-]+=)?(.*)", source, re.DOTALL) for source in split_sources(values[key]))
        values[key] = ",".join((x[1] or "") + located(run.directory, x[2]) for x in named if x)
    return values


def still_expected(run: RunFingerprint, overridden: Collection[str]) -> dict[str, str]:
    """The run's fingerprints, without those of the rows or models that the `overridden` keys replace."""
    rows = {EVAL_ROWS: run.fingerprints.get(EVAL_ROWS, "")}
    weights = {name: value for name, value in run.fingerprints.items() if name != EVAL_ROWS}
    has_new_rows, has_new_models = (any(x.startswith(keys) for x in overridden) for keys in ("data.", MODEL_KEYS))
    return ({} if has_new_rows else rows) | ({} if has_new_models else weights)
