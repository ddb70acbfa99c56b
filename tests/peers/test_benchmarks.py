"""The benchmarks run, at a tiny size. No timing is asserted."""

import json
import re
import sys

import pytest

from tests import tiny

pytestmark = pytest.mark.wide


def table(*arguments):
    finished = tiny.run([sys.executable, *map(str, arguments)])
    assert finished.returncode == 0, finished.stderr
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in finished.stdout.splitlines()[2:]]
    return {row[0]: [float(x) for x in re.findall(r"(?<![\w.])\d+\.?\d*", " ".join(row[1:]))] for row in rows}


def test_accelerator():
    flags = "--size=tiny --prompts=2 --prompt-tokens=32 --new-tokens=32 --micro-tokens=256 --repeats=1"
    rows = table("benchmarks/accelerator.py", *flags.split())
    assert list(rows) == ["jaxrl_llm", "transformers + torch"]
    assert all(len(figures) == 4 and min(figures) > 0 for figures in rows.values())


def test_compare(model_folder, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"question": f"say {n}", "answer": str(n)}) + "\n" for n in range(8)))
    got = table("benchmarks/compare.py", "learn", "--train", rows, "--eval", rows, "--model", model_folder, "--steps=2")
    assert {name: len(figures) for name, figures in got.items()} == {"jaxrl_llm": 5, "TRL": 5, "Speed-up": 2}


def test_rows(model_folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "say 1", "answer": "1"}))
    got = table("benchmarks/rows.py", tmp_path / "rows.jsonl", "--rows", 8, 80, "--model", model_folder)
    assert {name: len(figures) for name, figures in got.items()} == {"8": 4, "80": 4}


def test_episodes(model_folder):
    got = table("benchmarks/episodes.py", f"--config.model.name={model_folder}")
    assert {name: figures[0] for name, figures in got.items()} == {"function": 256, "coroutine": 256, "sandbox": 256}


@pytest.fixture
def solutions(model_folder, tmp_path):
    graded = {name: {"is_correct": name == "b", "solution": name} for name in "abc"}
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"question": f"say {n}"} | graded) + "\n" for n in range(16))
    )
    return "--train", tmp_path / "rows.jsonl", "--model", model_folder, "--steps=2"


def test_compare_dpo(solutions):
    got = table("benchmarks/compare.py", "dpo", *solutions)
    assert {name: len(figures) for name, figures in got.items()} == {"jaxrl_llm": 3, "TRL": 3, "Speed-up": 2}


def test_memory(solutions):
    assert [len(figures) for figures in table("benchmarks/memory.py", *solutions).values()] == [3] * 4
