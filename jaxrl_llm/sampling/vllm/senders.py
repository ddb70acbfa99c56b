"""Every host sends its share of the weights. The leader says which version goes to which server."""

import asyncio
import logging
import math
import socket
import weakref
from collections.abc import Callable, Collection, MutableMapping
from typing import Any

from jaxrl_llm.background import together
from jaxrl_llm.errors import ServerError
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.calls import Calls
from jaxrl_llm.sampling.vllm.addresses import is_loopback
from jaxrl_llm.sampling.vllm.server import Server, Unsuitable
from jaxrl_llm.sampling.vllm.snapshots import Snapshot

_ADVICE = "Give the server an address that every host reaches, and every host VLLM_API_KEY"


class Senders:
    """Every host makes one at the same point, and then uses it on its event loop. The first `count` may send."""

    def __init__(self, count: int) -> None:
        self._count, self._calls = count, Calls(self._answer)
        # The leader holds a snapshot only while a server may need it. The other hosts drop theirs in `keep_only`.
        self._snapshots: MutableMapping[int, Snapshot] = weakref.WeakValueDictionary() if hosts.is_leader() else {}
        self._newest, self._added = -math.inf, asyncio.Condition()
        self._unreachable: dict[str, dict[int, str]] = {}  # by address, the hosts that can't reach it, and why

    async def serve(self, connect: Callable[[str], Server]) -> None:
        """Answers the leader until it is cancelled, and raises if any host fails."""
        self._connect = connect
        await self._calls.serve()

    def close(self) -> None:
        self._calls.close()
        self._snapshots.clear()

    async def add(self, snapshot: Snapshot) -> None:
        self._snapshots[snapshot.version], self._newest = snapshot, snapshot.version
        async with self._added:
            self._added.notify_all()

    async def plan(self) -> tuple[list[int], list[int]]:
        """Returns the hosts that reach every server, and so send the next version, and the versions still in use."""
        able = [host for host in range(self._count) if not any(host in x for x in self._unreachable.values())]
        return able, list(self._snapshots)

    async def keep_only(self, versions: Collection[int]) -> None:
        for version in set(self._snapshots).difference(versions):
            del self._snapshots[version]

    def forget(self, url: str) -> None:
        """Call it for a server that is no longer listed. One that is only down may come back as it was."""
        self._unreachable.pop(url, None)

    async def probe(self, server: Server, instance: str) -> None:
        """The leader finds out which hosts reach this same server at its address."""
        machine, others = socket.gethostname(), range(1, self._count)
        answers = await asyncio.gather(*(self._calls.call(x, "reach", server.url, instance, machine) for x in others))
        reasons = {host: answer["error"] for host, answer in zip(others, answers, strict=True) if "error" in answer}
        if reasons:
            await self._reach(server, instance, machine)  # raises if the server itself has gone
            if reasons.keys() != self._unreachable.get(server.url, {}).keys():
                message = "Only %d of %d hosts can send weights to the vLLM server at %s, which is slower. %s. %s."
                able = self._count - len(reasons)
                logging.getLogger(__name__).warning(message, able, self._count, server.url, _first(reasons), _ADVICE)
        self._unreachable[server.url] = reasons

    async def stage(self, server: Server, snapshot: Snapshot, base: Snapshot | None) -> int:
        """The leader has a version uploaded to a server that was last sent `base`, and that goes on sampling.

        Returns the bytes that all the hosts sent.
        """
        reply, sizes = await server.post(f"weights/{snapshot.version}/announce", snapshot.tensors), []
        if reply["holds"] == snapshot.version:
            return 0
        unreachable = self._unreachable.get(server.url, {})
        if needed := {host: why for host, why in unreachable.items() if host in snapshot.senders}:
            raise ServerError(
                "a host that holds a share of these weights can't reach it, so it has to wait for a later step, or "
                f"for the run to be started again. {_first(needed)}. {_ADVICE}"
            )
        held = base.version if base and reply["holds"] == base.version else None

        async def order(host: int) -> None:
            answer = await self._calls.call(host, "send", server.url, reply["upload"], snapshot.version, held)
            if "error" in answer:
                kind = Unsuitable if answer["is_unsuitable"] else ServerError
                raise kind(f"from host {host}, {answer['error']}" if host else answer["error"])
            sizes.append(answer["result"])

        await together(map(order, snapshot.senders))
        return sum(sizes)

    async def _answer(self, order: str, url: str, *arguments: Any) -> dict[str, Any]:
        work: Any = self._send if order == "send" else self._reach
        try:
            return {"result": await work(self._connect(url), *arguments)}
        except ServerError as error:
            return {"error": str(error), "is_unsuitable": isinstance(error, Unsuitable)}

    async def _reach(self, server: Server, instance: str, leaders_machine: str) -> None:
        if is_loopback(server.url) and socket.gethostname() != leaders_machine:  # whatever listens here gets no key
            raise ServerError("a loopback address leads there only from host 0's machine")
        if await server.identify() != instance:
            raise ServerError("that address leads to another server")

    async def _send(self, server: Server, upload: str, version: int, base: int | None) -> int:
        async with self._added:  # this host's loop may be behind the leader's
            await self._added.wait_for(lambda: self._newest >= version)
        return await self._snapshots[version].send(server, upload, None if base is None else self._snapshots[base])


def _first(reasons: dict[int, str]) -> str:
    return "From host {}: {}".format(*min(reasons.items()))
