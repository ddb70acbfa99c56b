"""Caches one model's logprobs by a hash of the tokens, so the data's order, seed and name don't matter."""

import hashlib
import logging
import uuid
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from jaxrl_llm import storage
from jaxrl_llm.data.batch import Example
from jaxrl_llm.parallel import hosts
from jaxrl_llm.training.logprobs import Logprobs

_KEY_BYTES = 16


class LogprobCache:
    """Held in host memory. Files in `folder` are written whole and never changed, so runs may share it."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._known: dict[bytes, np.ndarray] = {}
        self._unsaved: list[bytes] = []
        if not folder:
            return
        # The leader's listing, since every host has to find the same logprobs missing.
        for name in hosts.on_leader(lambda: [x.name for x in storage.children(folder) if x.suffix == ".safetensors"]):
            try:
                stored = safetensors.numpy.load((path := folder / name).read_bytes())
                if "crc32" in stored and stored["crc32"] != _crc(stored):
                    raise ValueError("it doesn't match its checksum")
                values = np.split(stored["logprobs"], stored["ends"][:-1])
                self._known |= dict(zip(map(bytes, stored["keys"]), values, strict=True))
            except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
                logging.getLogger(__name__).warning("Ignoring %s, which is damaged: %s", path, error)
        hosts.agree({"the replies in reference.cache, which they have to share": len(self._known)})

    def read(self, examples: Sequence[Example]) -> Logprobs:
        return [self._known[_key(example)] for example in examples]

    def fill(self, examples: Sequence[Example], compute: Callable[[Sequence[Example]], Logprobs]) -> Logprobs:
        """Returns the examples' logprobs, and computes only those that are missing."""
        missing = {key: example for example in examples if (key := _key(example)) not in self._known}
        if missing:
            # Copies, since each is a view that would keep its whole micro-batch alive.
            self._known |= zip(missing, map(np.array, compute(list(missing.values()))), strict=True)
            self._unsaved += missing
        return self.read(examples)

    def save(self) -> None:
        if not (self._folder and self._unsaved and hosts.is_leader()):
            return
        values = [self._known[key] for key in self._unsaved]
        tensors = {
            "keys": np.frombuffer(b"".join(self._unsaved), np.uint8).reshape(-1, _KEY_BYTES),
            "ends": np.cumsum([len(value) for value in values]),
            "logprobs": np.concatenate(values),
        }
        tensors["crc32"] = np.array([_crc(tensors)])
        with storage.storing(self._folder):
            storage.make_folder(self._folder)
        storage.replace(self._folder / f"{uuid.uuid4().hex}.safetensors", safetensors.numpy.save(tensors))
        self._unsaved = []


def _crc(tensors: Mapping[str, np.ndarray]) -> int:
    return zlib.crc32(b"".join(tensors[name].tobytes() for name in ("keys", "ends", "logprobs")))


def _key(example: Example) -> bytes:
    content = example.tokens.astype("<i4").tobytes() + np.asarray(example.loss_mask, bool).tobytes()
    return hashlib.blake2b(content, digest_size=_KEY_BYTES).digest()
