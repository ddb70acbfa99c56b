"""gs://, against an emulator, in a network namespace so that no client can reach a cloud or a metadata server."""

import importlib.util
import os
import shutil
import sys

import pytest

from jaxrl_llm import fit
from tests import offline, tiny
from tests.hosts.processes import update_error, write_rows

ADDRESS = "http://127.0.0.1:9023"
ANONYMOUS = {
    "STORAGE_EMULATOR_HOST": ADDRESS,
    "TENSORSTORE_GCS_HTTP_URL": ADDRESS,
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
    "NO_GCE_CHECK": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "FSSPEC_GS_TOKEN": "anon",
    "FSSPEC_GCS_TOKEN": "anon",
}
EMULATOR = """
import pathlib, subprocess, sys
from gcp_storage_emulator.handlers import objects
from jaxrl_llm import storage
from tests import tiny
from tests.hosts.processes import finish

def download(request, response, files, *args, plain=objects.download, **kwargs):
    # The real service sends this header, and TensorStore needs it.
    plain(request, response, files, *args, **kwargs)
    if response.status < 300:
        stored = files.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = stored["generation"]

objects.download = download
from gcp_storage_emulator.server import create_server

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
server = create_server("127.0.0.1", 9023, in_memory=True, default_bucket="bucket")
server.start()
"""
RESUME = """
inputs, output = map(pathlib.Path, sys.argv[1:3])
try:
    storage.upload(inputs, storage.locate("gs://bucket"))
    finish([*sys.argv[3:], "--config.steps=2"], devices=1)
    storage.replace(storage.locate("gs://bucket/run/checkpoints/3/state/unfinished"), "")
    resumed = tiny.run([*sys.argv[3:], "--config.steps=3"])
    assert resumed.returncode == 0 and "Resuming from gs://bucket/run/checkpoints/2" in resumed.stdout, resumed
    for name, file in storage.files_under(storage.locate("gs://bucket/run")).items():
        storage.download(file, output / name)
finally:
    server.stop()
"""
COUNT_EVENTS = """
from gcp_storage_emulator.storage import Storage

def create_file(self, bucket, name, content, *args, plain=Storage.create_file, **kwargs):
    if "tfevents" in name:
        print(len(content))
    return plain(self, bucket, name, content, *args, **kwargs)

Storage.create_file = create_file
try:
    done = tiny.run(sys.argv[1:])
    assert done.returncode == 0, done.stderr
finally:
    server.stop()
"""


def beside_the_emulator(script, arguments, cache):
    unshare = ["unshare", "--net", "--uts", *(["--map-root-user"] if os.geteuid() else [])]
    has_tools = importlib.util.find_spec("gcp_storage_emulator") and shutil.which("unshare") and shutil.which("ip")
    if not has_tools or tiny.run([*unshare, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the test-gcs extra, ip and a network namespace")
    inside = ["sh", "-c", 'hostname localhost && exec "$@"', "sh", sys.executable, "-c", EMULATOR + script]
    done = tiny.run(
        [*unshare, *inside, *arguments], env=tiny.environment() | ANONYMOUS | {"XDG_CACHE_HOME": str(cache)}
    )
    assert done.returncode == 0, done.stderr.rpartition("-" * 40)[2]  # after the emulator's noise
    return done.stdout


@pytest.mark.wide
def test_tensorboards_file_is_not_uploaded_again_at_each_step(model_folder, tmp_path):
    write_rows(rows := tmp_path / "rows.jsonl", offline.rows("sft"))
    settings = {"steps": 100, "data__train": rows, "log__loggers": "tensorboard"}
    command = tiny.command(model_folder, "gs://bucket/run", "sft", **settings)
    sizes = list(map(int, beside_the_emulator(COUNT_EVENTS, command, tmp_path / "cache").split()))
    assert sizes[-1] > 100 * 200 and sum(sizes) < 10 * sizes[-1], f"{len(sizes)} uploads of {sum(sizes)} bytes"


@pytest.mark.wide
def test_two_hosts_train_from_and_into_a_bucket_and_one_resumes(model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path / "inputs" / "model")
    write_rows(tmp_path / "inputs" / "rows.jsonl", rows := offline.rows("sft"))
    settings = {"optimizer__name": "sgd", "optimizer__learning_rate": 0.3, "checkpoint__every": 1, "steps": 3}
    command = tiny.command(
        "gs://bucket/model", "gs://bucket/run", "sft", data__train="gs://bucket/rows.jsonl", **settings
    )
    beside_the_emulator(RESUME, [tmp_path / "inputs", run := tmp_path / "run", *command], tmp_path / "cache")

    local = fit(offline.config("sft", model_folder, tmp_path / "local", **settings), train_data=rows)
    assert update_error(run / "export", local.export, model_folder) < 1e-4
    assert [line["step"] for line in tiny.read_lines(run / "metrics.jsonl")] == [1, 2, 3]
    assert tiny.checkpoints(run) == [2, 3] and not list(run.rglob("unfinished")) and (run / "report.html").exists()
