"""Configs by name, from Python and YAML files, and overridden by text."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from jaxrl_llm import user_code
from jaxrl_llm.config.keys import as_text
from jaxrl_llm.config.schema import SCHEMA, default_config
from jaxrl_llm.config.yaml_file import read_yaml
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
    """A locked config. `name` is a bundled one's, or a Python or YAML file; without it, the defaults."""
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
        is_section = isinstance(value, ConfigDict | Mapping) and f"{prefix}{name}" not in SCHEMA
        keys = flatten(value, f"{prefix}{name}.") if is_section else {f"{prefix}{name}": value}
        if twice := flat.keys() & keys.keys():
            raise UserError(f"The config key {twice.pop()!r} is given twice.")
        flat |= keys
    return flat


def complete(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """Returns `config` itself if it is mutable and has every key, and otherwise the defaults overridden by it."""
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
    kind, parsed = type(SCHEMA[name].default), as_text(name, value)
    if name == "reward.after_think" and str(value).lower() in _BOOLEANS:  # else it is auto
        return _BOOLEANS[str(value).lower()]
    if isinstance(value, str) or (kind is float and isinstance(value, int | float) and type(value) is not bool):
        with contextlib.suppress(KeyError, ValueError):
            parsed = _BOOLEANS[str(value).lower()] if kind is bool else kind(value)
    if type(parsed) is not kind or (isinstance(parsed, float) and not math.isfinite(parsed)):
        fix = " In YAML, quote text that begins with a bracket." * (kind is str and isinstance(value, list | dict))
        raise UserError(f"{name} should be {_KINDS[kind]}, not {value!r}.{fix}")
    return parsed


def _from_yaml(path: Path) -> ConfigDict:
    content = read_yaml(path)
    base, bundled = content.pop("base", ""), bundled_configs()
    if base and str(base) not in bundled:
        raise UserError(f"{path}: base should be a bundled config ({', '.join(bundled)}), not {base!r}.")
    try:
        return override(get_config(base), flatten(content))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
