"""Real processes, killed, signalled and run out of disk."""

import os
import re
import shutil
import signal
import sys

import pytest

from jaxrl_llm import fit
from tests import tiny

RUN = {"steps": 12, "loss__beta": 0.1, "checkpoint__every": 2}
# Trains, and signals itself just before a file is renamed into place: an exact moment, however busy the machine is.
SIGNALLED = """
import os, sys
from jaxrl_llm import cli
def hook(event, args):
    if event == "os.rename" and str(args[1]).endswith(sys.argv[2]):
        os.kill(os.getpid(), int(sys.argv[1]))
sys.addaudithook(hook)
sys.exit(cli.main(["train", *sys.argv[3:]]))
"""


# As on a mount that reports no size, or a disk that another job fills.
UNFORESEEN = """
import atexit, shutil, sys, time
from jaxrl_llm import cli
shutil.disk_usage = lambda path, real=shutil.disk_usage: real(path)._replace(total=0)
atexit.register(time.sleep, 0.5)  # for whatever the abandoned writes have to say
sys.exit(cli.main(["train", *sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def left_alone(model_folder, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    finished = tiny.run(tiny.command(model_folder, workdir, **RUN))
    assert finished.returncode == 0, finished.stderr
    assert "step 12/12" in finished.stdout and "\x1b" not in finished.stdout
    return workdir


def assert_ends_as(command, workdir, left_alone):
    finished = tiny.run(command)
    assert finished.returncode == 0, finished.stderr
    assert tiny.same_weights(workdir / "export", left_alone / "export")
    ours, expected = (tiny.untimed(tiny.read_lines(folder / "metrics.jsonl")) for folder in (workdir, left_alone))
    assert ours == expected
    assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == ["10", "12"]


def test_killed_twice_and_terminated_once_it_ends_bit_for_bit_the_same(model_folder, tmp_path, left_alone):
    command = tiny.command(model_folder, tmp_path, **RUN)

    def signalled(number, before):
        return tiny.run([sys.executable, "-c", SIGNALLED, str(int(number)), before, *command[3:]]).returncode

    assert signalled(signal.SIGKILL, "checkpoints/4") == -signal.SIGKILL and tiny.checkpoints(tmp_path) == [2]
    assert signalled(signal.SIGKILL, "step-000007.jsonl") == -signal.SIGKILL and 4 in tiny.checkpoints(tmp_path)
    assert signalled(signal.SIGTERM, "step-000009.jsonl") == 128 + signal.SIGTERM
    assert tiny.checkpoints(tmp_path)[-1] == tiny.read_lines(tmp_path / "metrics.jsonl")[-1]["step"] == 9
    assert_ends_as(command, tmp_path, left_alone)


@pytest.mark.wide
def test_with_lag_a_killed_run_ends_bit_for_bit_the_same(model_folder, tmp_path):
    whole, killed = (tiny.command(model_folder, tmp_path / name, rollout__max_lag=2, **RUN) for name in "ab")
    assert tiny.run(whole).returncode == 0
    for moment in ("checkpoints/4", "step-000009.jsonl"):
        assert tiny.run([sys.executable, "-c", SIGNALLED, "9", moment, *killed[3:]]).returncode == -signal.SIGKILL
    assert_ends_as(killed, tmp_path / "b", tmp_path / "a")


@pytest.mark.wide
def test_saved_on_four_devices_it_resumes_on_one(model_folder, tmp_path, left_alone):
    fit(tiny.config(model_folder, tmp_path, **RUN | {"steps": 10}))
    finished = tiny.run(tiny.command(model_folder, tmp_path, **RUN), devices=1)
    assert finished.returncode == 0 and "Resuming" in finished.stdout, finished.stderr
    assert tiny.relative_error(tiny.tensors(tmp_path / "export"), tiny.tensors(left_alone / "export")) < 1e-4


def run_on_a_small_disk(command, disk, kib, copy_to, foreseen):
    """The disk is a tmpfs in a mount namespace of its own. Returns the one error."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or tiny.run([*unshare, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs a mount namespace, from unshare")
    disk.mkdir()
    script = (
        'disk=$1 to=$2; mount -t tmpfs -o "size=$3k" tmpfs "$disk"; shift 3; "$@"; s=$?; cp -a "$disk" "$to"; exit $s'
    )
    if not foreseen:
        command[1:3] = "-c", UNFORESEEN
    failed = tiny.run([*unshare, "sh", "-c", script, "sh", disk, copy_to, str(kib), *command])
    assert failed.returncode == 1 and "Traceback" not in failed.stderr, failed.stderr
    [error] = re.findall("error: Can't write .*No space left.*", failed.stderr)
    return error


@pytest.mark.wide
@pytest.mark.parametrize("foreseen", [True, False], ids=["before the write", "during it"])
def test_a_full_disk_leaves_the_last_checkpoint_usable(model_folder, tmp_path, left_alone, foreseen):
    size = int(tiny.run(["du", "-sk", left_alone / "checkpoints" / "12"]).stdout.split()[0])
    disk, rescued = tmp_path / "disk", tmp_path / "rescued"
    command = tiny.command(model_folder, disk, **RUN, checkpoint__keep=1, log__rollout_groups=0)
    assert "resumes from step 2," in run_on_a_small_disk(command, disk, size * 5 // 4 + 16, rescued, foreseen)
    assert tiny.checkpoints(rescued) == [2]
    assert_ends_as(tiny.command(model_folder, rescued, **RUN), rescued, left_alone)


@pytest.mark.parametrize("foreseen", [pytest.param(True, marks=pytest.mark.wide), False], ids=["before", "during"])
def test_a_full_disk_at_the_first_save_says_that_there_is_no_checkpoint(model_folder, tmp_path, foreseen):
    command = tiny.command(model_folder, tmp_path / "disk", **RUN, log__rollout_groups=0)
    error = run_on_a_small_disk(command, tmp_path / "disk", 120, tmp_path / "copy", foreseen)
    assert "no checkpoint yet" in error and tiny.checkpoints(tmp_path / "copy") == []
    assert bool(tiny.read_lines(tmp_path / "copy" / "metrics.jsonl")) != foreseen, "no training that can't be saved"
