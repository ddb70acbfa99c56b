"""Calls a user's function in this process, without holding up the caller's event loop."""

import asyncio
import functools
import inspect
import queue
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from jaxrl_llm.background import event_loop

Jobs = queue.SimpleQueue[Callable[[], Any] | None]  # the calls that one thread is to make


class Outcome(NamedTuple):
    """How a call ended. An error is a value, since asyncio treats SystemExit and StopIteration specially."""

    value: Any = None
    error: BaseException | None = None
    seconds: float = 0.0  # not counting any wait for a free thread or worker
    timed_out: bool = False  # false if the function raised a TimeoutError of its own

    @classmethod
    def timeout(cls, seconds: float, where: str = "") -> "Outcome":
        return cls(None, TimeoutError(where), seconds, True)

    def exception(self) -> Exception | None:
        """The error, or a RuntimeError in its place if it is one that a coroutine can't raise."""
        if isinstance(self.error, Exception | None) and not isinstance(self.error, StopIteration):
            return self.error
        wrapped = RuntimeError(repr(self.error)).with_traceback(self.error.__traceback__)
        # Not the error itself, since `is_outage` would read an exit's code as an HTTP status.
        wrapped.__cause__ = self.error.__cause__ or self.error.__context__
        return wrapped


class Runner:
    """A call ends by its deadline. If it returns an awaitable, that runs on the event loop named `loop`.

    Callers that share a runner take one of its `size` slots for each call.
    """

    def __init__(self, size: int = 1, loop: str = "rewards") -> None:
        self.size, self.slots, self._loop = size, asyncio.Semaphore(size), loop
        self._running: set[Future[Outcome]] = set()
        self._is_closed = False

    def pack(self, function: Callable[..., Any]) -> Any:
        """Converts a function to the form that `run` takes."""
        return function

    async def run(self, function: Any, arguments: Mapping[str, Any], seconds: float) -> Outcome:
        if self._is_closed:
            raise asyncio.CancelledError
        outcome = await self._call(function, arguments, seconds)
        if not inspect.isawaitable(outcome.value):
            return outcome
        # The deadline is kept from outside that loop, which a function that blocks would stop.
        running = asyncio.run_coroutine_threadsafe(awaited(outcome.value), event_loop(self._loop))
        self._running.add(running)
        if self._is_closed:  # it was closed during the call
            running.cancel()
        try:
            rest = await _within(running, seconds - outcome.seconds)
        finally:
            running.cancel()
            self._running.discard(running)
        return rest._replace(seconds=outcome.seconds + rest.seconds)

    def close(self) -> None:
        """Cancels the async calls, and refuses new calls. Any thread may call it."""
        self._is_closed = True
        for running in list(self._running):
            running.cancel()

    async def _call(self, function: Any, arguments: Mapping[str, Any], seconds: float) -> Outcome:
        raise NotImplementedError


class Threads(Runner):
    """Successive calls share a thread, as a database connection needs. A late call's thread is abandoned."""

    def __init__(self, size: int = 1, loop: str = "rewards") -> None:
        super().__init__(size, loop)
        self._idle: list[Jobs] = []

    def close(self) -> None:
        super().close()
        while self._idle:
            self._idle.pop().put(None)

    async def _call(self, function: Any, arguments: Mapping[str, Any], seconds: float) -> Outcome:
        call = functools.partial(function, **arguments)
        jobs = self._idle.pop() if self._idle else _start_thread()
        future = _submit(jobs, lambda: _called(call))
        try:
            return await _within(future, seconds)
        finally:
            if future.done() and not self._is_closed:
                self._idle.append(jobs)
            else:
                jobs.put(None)


class MainThread(Runner):
    """The main thread makes the calls as it runs `jobs`. There, a timer can interrupt them."""

    def __init__(self, jobs: Jobs) -> None:
        super().__init__()
        self._jobs = jobs

    async def _call(self, function: Any, arguments: Mapping[str, Any], seconds: float) -> Outcome:
        call = functools.partial(function, **arguments)
        return await asyncio.wrap_future(_submit(self._jobs, lambda: self._call_here(call, seconds)))

    def _call_here(self, call: Callable[[], Any], seconds: float) -> Outcome:
        start = time.monotonic()
        outcome = _called(functools.partial(_with_timer, call, seconds))
        if (taken := time.monotonic() - start) < seconds:
            return outcome._replace(seconds=taken)
        # It is late even if it caught the interruption, since it may then have returned a fallback value.
        frames = traceback.format_tb(outcome.error.__traceback__) if isinstance(outcome.error, _Interrupt) else []
        return Outcome.timeout(taken, "".join(frames[-2:-1]))


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


async def awaited(work: Awaitable[Any]) -> Outcome:
    try:
        return Outcome(await work)
    except BaseException as error:
        return Outcome(error=error)


def _called(call: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(call())
    except BaseException as error:
        return Outcome(error=error)


async def _within(future: Future[Outcome], seconds: float) -> Outcome:
    start = time.monotonic()
    await asyncio.wait([asyncio.wrap_future(future)], timeout=seconds)
    taken = time.monotonic() - start
    return future.result()._replace(seconds=taken) if future.done() else Outcome.timeout(taken)


def _submit(jobs: Jobs, call: Callable[[], Outcome]) -> Future[Outcome]:
    future: Future[Outcome] = Future()

    def job() -> None:
        if future.set_running_or_notify_cancel():
            future.set_result(call())

    jobs.put(job)
    return future


def _start_thread() -> Jobs:
    """A daemon, unlike an executor's, so that a call that hangs can't keep the process alive."""
    jobs = Jobs()

    def serve() -> None:
        while job := jobs.get():
            job()

    threading.Thread(target=serve, name="jaxrl_llm-call", daemon=True).start()
    return jobs


class _Interrupt(BaseException):
    """Not an Exception, which the function itself would likely catch."""


def _with_timer(call: Callable[[], Any], seconds: float) -> Any:
    """Interrupts a late call without SIGALRM, which the function itself may use, as math-verify does.

    A thread signals a call that is waiting. A CPU timer signals one that holds the GIL, as a regular expression does.
    """
    deadline, ended, target = time.monotonic() + seconds, threading.Event(), threading.get_ident()

    def left() -> float:
        return max(deadline - time.monotonic(), 0.2)  # it repeats after the deadline, in case it is caught

    def interrupt(*_: Any) -> None:
        if not ended.is_set():
            signal.setitimer(signal.ITIMER_VIRTUAL, left())
            if time.monotonic() >= deadline:
                raise _Interrupt

    def watch() -> None:
        while not ended.wait(left()):
            signal.pthread_kill(target, signal.SIGVTALRM)

    handler, watcher = signal.signal(signal.SIGVTALRM, interrupt), threading.Thread(target=watch, daemon=True)
    outer = signal.setitimer(signal.ITIMER_VIRTUAL, left())  # set if a reward is calling a built-in one
    try:
        watcher.start()
        return call()
    finally:
        try:
            ended.set()
        finally:
            ended.set()  # the last signal may have cut the first short
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            watcher.join(10)
            if callable(handler):  # by default, a signal that is still on its way would end the process
                signal.signal(signal.SIGVTALRM, handler)
                signal.setitimer(signal.ITIMER_VIRTUAL, *outer)
