"""Event loops that run beside the trainer's own thread, and how that one waits."""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

Poll = Callable[[], None]  # called during long work or a wait; it may raise, to abandon that
_making = threading.Lock()


def event_loop(name: str) -> asyncio.AbstractEventLoop:
    """One for each name, since clients and semaphores bind to it; in a thread, since a notebook has its own running."""
    with _making:
        return _started(name)


@functools.cache
def _started(name: str) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"jaxrl_llm-{name}", daemon=True).start()
    return loop


async def together(work: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """The first error cancels the rest, and is raised as it is once they have ended."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in work:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__
