"""The server's copy of the weights in host memory: where an upload is staged and checked, and what a delta patches.

The engine reads it only during a commit, so a failed upload costs the mirror's content and nothing else.
"""

import asyncio
import bisect
import ctypes
import dataclasses
import itertools
import math
import mmap
import os
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_llm.vllm_plugin import wire

Shape = tuple[int, ...]
_IDLE_SECONDS = 60
_MFD_CLOEXEC = 1


class Refusal(Exception):
    """Becomes an HTTP reply."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _memory_file(name: str) -> int:
    """Calls libc, since a Python built for an old glibc, such as conda's, has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"Can't make the weights' mirror: {os.strerror(ctypes.get_errno())}")
    return descriptor


@dataclasses.dataclass
class _Upload:
    name: str  # of this attempt, so that a share of an abandoned one can't join the next
    label: str
    base: str | None  # what the mirror held when it was announced
    missing: int  # bytes that haven't arrived and been checked
    shares: list[range] = dataclasses.field(default_factory=list)  # that have begun
    deadlines: set[asyncio.Timeout] = dataclasses.field(default_factory=set)  # of those that are being read
    ends: list[asyncio.Event] = dataclasses.field(default_factory=list)

    async def stop(self) -> None:
        """Returns once nothing of it writes to the mirror."""
        while self.deadlines:
            self.deadlines.pop().reschedule(0)
        for end in self.ends:
            await end.wait()


class Mirror:
    def __init__(self, shapes: Mapping[str, Shape], dtype: str) -> None:
        self._shapes, self._dtype, self._item_bytes = dict(shapes), dtype, wire.ITEM_BYTES[dtype]
        room = sum(map(math.prod, shapes.values())) * wire.ITEM_BYTES["float32"]  # only what is written takes memory
        # Unlike a file in /dev/shm it is freed however the server ends, and a container's limit doesn't apply.
        name = f"jaxrl_llm-{uuid.uuid4().hex}"
        descriptor = _memory_file(name)
        os.ftruncate(descriptor, room)
        self.location = {"path": f"/proc/{os.getpid()}/fd/{descriptor}", "name": name}
        self._memory = memoryview(mmap.mmap(descriptor, room))
        self._tensors: Sequence[wire.Tensor] = []
        self._starts, self._size = list[int](), 0
        self._upload: _Upload | None = None
        self.label: str | None = None  # set only while the content is whole and checked

    async def announce(self, label: str, tensors: Sequence[wire.Tensor]) -> str:
        """Checks what the next upload will hold, notes its order, and names it. No share may begin meanwhile."""
        given = {name: shape for name, shape, _ in tensors}
        problems = [f"{name} is missing" for name in self._shapes if name not in given]
        problems += [
            f"{name} has shape {shape}, not {self._shapes[name]}" if name in self._shapes else f"{name} is unknown"
            for name, shape in given.items()
            if shape != self._shapes.get(name)
        ]
        if len(given) != len(tensors):
            problems.append("a tensor is named twice")
        problems += [
            f"{name} has type {dtype}, not {self._dtype}"
            for name, _, dtype in tensors
            if dtype not in (self._dtype, "float32")
        ]
        if problems:
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            raise Refusal(422, f"the weights don't fit the model that it serves: {'; '.join(problems[:5])}{more}")
        if self._upload:
            await self._upload.stop()
        if tensors != self._tensors:
            self.label = None
        *self._starts, self._size = itertools.accumulate((tensor.nbytes for tensor in tensors), initial=0)
        self._upload, self._tensors = _Upload(uuid.uuid4().hex, label, self.label, self._size), tensors
        return self._upload.name

    def contents(self) -> dict[str, Any]:
        return {"tensors": [(*tensor, start) for tensor, start in zip(self._tensors, self._starts, strict=True)]}

    async def receive(
        self, name: str, label: str, base: str | None, share: range, chunks: AsyncIterator[bytes]
    ) -> None:
        """Reads the bytes `share` of the upload `name`. `base` labels the weights that any patches apply to."""
        upload = self._admit(name, label, base, share)
        self.label = None
        upload.shares.append(share)
        upload.ends.append(end := asyncio.Event())
        reader, position, checks, deadline = _Reader(chunks), share.start, [], asyncio.timeout(None)
        try:
            async with deadline:
                upload.deadlines.add(deadline)
                while position < share.stop:
                    header = await self._read_header(reader, position, share, patches=base is not None)
                    patch = bytearray(header.payload_size) if header.is_patch else None
                    await reader.fill(self._memory[position:][: header.size] if patch is None else memoryview(patch))
                    checks.append(asyncio.create_task(asyncio.to_thread(self._apply_and_check, header, patch)))
                    position += header.size
                if await reader.more():
                    raise self._too_large(share)
        except (EOFError, TimeoutError):
            where = self._tensors_at(min(position, share.stop - 1), 1)
            raise Refusal(400, f"the upload stopped short, in {where}") from None
        finally:
            upload.deadlines.discard(deadline)
            # A thread that outlived its upload could write into the next one's checked bytes.
            checked = asyncio.gather(*checks, return_exceptions=True)
            checked.add_done_callback(lambda _: end.set())
            failures = await asyncio.shield(checked)
        for failure in filter(None, failures):
            raise failure
        upload.missing -= len(share)
        if not upload.missing and upload is self._upload:
            self.label = label

    def _admit(self, name: str, label: str, base: str | None, share: range) -> _Upload:
        if not (upload := self._upload) or (name, label) != (upload.name, upload.label):
            raise Refusal(400, f"this upload of {label} is not the one that was last announced")
        if base is not None and base != upload.base:
            raise Refusal(400, f"the delta is from {base}, but the server holds {upload.base}")
        if share.stop > self._size:
            raise self._too_large(share)
        if not 0 <= share.start < share.stop or share.start % self._item_bytes:
            raise Refusal(400, f"bytes {share.start} to {share.stop} are not a share of the weights")
        if any(share.start < other.stop and other.start < share.stop for other in upload.shares):
            raise Refusal(400, f"two shares of the upload overlap, in {self._tensors_at(share.start, len(share))}")
        return upload

    async def _read_header(self, reader: "_Reader", position: int, share: range, patches: bool) -> wire.Header:
        data = bytearray(wire.HEADER_BYTES)
        await reader.fill(memoryview(data))
        header = wire.Header.unpack(data)
        if header.start + max(header.size, header.payload_size) > share.stop:
            raise self._too_large(share)
        if header.start > position:
            raise Refusal(400, f"the upload lacks {self._tensors_at(position, header.start - position)}")
        sized = patches and header.payload_size < header.size if header.is_patch else header.payload_size == header.size
        if header.start < position or not sized or not header.size or header.size % self._item_bytes:
            raise Refusal(400, f"the upload has a malformed frame at {self._tensors_at(position, 1)}")
        return header

    def _apply_and_check(self, header: wire.Header, patch: bytearray | None) -> None:
        values = np.frombuffer(self._memory[header.start :][: header.size], f"<u{self._item_bytes}")
        try:
            if patch is not None:
                wire.apply_patch(values, patch)
            if wire.checksum(values) != header.checksum:
                raise ValueError("the checksum is wrong")
        except ValueError as error:
            raise Refusal(400, f"{error}, in {self._tensors_at(header.start, header.size)}") from None

    def _tensors_at(self, start: int, size: int) -> str:
        first, last = (self._tensors[bisect.bisect(self._starts, at) - 1].name for at in (start, start + size - 1))
        return first if first == last else f"{first} to {last}"

    def _too_large(self, share: range) -> Refusal:
        return Refusal(413, f"the upload goes past byte {min(share.stop, self._size)} of the model's {self._size}")


class _Reader:
    """Copies a stream's chunks straight to where they belong."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    async def more(self) -> bool:
        while not self._rest:
            async with asyncio.timeout(_IDLE_SECONDS):
                if (chunk := await anext(self._chunks, None)) is None:
                    return False
            self._rest = memoryview(chunk)
        return True

    async def fill(self, target: memoryview) -> None:
        while target:
            if not await self.more():
                raise EOFError
            count = min(len(target), len(self._rest))
            target[:count] = self._rest[:count]
            target, self._rest = target[count:], self._rest[count:]
