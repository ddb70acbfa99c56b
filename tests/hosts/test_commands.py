"""check, plan, eval and generate as two processes, against one process."""

import json
import sys

import pytest

from jaxrl_llm import cli, fit
from tests import offline, tiny
from tests.hosts.processes import Hosts, write_rows

SAMPLED = ["--data=largest", "--max-rows=5", "--max-new-tokens=8", "--max-prompt-tokens=64", "--samples=2"]
REWARD = "--reward=tests.hosts.processes:logged_checksum"
wide = pytest.mark.wide


@pytest.fixture
def on_two(tmp_path, monkeypatch):
    """Returns what each host wrote to standard output, and to standard error."""
    monkeypatch.setenv("REWARD_LOG", str(tmp_path / "calls.log"))

    def run(*flags, other=(), status=0):
        redirect = ["sh", "-c", 'exec "$@" > "$0$JAX_PROCESS_ID"', tmp_path / "out"]
        command = [*redirect, sys.executable, "-m", "jaxrl_llm.cli", *map(str, flags)]
        with Hosts(command, [*command, *other]) as hosts:
            assert hosts.statuses() == [status] * 2, str(hosts)
            return [(tmp_path / f"out{n}").read_text() for n in (0, 1)], [hosts.output(n) for n in (0, 1)]

    return run


@pytest.fixture
def on_one(capsys):
    def run(*flags):
        capsys.readouterr()
        assert cli.main(list(map(str, flags))) == 0
        return capsys.readouterr().out

    return run


def test_generate_writes_once_and_only_the_leader_calls_rewards(on_two, on_one, model_folder, tmp_path):
    flags = "generate", model_folder, *SAMPLED, REWARD
    printed, errors = on_two(*flags, "--output", tmp_path / "two.jsonl")
    assert printed == ["", ""] and ["5 of 5 prompts" in text for text in errors] == [True, False]
    assert (tmp_path / "calls.log").read_text() == "0 10\n"
    assert (tmp_path / "two.jsonl").read_text() == on_one(*flags) != ""


@pytest.mark.wide
def test_an_offline_loss_is_that_of_the_run(on_two, model_folder, tmp_path):
    rows = str(write_rows(tmp_path / "rows.jsonl", offline.rows("dpo")))
    run = fit(tiny.config(model_folder, tmp_path / "run", "dpo", data__train=rows, data__eval=rows, steps=1))
    (leader, other), _ = on_two("eval", f"{run.workdir}/1")
    found, logged = json.loads(leader), run.metrics[-1]
    assert (found["loss"], found["accuracy"]) == pytest.approx((logged["eval/loss"], logged["eval/accuracy"]), abs=1e-5)
    assert other == ""


@wide
@pytest.mark.parametrize("command", ["eval", "generate"])
def test_what_is_sampled_is_printed_once(on_two, on_one, model_folder, command):
    flags = command, model_folder, *SAMPLED, REWARD
    assert on_two(*flags)[0] == [on_one(*flags), ""]


@wide
def test_check_shows_and_writes_once(on_two, on_one, model_folder, tmp_path):
    flags = "check", *tiny.command(model_folder, tmp_path / "run")[3:], "--rows=20", "--output"
    assert on_two(*flags, tmp_path / "two.jsonl")[0] == [on_one(*flags, tmp_path / "one.jsonl"), ""]
    assert (tmp_path / "two.jsonl").read_text() == (tmp_path / "one.jsonl").read_text()
    assert all("can't read" in x for x in on_two(*flags[:-1], "--config.data.train=absent.jsonl", status=2)[1])


@wide
def test_plan_is_printed_once(on_two, on_one):
    model = tiny.ROOT / "tests" / "sizing" / "models" / "8b"
    flags = "plan", "--config=grpo_8b_h100", "--topology=h100:8", "--compile-seconds=0", f"--config.model.name={model}"
    assert on_two(*flags)[0] == [on_one(*flags), ""]


@wide
def test_a_mistake_stops_both_hosts(on_two, model_folder, tmp_path):
    (taken := tmp_path / "taken.jsonl").touch()
    flags = "generate", model_folder, *SAMPLED
    assert all("already exists" in text for text in on_two(*flags, "--output", taken, status=2)[1])
    assert all("hosts differ in seed" in text for text in on_two(*flags, other=["--seed=1"], status=2)[1])
