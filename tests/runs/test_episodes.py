"""Runs of several turns as real processes: killed, stopped and failing."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from jaxrl_llm import fit
from tests import episodes, tiny
from tests.runs.test_faults import SIGNALLED

RUN = episodes.SETTINGS | {"steps": 5, "checkpoint__every": 2, "env__arguments": '{"pause": 0.02}'}


class Broken:
    """Each instance has a child process."""

    def reset(self, folder, fault):
        self._child, self._fault = subprocess.Popen(["sleep", "600"]), fault
        with open(f"{folder}/children", "a") as file:
            print(self._child.pid, file=file)
        return "go"

    def step(self, reply):
        return time.sleep(600) if self._fault == "hang" else 1 / 0

    def close(self):
        self._child.kill()
        self._child.wait(30)


def broken(model, folder, fault, **changes):
    own = {"env__name": f"{__file__}:Broken", "env__arguments": f'{{"folder": "{folder}", "fault": "{fault}"}}'}
    return tiny.command(model, folder / "run", **RUN | own | changes)


def children(folder):
    return list(map(int, (folder / "children").read_text().split())) if (folder / "children").exists() else []


@pytest.mark.wide
@pytest.mark.parametrize("lag", [0, 2])
def test_a_killed_run_ends_bit_for_bit_the_same(model_folder, tmp_path, lag):
    whole, killed = (tiny.command(model_folder, tmp_path / name, rollout__max_lag=lag, **RUN) for name in "ab")
    assert tiny.run([sys.executable, "-c", SIGNALLED, "9", "checkpoints/4", *killed[3:]]).returncode == -signal.SIGKILL
    assert tiny.checkpoints(tmp_path / "b") == [2]
    for command in (whole, killed):
        assert (finished := tiny.run(command)).returncode == 0, finished.stderr
    assert tiny.same_weights(tmp_path / "a/export", tmp_path / "b/export")
    ours, expected = (tiny.untimed(tiny.read_lines(tmp_path / name / "metrics.jsonl")) for name in "ba")
    assert ours == expected
    assert tiny.rollouts(tmp_path / "b", 5) == tiny.rollouts(tmp_path / "a", 5)
    episodes.assert_several_turns(tiny.rollouts(tmp_path / "b", 5))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "ZeroDivisionError: division by zero"),
        pytest.param("hang", "Broken took over env.timeout_seconds=2", marks=pytest.mark.wide),
    ],
)
def test_an_environment_that_always_fails_ends_the_run_and_leaves_no_child(model_folder, tmp_path, fault, cause):
    failed = tiny.run(broken(model_folder, tmp_path, fault, env__timeout_seconds=2))
    assert failed.returncode == 1 and cause in failed.stderr and "more than env.max_failures=0.5" in failed.stderr
    assert len(children(tmp_path)) == 16 and not any(map(psutil.pid_exists, children(tmp_path)))


@pytest.mark.wide
def test_sigterm_ends_a_run_whose_environments_hang(model_folder, tmp_path):
    command = broken(model_folder, tmp_path, "hang", env__timeout_seconds=600)
    with subprocess.Popen(command, env=tiny.environment(), cwd=tiny.ROOT) as trainer:
        try:
            deadline = time.monotonic() + 200
            while len(children(tmp_path)) < 16 and time.monotonic() < deadline:
                time.sleep(0.1)
            time.sleep(15)  # to sample the first turn
            trainer.terminate()
            assert trainer.wait(60) == 128 + signal.SIGTERM
        finally:
            trainer.kill()
    assert len(children(tmp_path)) == 16 and not any(map(psutil.pid_exists, children(tmp_path)))


@pytest.mark.wide
@pytest.mark.parametrize(
    "changes",
    [
        {"loss__type": "reinforce_pp", "loss__beta": 0.1},
        {"loss__type": "gspo", "batch__minibatches": 2, "lora__rank": 2},
        {"loss__type": "dapo", "rollout__max_refills": 1, "rollout__max_lag": 1, "env__combine": "last"},
    ],
    ids=str,
)
def test_other_settings_train_on_episodes(model_folder, tmp_path, changes):
    result = fit(episodes.config(model_folder, tmp_path, **changes))
    assert result.metrics[0]["rollout/logprob_gap"] < 1e-4 and result.metrics[1]["grad_norm"] > 0
