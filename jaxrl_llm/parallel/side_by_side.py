"""Keeps two meshes busy at once. They share no device, so each still gets its work from one thread, in one order."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from jaxrl_llm import interrupts
from jaxrl_llm.parallel import hosts

T = TypeVar("T")


def side_by_side(first: Callable[[], T], *others: Callable[[], T]) -> list[T]:
    """`first` runs on this thread, which alone talks to other hosts. All have ended when it returns or raises."""
    is_abandoned = threading.Event()

    def check() -> None:
        if is_abandoned.is_set():
            raise futures.CancelledError

    def run(work: Callable[[], T]) -> T:
        with interrupts.checked_by(check):
            return work()

    with futures.ThreadPoolExecutor(thread_name_prefix="jaxrl_llm-mesh") as pool:
        begun = [pool.submit(run, work) for work in others]
        try:
            own = first()
            while len(begun) > 0 and hosts.on_leader(lambda: bool(futures.wait(begun, 0.1).not_done)):
                interrupts.check()
            return [own, *(future.result() for future in begun)]
        finally:
            if hosts.count() == 1:  # several would stop at different points, and leave each other waiting
                is_abandoned.set()
