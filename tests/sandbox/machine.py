"""A podman of the tests' own, with an image made of this machine's programs, and what sandboxes leave behind."""

import os
import re
import shutil
import subprocess
import tarfile
import time
from pathlib import Path

import psutil

from tests.clusters.cluster import require, require_programs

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


def podman(*arguments):
    done = subprocess.run(["podman", *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def podman_variables(folder):
    require_programs("podman", "runc")
    (folder / "containers.conf").write_text(CONTAINERS_CONF.format(folder=folder))
    (folder / "storage.conf").write_text(STORAGE_CONF.format(folder=folder))
    return {"CONTAINERS_CONF": f"{folder}/containers.conf", "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf"}


def import_image(folder, name):
    require(os.path.exists(PYTHON), PYTHON)
    library = Path("/usr/lib", Path(PYTHON).resolve().name)
    programs = [PYTHON, *(shutil.which(program, path="/usr/bin:/bin") for program in PROGRAMS)]
    linked = subprocess.check_output(["ldd", *programs, *library.glob("lib-dynload/*.so")], text=True, timeout=60)
    modules = [x for x in library.iterdir() if x.exists() and not x.name.startswith(("config-", "test"))]
    with tarfile.open(folder / "image.tar", "w", dereference=True) as archive:
        for path in {*programs, *re.findall(r"(/\S+) \(0x", linked), *modules}:
            archive.add(path)
    podman("import", "--change", "ENV PATH=/usr/bin:/bin", folder / "image.tar", name)


def traces(settings):
    """The processes, containers and mounts of the sandboxes with these settings, now.

    Under either backend they name the image, or podman's folder, which has the same unique name.
    """
    mark = settings.image.rpartition("/")[2]
    found = [f"process {process.pid}: {process.info['cmdline'][0]}" for process in _marked(mark)]
    found += [f"mount {line}" for line in Path("/proc/mounts").read_text().splitlines() if mark in line]
    if settings.backend != "bubblewrap":
        found += [f"container {x}" for x in podman("ps", "--all", "--format={{.Names}} {{.Status}}").splitlines()]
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
