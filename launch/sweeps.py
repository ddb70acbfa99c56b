"""The runs that a command line asks for: one, or a sweep's points, each checked and with a folder of its own."""

import argparse
import dataclasses
import glob
import hashlib
import itertools
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ml_collections import ConfigDict, FrozenConfigDict

from jaxrl_llm import storage
from jaxrl_llm.config.flags import parse_flags
from jaxrl_llm.config.loading import bundled_configs, flatten, get_config, override, parse
from jaxrl_llm.config.servers import needs_servers
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.errors import UserError, exit_status
from jaxrl_llm.safe_text import for_terminal

CLONE = Path(__file__).resolve().parents[1]
_KEYS_OF_FILES = (
    *("model.name", "model.adapter", "reference.name", "teacher.name", "critic.name", "checkpoint.fork"),
    *("data.train", "data.eval", "data.chat_template", "rollout.urls_file", "env.name", "env.tools", "env.parser"),
    *("reward.functions", "loss.type", "loss.advantage", "log.loggers", "method", "optimizer.name"),
    *("agent.function", "rollout.logits_processor"),
)


@dataclasses.dataclass(frozen=True)
class Run:
    flags: Sequence[str]
    config: FrozenConfigDict

    @property
    def needs_servers(self) -> bool:
        return needs_servers(self.config)

    def require_bucket(self) -> None:
        if not storage.is_url(self.config.workdir) or self.config.workdir.startswith("file:"):
            raise UserError(
                f"workdir={self.config.workdir} would be lost with the machine. Set --config.workdir=gs://BUCKET/FOLDER."
            )

    def require_config_in_clone(self) -> None:
        name = parse_flags(self.flags)[0]
        is_sent = not Path(name).is_absolute() and ".." not in Path(name).parts and Path.cwd() == CLONE
        if name not in bundled_configs() and not is_sent:
            raise UserError(f"--config={name}: only {CLONE} is sent. Launch from there, with a relative path in it.")

    def named_files(self) -> set[Path]:
        """Those of the clone that the config names: as a path, a pattern, NAME=PATH, PATH:NAME or MODULE:NAME."""
        values, patterns = flatten(self.config), [parse_flags(self.flags)[0]]
        entries = [entry.strip() for key in _KEYS_OF_FILES for entry in values[key].split(",")]
        # Not a command's folders, or `--root .` would send every untracked file.
        patterns += [glob.escape(word) for word in shlex.split(values["agent.command"]) if os.path.isfile(CLONE / word)]
        for entry in entries:
            for name in (entry, entry.partition("=")[2]):
                path, colon, _ = name.partition(":")
                patterns += [path, path.replace(".", "/") + ".py"] if colon else [path]
        return {file for pattern in patterns for file in files_matching(pattern)}


def files_matching(pattern: str) -> set[Path]:
    """Within the clone, and relative to it. A folder or a wildcard takes in no hidden file."""
    if not pattern or Path(pattern).is_absolute() or ".." in Path(pattern).parts:
        return set()
    patterns = (each + ending for each in (pattern, glob.escape(pattern)) for ending in ("", "/**"))
    found = (name for each in patterns for name in glob.glob(each, root_dir=CLONE, recursive=True))
    return {Path(name) for name in found if (CLONE / name).is_file()}


def new_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        name, description=description, epilog="The --config flags go to the trainer.", allow_abbrev=False
    )
    parser.add_argument("--dry-run", action="store_true", help="print what would run, and run nothing")
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="once for each value, as the shell expands --sweep=seed={0,1,2}; several keys make a grid",
    )
    return parser


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 0")
    return int(text)


def run_launcher(parser: argparse.ArgumentParser, launch: Callable[[argparse.Namespace, list[Run]], int]) -> NoReturn:
    """Checks every run's config before anything is started or paid for."""

    def command(arguments: Sequence[str]) -> None:
        options, flags = parser.parse_known_args(arguments)
        try:
            sys.exit(launch(options, expand(flags, options.sweep)))
        except subprocess.SubprocessError as error:
            sys.exit(for_terminal(f"error: {error}"))

    sys.exit(exit_status(command, sys.argv[1:]))


def expand(flags: Sequence[str], sweep: Sequence[str]) -> list[Run]:
    """In the order of nested loops, with the last key innermost."""
    if not sweep:
        return [Run(flags, resolve(_config(flags)))]
    parent = _config(flags).workdir.rstrip("/")
    axes, runs = _axes(sweep, fixed={"workdir", *parse_flags(flags)[1]}), []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        point["workdir"] = f"{parent}/{folder_name(point)}"
        runs += expand([*flags, *(f"--config.{key}={value}" for key, value in point.items())], sweep=())
    return runs


def folder_name(point: Mapping[str, Any]) -> str:
    """Depends only on the point, so a sweep that grows or is reordered resumes the runs that it had."""
    return "__".join(f"{key}={_slug(str(point[key]))}" for key in sorted(point))


def _slug(text: str) -> str:
    if re.fullmatch(r"[\w.+-]{0,32}", text, re.ASCII) and "__" not in text:
        return text
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", text)[-24:].strip("-")
    return f"{readable}-{hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()[:8]}"


def _axes(sweep: Sequence[str], fixed: set[str]) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for entry in sweep:
        key, equals, text = entry.partition("=")
        if not equals:
            raise UserError(f"--sweep takes KEY=VALUE, not {entry!r}.")
        if key in fixed:
            reason = "holds the sweep's folders" if key == "workdir" else f"is fixed by --config.{key}"
            raise UserError(f"--sweep: {key} {reason}, so it can't be swept.")
        axes.setdefault(key, []).append(text)
    for key, texts in axes.items():
        if len(texts) == 1:
            raise UserError(f"--sweep has one value of {key}. Give the flag once for each: --sweep={key}={{A,B}}.")
        axes[key] = [parse(key, text) for text in texts]
        if len(set(axes[key])) < len(texts):
            raise UserError(f"--sweep has a value of {key} twice, and two runs can't share a folder.")
    return axes


def _config(flags: Sequence[str]) -> ConfigDict:
    name, overrides = parse_flags(flags)
    if not name:
        raise UserError("--config is required.")
    return override(get_config(name), overrides)
