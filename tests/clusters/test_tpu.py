"""launch/tpu.py with a stand-in for gcloud, whose two workers are local shells."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import tiny
from tests.clusters.cluster import AWKWARD, wait_until

wide = pytest.mark.wide
TPU = ["--name=pod", "--zone=z", "--accelerator-type=v5litepod-8", "--runtime-version=v", "--poll-seconds=0.2"]
TRAIN = ["--config=configs/grpo.py", "--config.workdir=gs://bucket/run"]


class Cloud:
    def __init__(self, machine, stand_in):
        self._machine, self._stand_in, self.tpu = machine, stand_in, stand_in.folder / "tpu.json"
        self._log = stand_in.folder / "log"

    def start(self, *flags, clone=tiny.ROOT, **variables):
        path = f"{Path(__file__).with_name('stand_in')}{os.pathsep}{os.environ['PATH']}"
        command = [sys.executable, clone / "launch/tpu.py", *TPU, *TRAIN, *flags]
        with self._log.open("w") as log:
            env = self._stand_in.env | {"PATH": path} | variables
            self._launcher = self._machine.start(*command, cwd=clone, env=env, stdout=log, stderr=subprocess.STDOUT)
        return self

    def wait(self):
        return self._launcher.wait(200)

    def wait_for_starts(self, count):
        wait_until(lambda: len(self._stand_in.starts()) == count or self._launcher.poll() is not None, explain=self.log)
        assert len(self._stand_in.starts()) == count, self.log()

    def signal(self, number):
        [launcher] = psutil.Process(self._launcher.pid).children()
        launcher.send_signal(number)

    def log(self):
        return self._log.read_text()

    def calls(self, *verbs):
        return [call for call in tiny.read_lines(self._stand_in.folder / "calls") if call[1] in verbs]

    def changes(self):
        return [call[1] for call in self.calls("create", "delete")]

    def preempt(self):
        self.tpu.write_text(json.dumps(json.loads(self.tpu.read_text()) | {"state": {"state": "SUSPENDING"}}))
        self._machine.run("bash", "-c", f"kill -KILL {' '.join(str(s['pid']) for s in self._stand_in.starts())}")


@pytest.fixture
def cloud(machine, stand_in):
    return Cloud(machine, stand_in)


def test_a_preempted_tpu_is_replaced_and_at_the_end_deleted(cloud, stand_in):
    stand_in.will("trainer", "wait", 0)
    (stand_in.folder / "drop connections").touch()
    flags = ["--spot", "--create-flag=--network=mine", "--retries=0", "--config.log.loggers=wandb"]
    cloud.start(*flags, f"--config.data.train={AWKWARD}", VLLM_API_KEY=f"s3cret{AWKWARD}")
    cloud.wait_for_starts(2)
    cloud.preempt()
    assert cloud.wait() == 0, cloud.log()

    assert cloud.changes() == ["create", "delete", "create", "delete"]
    assert all({"--spot", "--network=mine"} <= set(call) for call in cloud.calls("create"))
    assert len(stand_in.starts()) == 4  # gcloud's repeated commands started none
    for start in stand_in.starts():
        assert start["arguments"] == [*TRAIN, "--config.log.loggers=wandb", f"--config.data.train={AWKWARD}"]
        assert start["variables"]["VLLM_API_KEY"] == f"s3cret{AWKWARD}"
        assert start["cwd"].endswith("jaxrl-llm/code")
    assert "s3cret" not in cloud.log() + (stand_in.folder / "calls").read_text()
    assert set((stand_in.folder / "installed").read_text().split()) == {"./code[tpu,gcs,datasets,math,wandb]"}


def test_what_git_does_not_track_is_sent_only_when_it_is_named(cloud, stand_in, tmp_path):
    def write(*names):
        for name in names:
            (clone / name).parent.mkdir(exist_ok=True)
            (clone / name).write_text("text")
        return set(names)

    clone = tmp_path / "clone"
    for name in ("launch", "configs"):
        shutil.copytree(tiny.ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(tiny.ROOT / "pyproject.toml", clone)
    sent, kept = write("tracked.txt"), write(".env.added")
    for words in (["init", "--quiet"], ["add", "."]):
        subprocess.run(["git", *words], cwd=clone, check=True)
    sent |= write("mine.py", "own/rewards.py", "rows/a.jsonl", "held[1].jsonl")
    kept |= write(".env", "rows/.env", "key.json", "own/keys.py", "extra.txt", ".netrc")
    flags = ["--config.reward.functions=mine.py:f,math=own.rewards:g", "--config.data.train=rows"]
    flags += ["--config.data.eval=easy=held[1].jsonl", "--keep"]
    for more, named in (([], set()), (["--include=ex*", "--include=.netrc", "--env=MINE"], {"extra.txt", ".netrc"})):
        assert cloud.start(*flags, *more, clone=clone, MINE="named", OTHER="unnamed").wait() == 0, cloud.log()
        start = stand_in.starts()[-1]
        assert {name for name in sent | kept if Path(start["cwd"], name).exists()} == sent | named
        assert "key.json" in cloud.log()
    assert start["variables"]["MINE"] == "named" and "OTHER" not in start["variables"]


@wide
@pytest.mark.parametrize(
    ("actions", "status", "starts"), [([2], 2, 1), ([1], 1, 2), ([1, 0], 0, 2), ([255, 255, 0], 0, 3)]
)
def test_crashes_are_retried_a_few_times_and_mistakes_never(cloud, stand_in, actions, status, starts):
    stand_in.will("trainer", *actions)
    assert cloud.start("--retries=1").wait() == status, cloud.log()
    assert (len(stand_in.starts()), cloud.changes()) == (2 * starts, ["create", "delete"])


@wide
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_deletes(cloud, stand_in, number):
    stand_in.will("trainer", "wait")
    cloud.start().wait_for_starts(2)
    cloud.signal(number)
    assert cloud.wait() == 128 + number, cloud.log()
    assert (stand_in.saved(), cloud.changes()) == (2, ["create", "delete"])


@wide
def test_a_new_launcher_takes_over_from_a_dead_one_and_sweeps(cloud, stand_in):
    stand_in.will("trainer", "wait", 0)
    sweep = ["--sweep=seed=1", "--sweep=seed=2", "--keep"]
    cloud.start(*sweep).wait_for_starts(2)
    cloud.signal(signal.SIGKILL)
    cloud.wait()
    assert cloud.start(*sweep).wait() == 0, cloud.log()
    assert (stand_in.saved(), cloud.changes()) == (2, ["create"])
    folders = [start["arguments"][-1] for start in stand_in.starts()[:3]]
    assert folders == [f"--config.workdir=gs://bucket/run/seed={seed}" for seed in (1, 1, 2)]


@wide
@pytest.mark.parametrize(("state", "message"), [("FAILED", "failed"), ("WAITING_FOR_RESOURCES", "--wait-hours")])
def test_a_request_that_is_not_met_is_withdrawn(cloud, state, message):
    assert cloud.start("--wait-hours=0.002", AFTER_THE_QUEUE=state).wait() == 1
    assert message in cloud.log() and cloud.changes() == ["create", "delete"]


@wide
def test_another_tpu_of_that_name_is_left_alone(cloud):
    cloud.tpu.write_text(
        json.dumps({"name": "a/pod", "tpu": {"nodeSpec": [{"node": {}}]}, "state": {"state": "ACTIVE"}})
    )
    assert cloud.start().wait() == 2
    assert "didn't make it" in cloud.log() and not cloud.calls("create", "delete", "scp", "ssh")


@wide
@pytest.mark.parametrize(
    ("flag", "status", "text"),
    [
        ("--dry-run", 0, shlex.join(["python", "-m", "jaxrl_llm.train", *TRAIN])),
        ("--config.workdir=runs/a", 2, "would be lost"),
        ("--config.rollout.backend=vllm", 2, "rollout.urls"),
        (f"--config={tiny.ROOT}/configs/grpo.py", 2, "relative path"),
    ],
)
def test_a_dry_run_or_a_mistake_never_calls_gcloud(cloud, stand_in, flag, status, text):
    assert cloud.start(flag).wait() == status
    assert text in cloud.log() and not (stand_in.folder / "calls").exists()
