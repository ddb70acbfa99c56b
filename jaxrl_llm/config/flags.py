"""The flags of `train`, and their help."""

import textwrap
from collections.abc import Sequence

from ml_collections import ConfigDict

from jaxrl_llm.config.loading import bundled_configs, flatten
from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.errors import UserError

USAGE = "usage: jaxrl-llm train --config=NAME_OR_FILE [--config.KEY=VALUE ...]"


def parse_flags(flags: Sequence[str]) -> tuple[str, dict[str, str]]:
    """The config's name and its overrides. As in absl, `--flag value`, `--flag` and `--noflag` work too."""
    values, remaining = {}, list(flags)
    while remaining:
        flag, equals, value = remaining.pop(0).partition("=")
        name = flag.removeprefix("--no").removeprefix("--")
        if not flag.startswith("--") or name.partition(".")[0] != "config":
            hint = f" Did you mean --config.{name}?" if name in SCHEMA else ""
            raise UserError(f"Unknown argument {flag!r}.{hint}\n{USAGE}")
        key = name.partition(".")[2]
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
    return values.pop("", ""), values


def split_flags(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    """The config's flags, each with any value that follows it, and the rest."""
    long: list[str] = []
    short: list[str] = []
    wants_value = False
    for flag in flags:
        is_long = flag.startswith(("--config", "--noconfig"))
        (long if is_long or (wants_value and not flag.startswith("--")) else short).append(flag)
        wants_value = flag.startswith("--config") and "=" not in flag
    return long, short


def help_text(config: ConfigDict) -> str:
    lines = [USAGE, "", f"--config takes a .py or .yaml file, or one of: {', '.join(bundled_configs())}.", ""]
    values = flatten(config)
    for name, key in SCHEMA.items():
        text = key.help + (f" [{key.rule.text}]" if key.rule else "")
        lines += [f"--config.{name}={values[name]}", textwrap.indent(textwrap.fill(text, 94), " " * 6)]
    return "\n".join(lines)
