"""Process 1 of a sandbox, sent there as text: it has only the standard library, of Python 3.8 or later.

Process 1 can't be signalled from inside, and takes every other process with it when it exits. It exits when its
input closes, which happens however the trainer ends. A message is a line of JSON, and then `size` bytes.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import json
import os
import resource
import select
import signal
import stat
import sys
import time

_PR_SET_DUMPABLE, _ADDR_NO_RANDOMIZE = 4, 0x40000
_POLL_SECONDS = 0.02
_LINGER_SECONDS = 0.3  # so a job that runs away in the background is blamed on the command that started it
_FILES_PER_MB = 256  # an empty file takes memory, but none of a folder's size
_DISCARDED_BYTES = 1 << 20  # so a command that is only wordy gets to finish
_VARIABLES = {"HOME": "/workspace", "USER": "nobody", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}
_VARIABLES.update(PYTHONHASHSEED="0", PYTHONUNBUFFERED="1", PYTHONDONTWRITEBYTECODE="1")
# When the kernel refuses something, only the program is told.
_COMPLAINTS = {
    "memory": (b"MemoryError", b"annot allocate", b"bad_alloc", b"memory exhausted"),
    "processes": (b"can't start new thread",),
    "disk": (b"No space left on device", b"File too large", b"File size limit exceeded"),
}


class Supervisor:
    def __init__(self, limits: dict) -> None:
        self.limits = limits
        self.output, self.output_end = os.pipe()  # one for all commands, since their background jobs keep it
        self.woken, wake = os.pipe()
        for descriptor in (self.output, wake):
            os.set_blocking(descriptor, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self, stdin: bytes, command: str) -> tuple[dict, bytes]:
        deadline, most = time.monotonic() + self.limits["seconds"], self.limits["output_bytes"]
        output, status, limit, were_full = bytearray(), None, "", self.full_folders()
        most_files = max(self.files(), self.limits["disk_mb"] * _FILES_PER_MB)  # what is there can still be removed
        child = os.fork()
        if not child:
            self.become(command, stdin)
        _signal_all(signal.SIGCONT)
        while not limit and time.monotonic() < deadline:
            self.wait()
            output += self.printed()
            ended = _reap().get(child)
            if status is None and ended is not None:
                status, deadline = ended, time.monotonic() + _LINGER_SECONDS
            if status is not None and not _processes():
                break
            limit = "output" if len(output) > most + _DISCARDED_BYTES else self.passed_limit(most_files)
        _signal_all(signal.SIGSTOP)  # nothing watches between commands, so background jobs are paused
        limit = limit or self.passed_limit(most_files) or ("time" if status is None else "")
        if limit:
            status = 128 + signal.SIGKILL
            _signal_all(signal.SIGKILL)
            _reap(until_none_is_left=True)
        output += self.printed()
        if not limit and self.full_folders() - were_full:
            limit = "disk"
        if not limit and status:
            limit = next((name for name, texts in _COMPLAINTS.items() if any(x in output[-512:] for x in texts)), "")
        return {"status": status, "limit": limit or "output" * (len(output) > most)}, bytes(output[:most])

    def wait(self) -> None:
        ready = select.select([0, self.output, self.woken], [], [], _POLL_SECONDS)[0]
        if 0 in ready:  # it has closed, since no request comes during another
            sys.exit()
        if self.woken in ready:
            os.read(self.woken, 4096)

    def become(self, command: str, stdin: bytes) -> None:
        try:
            with open(os.memfd_create("stdin"), "wb") as file:
                file.write(stdin)
                file.seek(0)
                os.dup2(file.fileno(), 0)
            os.dup2(self.output_end, 1)
            os.dup2(self.output_end, 2)
            os.setsid()
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
                signal.signal(number, signal.SIG_DFL)
            # Docker adds the proxies in its client's config.
            variables = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
            rlimits = {"DATA": self.limits["memory_mb"] << 20, "FSIZE": self.limits["disk_mb"] << 20, "CORE": 0}
            rlimits["NOFILE"] = 1024
            if self.limits["process_rlimit"]:
                rlimits["NPROC"] = self.limits["process_rlimit"]
            for name, value in rlimits.items():
                resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (value, value))
            os.execvpe("bash", ["bash", "-c", command], {**variables, **_VARIABLES})
        except Exception as error:
            os.write(self.output_end, f"Can't run bash: {error}\n".encode(errors="replace"))
        finally:
            os._exit(126)

    def printed(self) -> bytes:
        try:
            return os.read(self.output, 1 << 20)
        except BlockingIOError:
            return b""

    def passed_limit(self, most_files: int) -> str:
        threads = kilobytes = 0
        for process in _processes():
            with contextlib.suppress(OSError), open(f"/proc/{process}/status", "rb") as file:
                for line in file:
                    if line.startswith(b"Threads:"):
                        threads += int(line.split()[1])
                    elif line.startswith((b"RssAnon:", b"RssShmem:", b"VmSwap:")):
                        kilobytes += int(line.split()[1])
        if threads > self.limits["processes"]:
            return "processes"
        if kilobytes > self.limits["memory_mb"] << 10:
            return "memory"
        return "disk" if self.files() > most_files else ""

    def files(self) -> int:
        return sum(found.f_files - found.f_ffree for found in map(os.statvfs, self.limits["writable"]))

    def full_folders(self) -> set[str]:
        return {folder for folder in self.limits["writable"] if not os.statvfs(folder).f_bavail}

    def put(self, content: bytes, path: str) -> tuple[dict, bytes]:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(_open_file(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
            if content:  # so that a full disk leaves the old content
                os.posix_fallocate(file.fileno(), 0, len(content))
            file.write(content)
            file.truncate()
        return {}, b""

    def get(self, _: bytes, path: str, max_bytes: int) -> tuple[dict, bytes]:
        with open(_open_file(path, os.O_RDONLY), "rb") as file:
            if os.fstat(file.fileno()).st_size > max_bytes:
                raise OSError(errno.EFBIG, "")
            return {}, file.read(max_bytes)


def _open_file(path: str, flags: int) -> int:
    """Not a pipe, which would block, nor anything in /proc, where this process may see more than a command."""
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o644)
    found = os.fstat(descriptor)
    if not stat.S_ISREG(found.st_mode) or found.st_dev == os.stat("/proc").st_dev:
        os.close(descriptor)
        raise OSError(errno.EISDIR if stat.S_ISDIR(found.st_mode) else errno.EACCES, "")
    return descriptor


def _processes() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def _signal_all(number: int) -> None:
    if os.getpid() != 1:  # elsewhere, this would reach the user's own processes
        sys.exit("The supervisor is not process 1 of a namespace.")
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, number)


def _reap(until_none_is_left: bool = False) -> dict[int, int]:
    """The status of each process that has ended, orphans too."""
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, 0 if until_none_is_left else os.WNOHANG))[0]:
            process, status = ended
            statuses[process] = os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)
    return statuses


def _has_process_cgroup() -> bool:
    for path in ("/sys/fs/cgroup/pids.max", "/sys/fs/cgroup/pids/pids.max"):
        with contextlib.suppress(OSError), open(path) as file:
            return file.read().strip().isdigit()
    return False


def _answer(header: dict, content: bytes = b"") -> None:
    sys.stdout.buffer.write(json.dumps({**header, "size": len(content)}).encode() + b"\n" + content)
    sys.stdout.buffer.flush()


def _serve(limits: dict) -> None:
    _signal_all(0)  # refuses to start where it could not do this later
    if not limits["process_rlimit"] and not _has_process_cgroup():
        sys.exit("The engine ignored its limits, as one without root does on cgroups v1.")
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # a machine that runs out of memory ends sandboxes before the trainer
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # commands can't reach this process's memory or descriptors
    libc.personality(_ADDR_NO_RANDOMIZE)  # where allowed, so that a printed address is the same in every run
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.umask(0o022)
    os.chdir(_VARIABLES["HOME"])
    supervisor = Supervisor(limits)
    _answer({})
    for line in sys.stdin.buffer:
        request = json.loads(line)
        method, content = request.pop("method"), sys.stdin.buffer.read(request.pop("size"))
        try:
            answer = getattr(supervisor, method)(content, **request)
        except (OSError, ValueError) as error:
            if method == "run":
                raise
            answer = {"errno": getattr(error, "errno", errno.EINVAL)}, b""
        _answer(*answer)


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
