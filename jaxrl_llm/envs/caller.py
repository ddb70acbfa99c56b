"""Calls one episode's environments, sync or async, under a deadline, without holding up the caller's event loop."""

import asyncio
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from jaxrl_llm.background import event_loop

_Outcome = tuple[Any, BaseException | None]  # as a value, since asyncio treats SystemExit and StopIteration specially
_Queue = queue.SimpleQueue[tuple[Callable[[], Any], Future[_Outcome]] | None]


class Late(Exception):
    pass


class Caller:
    """Sync calls share one thread, as a database connection needs. Async ones share a loop with all other episodes.

    A late async call is cancelled. A late sync call can't be, so its thread is left behind, as a daemon.
    """

    def __init__(self) -> None:
        self._calls: _Queue | None = None

    async def __call__(self, function: Callable[[], Any], seconds: float) -> Any:
        if not self._calls:
            self._calls = queue.SimpleQueue()
            threading.Thread(target=_serve, args=[self._calls], name="jaxrl_llm-env", daemon=True).start()
        future: Future[_Outcome] = Future()
        future.set_running_or_notify_cancel()
        self._calls.put((function, future))
        try:
            async with asyncio.timeout(seconds):
                result, error = await asyncio.wrap_future(future)
                if inspect.isawaitable(result):
                    running = asyncio.run_coroutine_threadsafe(_awaited(result), event_loop("envs"))
                    result, error = await asyncio.wrap_future(running)
        except TimeoutError:
            raise Late from None
        finally:
            if not future.done():
                self.close()
        if error and (isinstance(error, StopIteration) or not isinstance(error, Exception)):
            raise RuntimeError(repr(error)) from error
        if error:
            raise error
        return result

    def close(self) -> None:
        if self._calls:
            self._calls.put(None)
        self._calls = None


def _serve(calls: _Queue) -> None:
    while call := calls.get():
        function, future = call
        try:
            future.set_result((function(), None))
        except BaseException as error:
            future.set_result((None, error))


async def _awaited(result: Awaitable[Any]) -> _Outcome:
    try:
        return await result, None
    except BaseException as error:
        return None, error
