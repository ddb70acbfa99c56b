"""Configs by name, from Python and YAML files, and overridden by text."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from ml_collections import ConfigDict, FrozenConfigDict

from jaxrl_llm import user_code
from jaxrl_llm.config.schema import SCHEMA, default_config
from jaxrl_llm.errors import UserError, did_you_mean

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_TRL_NAMES = {
    "num_generations": "rollout.group_size",
    "max_completion_length": "rollout.max_new_tokens",
    "max_prompt_length": "data.max_prompt_tokens",
    "output_dir": "workdir",
    "max_steps": "steps",
    "max_grad_norm": "optimizer.clip_norm",
}
_KINDS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "a string"}


def get_config(name: str | Path = "") -> ConfigDict:
    """A locked config: a bundled one by name, a Python or YAML file's, or with no name, the defaults."""
    if not name:
        return default_config()
    bundled = bundled_configs()
    path = bundled.get(str(name), Path(name).expanduser())
    if path.suffix.lower() in (".yaml", ".yml"):
        return _from_yaml(path)
    if path.suffix != ".py":
        raise UserError(
            f"--config: {str(name)!r} is not a .py or .yaml file, or a bundled config ({', '.join(bundled)})."
            + did_you_mean(str(name), bundled)
        )
    make = user_code.load_function(f"{path}:get_config", "--config")
    try:
        config = make()
    except Exception as error:
        # ml-collections lists a section's every field before its suggestion.
        message = " ".join(line.partition(" Other fields present")[0] for line in str(error).split("\\n"))
        raise UserError(f"--config: get_config() in {path} failed: {message}") from error
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"--config: get_config() in {path} should return the config, not {config!r}.")
    return complete(config)


def bundled_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel carries the repository's configs/ inside the package.
    folder = package / "bundled_configs" if (package / "bundled_configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        is_section = isinstance(value, ConfigDict | Mapping)
        keys = flatten(value, f"{prefix}{name}.") if is_section else {f"{prefix}{name}": value}
        if twice := flat.keys() & keys.keys():
            raise UserError(f"The config key {twice.pop()!r} is given twice.")
        flat |= keys
    return flat


def complete(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """`config` if it can be changed and has exactly the schema's keys, else the defaults overridden by it."""
    values = flatten(config)
    if isinstance(config, ConfigDict) and not isinstance(config, FrozenConfigDict) and values.keys() == SCHEMA.keys():
        return config.lock()
    return override(default_config(), values)


def override(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Sets dotted keys in place. Text is parsed by the type of the key's default."""
    for name, value in values.items():
        section, _, field = name.rpartition(".")
        parsed = parse(name, value)
        (config[section] if section else config)[field] = parsed
    return config


def parse(name: str, value: Any) -> Any:
    if name not in SCHEMA:
        by_field = {key.rpartition(".")[2]: key for key in reversed(SCHEMA)} | _TRL_NAMES
        hint = did_you_mean(by_field.get(name, name), SCHEMA) or did_you_mean(
            by_field.get(name.rpartition(".")[2], ""), SCHEMA
        )
        raise UserError(f"Unknown config key {name!r}.{hint} --help lists the keys.")
    kind, parsed = type(SCHEMA[name].default), value
    if name == "reward.after_think" and str(value).lower() in _BOOLEANS:  # else it is auto
        return _BOOLEANS[str(value).lower()]
    if isinstance(value, str) or (kind is float and isinstance(value, int | float) and type(value) is not bool):
        with contextlib.suppress(KeyError, ValueError):
            parsed = _BOOLEANS[str(value).lower()] if kind is bool else kind(value)
    if type(parsed) is not kind or (isinstance(parsed, float) and not math.isfinite(parsed)):
        raise UserError(f"{name} should be {_KINDS[kind]}, not {value!r}.")
    return parsed


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text, for the key's own type to parse: YAML's guesses make `1e-5` a string, `no` false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            names = [key.value for key, _ in node.value]
            raise yaml.YAMLError(f"{max(names, key=names.count)!r} is given twice")
        return mapping


def _from_yaml(path: Path) -> ConfigDict:
    try:
        content = yaml.load(path.read_bytes(), _TextLoader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"--config: can't read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"--config: {path} should hold keys and values, such as `steps: 50`.")
    base, bundled = content.pop("base", ""), bundled_configs()
    if base and str(base) not in bundled:
        raise UserError(f"{path}: base should be a bundled config ({', '.join(bundled)}), not {base!r}.")
    values = flatten(content)
    for name, value in values.items():
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            values[name] = ",".join(value)
        elif value in ("null", "~"):
            values[name] = ""
    try:
        return override(get_config(base), values)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
