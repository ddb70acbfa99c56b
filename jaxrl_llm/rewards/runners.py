"""Where a reward's calls run in this process. Each ends by its deadline, in a result, an error or `Late`."""

import asyncio
import concurrent.futures
import functools
import inspect
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from jaxrl_llm.background import event_loop
from jaxrl_llm.rewards.deadlines import Deadlines, Late


class Runner(Protocol):
    blocks: bool  # `submit` returns only once the call has ended
    at_once: int

    def submit(self, arguments: dict[str, Any], deadlines: Deadlines) -> Future[Any]: ...

    def close(self) -> None: ...


class InPlace:
    """On the main thread, where a timer can interrupt it. For any other caller, on a thread that is left behind."""

    blocks, at_once = True, 1

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def submit(self, arguments: dict[str, Any], deadlines: Deadlines) -> Future[Any]:
        future: Future[Any] = Future()

        def call(seconds: float) -> Any:
            result = self._function(**arguments)
            if inspect.iscoroutine(result):  # as from a lambda around an async function
                return asyncio.run_coroutine_threadsafe(_within(result, seconds), event_loop("rewards")).result()
            return result

        can_interrupt = threading.current_thread() is threading.main_thread() and hasattr(signal, "pthread_kill")
        timed = _with_timer if can_interrupt else _on_a_thread
        try:
            future.set_result(deadlines.keep(lambda seconds: timed(lambda: call(seconds), seconds)))
        except (Exception, Late) as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        pass


class OnThreads:
    """For a function that mostly waits, and keeps deadlines of its own. A late call's thread is left behind."""

    blocks = False

    def __init__(self, function: Callable[..., Any], threads: int) -> None:
        self._function, self._turns = function, concurrent.futures.ThreadPoolExecutor(threads, "jaxrl_llm-reward")
        self.at_once = threads

    def submit(self, arguments: dict[str, Any], deadlines: Deadlines) -> Future[Any]:
        return self._turns.submit(deadlines.keep, functools.partial(_on_a_thread, lambda: self._function(**arguments)))

    def close(self) -> None:
        self._turns.shutdown(wait=False, cancel_futures=True)


class OnEventLoop:
    """For an async function, which is cancelled when it is late."""

    blocks = False

    def __init__(self, function: Callable[..., Any], concurrency: int, loop: str = "rewards") -> None:
        self._function, self._turns = function, concurrent.futures.ThreadPoolExecutor(concurrency, "jaxrl_llm-reward")
        self._running: set[Future[Any]] = set()
        self._loop, self.at_once = loop, concurrency

    def submit(self, arguments: dict[str, Any], deadlines: Deadlines) -> Future[Any]:
        return self._turns.submit(deadlines.keep, functools.partial(self._call, arguments))

    def close(self) -> None:
        self._turns.shutdown(wait=False, cancel_futures=True)
        for running in list(self._running):
            running.cancel()

    def _call(self, arguments: dict[str, Any], seconds: float) -> Any:
        """The deadline is kept from outside the loop, which a function that blocks would stop."""
        running = asyncio.run_coroutine_threadsafe(self._function(**arguments), event_loop(self._loop))
        self._running.add(running)
        try:
            return running.result(seconds)
        except TimeoutError:
            if running.done():  # the function's own
                raise
            raise Late from None
        finally:
            running.cancel()
            self._running.discard(running)


async def _within(work: Any, seconds: float) -> Any:
    return await asyncio.wait_for(work, seconds + 1)


def _with_timer(call: Callable[[], Any], seconds: float) -> Any:
    """Leaves the process's one alarm to the function, which may use it, as math-verify does.

    A thread signals a call that waits, and a timer of CPU time one that holds the GIL, such as a regular expression.
    """
    deadline, ended, target = time.monotonic() + seconds, threading.Event(), threading.get_ident()

    def left() -> float:
        return max(deadline - time.monotonic(), 0.2)  # and again after the deadline, in case it is caught

    def interrupt(*_: Any) -> None:
        if not ended.is_set():
            signal.setitimer(signal.ITIMER_VIRTUAL, left())
            if time.monotonic() >= deadline:
                raise Late

    def watch() -> None:
        while not ended.wait(left()):
            signal.pthread_kill(target, signal.SIGVTALRM)

    handler, watcher = signal.signal(signal.SIGVTALRM, interrupt), threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        signal.setitimer(signal.ITIMER_VIRTUAL, left())
        result = call()
    finally:
        try:
            ended.set()
        finally:
            ended.set()  # the last signal may have cut the first short
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            watcher.join(10)
            if callable(handler):  # by default, a signal that is still on its way would end the process
                signal.signal(signal.SIGVTALRM, handler)
    if time.monotonic() > deadline:  # it caught the interruption, so its result may be a stand-in
        raise Late
    return result


def _on_a_thread(call: Callable[[], Any], seconds: float) -> Any:
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="jaxrl_llm-reward", daemon=True).start()
    if concurrent.futures.wait([future], seconds).not_done:
        raise Late
    return future.result()
