"""The flags of `train`, and their help."""

import textwrap
from collections.abc import Sequence

from ml_collections import ConfigDict

from jaxrl_llm.config.loading import bundled_configs, flatten
from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.errors import UserError

USAGE = "usage: jaxrl-llm train --config=NAME_OR_FILE [--config.KEY=VALUE ...]"


def parse_flags(flags: Sequence[str]) -> tuple[str, dict[str, str]]:
    """The config's name and its overrides. Any other flag is refused."""
    name, values, others = split_flags(flags)
    if others:
        flag = others[0].partition("=")[0]
        key = flag.removeprefix("--no").removeprefix("--")
        hint = f" Did you mean --config.{key}?" if key in SCHEMA else ""
        raise UserError(f"Unknown argument {flag!r}.{hint}\n{USAGE}")
    return name, values


def split_flags(flags: Sequence[str]) -> tuple[str, dict[str, str], list[str]]:
    """The config's name, its overrides and all other flags. As in absl, `--key value`, `--key` and `--nokey` work."""
    values, others, remaining = {}, [], list(flags)
    while remaining:
        flag, equals, value = (argument := remaining.pop(0)).partition("=")
        prefix, _, key = flag.partition(".")
        if prefix not in ("--config", "--noconfig"):
            others.append(argument)
            continue
        is_switch = key not in SCHEMA or isinstance(SCHEMA[key].default, bool) or key == "reward.after_think"
        if flag.startswith("--no"):
            if equals or not key or not is_switch:
                raise UserError(f"{flag} is only for a key that is true or false, and takes no value.")
            value = "false"
        elif not equals and remaining and not remaining[0].startswith("--"):
            value = remaining.pop(0)
        elif not equals:
            if not key or not is_switch:
                raise UserError(f"{flag} needs a value: {flag}=VALUE.")
            value = "true"
        values[key] = value
    return values.pop("", ""), values, others


def help_text(config: ConfigDict) -> str:
    lines = [USAGE, "", f"--config takes a .py or .yaml file, or one of: {', '.join(bundled_configs())}.", ""]
    values = flatten(config)
    for name, key in SCHEMA.items():
        text = key.help + (f" [{key.rule.text}]" if key.rule else "")
        lines += [f"--config.{name}={values[name]}", textwrap.indent(textwrap.fill(text, 94), " " * 6)]
    return "\n".join(lines)
