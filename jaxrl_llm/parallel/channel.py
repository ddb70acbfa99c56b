"""Messages between hosts, through the key-value store of JAX's coordinator.

A wait here lasts only while the other host lives: JAX ends every process once one has missed its heartbeats.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import msgpack
import numpy as np
from jax.experimental import multihost_utils

from jaxrl_llm.errors import EpisodeError, HostError, RewardError, ServerError, StorageError, UserError

_WAKE_MILLISECONDS = 500  # for signal handlers, and to look for failures
_BLOCK = 256  # messages that are deleted together
_LARGEST_MESSAGE = 2**20  # in bytes. A larger one goes by the devices' network, rather than once for each host
_CHUNK_BYTES = 2**24
_ERRORS = UserError, StorageError, ServerError, RewardError, EpisodeError, HostError


class HostChannel:
    """For one call of `fit`. Messages are numbered, so every host has to make the same calls in the same order."""

    def __init__(self, client: Any, index: int, count: int, name: str, timeout_seconds: float) -> None:
        self.index, self.count = index, count
        self._client, self._name, self._timeout_seconds = client, name, timeout_seconds
        self._messages = self._deleted_blocks = 0

    def send(self, value: Any) -> None:
        try:
            data = _pack(value)
        except (TypeError, ValueError, OverflowError) as error:
            self.send_error(error)
            raise
        if len(data) <= _LARGEST_MESSAGE:
            self._send("value", data)
        else:
            self._send("size", len(data))
            _broadcast(data, is_source=True)

    def send_error(self, error: BaseException) -> None:
        self._send("error", self._describe(error))

    def receive(self) -> Any:
        kind, content = _unpack(self._wait_for(self._next_key()))
        if self._messages % _BLOCK == 0:
            self._set(f"read/{self.index}", _pack(self._messages // _BLOCK))
        if kind == "error":
            raise _rebuild(*content)
        return _unpack(content if kind == "value" else _broadcast(bytes(content), is_source=False))

    def post(self, value: Any) -> str:
        """Leaves this host's value for the leader, and returns the folder of keys that `collect` takes."""
        self._set(f"posted/{self._messages}/{self.index}", _pack(value))
        return f"posted/{self._messages}"

    def collect(self, folder: str) -> list[Any]:
        values = [_unpack(self._wait_for(f"{folder}/{host}")) for host in range(self.count)]
        self._client.key_value_delete(f"{self._name}/{folder}")
        return values

    def mailbox(self) -> "Mailbox":
        """Every host opens it at the same point. Two mailboxes need a message between them, to differ in name."""
        return Mailbox(self, f"mail/{self._messages}")

    def announce_signal(self, number: int) -> None:
        self._set(f"signals/{self.index}", _pack(number))

    def announced_signal(self) -> int | None:
        return min(self._values("signals"), default=None)

    def announce_failure(self, error: BaseException) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the coordinator may be what has gone
            self._set(f"failures/{self.index}", _pack(self._describe(error)))

    def raise_any_failure(self) -> None:
        for failure in self._values("failures"):
            raise _rebuild(*failure)

    def all_arrive(self) -> bool:
        try:
            if self._values("failures"):
                return False
            self._client.wait_at_barrier(f"{self._name}/stop/{self._messages}", int(self._timeout_seconds * 1000))
        except jax.errors.JaxRuntimeError:
            return False
        self._messages += 1  # a barrier's name is used once
        return True

    def _send(self, kind: str, content: Any) -> None:
        self._set(self._next_key(), _pack([kind, content]))
        if self._messages % _BLOCK == 0 and len(read := self._values("read")) == self.count - 1:
            for block in range(self._deleted_blocks, min(read)):
                self._client.key_value_delete(f"{self._name}/messages/{block}")
            self._deleted_blocks = min(read)

    def _next_key(self) -> str:
        self._messages += 1
        return "messages/{}/{}".format(*divmod(self._messages - 1, _BLOCK))

    def _wait_for(self, key: str) -> bytes:
        failures: list[Any] = []
        while (data := self._look_for(key)) is None:
            if failures:  # only after one more look, since a host fails after its last message
                raise _rebuild(*failures[0])
            failures = self._values("failures")
        return data

    def _look_for(self, key: str) -> bytes | None:
        try:
            return self._client.blocking_key_value_get_bytes(f"{self._name}/{key}", _WAKE_MILLISECONDS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise HostError(f"Lost the coordinator, on host 0: {str(error).splitlines()[0]}") from error
        return None

    def _set(self, key: str, data: bytes) -> None:
        self._client.key_value_set_bytes(f"{self._name}/{key}", data, allow_overwrite=True)

    def _values(self, folder: str) -> list[Any]:
        return [_unpack(data) for _, data in self._client.key_value_dir_get_bytes(f"{self._name}/{folder}")]

    def _describe(self, error: BaseException) -> tuple[str, Any]:
        if isinstance(error, SystemExit | KeyboardInterrupt):
            return type(error).__name__, getattr(error, "code", None)
        known = next((kind.__name__ for kind in _ERRORS if isinstance(error, kind)), None)
        text = str(error) if known else f"{type(error).__name__}: {error}"
        return known or "HostError", text if text.startswith("On host ") else f"On host {self.index}: {text[:5000]}"


class Mailbox:
    """Messages from any host to any other, at any time, for other threads than the loop's. One thread receives."""

    def __init__(self, channel: HostChannel, name: str) -> None:
        self._channel, self._name, self._received = channel, name, 0

    def send(self, host: int, value: Any) -> None:
        channel = self._channel
        with self._announcing():
            number = channel._client.key_value_increment(f"{channel._name}/{self._name}/{host}/count", 1)
            channel._set(f"{self._name}/{host}/{number}", _pack(value))

    def receive(self) -> Any:
        """The next message, or None if none comes for a moment. Raises once any host has failed."""
        channel, key = self._channel, f"{self._name}/{self._channel.index}/{self._received + 1}"
        with self._announcing():
            if (data := channel._look_for(key)) is not None:
                self._received += 1
                channel._client.key_value_delete(f"{channel._name}/{key}")
                return _unpack(data)
        try:
            channel.raise_any_failure()
        except (SystemExit, KeyboardInterrupt):  # which only the loop's thread may raise
            raise HostError("Another host has stopped.") from None
        return None

    @contextlib.contextmanager
    def _announcing(self) -> Iterator[None]:
        """Another host would wait for ever for a message that was lost."""
        try:
            yield
        except Exception as error:
            self._channel.announce_failure(error)
            raise


def _rebuild(kind: str, argument: Any) -> BaseException:
    return next(x for x in (*_ERRORS, SystemExit, KeyboardInterrupt) if x.__name__ == kind)(argument)


def _broadcast(data: bytes, is_source: bool) -> bytes:
    """Chunks have one size, so that this compiles once. On a TPU the leader need not be JAX's process 0."""
    chunks = []
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = np.frombuffer(data[start : start + _CHUNK_BYTES].ljust(_CHUNK_BYTES, b"\0"), np.uint32)
        with jax.set_mesh(None):
            chunks.append(multihost_utils.broadcast_one_to_all(chunk, is_source).tobytes())
    return b"".join(chunks)[: len(data)]


def _pack(value: Any) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogatepass")


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogatepass", strict_map_key=False)
