"""Computes a run's fingerprint, from the parts that `fit` builds or from the states of a user's loop."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl_llm import storage, user_code
from jaxrl_llm.config.keys import split_list
from jaxrl_llm.config.loading import flatten, get_config
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.hf import fingerprint
from jaxrl_llm.models.hf.pretrained import Pretrained
from jaxrl_llm.models.model import ModelSpec
from jaxrl_llm.run.checkpoints.checkpointer import SavePolicy
from jaxrl_llm.run.checkpoints.fingerprint import (
    CODE_KEYS,
    CRITIC_BASE,
    CRITIC_WEIGHTS,
    GIVEN,
    START_OF,
    START_WEIGHTS,
    RunFingerprint,
)
from jaxrl_llm.run.model_source import SCORERS, settings_of, template_fingerprint
from jaxrl_llm.run.parts.build import Parts
from jaxrl_llm.training.state import TrainState


def of_parts(parts: Parts) -> RunFingerprint:
    config, source = flatten(parts.pinned_config), parts.source
    datasets = zip(("train", "eval"), parts.datasets, strict=True)
    fingerprints = {f"the rows of data.{key}": dataset.fingerprint for key, dataset in datasets if dataset}
    if any(dataset and dataset.is_regrouped for dataset in parts.datasets):  # format 1 split by row
        fingerprints["the split of data.held_out, which now keeps a prompt's rows together,"] = "by prompt"
    settings: dict[str, Any] = {}
    if config["data.chat_template"]:
        fingerprints["data.chat_template"] = template_fingerprint(source)

    for key, other in parts.read_only.items():
        fingerprints[f"the weights of {key}"] = other.fingerprint()
        settings |= settings_of(other.source, key)
        if key not in config:  # a reward model, which is given text and not tokens
            settings[f"the chat template of {key}"] = template_fingerprint(other.source)
    fingerprints |= parts.teachers.fingerprints(source.tokenizer)
    if parts.critic:
        origin = parts.critic.origin
        fingerprints |= {CRITIC_WEIGHTS: origin.fingerprint(), CRITIC_BASE: fingerprint.of_weights(origin.source)}
        settings |= settings_of(origin.source, "critic.name") if config["critic.name"] else {}

    code: dict[str, Any] = {}
    for key in CODE_KEYS:
        code |= _numbered(key, [entry.rpartition("=")[2].strip() for entry in split_list(config[key])])
    for argument in ("rewards", "loss", "advantage", "env", "tools", "logits_processor", "agent"):
        if given := getattr(parts.given, argument):
            name, entries = GIVEN + argument, [given] if callable(given) or isinstance(given, str) else given
            fingerprints[name] = "given"
            settings[name] = [f"{route}{_kind(entry)}" for route, entry in _routed(entries)]
            code |= _numbered(name, [entry for _, entry in _routed(entries)])
    functions = {name: hashed for name, entry in code.items() if (hashed := user_code.source_hash(entry))}
    entries = [*split_list(config["reward.functions"]), *(x for x in code.values() if isinstance(x, str))]
    if queries := [storage.unsigned_query(entry) for entry in entries if "?" in entry]:  # which the record masks
        functions["the reward servers' queries"] = fingerprint.of_data(queries)
    return _with_policy(source, parts.policy.spec, config, fingerprints, settings, functions)


def of_states(states: Mapping[str, TrainState], data: Sequence[Any], policy: SavePolicy) -> RunFingerprint:
    """It records the config keys that would load the model, so that `export` and `eval` can open the checkpoints."""
    spec, source = states["policy"].model.spec, states["policy"].model.source
    if not source:
        raise UserError("A Run needs a model from load_model, which knows where it came from.")
    adapter, pins = source.adapter.name if source.adapter else "", source.pinned_names
    config = flatten(get_config()) | {
        "steps": None,
        "model.name": pins[source.name],
        "model.adapter": pins.get(adapter, ""),
    }
    config |= {f"checkpoint.{key}": value for key, value in policy._asdict().items()} | {"method": GIVEN + "loop:"}
    if lora := spec.lora:
        config |= {"lora.rank": lora.rank, "lora.alpha": float(lora.alpha), "lora.base_bits": lora.base_bits}
        config["lora.targets"] = ",".join(lora.targets)
    if scorer := spec.arch.scorer:
        config |= {"method": "reward_model", "loss.type": SCORERS[scorer.kind]}
    rows = {f"the rows of position {n}": x.fingerprint for n, x in enumerate(data, 1) if hasattr(x, "fingerprint")}
    others = {role: own.model.source for role, own in states.items() if role != "policy"}
    rows |= {START_OF + role: fingerprint.of_weights(x) for role, x in others.items() if x}
    return _with_policy(source, spec, config, rows, {}, {})


def _with_policy(
    source: Pretrained,
    spec: ModelSpec,
    config: dict[str, Any],
    fingerprints: dict[str, str],
    settings: dict[str, Any],
    functions: dict[str, str],
) -> RunFingerprint:
    fingerprints = fingerprints | {START_WEIGHTS: fingerprint.of_weights(source)}
    settings = settings | settings_of(source, "model.name")
    if not config["data.chat_template"]:
        settings["the chat template of model.name"] = template_fingerprint(source)
    template = source.tokenizer.chat_template
    return RunFingerprint(config, fingerprints, os.getcwd(), settings, functions, template, spec.dtype.name)


def _routed(entries: Any) -> list[tuple[str, Any]]:
    return [(f"{k}=", x) for k, x in entries.items()] if isinstance(entries, Mapping) else [("", x) for x in entries]


def _numbered(name: str, entries: list[Any]) -> dict[str, Any]:
    return {f"{name}[{number}]" if len(entries) > 1 else name: entry for number, entry in enumerate(entries)}


def _kind(entry: Any) -> str:
    """What a config key would say of the entry: its name, or a built-in's settings. A URL is left out as secret."""
    text = entry if isinstance(entry, str) else getattr(entry, "fingerprint", None)
    if not isinstance(text, str):
        return "a function"
    text = re.sub(r"\w+://[^\s']+", "URL", text)
    return os.path.basename(text.rstrip("/")) if isinstance(entry, str) else text
