import importlib.util
import json
import signal
import subprocess
import sys

import psutil
import pytest

from tests import tiny
from tests.clusters.cluster import AWKWARD, LAUNCH, require, wait_until

COMMAND = [sys.executable, LAUNCH / "xm_launch.py"]
SWEEP = ["--sweep=seed=1", "--sweep=seed=2"]
# XManager's own code makes the request, which is printed where Google's client would send it.
WITHOUT_A_CLOUD = """
import json, runpy, sys
from unittest import mock
from xmanager.cloud import auth, build_image, docker_lib, vertex

def job(worker_pool_specs, **_):
    [pool] = worker_pool_specs
    print("REQUEST", json.dumps(type(pool).to_dict(pool, use_integers_for_enums=False)))
    return mock.Mock(resource_name="job")

vertex.aiplatform = mock.Mock(CustomJob=job)
auth.get_project_name = auth.get_bucket = auth.get_service_account = lambda: "none"
docker_lib.is_docker_installed = lambda: False
build_image.build_by_dockerfile = lambda context, dockerfile, *_, **__: dockerfile
sys.path.insert(0, "launch")
runpy.run_path("launch/xm_launch.py", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def home(tmp_path):
    """XManager keeps a database there."""
    require(importlib.util.find_spec("xmanager"), "the xmanager extra")
    return {"HOME": str(tmp_path)}


def test_an_image_takes_in_the_package_and_the_configs_and_nothing_else(tmp_path):
    from docker.utils import exclude_paths  # XManager's dependency

    taken = {"pyproject.toml", "README.md", "LICENSE", "configs/mine.py", "jaxrl_llm/report/assets/page.js"}
    for name in taken | {".env.local", "key.json", "own/keys.py", "configs/.env", "jaxrl_llm/__pycache__/a.pyc"}:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    patterns = [line for line in (tiny.ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert {name for name in exclude_paths(str(tmp_path), patterns) if (tmp_path / name).is_file()} == taken


@pytest.mark.wide  # test_manual.py runs a plainer one
def test_the_local_executor_runs_a_sweep(machine, model_folder, tmp_path, home):
    workdir = tmp_path / AWKWARD.replace("\\", "")
    flags = tiny.command(model_folder, workdir, steps=1)[3:]
    result = machine.run(*COMMAND, *flags, *SWEEP, env=tiny.environment() | home, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    runs = [workdir / "seed=1", workdir / "seed=2"]
    assert [json.loads((run / "config.json").read_text())["config"]["seed"] for run in runs] == [1, 2]
    assert not tiny.same_weights(*(run / "export" for run in runs))
    assert not (tmp_path / "pwned").exists()


@pytest.mark.wide
def test_a_failed_point_fails_the_sweep_but_not_the_next_point(machine, stand_in, home):
    stand_in.will("trainer", 1, 0)
    result = machine.run(*COMMAND, "--config=grpo", f"--config.data.train={AWKWARD}", *SWEEP, env=stand_in.env | home)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert [start["arguments"][1:3] for start in stand_in.starts()] == [
        [f"--config.data.train={AWKWARD}", f"--config.seed={seed}"] for seed in (1, 2)
    ]


@pytest.mark.wide
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_the_save_and_starts_no_more(machine, stand_in, home, number):
    stand_in.will("trainer", "wait")
    entered = machine.start(*COMMAND, "--config=grpo", *SWEEP, env=stand_in.env | home, stdout=subprocess.DEVNULL)
    wait_until(stand_in.starts)
    psutil.Process(entered.pid).children()[0].send_signal(number)
    assert (entered.wait(60), stand_in.saved(), len(stand_in.starts())) == (128 + number, 1, 1)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("options", "image", "spec"),
    [
        (["--gpus=a100:8"], str(tiny.ROOT / "Dockerfile"), ("a2-highgpu-8g", "NVIDIA_TESLA_A100", 8)),
        (["--gpus=l4:2", "--image=mine"], "mine", ("g2-standard-24", "NVIDIA_L4", 2)),
    ],
)
def test_vertex_would_get_one_job_for_each_point(machine, stand_in, home, options, image, spec):
    flags = ["--config=grpo", "--config.workdir=gs://b/r", f"--config.data.train={AWKWARD}"]
    command = [sys.executable, "-c", WITHOUT_A_CLOUD, "--executor=vertex", *options, *flags, *SWEEP]
    result = machine.run(*command, env=stand_in.env | home)
    assert result.returncode == 0, result.stderr
    requests = [json.loads(line[8:]) for line in result.stdout.splitlines() if line.startswith("REQUEST")]
    for seed, request in zip((1, 2), requests, strict=True):
        point = [f"--config.seed={seed}", f"--config.workdir=gs://b/r/seed={seed}"]
        container, machine_spec = request["container_spec"], request["machine_spec"]
        assert (container["image_uri"], container["args"]) == (image, ["train", *flags, *point])
        assert tuple(machine_spec[key] for key in ("machine_type", "accelerator_type", "accelerator_count")) == spec


@pytest.mark.wide
@pytest.mark.parametrize(
    ("flags", "status", "text"),
    [
        (["--dry-run"], 0, "--config.workdir=runs/grpo/seed=2"),
        (["--executor=vertex", "--gpus=h100:8"], 2, "one of a100:"),
        (["--executor=vertex", "--gpus=a100:8"], 2, "would be lost"),
        (
            ["--executor=vertex", "--gpus=l4:1", "--config.workdir=gs://b/r", "--config.loss.type=tests/tiny.py:f"],
            2,
            "tests/tiny.py would not be in the image",
        ),
    ],
)
def test_a_dry_run_or_a_mistake_starts_nothing(machine, stand_in, home, flags, status, text):
    result = machine.run(*COMMAND, "--config=grpo", *SWEEP, *flags, env=stand_in.env | home)
    assert result.returncode == status and text in result.stdout + result.stderr and not stand_in.starts()
