"""Opens what earlier releases wrote. A run goes on with the defaults that it began with."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxrl_llm import storage
from jaxrl_llm.config.defaults import is_set
from jaxrl_llm.config.loading import flatten, parse
from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.config.validation import check_values
from jaxrl_llm.run.checkpoints.names import saved_steps

# The keys whose default, in the schema or in a bundled config, is not what it was in format 1.
_CHANGED_SINCE_FORMAT_1 = (
    "data.max_prompt_tokens",
    "data.max_tokens",
    "loss.kl_estimator",
    "loss.kl_times_ratio",
    "reward.after_think",
    # A built-in task's limits applied to any data.
    "batch.micro_tokens",
    "data.shuffle",
    "env.max_turns",
    "env.observation_tokens",
    "env.turn_tokens",
    "eval.max_rows",
    "rollout.max_new_tokens",
)
SIZE_KEYS = ("model.remat", "batch.micro_tokens")  # which a run chooses unless they are set, and records
_IMPLIED_IN_FORMAT_1 = {"data.max_dropped": 1.0}  # by keys that it didn't have


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's record, in today's format."""
    # A key that is newer than the run was at its default.
    record["identity"]["config"] = {name: key.default for name, key in SCHEMA.items()} | record["identity"]["config"]
    if old := record.pop("position", None):  # formats 1 and 2, which had one kind of loop
        data = {name: old[name] for name in ("cursor", "dropped_rows", "pending")}
        for trajectory in (x for job in data["pending"] for group in job["groups"] for x in group):
            trajectory["transcript"] = trajectory.pop("played", None)
        counters = {name: old.get(name, 0) for name in ("skipped_steps", "nonfinite_steps", "critic_steps")}
        record["progress"] = {name: old[name] for name in ("step", "best_step", "best_reward", "metrics")}
        record["progress"]["states"] = [data, {"total_tokens": old["tokens"]} | counters | old.get("carry", {})]
    return record


def kept_defaults(record: Mapping[str, Any]) -> dict[str, Any]:
    """The older defaults that a run keeps, given its config.json. A resume writes them there as `kept_defaults`."""
    if "kept_defaults" in record or record.get("format_version") != 1:
        return dict(record.get("kept_defaults", {}))
    recorded = flatten(record["config"]).items()
    return {name: value for name, value in recorded if name in _CHANGED_SINCE_FORMAT_1} | _IMPLIED_IN_FORMAT_1


def defaults_to_keep(config: ConfigDict) -> dict[str, Any]:
    """The kept defaults of the run that `config` resumes. Keys that `config` sets are left out, and so compared."""
    kept = _read_resumed(config.workdir, kept_defaults)
    return {name: value for name, value in kept.items() if not is_set(config, name)}


def sizes_to_keep(workdir: str) -> dict[str, Any]:
    """The remat policy and micro-batch that the run last had. Any others would round differently."""

    def sizes(record: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: parse(name, flatten(record["config"])[name]) for name in SIZE_KEYS}
        check_values(values)
        return {name: value for name, value in values.items() if value != SCHEMA[name].default}

    return _read_resumed(workdir, sizes)


def _read_resumed(workdir: str, read: Callable[[Mapping[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    """What `read` finds in the config.json of a run that has a checkpoint."""
    with contextlib.suppress(Exception):  # a new folder has no record, and opening a faulty one names the fault
        folder = storage.locate(workdir)
        found = read(json.loads((folder / "config.json").read_bytes()))
        if found and saved_steps(folder / "checkpoints"):
            return found
    return {}
