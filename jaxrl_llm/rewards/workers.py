"""Runs a reward in processes of its own, which are killed when it is late.

Pickles pass only between this process and the ones that it starts, over a socket pair.
"""

import asyncio
import contextlib
import ctypes
import functools
import inspect
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from jaxrl_llm.errors import RewardError, is_outage
from jaxrl_llm.rewards.deadlines import Deadlines, Late
from jaxrl_llm.rewards.samples import Score

Loader = Callable[[], Callable[..., Any]]
_START_SECONDS = 600
_MAIN = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {} import _serve; _serve(int(sys.argv[2]))"
_PR_SET_PDEATHSIG = 1


class Workers:
    """Workers start as they are needed. The last one used is used next, so calls in turn all meet the same state."""

    blocks = False

    def __init__(self, loader: Callable[[], Loader], size: int) -> None:
        """`loader` is asked before each call, so that a worker sees a constant that has been changed."""
        self._loader, self._threads = loader, ThreadPoolExecutor(size, "jaxrl_llm-reward")
        self._idle: list[_Worker] = []
        self._all: set[_Worker] = set()
        self._lock, self._is_closed = threading.Lock(), False
        self.at_once = size

    def submit(self, arguments: dict[str, Any], deadlines: Deadlines) -> Future[Any]:
        return self._threads.submit(self._call, cloudpickle.dumps(self._loader()), arguments, deadlines)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for worker in self._all:
                worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._idle:
            worker.close()

    def _call(self, loader: bytes, arguments: dict[str, Any], deadlines: Deadlines) -> Any:
        deadlines.check()  # before a worker is started for it
        request = cloudpickle.dumps(arguments)
        with self._lock:
            if self._is_closed:
                raise Late
            self._all.add(worker := self._idle.pop() if self._idle else _Worker())
        try:
            if worker.loader != loader:
                _unwrap(worker.ask(loader, _START_SECONDS))
                worker.loader = loader
            answer = deadlines.keep(functools.partial(worker.ask, request))
        except BaseException:
            with self._lock:
                self._all.discard(worker)
            worker.close()
            raise
        self._idle.append(worker)
        return _unwrap(answer)


class _Worker:
    def __init__(self) -> None:
        self.loader = b""
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _MAIN.format(__name__),
                    json.dumps(list(map(str, sys.path))),
                    str(theirs.fileno()),
                ],
                env=os.environ | {"JAX_PLATFORMS": "cpu"},  # the accelerators are the trainer's
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that whatever it starts is killed with it, and Ctrl-C is the trainer's
            )
        self._connection = Connection(ours.detach())

    def ask(self, request: bytes, seconds: float) -> bytes:
        try:
            self._connection.send_bytes(request)
            if not self._connection.poll(seconds):
                raise Late
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            self.kill()
            raise RewardError(f"its process ended, with status {self._process.wait()}") from None

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._connection.close()


def _unwrap(answer: bytes) -> Any:
    result, failure, was_outage = pickle.loads(answer)
    if not failure:
        return result
    try:
        error = pickle.loads(result)
    except Exception:  # not every exception can be made again
        error = RuntimeError(failure.strip().splitlines()[-1])
    error.add_note(f"In the reward's process:\n{failure}")
    if was_outage and not is_outage(error, of_completion=True):  # a pickle leaves out its causes and traceback
        raise ConnectionError(failure)
    raise error


def _serve(descriptor: int) -> None:
    if sys.platform == "linux":  # a call that hangs would else outlive a trainer that was killed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm sends it to every process, and the trainer ends this one
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    with asyncio.Runner() as runner, contextlib.suppress(EOFError, OSError):
        while True:
            request = connection.recv_bytes()
            try:
                if callable(asked := pickle.loads(request)):
                    function, result = asked(), None
                elif inspect.iscoroutine(result := function(**asked)):
                    result = runner.run(result)
                answer = pickle.dumps((_as_plain_data(result), "", False))
            except Exception as error:
                pickled = b""
                with contextlib.suppress(Exception):
                    pickled = cloudpickle.dumps(error)
                answer = pickle.dumps((pickled, traceback.format_exc(), is_outage(error, of_completion=True)))
            sys.stdout.flush()
            connection.send_bytes(answer)


def _as_plain_data(value: Any) -> Any:
    """So that a tensor doesn't make the trainer import its library."""
    if isinstance(value, Score):  # a built-in's
        return value
    if isinstance(value, dict):
        return {key: _as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain_data(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value) in (type(None), bool, int, float, str):
        return value
    return float(value) if hasattr(value, "__float__") else str(value)
