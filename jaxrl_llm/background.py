"""Event loops that run beside the trainer's own thread, and helpers for tasks and for exiting."""

import asyncio
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Coroutine, Iterable
from typing import Any, NoReturn

_EXIT_SECONDS = 60
_making = threading.Lock()


def event_loop(name: str) -> asyncio.AbstractEventLoop:
    """The one loop of that name, since clients bind to a loop. It has its own thread, since a notebook runs one too."""
    with _making:
        return _started(name)


@functools.cache
def _started(name: str) -> asyncio.AbstractEventLoop:
    def run() -> None:
        while True:  # a user's task that exits stops the loop. Whoever awaits that task still gets its error
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                return loop.run_forever()

    loop = asyncio.new_event_loop()
    threading.Thread(target=run, name=f"jaxrl_llm-{name}", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_started.cache_clear)  # a child process doesn't inherit the loops' threads


def exit_process(status: int) -> NoReturn:
    """After a failure, forces the exit if it is slow: Python waits for other threads, and one may hang on a mount."""
    if status:
        timer = threading.Timer(_EXIT_SECONDS, os._exit, [status])
        timer.daemon = True
        timer.start()
    sys.exit(status)


async def together(work: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """The first error cancels the rest, and is raised as it is once they have ended."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in work:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__
