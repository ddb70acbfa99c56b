"""The benchmarks' commands in the docs run, at a tiny size. No timing is asserted."""

import json
import re
import shutil
import subprocess

import pytest

from tests import manual, tiny

pytestmark = pytest.mark.wide
WORKLOADS = "step", "long", "learn", "dpo", "turns"


@pytest.fixture
def table(tmp_path):
    """Runs the docs' command that names `script`. Gives each printed row's words, and how many figures it has."""
    (data := tmp_path / "data").mkdir()
    questions = [{"question": f"say {n}", "answer": str(n)} for n in range(16)]
    graded = {name: {"is_correct": name == "b", "solution": name} for name in "abc"}
    for name in ("gsm8k_train", "largest_train", "largest_eval", "gsm8k_graded_solutions"):
        rows = [row | graded for row in questions] if "graded" in name else questions
        (data / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(script, *flags):
        [command] = [command for command in manual.commands("benchmarks", needs_hardware=True) if script in command]
        words = manual.as_typed(command, flags, tmp_path)
        finished = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, env=tiny.environment())
        assert finished.returncode == 0, finished.stderr
        run.printed, rows = finished.stdout, [line.split("|")[1:-1] for line in finished.stdout.splitlines()[2:]]
        return [(row[0].strip(), re.findall(r"(?<![\w.])\d+\.?\d*", " ".join(row[1:]))) for row in rows]

    return run


def counts(rows):
    return [len(figures) for _, figures in rows]


@pytest.mark.timeout(1800)
def test_every_workload_beside_its_peers(table, model_folder, tmp_path):
    (tmp_path / "docs").mkdir()
    page = shutil.copy(tiny.ROOT / "docs" / "benchmarks.md", tmp_path / "docs")
    rows = table("benchmarks/run ", f"--model={model_folder}", "--steps=2")
    assert [name for name, _ in rows] == ["`step`"] + [f"`{x}`" for x in WORKLOADS for _ in range(2)]
    assert counts(rows) == [3, 5, 5, 3, 5, 5, 7, 3, 5, 3, 5]
    before, after = (tiny.ROOT / "docs" / "benchmarks.md").read_text(), (tmp_path / page).read_text()
    assert table.printed in after and after.count("\n") == before.count("\n")


def test_curves(table, model_folder, tmp_path):
    rows = table("curves.py", f"--model={model_folder}", "--steps=2", "--seeds", 0)
    assert [name for name, _ in rows] == ["jaxrl_llm", "TRL"] and counts(rows) == [7, 7]
    train, held_out = (
        {x["question"] for x in tiny.read_lines(tmp_path / f"results/curves/{name}.jsonl")}
        for name in ("train", "eval")
    )
    assert len(held_out) == 200 and len(train) > 500 and not train & held_out
    assert (tmp_path / "results/curves/curves.png").read_bytes().startswith(b"\x89PNG")


def test_start(table, model_folder):
    small = manual.SMALL | {"model.name": model_folder, "steps": 10_000}
    assert counts(table("start.py", *(f"--config.{key}={value}" for key, value in small.items()))) == [1, 1, 2, 2, 2]


def test_scale(table, model_folder):
    assert counts(table("scale.py", f"--model={model_folder}", "--prompts", 1, 10)) == [2, 2]


def test_accelerator(table):
    flags = "--size=tiny --prompts=2 --prompt-tokens=32 --new-tokens=32 --micro-tokens=256 --repeats=1"
    rows = dict(table("accelerator.py", *flags.split()))
    assert list(rows) == ["jaxrl_llm", "transformers + torch"]
    assert all(len(figures) == 4 and min(map(float, figures)) > 0 for figures in rows.values())


def test_rows(table, model_folder):
    assert counts(table("rows.py", "--rows", 8, 80, f"--model={model_folder}")) == [4, 4]


def test_episodes(table, model_folder):
    rows = table("episodes.py", f"--config.model.name={model_folder}")
    assert {name: figures[0] for name, figures in rows} == {"function": "256", "coroutine": "256", "sandbox": "256"}


def test_endpoint(table, model_folder):
    [(requests, figures)] = table("endpoint.py", f"--model={model_folder}", "--episodes=8", "--seconds=0.01")
    assert requests == figures[0] == figures[1] == "64"


def test_sampler(table):
    flags = "--sequences=16 --longest=100 --tool-seconds=1 --only lengths turns tools"
    rows = dict(table("sampler.py --size tiny", *flags.split()))
    assert list(rows) == ["`lengths`", "`turns`", "`tools`"]
    assert float(rows["`tools`"][0]) > float(rows["`tools`"][-1]) >= 1


def test_delta_net(table, model_folder):
    flags = f"--model={model_folder}", "--tokens=128", "--sequences=8", "--repeats=1"
    assert counts(table("delta_net.py", *flags)) == [2, 3, 3]


def test_memory(table, model_folder):
    assert counts(table("memory.py", f"--model={model_folder}")) == [3] * 4
