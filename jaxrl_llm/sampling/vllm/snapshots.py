"""Snapshots of the weights in host memory: how they are taken, how long they are kept, and how they are sent."""

import asyncio
import collections
import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrl_llm.models.gather import Piece, cut, gather
from jaxrl_llm.models.hf.names import kept_dtype
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.weights import hf_shapes
from jaxrl_llm.parallel import hosts
from jaxrl_llm.sampling.vllm.memory import SnapshotMemory
from jaxrl_llm.sampling.vllm.server import Server
from jaxrl_llm.vllm_plugin import wire

_BUCKET_BYTES = 2**22
_BUCKETS_WAITING = 32
_WRITE_BYTES = 2**18


class Bucket(NamedTuple):
    piece: Piece
    offset: int  # in the piece. This and the rest are in bytes
    start: int  # in the model
    size: int


@dataclasses.dataclass(eq=False)
class Snapshot:
    """This host's share of one version of the weights, in its memory. It stays sendable after the trainer moves on."""

    version: int
    dtype: str  # the server's
    tensors: list[wire.Tensor]
    senders: list[int]  # the hosts that have a share
    share: range  # of the model's bytes
    frames: dict[int, Future[wire.Frame]]  # by their first byte, each ready as soon as its bucket has been copied
    threads: Executor
    _deltas: dict[int, list[asyncio.Task[wire.Frame]]] = dataclasses.field(default_factory=dict)  # by their base

    @property
    def nbytes(self) -> int:
        """The size of the whole model, not of this host's share."""
        return sum(tensor.nbytes for tensor in self.tensors)

    async def send(self, server: Server, upload: str, base: "Snapshot | None") -> int:
        """Adds the share to an upload, for a server that holds `base`. Returns the bytes sent."""
        route = f"weights/{self.version}?upload={upload}&start={self.share.start}&stop={self.share.stop}"
        if base:
            await server.put(f"{route}&base={base.version}", _body(delta := self._delta_from(base)), size=None)
            return sum(frame.result().nbytes for frame in delta)
        size = len(self.share) + len(self.frames) * wire.HEADER_BYTES
        await server.put(route, _body(list(map(asyncio.wrap_future, self.frames.values()))), size)
        return size

    def _delta_from(self, base: "Snapshot") -> list[asyncio.Task[wire.Frame]]:
        """A delta is computed once, for all the servers that hold `base`."""
        loop, item_bytes = asyncio.get_running_loop(), wire.ITEM_BYTES[self.dtype]

        async def delta_frame(old: Future[wire.Frame] | None, new: Future[wire.Frame]) -> wire.Frame:
            after = await asyncio.wrap_future(new)
            if not old:  # it was in another host's share
                return after
            before = await asyncio.wrap_future(old)
            return await loop.run_in_executor(self.threads, wire.delta_frame, before, after, item_bytes)

        if base.version not in self._deltas:
            pairs = ((base.frames.get(start), frame) for start, frame in self.frames.items())
            self._deltas[base.version] = [loop.create_task(delta_frame(*pair)) for pair in pairs]
        return self._deltas[base.version]


class Versions:
    """The snapshots that are still needed, and which of them a server should get next."""

    def __init__(self) -> None:
        self._live: dict[int, Snapshot] = {}  # from the oldest that has unfinished work to the newest
        self._users: collections.Counter[int] = collections.Counter()

    @property
    def oldest(self) -> int:
        return min(self._live)

    @property
    def newest(self) -> int:
        return max(self._live)

    def add(self, snapshot: Snapshot) -> None:
        self._live[snapshot.version] = snapshot
        self._retire()

    @contextlib.contextmanager
    def using(self, version: int) -> Iterator[None]:
        self._users[version] += 1
        try:
            yield
        finally:
            self._users -= collections.Counter([version])
            self._retire()

    def after(self, version: int | None) -> Snapshot | None:
        """What to send to a server that has staged `version`. That is None if it has staged none of this run's."""
        return next((s for s in self._live.values() if version is None or s.version > version), None)

    def _retire(self) -> None:
        while len(self._live) > 1 and self.oldest not in self._users:
            del self._live[self.oldest]


class SnapshotMaker:
    """The devices convert one piece while the last is copied to the host, and threads make frames of those before."""

    def __init__(self, memory_bytes: int = 0) -> None:
        self._threads = ThreadPoolExecutor(min(8, max(1, (os.cpu_count() or 1) // 2)), "jaxrl_llm-frames")
        self._memory = SnapshotMemory(memory_bytes)

    def capture(
        self, model: Model, version: int, dtype: str, senders: Sequence[int], publish: Callable[[Snapshot], object]
    ) -> None:
        """Every host calls it. It calls `publish` at once, so that sending overlaps the rest of the capture."""
        shares = assign_buckets(cut(model.spec, jnp.dtype(dtype)), senders)
        own, by_piece = shares.get(hosts.index(), []), dict[Piece, list[Bucket]]()
        frames: dict[int, Future[wire.Frame]] = {bucket.start: Future() for bucket in own}
        for bucket in own:
            frames[bucket.start].set_running_or_notify_cancel()  # so that one server's failure can't cancel it for all
            by_piece.setdefault(bucket.piece, []).append(bucket)
        share = range(own[0].start, own[-1].start + own[-1].size) if own else range(0)
        self._memory.reclaim(share.start)
        shapes = hf_shapes(model.spec.arch)
        tensors = [wire.Tensor(name, shape, kept_dtype(name, jnp.dtype(dtype)).name) for name, shape in shapes.items()]
        publish(Snapshot(version, dtype, tensors, list(shares), share, frames, self._threads))

        def make_frame(bucket: Bucket, piece: np.ndarray) -> None:
            try:
                bits = piece.reshape(-1).view(np.uint8)[bucket.offset :][: bucket.size].view(f"<u{piece.itemsize}")
                frames[bucket.start].set_result(wire.whole_frame(bucket.start, self._memory.keep(bucket.start, bits)))
            except BaseException as error:
                frames[bucket.start].set_exception(error)

        pieces, waiting = gather_order(shares.values()), collections.deque[Future[None]]()
        for piece, values in zip(pieces, gather(model.for_jit(), pieces, by_piece), strict=True):
            for bucket in by_piece.get(piece, ()):
                waiting.append(self._threads.submit(make_frame, bucket, values))
                if len(waiting) > _BUCKETS_WAITING:  # each holds on to its piece
                    waiting.popleft().result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._memory.close()


def assign_buckets(pieces: Sequence[Piece], senders: Sequence[int]) -> dict[int, list[Bucket]]:
    """Gives each host consecutive buckets, within one bucket of an even share. A tiny model may leave some out."""
    total, start, shares = sum(piece.nbytes for piece in pieces), 0, dict[int, list[Bucket]]()
    for piece in pieces:
        for offset in range(0, piece.nbytes, _BUCKET_BYTES):
            size = min(_BUCKET_BYTES, piece.nbytes - offset)
            host = senders[(start + size // 2) * len(senders) // total]
            shares.setdefault(host, []).append(Bucket(piece, offset, start, size))
            start += size
    return shares


def gather_order(shares: Iterable[Sequence[Bucket]]) -> list[Piece]:
    """Interleaves the shares' pieces, so that every host can send from the start."""
    places = [(bucket.start - share[0].start, bucket.piece) for share in shares for bucket in share]
    return list(dict.fromkeys(piece for _, piece in sorted(places)))


async def _body(frames: Sequence[asyncio.Future[wire.Frame]]) -> AsyncIterator[bytes | memoryview]:
    for frame in frames:
        header, payload = await asyncio.shield(frame)  # other servers may wait for it too
        yield header.pack()
        for start in range(0, len(payload), _WRITE_BYTES):
            yield payload[start : start + _WRITE_BYTES]
