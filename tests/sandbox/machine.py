"""Engines of the tests' own, with an image made of the system's programs, and what sandboxes leave behind."""

import contextlib
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.clusters.cluster import require, require_programs, wait_until

PYTHON = "/usr/bin/python3"
PROGRAMS = ("bash", "cat", "env", "find", "head", "id", "ls", "mkdir", "mkfifo", "rm", "sleep", "sort", "touch", "yes")
CONTAINERS_CONF = """
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
tmp_dir = "{folder}/tmp"
image_copy_tmp_dir = "{folder}"
[network]
network_config_dir = "{folder}/networks"
"""
STORAGE_CONF = """
[storage]
driver = "overlay"
graphroot = "{folder}/storage"
rootless_storage_path = "{folder}/storage"
runroot = "{folder}/run"
[storage.options.overlay]
skip_mount_home = "true"
"""


def engine(*words):
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def own_podman(mark):
    """Child processes inherit the variables that point podman here. The folder's name is short, for sockets."""
    require_programs("podman", "runc")
    with tempfile.TemporaryDirectory(prefix=mark) as folder, pytest.MonkeyPatch.context() as patch:
        for variable, text in {"CONTAINERS_CONF": CONTAINERS_CONF, "CONTAINERS_STORAGE_CONF": STORAGE_CONF}.items():
            Path(folder, variable).write_text(text.format(folder=folder))
            patch.setenv(variable, f"{folder}/{variable}")
        for variable in ("CONTAINER_HOST", "CONTAINER_CONNECTION"):
            patch.delenv(variable, raising=False)
        try:
            yield
        finally:
            engine("podman", "rm", "--all", "--force", "--time=0")


@contextlib.contextmanager
def own_docker():
    """Docker's client, with the tests' podman as its engine."""
    require_programs("docker")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", address := f"unix://{folder}/socket")
        patch.setenv("DOCKER_CONFIG", folder)
        patch.delenv("DOCKER_CONTEXT", raising=False)
        Path(folder, "config.json").write_text('{"proxies": {"default": {"noProxy": "private"}}}')  # to stay unseen
        service = subprocess.Popen(["podman", "system", "service", "--time=0", address])
        try:
            wait_until(Path(folder, "socket").exists, 60)
            yield
        finally:
            service.terminate()
            service.wait(60)


def import_image(name):
    require(os.path.exists(PYTHON), PYTHON)
    library = Path("/usr/lib", Path(PYTHON).resolve().name)
    programs = [PYTHON, *(shutil.which(program, path="/usr/bin:/bin") for program in PROGRAMS)]
    linked = subprocess.check_output(["ldd", *programs, *library.glob("lib-dynload/*.so")], text=True, timeout=60)
    modules = [x for x in library.iterdir() if x.exists() and not x.name.startswith(("config-", "test"))]
    with tempfile.NamedTemporaryFile() as file:
        with tarfile.open(file.name, "w", dereference=True) as archive:
            for path in {*programs, *re.findall(r"(/\S+) \(0x", linked), *modules}:
                archive.add(path)
        engine("podman", "import", "--change", "ENV PATH=/usr/bin:/bin", file.name, name)
    return name


def traces(settings):
    """The processes, containers and mounts of the sandboxes with these settings, now.

    Under any backend they name the image, or podman's folder, which has the same unique name.
    """
    mark = settings.image.rpartition("/")[2]
    found = [f"process {process.pid}: {process.info['cmdline'][0]}" for process in _marked(mark)]
    found += [f"mount {line}" for line in Path("/proc/mounts").read_text().splitlines() if mark in line]
    if settings.backend != "bubblewrap":
        containers = engine(settings.backend, "ps", "--all", "--format={{.Names}} {{.Status}}")
        found += [f"container {line}" for line in containers.splitlines()]
    return found


def left_behind(settings, seconds=30):
    """The traces that are still there after a wait, since an engine cleans up in the background."""
    deadline = time.monotonic() + seconds
    while (found := traces(settings)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found


def processes(settings):
    """With the commands that they run."""
    marked = _marked(settings.image.rpartition("/")[2])
    return {process for parent in marked for process in (parent, *parent.children(recursive=True))}


def _marked(mark):
    return [process for process in psutil.process_iter(["cmdline"]) if mark in " ".join(process.info["cmdline"] or ())]
