"""Admits every server that can be reached, keeps it on the right weights, and gives up when none works for too long."""

import asyncio
import collections
import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator

from jaxrl_llm.errors import ServerError, UserError
from jaxrl_llm.parallel import hosts
from jaxrl_llm.sampling.vllm.addresses import Addresses
from jaxrl_llm.sampling.vllm.local import LocalServer
from jaxrl_llm.sampling.vllm.replica import Replica
from jaxrl_llm.sampling.vllm.senders import Senders
from jaxrl_llm.sampling.vllm.server import Server, ServerInfo, Unsuitable, WrongWeights, cant_use, open_session
from jaxrl_llm.sampling.vllm.snapshots import Snapshot, Versions
from jaxrl_llm.vllm_plugin import wire

_log = logging.getLogger(__name__)
_TICK_SECONDS = 0.5
_RETRY_SECONDS = 1
_RELEASE_SECONDS = 2


class ServerPool:
    """Lives on one event loop, so it needs no locks. Waiters call `until`, and every change calls `notify`."""

    def __init__(
        self,
        servers: Addresses | LocalServer,
        run: str,
        check: Callable[[ServerInfo], None],  # raises Unsuitable
        *,
        holder: str,  # what another run is told about who has the servers
        in_flight: bool,
        stall_seconds: float,
        wait_seconds: float,
    ) -> None:
        self.run, self.in_flight, self._check, self._holder = run, in_flight, check, holder
        self._stall_seconds, self._wait_seconds = stall_seconds, wait_seconds
        self._local = servers if isinstance(servers, LocalServer) else None
        self._addresses = Addresses([servers.url]) if isinstance(servers, LocalServer) else servers
        self._key = self._local.key if self._local else _api_key()
        self.senders = Senders(1 if self._local else hosts.count())  # only the leader has its own server's key
        self.versions = Versions()
        self.is_starting = True  # an unsuitable server is then the user's mistake, and later is only left out
        self.is_stranded = False  # work is waiting, and no server is up
        self._replicas: dict[str, Replica] = {}
        self._first: ServerInfo | None = None  # of the first server that was admitted
        self._sent_bytes, self._sync_seconds = 0, collections.defaultdict[str, float](float)
        self._untried = set(self._addresses.current())
        self._errors: dict[str, str] = {}  # each server's last
        self._failure: Exception | None = None
        self._waiting = 0
        self._outage_start: float | None = None
        self._changed = asyncio.Event()

    async def maintain(self) -> None:
        """Runs a task for each listed server, until it is cancelled."""
        by_url: dict[str, asyncio.Task[None]] = {}
        try:
            async with open_session(self._key, {wire.RUN_HEADER: self.run}) as session, asyncio.TaskGroup() as tasks:
                connect = functools.partial(Server, session=session, stall_seconds=self._stall_seconds)
                tasks.create_task(self._serve(connect))
                while True:
                    urls = await asyncio.to_thread(self._addresses.current)
                    for url in by_url.keys() - urls:
                        by_url.pop(url).cancel()
                        self.senders.forget(url)
                    for url in (url for url in urls if url not in by_url):
                        by_url[url] = tasks.create_task(self._keep_connected(connect(url)))
                    self._untried &= set(urls)
                    self._tick()
                    await asyncio.sleep(_TICK_SECONDS)
        except Exception as error:
            self._fail(error)
        finally:
            self._fail(ServerError("The sampler was closed."))

    async def publish(self, snapshot: Snapshot) -> None:
        self.versions.add(snapshot)
        self.notify()
        await self.senders.add(snapshot)

    async def take_metrics(self) -> dict[str, float]:
        metrics = {"sync/bytes": self._sent_bytes, "sync/seconds": max(self._sync_seconds.values(), default=0.0)}
        self._sent_bytes = 0
        self._sync_seconds.clear()
        return metrics | {"rollout/servers": len(self.up())}

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not self._failure and not condition():
            await self._changed.wait()
        if self._failure:
            raise self._failure

    @contextlib.contextmanager
    def needed(self) -> Iterator[None]:
        """The wait for a server counts only while something needs one."""
        if not self._waiting:
            self._outage_start = None
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    def heard_from(self, replica: Replica) -> None:
        replica.last_progress, self._outage_start = time.monotonic(), None

    def up(self) -> list[Replica]:
        return [replica for replica in self._replicas.values() if replica.is_up]

    async def tried(self) -> None:
        """Waits until every listed server has been admitted, or has failed once."""
        await self.until(lambda: not self._untried)

    async def dtype(self) -> str:
        """The servers' type for weights. It waits until one has been admitted."""
        with self.needed():
            await self.until(lambda: self._replicas and not self._untried)
        return next(iter(self._replicas.values())).info.dtype

    async def settled(self) -> list[Replica]:
        """Waits until every admitted server has the newest weights."""
        with self.needed():
            await self.until(lambda: {r.version for r in self._replicas.values()} == {self.versions.newest})
        return self.up()

    async def _serve(self, connect: Callable[[str], Server]) -> None:
        try:
            await self.senders.serve(connect)
        except Exception as error:  # another host's
            self._fail(error)

    async def _keep_connected(self, server: Server) -> None:
        """Admits the server again after each failure, until it has twice sampled from the wrong weights."""
        failures = wrong_weights = 0  # the first counts the admissions in a row that got work and finished none
        while wrong_weights < 2:
            replica = None
            try:
                replica = Replica(server, await server.claim(self._holder))
                await self._use(replica)
            except ServerError as error:
                self._note(server.url, error)
                wrong_weights += isinstance(error, WrongWeights)
            if self._failure:
                return
            if replica and replica.has_finished_one:
                failures = 0
            elif replica and replica.requests and (failures := failures + 1) > 1:
                # Each try may hold a step up for a whole stall, so it backs off, unless no other server is up.
                with contextlib.suppress(TimeoutError, ServerError, UserError):
                    async with asyncio.timeout(self._stall_seconds * 2 ** min(failures, 6)):
                        await self.until(lambda: not self.up())
            await asyncio.sleep(_RETRY_SECONDS)

    def _note(self, url: str, error: ServerError) -> None:
        if self.is_starting and isinstance(error, Unsuitable):
            self._fail(cant_use(url, str(error)))
        is_expected = self._failure or (self.is_starting and self._local)
        if self._errors.get(url) != str(error) and not is_expected:
            _log.warning("The vLLM server at %s is left out until it works: %s.", url, error)
        self._errors[url] = str(error)
        self._untried.discard(url)
        self.notify()

    async def _use(self, replica: Replica) -> None:
        """Checks and admits a server, and keeps it in sync until it fails. So this always ends in an error."""
        server, info = replica.server, replica.info
        if twin := next((url for url, other in self._replicas.items() if other.info.instance == info.instance), None):
            raise Unsuitable(f"it is the same server as {twin}")
        try:
            self._check(info)
            self._first = self._first or info
            if info.arithmetic != self._first.arithmetic:  # since a late server's logprobs aren't checked
                raise Unsuitable(f"it has {info.arithmetic}, but the first server had {self._first.arithmetic}")
            self._replicas[server.url] = replica
            self._untried.add(server.url)  # the first version is shared out only once it is known who can send it
            for work in (server.hold(self._holder), self._sync(replica), replica.watch()):
                replica.spawn(work)
            await replica.ended.wait()
            if not isinstance(error := replica.error, ServerError):
                error = ServerError(f"its reply was not understood: {error!r}")
            if replica.requests:  # so that servers which take weights but never answer can't take turns for ever
                self._note(server.url, error)
                self._give_up_if_late()
            raise error
        finally:
            self._replicas.pop(server.url, None)
            await replica.stop()
            self.notify()
            with contextlib.suppress(ServerError):
                await server.post("release", seconds=_RELEASE_SECONDS)

    async def _sync(self, replica: Replica) -> None:
        """Stages each version as soon as it exists, and commits it once the work of those before it is done."""
        server, versions = replica.server, self.versions
        version: int | None = None  # that is staged
        base: Snapshot | None = None  # its weights: a late server catches up by one delta, however many steps it missed
        await self.senders.probe(server, replica.info.instance)
        self._untried.discard(server.url)
        self.notify()
        while True:
            await self.until(lambda: versions.after(version))  # noqa: B023
            snapshot = versions.after(version)
            assert snapshot
            with self._timed(server):
                sent = await self.senders.stage(server, snapshot, base)
            self._sent_bytes += sent
            version, base = snapshot.version, snapshot
            await self.until(lambda: self.in_flight or versions.oldest >= snapshot.version)  # noqa: B023
            if version < versions.oldest:
                continue
            with self._timed(server):
                replica.is_loading = True
                await server.commit(version, snapshot.nbytes)
                replica.is_loading = False
            if self._errors.pop(server.url, None) and not self.is_starting:
                _log.warning("The vLLM server at %s has joined, with the weights of step %d.", server.url, version)
            replica.version, replica.last_progress = version, time.monotonic()
            self.is_stranded = False  # by the next tick a step may have ended, and would be saved for nothing
            self.notify()

    @contextlib.contextmanager
    def _timed(self, server: Server) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._sync_seconds[server.url] += time.perf_counter() - start

    def _tick(self) -> None:
        self.is_stranded = bool(self._waiting) and not self.up()
        if self._local and (error := self._local.failure(has_answered=bool(self._first))):
            self._fail(error)
        if self.is_stranded and not (self._local and not self._first):  # the local server's start has its own deadline
            self._give_up_if_late()
        self.notify()

    def _give_up_if_late(self) -> None:
        """An outage begins with a failure, and ends with any token. A server that came in time may finish its sync."""
        now, seconds = time.monotonic(), self._wait_seconds
        self._outage_start = self._outage_start or now
        deadline = self._outage_start + seconds
        syncing = (r for r in self._replicas.values() if r.version is None and not r.ended.is_set())
        if now > deadline and not any(replica.admitted < deadline for replica in syncing):
            reasons = "".join(f"\n  {url}: {error}" for url, error in self._errors.items())
            message = (
                f"No vLLM server has worked for {seconds:g} s (rollout.wait_seconds), of {self._addresses}."
                f"{reasons}\nStart one with `jaxrl-llm serve MODEL`, or correct the address, and run the same command."
            )
            self._fail(ServerError(message))

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self.notify()


def _api_key() -> str:
    key = os.environ.get("VLLM_API_KEY", "")
    if not (key.isascii() and key.isprintable()):
        raise UserError("VLLM_API_KEY holds a line break or another character that can't go in an HTTP header.")
    return key
