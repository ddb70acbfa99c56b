"""How weights travel. A model is its tensors' bytes end to end, cut into buckets, each sent as one frame.

A frame holds its bucket's values, or a patch to the version before. Either way its checksum is of the values.
A tensor has the server's type or float32. Patches count in words of the server's type, so a wider value is two.
An upload is one or more shares: runs of buckets, which several hosts send at once.
"""

import math
import struct
import zlib
from typing import NamedTuple, Self

import numpy as np

PROTOCOL = 4
EXPERTS = "jaxrl_llm_experts"  # in vllm_xargs it asks for the events of `experts.py`, and in those it holds the array
KEPT = "jaxrl_llm_kept"  # in vllm_xargs it asks for the counts of `kept.py`, and beside the logprobs it holds them
STOP_STRINGS = 256  # the most in a request
ROUTES = "/v1/jaxrl_llm"
RUN_HEADER = "x-jaxrl-llm-run"
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

# Values as unsigned integers, so that equal means bit for bit, for NaN and -0.0 too.
Bits = np.ndarray[tuple[int], np.dtype[np.unsignedinteger]]
_HEADER = struct.Struct("<?QQQI")
HEADER_BYTES = _HEADER.size
_SKIP = 255
_SAMPLE = 256
_TABLE_WIDTH = 1021  # a prime, so that columns don't line up with a tensor's


class Tensor(NamedTuple):
    name: str  # as in Hugging Face's files
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class Header(NamedTuple):
    is_patch: bool
    start: int  # this and the sizes are in bytes
    size: int
    payload_size: int
    checksum: int

    def pack(self) -> bytes:
        return _HEADER.pack(*self)

    @classmethod
    def unpack(cls, data: bytes | bytearray) -> Self:
        return cls(*_HEADER.unpack(data))


class Frame(NamedTuple):
    header: Header
    payload: memoryview

    @property
    def nbytes(self) -> int:
        return HEADER_BYTES + self.header.payload_size


def checksum(values: Bits) -> int:
    """The CRC-32 of the row sums and column sums of a table of 64-bit words, and of any bytes left over.

    A CRC of every byte would cost more than sending it, and vLLM's environment has no faster hash. Damage escapes
    the sums only if it cancels in every row and column, which takes at least four words.
    """
    data = values.view(np.uint8)
    cut = len(data) - len(data) % (8 * _TABLE_WIDTH)
    table = data[:cut].view("<u8").reshape(-1, _TABLE_WIDTH)
    return zlib.crc32(b"".join((table.sum(0).data, table.sum(1).data, data[cut:].data)))


def whole_frame(start: int, values: Bits) -> Frame:
    return Frame(Header(False, start, values.nbytes, values.nbytes, checksum(values)), values.data.cast("B"))


def delta_frame(before: Frame, after: Frame, item_bytes: int) -> Frame:
    """The patch from one whole frame to the other, or `after` itself if the patch wouldn't be smaller.

    A patch is a count, the changed values, and a byte for each that says how many unchanged ones come before it.
    The byte 255 passes over 255 values and changes none.
    """
    old, new = (np.frombuffer(frame.payload, f"<u{item_bytes}") for frame in (before, after))
    if len(new) > _SAMPLE**2 and np.mean(old[:: len(old) // _SAMPLE] != new[:: len(new) // _SAMPLE]) > 0.95:
        return after  # as in float32, where comparing the rest would be wasted
    differs = old != new
    if np.count_nonzero(differs) * (item_bytes + 1) >= new.nbytes:
        return after
    changed = np.flatnonzero(differs)
    skips, gaps = np.divmod(np.diff(changed, prepend=-1) - 1, _SKIP)
    steps = np.full(len(changed) + skips.sum(), _SKIP, np.uint8)
    steps[np.cumsum(skips + 1) - 1] = gaps
    patch = b"".join((len(changed).to_bytes(8, "little"), new[changed].data, steps.data))
    if len(patch) >= new.nbytes:
        return after
    return Frame(after.header._replace(is_patch=True, payload_size=len(patch)), memoryview(patch))


def apply_patch(values: Bits, patch: bytes | bytearray | memoryview) -> None:
    """Changes `values` in place. Raises ValueError if the patch is malformed."""
    count = int.from_bytes(patch[:8], "little")
    if len(patch) < 8 + count * (values.itemsize + 1):
        raise ValueError("the patch is shorter than it says")
    steps = np.frombuffer(patch, np.uint8, offset=8 + count * values.itemsize)
    changes = steps != _SKIP
    changed = (np.cumsum(steps + changes, dtype=np.int64) - 1)[changes]
    if len(changed) != count or (count and changed[-1] >= len(values)):
        raise ValueError("the patch doesn't fit its bucket")
    values[changed] = np.frombuffer(patch, values.dtype, count, offset=8)


def label(run: str, version: int) -> str:
    """What a server calls a set of weights. It differs from any other run's label, and from vLLM's own."""
    return f"{run}:{version}"


def parse_label(text: str | None, run: str) -> int | None:
    """The version, if the weights are `run`'s."""
    owner, _, version = (text or "").rpartition(":")
    return int(version) if owner == run and version.isdecimal() else None
