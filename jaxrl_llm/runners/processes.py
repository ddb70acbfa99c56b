"""Calls a user's function in worker processes, which are killed when it is late.

Pickles pass only between this process and the ones that it starts, over a socket pair. These are not
multiprocessing's workers, which would either fork JAX or run the user's script again.
"""

import asyncio
import contextlib
import ctypes
import functools
import inspect
import io
import json
import marshal
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from jaxrl_llm import user_code
from jaxrl_llm.errors import RewardError, is_outage
from jaxrl_llm.runners.threads import Outcome, Runner

_START_SECONDS = 600
_MAIN = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import _serve; _serve(sys.argv[2])"
_PR_SET_PDEATHSIG = 1
_pickling = threading.Lock()  # since cloudpickle has one registry


class Processes(Runner):
    """Workers start as they are needed. The last one used is used next, so successive calls share its state."""

    def __init__(self, size: int, load: Callable[[], Callable[..., Any]] | None = None) -> None:
        """A worker calls `load` for the function, outside any call's deadline. Without `load` it gets a pickle."""
        super().__init__(size)
        self._load, self._threads = load, ThreadPoolExecutor(size, "jaxrl_llm-worker")
        self._idle: list[_Worker] = []
        self._all: set[_Worker] = set()
        self._lock = threading.Lock()

    def pack(self, function: Callable[..., Any]) -> bytes:
        """Pickles the function as it is now. A worker loads it again only if it has changed."""
        return pickle.dumps(self._load or functools.partial(pickle.loads, _by_value(function)))

    def close(self) -> None:
        with self._lock:
            super().close()
            for worker in self._all:
                worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._idle:
            worker.close()

    async def _call(self, function: bytes, arguments: Mapping[str, Any], seconds: float) -> Outcome:
        return await asyncio.wrap_future(self._threads.submit(self._ask, function, arguments, seconds))

    def _ask(self, loader: bytes, arguments: Mapping[str, Any], seconds: float) -> Outcome:
        request = cloudpickle.dumps(arguments)
        with self._lock:
            if self._is_closed:
                return Outcome.timeout(0)
            self._all.add(worker := self._idle.pop() if self._idle else _Worker())
        outcome = Outcome() if worker.loader == loader else worker.ask(loader, _START_SECONDS)
        if not outcome.error:
            worker.loader, outcome = loader, worker.ask(request, seconds)
        with self._lock:
            if worker.is_alive:
                self._idle.append(worker)
            else:
                self._all.discard(worker)
        return outcome


class _Worker:
    def __init__(self) -> None:
        self.loader = b""
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, json.dumps(list(map(str, sys.path))), str(theirs.fileno())],
                env=os.environ | {"JAX_PLATFORMS": "cpu"},  # the accelerators are the trainer's
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that whatever it starts is killed with it, and Ctrl-C is the trainer's
            )
        self._connection = Connection(ours.detach())

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def ask(self, request: bytes, seconds: float) -> Outcome:
        """If it gives no answer in time, it is closed."""
        start = time.monotonic()
        try:
            self._connection.send_bytes(request)
            if self._connection.poll(seconds):
                value, failure = pickle.loads(self._connection.recv_bytes())
                return Outcome(value, failure and _rebuilt(*failure), time.monotonic() - start)
        except (EOFError, OSError):
            return Outcome(error=RewardError(f"its process ended, with status {self.close()}"))
        self.close()
        return Outcome.timeout(seconds)

    def kill(self) -> None:
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> int:
        self.kill()
        self._connection.close()
        return self._process.wait()


def _by_value(function: Callable[..., Any]) -> bytes:
    """Pickles its code too, so that a worker needn't import, and so run, the script or notebook that it is from."""
    module = sys.modules.get(getattr(user_code.without_partials(function), "__module__", ""))
    with _pickling, contextlib.ExitStack() as stack:
        if module and not user_code.is_library(module.__name__):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(file := io.BytesIO()).dump(function)
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Keeps the name of each function's file, for tracebacks."""

    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, types.CodeType)  # after version 2, marshal's bytes vary with reference counts
        return (marshal.loads, (marshal.dumps(value, 2),)) if is_code else super().reducer_override(value)


def _rebuilt(pickled: bytes, trace: str, was_outage: bool) -> BaseException:
    try:
        error = pickle.loads(pickled)
    except Exception:  # not every exception can be made again
        error = RuntimeError(trace.strip().splitlines()[-1])
    error.add_note(f"In the reward's process:\n{trace}")
    # A pickle leaves out the causes and the traceback, which may be what tells of an outage.
    return ConnectionError(trace) if was_outage and not is_outage(error, of_completion=True) else error


def _serve(descriptor: str) -> None:
    if sys.platform == "linux":  # or a call that hangs would outlive a trainer that was killed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm sends it to every process, and the trainer ends this one
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    connection = Connection(int(descriptor))
    os.set_inheritable(connection.fileno(), False)
    with asyncio.Runner() as runner, contextlib.suppress(EOFError, OSError):
        while True:
            request = connection.recv_bytes()
            try:
                if callable(asked := pickle.loads(request)):
                    function, result = asked(), None
                elif inspect.iscoroutine(result := function(**asked)):
                    result = runner.run(result)
                answer = pickle.dumps((_as_plain_data(result), None))
            except Exception as error:
                pickled = b""
                with contextlib.suppress(Exception):
                    pickled = cloudpickle.dumps(error)
                answer = pickle.dumps((None, (pickled, traceback.format_exc(), is_outage(error, of_completion=True))))
            sys.stdout.flush()
            connection.send_bytes(answer)


def _as_plain_data(value: Any) -> Any:
    """Converts a result to built-in types, so that a tensor doesn't make the trainer import its library."""
    if isinstance(value, dict):
        return {key: _as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain_data(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value) in (type(None), bool, int, float, str):
        return value
    return float(value) if hasattr(value, "__float__") else str(value)
