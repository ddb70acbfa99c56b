"""Runs what the README and docs/ show, on a tiny model."""

import contextlib
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import jaxrl_llm
from jaxrl_llm import cli
from jaxrl_llm.data.sources.dataset import load_dataset
from jaxrl_llm.models.hf import families
from jaxrl_llm.models.hf.config import read_architecture
from jaxrl_llm.sampling.vllm.addresses import Addresses
from tests import manual, matrix, tiny
from tests.examples import scripts

TAKE_KEYS = ("train", "check", "eval", "generate")
SLOW_PAGES = "agents", "algorithms", "environments", "extending", "lora", "offline", "runs", "sampling"
DEFAULT_URL = r"http://127\.0\.0\.1:8000/v1"
PLANNED = {"--config.model.name": tiny.ROOT / "tests" / "sizing" / "models" / "8b", "--compile-seconds": 0}


@pytest.fixture(scope="module")
def workdirs():
    """Of the pages so far. A reader follows them all in one folder."""
    return set()


@pytest.fixture
def serve():
    """Starts a `jaxrl-llm serve` command on a free port, until the test ends, and returns its URL."""

    def serve(command):
        words = [sys.executable, "-m", "jaxrl_llm.cli", *shlex.split(command)[1:], "--port=0", "--max-new-tokens=8"]
        server = stack.enter_context(subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=tiny.environment()))
        stack.callback(server.kill)
        return next(line for line in server.stderr if line.startswith("Serving at")).split()[2].rstrip(".")

    with contextlib.ExitStack() as stack:
        yield serve


@pytest.mark.parametrize(
    "page",
    matrix.cases(manual.PAGES, narrow=[x for x in manual.PAGES if x.stem not in SLOW_PAGES]),
    ids=lambda page: page.name,
)
def test_a_pages_commands_and_code(page, workdirs, serve, model_folder, tmp_path, monkeypatch):
    small, get_config = manual.SMALL | {"model.name": str(model_folder), "steps": 3}, jaxrl_llm.get_config
    if page.name == "tutorial.md":  # its prompts are long for a tokenizer of characters
        small |= {"data.max_prompt_tokens": 256, "batch.micro_tokens": 512}
    url = None
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "examples"):
        Path(folder).symlink_to(tiny.ROOT / folder)

    for block in manual.blocks(page):
        if block.code.startswith("# examples/"):
            continue  # tests/test_docs.py compares it with that file
        if named := re.match(r"# (\S+\.\w+)\b", block.code):
            Path(named[1]).write_text(block.code)
            assert named[1] != "servers.txt" or len(Addresses([], named[1]).current()) == 2
        elif block.code.startswith("# In olmo.py"):
            run_as_olmo3(block.code, monkeypatch)
        elif block.language == "python":
            with monkeypatch.context() as patch:
                patch.setattr(jaxrl_llm, "get_config", lambda *name: tiny.change(get_config(*name), **small))
                exec(re.sub(DEFAULT_URL, str(url), block.code), {})
        elif block.language == "json":
            Path("rows.jsonl").write_text(block.code)
            assert len(load_dataset("rows.jsonl", "data.train").rows) == f"\n{block.code}".count("\n{")
        for command in block.commands:
            if manual.runner(command) == "runs" and not block.needs_hardware:
                if command.startswith("jaxrl-llm serve"):
                    url = serve(command)
                elif script := re.fullmatch(r"python (\w+\.py)", command):
                    runpy.run_path(script[1], run_name="__main__")
                else:
                    run_small(command.replace("python -m jaxrl_llm.train", "jaxrl-llm train"), small)
            elif manual.runner(command) == "examples":
                _, script = shlex.split(command, comments=True)
                name = Path(script).stem
                assert int(scripts.run(name, model_folder, f"runs/{page.stem}-{name}", 1)["state"].step) == 1
    own = set(Path().glob("runs/*"))
    assert not workdirs & own
    workdirs |= own


def run_small(command, small):
    _, name, *flags = shlex.split(command, comments=True)
    added = {f"--config.{key}": value for key, value in small.items() if name in TAKE_KEYS}
    if re.search(r"--config=sft\b|checkpoint\.fork", command):  # the pages name late checkpoints
        del added["--config.steps"]
    added, given = PLANNED if name == "plan" else added, {flag.partition("=")[0] for flag in flags}
    assert cli.main([name, *flags, *(f"{flag}={value}" for flag, value in added.items() if flag not in given)]) == 0


def run_as_olmo3(code, monkeypatch):
    config = tiny.CONFIG | {"model_type": "olmo3", "architectures": ["Olmo3ForCausalLM"], "num_hidden_layers": 8}
    expected = read_architecture(config)
    monkeypatch.setitem(families.FAMILIES, "olmo3", None)
    exec(code, vars(families.olmo) | {"FAMILIES": families.FAMILIES})
    assert read_architecture(config) == expected
