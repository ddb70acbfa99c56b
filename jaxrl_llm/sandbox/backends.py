"""The command lines that confine the supervisor."""

import os
import re
import resource
import shutil
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxrl_llm.errors import UserError
from jaxrl_llm.sandbox.settings import BACKENDS, Settings

WRITABLE = ("/workspace", "/tmp", "/dev/shm")
_PROGRAMS = {"bubblewrap": "bwrap", "podman": "podman", "docker": "docker"}
_PACKAGES = {"bubblewrap": "bubblewrap", "podman": "podman", "docker": "docker.io"}
_NOBODY = "65534"
_PATH = "/usr/local/bin:/usr/bin:/bin"
_ALIASES = "/opt/bin"
# Not all of /usr: projects live in /usr/src, and on some machines homes do in /usr/local.
_RUNTIME = (
    *(f"{root}/{name}" for root in ("", "/usr", "/usr/local") for name in ("bin", "sbin", "lib", "lib64")),
    *("/usr/libexec", "/usr/include", "/usr/share", "/etc/alternatives", "/etc/ld.so.cache"),
)
# The supervisor's source is its first line of input, so that no file is shared.
_PYTHON_FLAGS = ("-I", "-S", "-c", "import json; exec(json.loads(input()))")
# The kernel's limits are a little higher than the supervisor's, which then sees them passed and can name them.
_SPARE_PROCESSES, _SPARE_MB = 8, 64
_USUAL_PID_MAX = 32768  # the kernel's default, to which podman may lower its own limit


class Launch(NamedTuple):
    command: Sequence[str]
    environment: dict[str, str] | None
    advice: str  # for when it doesn't start
    process_rlimit: int = 0  # where no cgroup counts them
    remove: Sequence[str] = ()  # ends it by force


def launch(settings: Settings) -> Launch:
    names = [name for name in BACKENDS if settings.backend in ("auto", name)]
    if settings.backend == "auto" and settings.image != Settings.image:
        names.remove("bubblewrap")  # which would ignore the image
    for name in names:
        if program := shutil.which(_PROGRAMS[name]):
            return _bubblewrap(program, settings) if name == "bubblewrap" else _container(name, program, settings)
    install = f"sudo apt install {_PACKAGES[names[0]]}" if sys.platform == "linux" else "brew install podman"
    raise UserError(f"A model's code runs only in a sandbox, which needs {' or '.join(names)}. Install it: {install}")


def _bubblewrap(program: str, settings: Settings) -> Launch:
    if [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] < [5, 14]:
        raise UserError("Before Linux 5.14 bubblewrap can't limit one sandbox's processes: set sandbox.backend=podman.")
    command = [program, "--unshare-all", "--unshare-user", "--disable-userns", "--as-pid-1", "--hostname", "sandbox"]
    command += ["--uid", _NOBODY, "--gid", _NOBODY, "--proc", "/proc", "--dev", "/dev"]
    for path in _RUNTIME:
        command += ["--ro-bind-try", path, path]
    if python := shutil.which("python3", path=_PATH):  # models type `python`, which Debian lacks
        command += ["--symlink", python, f"{_ALIASES}/python"]
    for private in sorted({os.getcwd(), os.path.realpath(os.path.expanduser("~"))}):
        if os.path.isdir(private) and any(str(parent) in _RUNTIME for parent in Path(private).parents):
            command += ["--tmpfs", private, "--remount-ro", private]
    for path in WRITABLE:
        command += ["--size", str(settings.disk_mb << 20), "--tmpfs", path]
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/", "python3", *_PYTHON_FLAGS]
    if os.geteuid() == 0:  # the kernel doesn't count root's processes
        command = ["setpriv", "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups", *command]
    advice = (
        "It needs bubblewrap 0.8 or later, the system's python3 (sudo apt install python3) and unprivileged user "
        "namespaces, which containers and AppArmor may block. Or set sandbox.backend to podman or docker."
    )
    return Launch(command, {"PATH": f"{_PATH}:{_ALIASES}"}, advice, settings.processes + _SPARE_PROCESSES)


def _container(name: str, program: str, settings: Settings) -> Launch:
    container = f"jaxrl-llm-{uuid.uuid4().hex}"
    memory = settings.memory_mb + len(WRITABLE) * settings.disk_mb + _SPARE_MB  # files are in memory too
    command = [program, "run", "--rm", "--interactive", f"--name={container}", "--pull=never", "--log-driver=none"]
    command += ["--network=none", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges", "--init=false"]
    command += [f"--user={_NOBODY}:{_NOBODY}", "--hostname=sandbox", "--sig-proxy=false", "--no-healthcheck"]
    command += [f"--memory={memory}m", f"--memory-swap={memory}m", "--ipc=private", f"--shm-size={settings.disk_mb}m"]
    command += [f"--pids-limit={settings.processes + _SPARE_PROCESSES}", "--ulimit=nofile=1024:1024"]
    command += [f"--tmpfs={path}:rw,exec,mode=1777,size={settings.disk_mb}m" for path in WRITABLE if path != "/dev/shm"]
    command += ["--ulimit=nproc={0}:{0}".format(_most_processes())]
    if name == "docker":  # its engine may be podman's, which would make these writable
        command += ["--tmpfs=/run:ro", "--tmpfs=/var/tmp:ro"]
    else:
        command += ["--read-only-tmpfs=false", "--image-volume=ignore", "--http-proxy=false", "--systemd=false"]
        command += ["--env-host=false", "--no-hosts", "--pid=private"]
    command += ["--entrypoint=python3", "--", settings.image, *_PYTHON_FLAGS]
    advice = (
        f"It needs `{name} info` to work, and an image with bash and python3 on this machine: "
        f"{name} pull {settings.image}"
    )
    return Launch(command, None, advice, remove=[program, "rm", "--force", "--volumes", container])


def _most_processes() -> int:
    """For all containers together, which share a user. Podman's default may be more than it is allowed to set."""
    own = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    return _USUAL_PID_MAX if own == resource.RLIM_INFINITY else min(own, _USUAL_PID_MAX)
