"""The trainer's end of a sandbox. It takes nothing from there but JSON and bytes, of bounded size and in time."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import threading
import time
import weakref
from pathlib import Path
from typing import Any, NamedTuple, Self

from jaxrl_llm.errors import UserError
from jaxrl_llm.sandbox.backends import WRITABLE, Launch, launch
from jaxrl_llm.sandbox.settings import Settings

_START_SECONDS = 300  # an engine starts hundreds of containers nearly one by one
_ANSWER_SECONDS = 60
_END_SECONDS = 60
_HEADER_BYTES = 1 << 16


class SandboxError(RuntimeError):
    """The sandbox was closed, died or stopped answering. Its files are gone."""


class CommandResult(NamedTuple):
    output: str  # stdout and stderr together
    status: int
    limit: str = ""  # the one that it hit: time, memory, processes, disk or output


class Sandbox:
    """Confines commands, by `settings`. Files last until it is closed. If it could not start, its first call raises."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._settings = settings = settings or Settings()
        self._launch = launch(settings)
        self._lock, self._received = threading.Lock(), bytearray()
        self._has_started = self._is_closed = False
        self._last_message = ""
        limits = {"process_rlimit": self._launch.process_rlimit, "writable": WRITABLE}
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                process = subprocess.Popen(
                    [*self._launch.command, json.dumps(dataclasses.asdict(settings) | limits)],
                    env=self._launch.environment,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.STDOUT,
                    start_new_session=True,  # no terminal, and Ctrl-C is the trainer's
                )
            except OSError as error:
                self._socket.close()
                raise UserError(f"The sandbox could not start: {error}.") from error
        self._end = weakref.finalize(self, _end, self._socket, process, self._launch)

    def run(self, command: str, stdin: str | bytes = b"") -> CommandResult:
        """Runs `command` in a new bash, in /workspace, with `stdin`. Returns its `output`, `status` and any `limit`."""
        seconds, most = self._settings.seconds, self._settings.output_bytes
        answer, output = self._ask({"method": "run", "command": command}, _as_bytes(stdin), most, seconds)
        return CommandResult(output.decode(errors="replace"), answer["status"], answer["limit"])

    def put(self, path: str, content: str | bytes) -> None:
        """Writes `content` to the sandbox's `path`, from /workspace, and makes its folders. Fails with an OSError."""
        self._ask({"method": "put", "path": path}, _as_bytes(content))

    def get(self, path: str, max_bytes: int = 16 << 20) -> bytes:
        """Reads the file at `path`. Fails with an OSError, also if it has over `max_bytes`."""
        return self._ask({"method": "get", "path": path, "max_bytes": max_bytes}, b"", max_bytes)[1]

    def close(self) -> None:
        """Ends the sandbox, from any thread. A call that is under way raises a SandboxError."""
        self._is_closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the thread that has the lock
        with self._lock:
            self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, request: dict[str, Any], content: bytes, most: int = 0, seconds: float = 0) -> tuple[Any, bytes]:
        with self._lock:
            try:
                if not self._has_started:
                    source = json.dumps(Path(__file__).with_name("supervisor.py").read_text())
                    self._exchange(source.encode() + b"\n", 0, _START_SECONDS)
                    self._has_started, self._last_message = True, ""  # a warning at the start explains no later end
                header = json.dumps(request | {"size": len(content)}).encode()
                answer, content = self._exchange(header + b"\n" + content, most, seconds + _ANSWER_SECONDS)
            except BaseException as error:
                self._end()  # after Ctrl-C too, or the next call would get this one's answer
                if not isinstance(error, Exception):
                    raise
                cause = self._last_message or str(error)
                if self._has_started or self._is_closed:
                    message = "is closed" if self._is_closed else f"has ended: {cause}"
                    raise SandboxError(f"The sandbox {message}.") from error
                raise UserError(f"The sandbox could not start: {cause}. {self._launch.advice}") from error
        if number := answer.get("errno"):
            raise OSError(number, os.strerror(number), request.get("path"))
        return answer, content

    def _exchange(self, request: bytes, most: int, seconds: float) -> tuple[Any, bytes]:
        deadline = time.monotonic() + seconds
        self._socket.settimeout(seconds)
        with contextlib.suppress(ConnectionError):  # what it printed before it ended explains more
            self._socket.sendall(request)
        while not (line := self._read_line(deadline)).startswith(b"{"):  # the backend's own warnings and errors
            text = "".join(filter(str.isprintable, line.decode(errors="replace")))
            self._last_message = f"{self._last_message} {text}"[-500:].strip(" .")
        answer = json.loads(line)
        if not 0 <= answer["size"] <= most:
            raise ValueError("its answer is too long")
        while len(self._received) < answer["size"]:
            self._receive(deadline)
        content, self._received = self._received[: answer["size"]], self._received[answer["size"] :]
        return answer, bytes(content)

    def _read_line(self, deadline: float) -> bytearray:
        while b"\n" not in self._received:
            if len(self._received) > _HEADER_BYTES:
                raise ValueError("its answer is too long")
            self._receive(deadline)
        line, _, self._received = self._received.partition(b"\n")
        return line

    def _receive(self, deadline: float) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._socket.settimeout(left)
        if not (data := self._socket.recv(1 << 16)):
            raise EOFError("its process exited")
        self._received += data


def check(settings: Settings) -> None:
    """Raises a UserError that says what to do, unless a sandbox with these settings can run Python."""
    try:
        with Sandbox(settings) as sandbox:
            output, status, limit = sandbox.run("python3 -c pass")
    except SandboxError as error:
        raise UserError(str(error)) from error
    if status:
        cause = f"its {limit} limit is too low" if limit else repr(output.strip())
        raise UserError(f"The sandbox can't run bash and python3: {cause}. See the config's sandbox keys.")


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content


def _end(connection: socket.socket, process: subprocess.Popen[bytes], launch: Launch) -> None:
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_END_SECONDS)
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(_END_SECONDS)
    if process.returncode and launch.remove:  # its client may have died before it removed the container
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(launch.remove, stdin=subprocess.DEVNULL, capture_output=True, timeout=_END_SECONDS)
