"""Finds the environments and tools that need the main thread, which makes their calls while the trainer waits."""

import asyncio
import contextlib
import functools
import gc
import inspect
import queue
import re
import signal
import sys
import time
import types
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from jaxrl_llm.errors import UserError
from jaxrl_llm.runners.threads import Jobs, MainThread, Outcome, awaited, is_main_thread

_SETTERS = signal.alarm, signal.setitimer
_UNREAD = {*sys.stdlib_module_names, "jaxrl_llm"}  # not searched, since they set no alarm on a tool's thread
_DEPTH, _WIDTH = 14, 1000  # of the search, in references
# What signal, sqlite3 and asyncio say on another thread.
_WRONG_THREAD = re.compile(
    r"\w+ only works in main thread|SQLite objects created in a thread|There is no current event loop in thread"
)
_jobs = Jobs()
_loop = functools.cache(asyncio.new_event_loop)  # one, since clients bind to it


class _WithAlarms(MainThread):
    def _call_here(self, call: Callable[[], Any], seconds: float) -> Outcome:
        if not is_main_thread():
            problem = "An environment or tool needs the main thread, as for an alarm. Call fit from there."
            return Outcome(error=UserError(problem))
        with _own_signals():
            return super()._call_here(functools.partial(_run_to_end, call), seconds)


runner = _WithAlarms(_jobs)


def wait(future: Future[Any], seconds: float) -> bool:
    """Makes the queued calls while it waits, and returns whether `future` is done. A call may outlast `seconds`."""
    deadline = time.monotonic() + seconds
    future.add_done_callback(lambda _: _jobs.put(None))
    with contextlib.suppress(queue.Empty):
        while not future.done() and (left := deadline - time.monotonic()) > 0:
            if job := _jobs.get(timeout=left):
                job()
    return future.done()


def _run_to_end(call: Callable[[], Any]) -> Any:
    """If the call is async, it is awaited on this thread too."""
    try:
        if not inspect.isawaitable(result := call()):
            return result
        if asyncio._get_running_loop():
            raise UserError("In a notebook, an environment or tool that needs the main thread can't be async.")
        task = _loop().create_task(awaited(result))
        try:
            outcome = _loop().run_until_complete(task)
        finally:
            task.cancel()
        if outcome.error:
            raise outcome.error
        return outcome.value
    finally:
        signal.alarm(0)  # one that was left set would go off in the trainer


@contextlib.contextmanager
def _own_signals() -> Iterator[None]:
    """An alarm with no handler ends the call, not the process. The trainer's signals wait, and keep their handlers."""
    if not callable(signal.getsignal(signal.SIGALRM)):
        signal.signal(signal.SIGALRM, _ring)
    held: list[int] = []
    handlers = {x: signal.signal(x, lambda number, _: held.append(number)) for x in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        signal.alarm(0)  # again, in case a signal cut the first short
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
    for received in held:
        signal.raise_signal(received)


def _ring(*_: Any) -> None:
    raise TimeoutError("its alarm went off")


def sets_an_alarm(value: Any) -> bool:
    """Whether code that it can reach names `signal.alarm` or `signal.setitimer`, be it a helper's or a library's.

    Trying the call won't do: it may catch the error, and on another thread an alarm would go off in the trainer.
    """
    level, seen = [value], {id(value): value}
    for _ in range(_DEPTH):
        level = [seen.setdefault(id(x), x) for each in level for x in _reached(each) if id(x) not in seen]
    return any(id(setter) in seen for setter in _SETTERS)


def is_wrong_thread(error: BaseException | None) -> bool:
    seen = []
    while error is not None and error not in seen:
        if not isinstance(error, KeyError) and error.args and _WRONG_THREAD.match(str(error.args[0])):
            return True
        seen.append(error)
        error = error.__cause__ or error.__context__
    return False


def _reached(value: Any) -> list[Any]:
    """What `value` refers to. A module gives only what a function names. `isinstance` would load lazy objects."""
    if issubclass(type(value), types.ModuleType | types.FrameType):
        return []
    if type(value) is not types.FunctionType:
        return gc.get_referents(value)[:_WIDTH]
    found = [*(value.__closure__ or ()), *(value.__defaults__ or ()), *vars(value).values()]
    if str(value.__globals__.get("__name__")).partition(".")[0] in _UNREAD:
        return found
    names = set(_names(value.__code__))
    scopes = [value.__globals__, sys.modules]  # the second for an import inside the function
    for scope in scopes:
        for item in (scope[name] for name in names if name in scope):
            if type(item) is not types.ModuleType:
                found.append(item)
            elif not any(vars(item) is known for known in scopes):
                scopes.append(vars(item))
    return found


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)
