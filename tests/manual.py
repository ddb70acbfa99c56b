"""The code blocks of the README and docs/, for the tiers that run them."""

import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from tests import tiny

PAGES = [tiny.ROOT / "README.md", *sorted((tiny.ROOT / "docs").glob("*.md"))]
# What runs a command, by the first of these patterns that is found in it.
RUNNERS = {
    r"^JAX_COORDINATOR_ADDRESS=": "hosts",
    r"^python examples/.* --urls": "vllm",
    r"^python examples/": "examples",
    r"^(python -m jaxrl_llm\.train|jaxrl-llm (?!serve))": "runs",
    r"^(python \w+\.py|jaxrl-llm serve .*--backend jax)": "runs",
    r"^(\w+=\w+ |python )?launch/": "clusters",
    r"^(python )?benchmarks/": "benchmarks",
    r"^(pip install|pytest|mkdocs) ": ".ci/run",
}
SMALL = {key: value for key, value in tiny.SETTINGS.items() if key.startswith(("batch", "rollout", "data.max"))}
SMALL |= {"eval.max_rows": 4}


class Block(NamedTuple):
    language: str
    code: str

    @property
    def needs_hardware(self):
        return self.code.startswith("# Needs ")

    @property
    def commands(self):
        lines = re.split(r"\n| && ", self.code.replace("\\\n", "")) if self.language == "sh" else []
        return [line for line in lines if shlex.split(line, comments=True)]


def blocks(page):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", text := page.read_text(), re.MULTILINE | re.DOTALL)
    assert 2 * len(found) == text.count("```")
    return list(map(Block._make, found))


def edits(page):
    """Each `diff` block, by the heading above it."""
    sections = re.split(r"^#+ (?=.*\n\n)", page.read_text(), flags=re.MULTILINE)
    found = [(text.partition("\n")[0], re.findall(r"```diff\n(.*?)```", text, re.DOTALL)) for text in sections]
    return {heading: "\n".join(diffs) for heading, diffs in found if diffs}


def edited(code, diff):
    """An empty line separates the places that `diff` changes."""
    for hunk in diff.split("\n\n"):
        old, new = ("".join(f"{x[1:]}\n" for x in hunk.splitlines() if x[0] != other) for other in "+-")
        assert code.count(f"\n{old}") == 1, old
        code = code.replace(f"\n{old}", f"\n{new}")
    return code


def runner(command):
    return next((name for pattern, name in RUNNERS.items() if re.search(pattern, command)), None)


def commands(name, needs_hardware=False):
    chosen = (block for page in PAGES for block in blocks(page) if block.needs_hardware == needs_hardware)
    return [command for block in chosen for command in block.commands if runner(command) == name]


def as_typed(command, flags, folder):
    """For `subprocess`: a shell in which `python` is this one, in a folder that looks like a clone."""
    for name in ("benchmarks", "configs", "examples", "launch"):
        if not (folder / name).exists():
            (folder / name).symlink_to(tiny.ROOT / name)
    path = f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH"
    return ["bash", "-c", f"{path}; {command.partition('  #')[0]} {shlex.join(map(str, flags))}"]
