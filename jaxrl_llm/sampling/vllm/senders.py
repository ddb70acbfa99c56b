"""The hosts as senders of weights. The leader says which version goes to which server, and each sends its share."""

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
        # The leader's live as long as a server may need them, and the others' as long as the leader's.
        self._snapshots: MutableMapping[int, Snapshot] = weakref.WeakValueDictionary() if hosts.is_leader() else {}
        self._newest, self._added = -math.inf, asyncio.Condition()
        self._cut_off: dict[str, dict[int, str]] = {}  # by address, the hosts that can't reach it, and why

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
        """On the leader: the hosts that share the next version, which reach every server, and the versions in use."""
        able = [host for host in range(self._count) if not any(host in x for x in self._cut_off.values())]
        return able, list(self._snapshots)

    async def keep_only(self, versions: Collection[int]) -> None:
        for version in set(self._snapshots).difference(versions):
            del self._snapshots[version]

    def forget(self, url: str) -> None:
        """Of a server that is no longer listed. One that is only down may come back as it was."""
        self._cut_off.pop(url, None)

    async def probe(self, server: Server, instance: str) -> None:
        """On the leader: finds which hosts reach this very server at its address."""
        machine, others = socket.gethostname(), range(1, self._count)
        answers = await asyncio.gather(*(self._calls.call(x, "reach", server.url, instance, machine) for x in others))
        cut_off = {host: answer["error"] for host, answer in zip(others, answers, strict=True) if "error" in answer}
        if cut_off:
            await self._reach(server, instance, machine)  # else it is the server that has gone
            if cut_off.keys() != self._cut_off.get(server.url, {}).keys():
                message = "Only %d of %d hosts can send weights to the vLLM server at %s, which is slower. %s. %s."
                able = self._count - len(cut_off)
                logging.getLogger(__name__).warning(message, able, self._count, server.url, _first(cut_off), _ADVICE)
        self._cut_off[server.url] = cut_off

    async def stage(self, server: Server, snapshot: Snapshot, base: Snapshot | None) -> int:
        """On the leader: readies a version on a server that goes on sampling, and was last sent `base`.

        Returns the bytes that all the hosts sent.
        """
        reply, sizes = await server.post(f"weights/{snapshot.version}/announce", snapshot.tensors), []
        if reply["holds"] == snapshot.version:
            return 0
        if needed := {host: why for host, why in self._cut_off.get(server.url, {}).items() if host in snapshot.senders}:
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
