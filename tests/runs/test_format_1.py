"""Run folders that the release of format 1 wrote go on as that release went on with them. See format_1/make.py."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest

from jaxrl_llm import cli
from jaxrl_llm.data.sources import dataset
from tests import tiny
from tests.report.runs import embedded

ARCHIVE = Path(__file__).with_name("format_1") / "runs.zip"
CASES = json.loads(zipfile.Path(ARCHIVE, "expected.json").read_text())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    monkeypatch.chdir(tmp_path)


def train(name, steps, *more):
    return cli.main(["train", *CASES[name]["flags"], f"--config.workdir={name}", f"--config.steps={steps}", *more])


def record(name):
    return json.loads(Path(name, "config.json").read_text())


@pytest.mark.parametrize(("name", "stops"), [("plain", [3, 4]), ("lora", [4]), ("episodes", [4]), ("ppo", [4])])
def test_a_run_resumes_and_exports_with_the_objective_that_it_began_with(name, stops, caplog):
    before = tiny.read_lines(f"{name}/metrics.jsonl")
    assert cli.main(["export", f"{name}/2", "exported"]) == 0
    assert tiny.relative_error(tiny.tensors("exported"), tiny.tensors(f"{name}/export")) < 1e-6

    for steps in stops:
        assert train(name, steps) == 0
    lines = tiny.read_lines(f"{name}/metrics.jsonl")
    assert lines[:2] == before and len(lines) == 4
    for line, expected in zip(lines[2:], CASES[name]["metrics"], strict=True):
        for key in expected.keys() & {"loss", "grad_norm", "kl", "reward/mean", "critic/loss", "kl/beta"}:
            assert line[key] == pytest.approx(expected[key], rel=1e-4, abs=1e-5), key
    assert tiny.relative_error(tiny.tensors(f"{name}/export"), tiny.tensors(f"expected/{name}")) < 1e-3

    kept = record(name)["kept_defaults"]
    assert (kept["loss.kl_times_ratio"], kept["rollout.max_new_tokens"]) == (False, 12)
    assert (kept["data.max_prompt_tokens"], kept["data.max_tokens"], kept["data.max_dropped"]) == (512, 0, 1)
    assert "keeps the defaults that it began with" in caplog.text


@pytest.mark.parametrize("name", CASES)
def test_the_report_reads_its_rollouts(name):
    assert cli.main(["report", name]) == 0
    (run,) = embedded(Path(name, "report.html"))
    assert run["sets"]["training"]["read"]["steps"] == 2 and run["sets"]["training"]["prompts"]["lists"]


@pytest.mark.wide
@pytest.mark.parametrize("name", CASES)
def test_a_step_is_replayed(name, capsys):
    assert cli.main(["replay", f"{name}/2", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    for key in ("loss", "grad_norm"):
        assert found["replayed"][key] == pytest.approx(found["logged"][key], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("change", ["loss.kl_times_ratio=true", "rollout.max_new_tokens=256"])
def test_asking_for_a_new_default_is_a_change_like_any_other(change, capsys):
    assert train("plain", 3, f"--config.{change}") == 2
    assert change.partition("=")[0] in capsys.readouterr().err


def test_a_run_that_named_cudnn_exports_and_resumes_once_the_key_is_dropped(capsys):
    written = record("plain")
    written["config"]["model"]["attention"] = "cudnn"
    Path("plain/config.json").write_text(json.dumps(written))
    assert cli.main(["export", "plain/2", "exported"]) == cli.main(["report", "plain"]) == 0
    assert train("plain", 3, "--config.model.attention=cudnn") == 2
    assert "model.attention should be one of auto, xla, splash, triton, mosaic, not 'cudnn'" in capsys.readouterr().err
    assert train("plain", 3) == 0
    expected = CASES["plain"]["metrics"][0]["grad_norm"]
    assert tiny.read_lines("plain/metrics.jsonl")[2]["grad_norm"] == pytest.approx(expected, rel=1e-4)


def test_without_its_config_file_a_run_names_the_keys_that_resume_it(capsys):
    Path("plain/config.json").unlink()
    assert train("plain", 2) == 2
    before = re.findall(r"^  ([\w.]+): (\w+) ->", capsys.readouterr().err, re.MULTILINE)
    assert before and train("plain", 2, *(f"--config.{key}={value}" for key, value in before)) == 0


def test_a_run_whose_held_out_rows_were_split_by_row_is_not_resumed_on_another_split(monkeypatch, capsys):
    """It would be evaluated on rows that it has trained on."""
    Path("repeated.jsonl").write_text("".join(f'{{"prompt": "sun {n % 8}", "id": {n}}}\n' for n in range(32)))
    flags = "--config.data.train=repeated.jsonl", "--config.data.held_out=8", "--config.workdir=split"
    with monkeypatch.context() as patch:  # as that release chose them
        patch.setattr(dataset, "choose_held_out", lambda order, count, *_: (set(order[:count].tolist()), ()))
        assert train("plain", 1, *flags) == 0
    assert train("plain", 2, *flags) == 2
    assert "the split of data.held_out" in capsys.readouterr().err


def test_a_run_that_never_saved_starts_anew_with_todays_defaults():
    for folder in ("checkpoints", "export"):
        shutil.rmtree(f"plain/{folder}")
    assert train("plain", 0) == 0
    assert record("plain")["config"]["loss"]["kl_times_ratio"] and not record("plain")["kept_defaults"]
