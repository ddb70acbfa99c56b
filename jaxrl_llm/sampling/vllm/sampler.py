"""The vLLM sampler as the loop sees it. All of its I/O happens on one event loop, in a thread of its own."""

import asyncio
import contextlib
import functools
import secrets
import socket
import tempfile
import threading
import weakref
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from jaxrl_llm import storage
from jaxrl_llm.envs import main_thread
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.model import Model
from jaxrl_llm.parallel import hosts
from jaxrl_llm.safe_text import redact
from jaxrl_llm.sampling.sampler import Agent, SamplingParams, wait_for
from jaxrl_llm.sampling.vllm import checks
from jaxrl_llm.sampling.vllm.addresses import Addresses
from jaxrl_llm.sampling.vllm.command import FITTING_LENGTH, serve_command
from jaxrl_llm.sampling.vllm.dispatch import Dispatcher
from jaxrl_llm.sampling.vllm.local import LocalServer, ServerConfig
from jaxrl_llm.sampling.vllm.pool import ServerPool
from jaxrl_llm.sampling.vllm.replica import Replica
from jaxrl_llm.sampling.vllm.server import ServerInfo
from jaxrl_llm.sampling.vllm.snapshots import SnapshotMaker

T = TypeVar("T")
_DEADLINE_SECONDS = 60  # for calls that the event loop answers at once


class VllmSampler:
    """Samples on vLLM servers, and streams the weights to them after each step.

    The leader asks for the completions, and every host that reaches the servers sends a share of the weights. The
    servers' key is each host's `VLLM_API_KEY`.

    Args:
        model: From `load_model`. Only its shape is kept: `Rollouts.next` passes on the weights.
        urls: Servers that `jaxrl-llm serve` started, as a list or comma-separated.
        urls_file: A file of more servers, one on a line. It is read again as the run goes.
        server: How to start a server of its own, if no others are named. That needs GPUs which JAX has not taken.
        in_flight: With lag, running completions go on with new weights as soon as those exist.
        stall_seconds: A server that makes no progress for this long is left out until it works.
        wait_seconds: How long to wait while no server works.
        logprob_tolerance: The largest mean difference between a server's logprobs and the trainer's that is accepted.
        snapshot_gb: GiB of each host's memory for the weights that it keeps for the servers; 0 is a third of it.
        folder: Where a server of its own writes `vllm.log`; by default a temporary one.

    Raises:
        UserError: If an address is malformed. `Rollouts` raises one for a server that fails its checks, and a
            `ServerError` when none has worked for `wait_seconds`.
    """

    runs_ahead = True

    def __init__(
        self,
        model: Model,
        urls: str | Sequence[str] = (),
        *,
        urls_file: str = "",
        server: ServerConfig | None = None,
        in_flight: bool = False,
        stall_seconds: float = 120.0,
        wait_seconds: float = 300.0,
        logprob_tolerance: float = 0.1,
        snapshot_gb: float = 0.0,
        folder: Path | None = None,
    ) -> None:
        urls = [url.strip() for url in (urls.split(",") if isinstance(urls, str) else urls) if url.strip()]
        self._spec, self._source, self._folder = model.spec, model.source, folder
        self._server = None if urls or urls_file or not hosts.is_leader() else server or ServerConfig()
        self._snapshot_bytes, self.logprob_tolerance = int(snapshot_gb * 2**30), logprob_tolerance
        self._addresses = Addresses(urls, urls_file) if hosts.is_leader() else Addresses([])
        self._make_pool = functools.partial(
            ServerPool,
            holder=redact(f"{storage.absolute(folder or Path())} on {socket.gethostname()}")[-500:],
            in_flight=in_flight,
            stall_seconds=stall_seconds,
            wait_seconds=wait_seconds,
        )
        self._stack = contextlib.ExitStack()

    def open(self, longest: int) -> None:
        """It doesn't wait for servers to start, so that the model loads meanwhile. One that answers is checked now."""
        check = functools.partial(checks.check_info, arch=self._spec.arch, longest=longest)
        with contextlib.ExitStack() as stack:
            servers = self._start_server(self._server, longest, stack) if self._server else self._addresses
            self._pool = self._make_pool(servers, hosts.on_leader(lambda: secrets.token_hex(8)), check)
            self._snapshots = SnapshotMaker(self._snapshot_bytes)
            self._dispatcher = Dispatcher(self._pool, self._spec.router_replay)
            self._version: int | None = None
            self._weight: Callable[[], object] = lambda: None
            self._dtype, self._loop = "", asyncio.new_event_loop()
            self._pool_task = self._loop.create_task(self._pool.maintain())
            self._thread = threading.Thread(target=self._loop.run_forever, name="jaxrl_llm-vllm", daemon=True)
            self._thread.start()
            stack.callback(self._stop)
            hosts.on_leader(lambda: wait_for(self._start(self._pool.tried())))
            self._stack = stack.pop_all()

    def update_weights(self, model: Model, version: int) -> None:
        self._dtype = self._dtype or hosts.on_leader(lambda: wait_for(self._start(self._pool.dtype())))
        weight = next(iter(model.trainable.values()))  # an update replaces every one
        if version == self._version and self._weight() is weight:
            return
        if self._version is not None and version <= self._version:
            raise UserError(
                f"The servers already have the weights of version {self._version}, and these are others, as version "
                f"{version}. Give new weights a higher version."
            )
        self._version, self._weight = version, weakref.ref(weight)
        senders, in_use = hosts.on_leader(lambda: self._ask(self._pool.senders.plan()))
        self._ask(self._pool.senders.keep_only(in_use))  # first, so that the new snapshot gets their memory
        self._snapshots.capture(model, version, self._dtype, senders, lambda x: self._start(self._pool.publish(x)))

    def run(self, agents: Sequence[Agent[T]], sampling: SamplingParams, concurrency: int = 0) -> Future[list[T]]:
        return self._start(self._dispatcher.run(agents, sampling, concurrency)) if hosts.is_leader() else Future()

    def run_on_each(
        self, agents: Sequence[Agent[T]], sampling: SamplingParams
    ) -> list[tuple[str, ServerInfo, list[T]]]:
        """Runs the agents once on each server, and returns its address, info and results. Only the leader calls it."""
        started = [(x, self._start(self._dispatcher.run(agents, sampling, prefer=x))) for x in self.settle()]
        return [(x.server.url, x.info, wait_for(results)) for x, results in started]

    def settle(self) -> list[Replica]:
        """The leader waits here for the last sync. After that an unsuitable server is left out, and ends no run."""
        replicas = wait_for(self._start(self._pool.settled()))
        self._pool.is_starting = False
        return replicas

    @property
    def is_stranded(self) -> bool:
        return self._pool.is_stranded

    def take_metrics(self) -> dict[str, float]:
        return self._ask(self._pool.take_metrics())

    def close(self) -> None:
        """Abandons whatever is unfinished, and frees the servers."""
        self._stack.close()

    def _start_server(self, server: ServerConfig, longest: int, stack: contextlib.ExitStack) -> LocalServer:
        assert self._source
        gpus, python = server.reserved
        name, length = str(self._source.folder.resolve()), longest if server.is_exact else FITTING_LENGTH
        own = server.memory, server.flags, self._spec.router_replay
        command = serve_command(python, name, str(self._spec.dtype), length, len(gpus), *own)
        folder: Any = stack.enter_context(
            storage.staged(self._folder) if self._folder else tempfile.TemporaryDirectory()
        )
        return stack.enter_context(contextlib.closing(LocalServer(command, gpus, Path(folder, "vllm.log"))))

    def _stop(self) -> None:
        async def cancel(tasks: set[Any]) -> None:
            for task in tasks:
                task.cancel()
            if tasks:
                await asyncio.wait(tasks, timeout=_DEADLINE_SECONDS / 3)

        async def stop() -> None:
            await cancel({self._pool_task})  # alone and first, so that nothing stops it from releasing the servers
            await cancel(asyncio.all_tasks() - {asyncio.current_task()})

        try:
            main_thread.wait(stopped := self._start(stop()), _DEADLINE_SECONDS)
            stopped.result(0)
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(_DEADLINE_SECONDS)
            self._loop.close()
            self._pool.senders.close()
            self._snapshots.close()

    def _ask(self, work: Coroutine[Any, Any, T]) -> T:
        return self._start(work).result(_DEADLINE_SECONDS)

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Work begins in the order of these calls, which is what ties a request to the sync before it."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)
