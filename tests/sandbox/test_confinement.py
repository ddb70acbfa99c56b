"""What goes wrong in a sandbox is an error for the model, and the next call works."""

import contextlib
import dataclasses
import os
import socket
import tempfile
import time
from pathlib import Path

import pytest

from tests.clusters.cluster import require
from tests.sandbox import machine
from tests.sandbox.tools import Tools, error

MEMORY = "hit the memory limit of 256 MB."
PROCESSES = "hit the limit of 16 processes."
DISK = "hit the disk limit of 8 MB."
# Each hog has an end, so a limit that fails can't take the machine with it.
HOGS = {
    "memory at once": ("python", "x = bytearray(1 << 30)", MEMORY),
    "memory bit by bit": ("python", "x = [bytearray(1 << 20) for _ in range(1000)]", MEMORY),
    "memory in several processes": (
        "python",
        "import os, time\nos.fork(); os.fork()\nx = b'x' * (100 << 20)\ntime.sleep(30)",
        MEMORY,
    ),
    "shared memory": (
        "python",
        "import mmap, time\nx = mmap.mmap(-1, 1 << 30)\nfor _ in range(1000): x.write(bytes(1 << 20))\ntime.sleep(30)",
        MEMORY,
    ),
    "processes": ("bash", "for i in {1..100}; do sleep 30 & done; wait", PROCESSES),
    "processes in the background": (
        "bash",
        "f() { (($1)) && { f $(($1 - 1)) | f $(($1 - 1)); }; sleep 30; }; f 7 &",
        PROCESSES,
    ),
    "threads": (
        "python",
        "import threading, time\nfor _ in range(100): threading.Thread(target=time.sleep, args=[30]).start()",
        PROCESSES,
    ),
    "one large file": ("bash", "head -c 100M /dev/zero >big", DISK),
    "several files": ("bash", "for i in {1..20}; do head -c 1M /dev/zero >/tmp/$i; done; true", DISK),
    "the shell's own folder": ("bash", "head -c 100M /dev/zero >/dev/shm/big", DISK),
    "empty files": ("python", "for i in range(100_000): open(str(i), 'w')", DISK),
}


@pytest.mark.parametrize("name", HOGS)
def test_a_hog_hits_its_limit(name, tools):
    tool, code, message = HOGS[name]
    tools.bash("echo kept >note")
    assert error(getattr(tools, tool), code).splitlines()[0] == message
    assert tools.bash("cat /workspace/note") == "kept"
    assert tools.bash("echo /proc/[0-9]*").count("/proc/") == 2  # the supervisor and this shell


def test_work_within_the_limits_is_no_error(tools):
    assert tools.python("print(len(bytearray(200 << 20)) >> 20)") == "200"
    assert tools.bash("for i in {1..15}; do sleep 0.2 & done; wait; head -c 7M /dev/zero >big; echo done") == "done"
    assert tools.python("print('x' * 8191)") == "x" * 8191


def test_an_endless_loop_is_ended_with_its_children(settings):
    with Tools(dataclasses.replace(settings, seconds=1)) as tools:
        tools.bash("x=kept")
        start = time.monotonic()
        loop = "trap '' TERM INT; sleep 600 & echo began; while :; do :; done"
        assert error(tools.bash, loop) == "hit the time limit of 1 seconds.\nbegan"
        assert 1 <= time.monotonic() - start < 10
        assert "sleep" not in {process.name() for process in machine.processes(settings)}
        assert tools.bash("echo $x") == "kept"


@pytest.mark.parametrize("command", ["yes", "yes >&2", "yes &", "yes | head -c 10000"])
def test_output_is_cut(command, tools):
    assert error(tools.bash, command) == "hit the output limit of 8192 bytes." + "\ny" * 4096
    assert tools.bash("echo next") == "next"


def test_a_full_disk_keeps_a_files_content_and_can_be_emptied(tools):
    tools.edit("create", "note", file_text="old")
    assert error(tools.bash, "head -c 100M /dev/zero >big").startswith(DISK)
    assert error(tools.edit, "create", "note", file_text="new" * 10_000) == DISK
    assert tools.bash("cat note; rm big") == "old"
    assert tools.edit("create", "note", file_text="new" * 10_000) == "Created note."


def test_a_file_outside_is_not_there(tools):
    with tempfile.NamedTemporaryFile("w") as file:
        os.chmod(file.name, 0o666)  # so that it isn't permissions that hide it
        print("private", file=file, flush=True)
        for path in (file.name, __file__):
            assert "No such file" in error(tools.bash, f"cat {path}")
            assert "FileNotFoundError" in error(tools.python, f"open({path!r})")
            assert error(tools.edit, "view", path) == f"{path}: No such file or directory."
        tools.edit("create", file.name, file_text="changed")
        assert Path(file.name).read_text() == "private\n"


@pytest.mark.parametrize("settings", ["bubblewrap"], indirect=True)
def test_a_working_directory_inside_the_runtime_is_hidden(settings):
    require(os.access("/usr/local/lib", os.W_OK), "root, to write in /usr/local/lib")
    with tempfile.TemporaryDirectory(dir="/usr/local/lib") as folder:
        os.chmod(folder, 0o755)
        Path(folder, "answers").touch()
        with Tools(settings) as tools:
            assert tools.bash(f"ls {folder}") == "answers"
        with contextlib.chdir(folder), Tools(settings) as tools:
            assert tools.bash(f"ls {folder}") == "(no output)"


def test_only_three_folders_are_writable(tools):
    assert tools.bash("for x in /* /usr/* /dev/shm /; do [[ -d $x && -w $x ]] && echo $x; done; true").split() == [
        *("/tmp", "/workspace", "/dev/shm")
    ]
    assert error(tools.edit, "create", "/usr/bin/new", file_text="") == "/usr/bin/new: Read-only file system."


def test_the_hosts_loopback_is_out_of_reach(tools):
    with socket.create_server(("127.0.0.1", 0)) as server:
        host, port = server.getsockname()
        connect = f"import socket; socket.create_connection(({host!r}, {port}), 5)"
        assert "ConnectionRefusedError" in error(tools.python, connect)
        assert "Connection refused" in error(tools.bash, f"echo >/dev/tcp/{host}/{port}")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        socket.create_connection((host, port), 5).close()  # it was listening
    assert tools.python("import socket; print(*(name for _, name in socket.if_nameindex()))") == "lo"


def test_no_variable_of_the_trainer_is_seen(settings, monkeypatch):
    for name in ("A_TOKEN", "HTTPS_PROXY", "ftp_proxy", "PYTHONSTARTUP"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("PATH", os.environ["PATH"] + ":/private")
    with Tools(settings) as tools:
        seen = tools.bash("env; cat /proc/*/environ /proc/*/cmdline; true")
    assert "HOME=/workspace" in seen
    assert "private" not in seen


def test_commands_have_no_privileges(tools):
    status = dict(line.split(":\t", 1) for line in tools.bash("cat /proc/self/status").splitlines())
    assert (status["Uid"].split()[0], int(status["CapEff"], 16), status["NoNewPrivs"]) == ("65534", 0, "1")
    assert tools.bash("cat /proc/self/oom_score_adj") == "1000"


def test_a_command_cant_end_the_supervisor(tools):
    tools.bash("echo kept >note; kill -INT 1; kill -STOP 1; kill -KILL 1")
    assert tools.bash("cat note") == "kept"
    assert error(tools.edit, "view", "/proc/1/status") == "/proc/1/status: Permission denied."
