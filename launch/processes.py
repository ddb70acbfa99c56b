"""Child processes that get their launcher's signals and don't outlive it."""

import contextlib
import ctypes
import dataclasses
import math
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Self

from jaxrl_llm.safe_text import for_terminal, redact

TRAIN = ("-m", "jaxrl_llm.train")
FINISHED, MISTAKE, INTERRUPTED, STOPPED = 0, 2, 130, 143  # the trainer's exit statuses
SAVE_SECONDS = 4 * 3600  # for a 70B model on slow storage. The trainer itself ends a save that stalls
_PR_SET_PDEATHSIG = 1


@dataclasses.dataclass(frozen=True)
class Command:
    words: Sequence[str]
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)  # dry runs print these: no secrets

    def __str__(self) -> str:
        return " ".join([*(f"{name}={shown([value])}" for name, value in self.variables.items()), shown(self.words)])


class Children:
    """Each child has a session of its own, so that it hears of a Ctrl-C once, from here, and not twice."""

    def __enter__(self) -> Self:
        self._processes: list[subprocess.Popen[bytes]] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._forward)
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # the latter for a zombie, on macOS
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def start(self, command: Command) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            command.words,
            env=os.environ | dict(command.variables),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=_die_with_parent if sys.platform == "linux" else None,
        )
        self._processes.append(process)
        return process

    def wait(self, processes: Sequence[subprocess.Popen[bytes]], seconds_after_failure: float) -> int:
        """The status that says most about how the processes ended."""
        running, statuses, deadline = list(processes), [], math.inf
        while running and time.monotonic() < deadline:
            time.sleep(0.05)
            for process in [process for process in running if process.poll() is not None]:
                running.remove(process)
                statuses.append(shell_status(process.returncode))
                if process.returncode:
                    deadline = min(deadline, time.monotonic() + seconds_after_failure)
        return telling_status(statuses)

    def _forward(self, number: int, _: FrameType | None) -> None:
        for process in self._processes:
            process.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)


def shown(words: Sequence[str]) -> str:
    """One line that bash reads as these words, but for their secrets."""

    def quoted(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        return "$'" + re.sub(rb"[^ -~]|['\\]", lambda byte: b"\\x%02x" % ord(byte[0]), os.fsencode(word)).decode() + "'"

    # Redacted together, since a key may be the word after its flag. No argument can hold a NUL.
    return " ".join(map(quoted, redact(" \0".join(words)).split(" \0")))


def shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def telling_status(statuses: Sequence[int]) -> int:
    """Of statuses in the order of exit: a mistake, else the first failure, which caused the rest, else a stop."""
    order = {MISTAKE: 0, INTERRUPTED: 2, STOPPED: 3, FINISHED: 4}
    return min(statuses, key=lambda status: order.get(status, 1))


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def say(message: str) -> None:
    print(for_terminal(f"launch: {message}"), file=sys.stderr, flush=True)


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
