"""Keeps a run's hosts in step.

Every host runs the same loop on the same data, and dispatches the same device work. Whatever could differ between
them (a clock, a signal, a server, a reward, a write) happens on the first host, the leader, inside `on_leader`, and the
others are sent the outcome. With one host, each function here only does the obvious.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from jaxrl_llm.errors import HostError, UserError
from jaxrl_llm.parallel.channel import HostChannel

T = TypeVar("T")
# Unset in other threads, and inside `on_leader`: there the code is on its own.
_channel: contextvars.ContextVar[HostChannel | None] = contextvars.ContextVar("channel", default=None)


@contextlib.contextmanager
def connected(channel: HostChannel | None) -> Iterator[None]:
    token = _channel.set(channel)
    try:
        yield
    finally:
        _channel.reset(token)


def own_channel() -> HostChannel | None:
    return _channel.get()


def announce_failure(error: BaseException) -> None:
    """Tells the other hosts of an error, so that they stop waiting for this one."""
    if own := _channel.get():
        own.announce_failure(error)


def is_leader() -> bool:
    return index() == 0


def index() -> int:
    return channel.index if (channel := _channel.get()) else 0


def count() -> int:
    return channel.count if (channel := _channel.get()) else 1


def on_leader(work: Callable[[], T]) -> T:
    """Runs `work` on the leader alone. Every host gets its result, or raises its error, at this point.

    The result has to be plain data, and the others get its tuples as lists. `work` must not use the mesh.
    """
    if not (channel := _channel.get()):
        return work()
    if channel.index:
        return channel.receive()
    try:
        channel.raise_any_failure()
        with connected(None):
            result = work()
    except BaseException as error:
        channel.send_error(error)
        raise
    channel.send(result)
    return result


def gather(value: T) -> list[T]:
    """Returns every host's value, in the order of the hosts."""
    if not (channel := _channel.get()):
        return [value]
    folder = channel.post(value)
    return on_leader(lambda: channel.collect(folder))


def agree(values: Mapping[str, Any]) -> None:
    """Every host raises if any two differ."""
    first, *others = gather(dict(values))
    for number, theirs in enumerate(others, start=1):
        for name in (name for name in first | theirs if first.get(name) != theirs.get(name)):
            raise UserError(
                f"The hosts differ in {name}: {first.get(name)!r} on host 0, and {theirs.get(name)!r} on host "
                f"{number}. They need the same command, files and packages, and a workdir that they share."
            )


def check_same(value: int, what: str) -> None:
    """Raises on a host whose value isn't the leader's. It is cheaper than `agree`, since the leader doesn't wait."""
    if on_leader(lambda: value) != value:
        raise HostError(
            f"This host has other {what} than host 0. Something depends on the host, such as its copy of a file."
        )


def all_arrive() -> bool:
    """After an error: whether every host has stopped at this same point, so that they can still act together."""
    return not (channel := _channel.get()) or channel.all_arrive()
