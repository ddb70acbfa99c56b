"""One vLLM server, over HTTP."""

import asyncio
import contextlib
import dataclasses
import json
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import Any

import aiohttp

from jaxrl_llm.errors import ServerError, UserError
from jaxrl_llm.vllm_plugin import wire

_CLAIM_SECONDS = 20
_HOLD_SECONDS = 10  # how long the server keeps a `hold` waiting
_SLOWEST_LOAD = 10**8  # bytes a second, from a server's memory into its model


class Unsuitable(ServerError):
    """The server answers, but this run can't use it as it is."""


class WrongWeights(ServerError):
    """The server sampled from other weights than it was given, so its unfinished completions are suspect too."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerInfo:
    """What a server says of itself."""

    instance: str
    dtype: str
    config: dict[str, Any]  # of its model, as in config.json
    max_model_len: int
    logprobs_mode: str
    quantization: str | None
    kv_cache_dtype: str
    kv_cache_tokens: int
    max_replies: int  # that it runs at once

    @property
    def arithmetic(self) -> str:
        """The settings that decide how it rounds, written as vLLM's flags."""
        cache = self.dtype if self.kv_cache_dtype == "auto" else self.kv_cache_dtype
        return f"--dtype {self.dtype} --quantization {self.quantization} --kv-cache-dtype {cache}"


def cant_use(url: str, cause: str) -> UserError:
    return UserError(f"Can't use the vLLM server at {url}: {cause}.")


def open_session(key: str, headers: dict[str, str]) -> aiohttp.ClientSession:
    _allow_many_sockets()
    return aiohttp.ClientSession(
        headers=headers | ({"Authorization": f"Bearer {key}"} if key else {}),
        # vLLM closes an idle connection after 5 s, and a request that crosses with that would be lost.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2, ssl=ssl.create_default_context()),
        timeout=aiohttp.ClientTimeout(),  # none: the deadlines here measure lack of progress
        read_bufsize=2**24,  # the longest line, and the first event repeats the prompt
    )


@dataclasses.dataclass(frozen=True)
class Server:
    """Every method fails with a ServerError."""

    url: str
    session: aiohttp.ClientSession
    stall_seconds: float

    async def claim(self, holder: str) -> ServerInfo:
        info = await self.post("claim", {"holder": holder}, min(self.stall_seconds, _CLAIM_SECONDS))
        if not isinstance(info, dict) or info.get("protocol") != wire.PROTOCOL:
            raise Unsuitable("it runs another release of jaxrl_llm's plugin, or none. Install this release there")
        return ServerInfo(**{field.name: info[field.name] for field in dataclasses.fields(ServerInfo)})

    async def identify(self) -> str:
        """Returns its `ServerInfo.instance`. This needs the key, but not the lease."""
        return await self.post("identify", seconds=min(self.stall_seconds, _CLAIM_SECONDS))

    async def hold(self, holder: str) -> None:
        """Keeps the lease for as long as it runs, and fails as soon as the server goes."""
        while True:
            await self.post("hold", {"holder": holder}, _HOLD_SECONDS + self.stall_seconds)

    async def commit(self, version: int, size: int) -> None:
        """The server is silent while it loads, which takes a large model minutes. `hold` notices one that has gone."""
        await self.post(f"weights/{version}/commit", seconds=self.stall_seconds + size // _SLOWEST_LOAD)

    async def post(self, route: str, body: Any = None, seconds: float | None = None) -> Any:
        seconds = seconds or self.stall_seconds
        with _failures(f"no answer to {route} in {seconds:g} s"):
            async with asyncio.timeout(seconds), self._request("POST", f"{wire.ROUTES}/{route}", json=body) as response:
                return json.loads(await response.read())

    async def put(self, route: str, pieces: AsyncIterator[bytes | memoryview], size: int | None) -> None:
        """It may take any time, so long as each piece is taken within `stall_seconds`. A known size saves a copy."""
        deadline, headers = asyncio.timeout(None), {"Content-Length": str(size)} if size else {}
        connecting = aiohttp.ClientTimeout(connect=self.stall_seconds)

        async def watched() -> AsyncIterator[bytes | memoryview]:
            async for piece in pieces:
                deadline.reschedule(asyncio.get_running_loop().time() + self.stall_seconds)
                yield piece

        with _failures(f"it took no weights for {self.stall_seconds:g} s"):
            async with (
                deadline,
                self._request(
                    "PUT", f"{wire.ROUTES}/{route}", data=watched(), headers=headers, timeout=connecting
                ) as response,
            ):
                await response.read()

    async def complete(self, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """Yields each piece of each choice. There is no deadline, since a request may queue for any time."""
        with _failures("the connection timed out"):
            async with self._request("POST", "/v1/completions", json=body | {"stream": True}) as response:
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        event = json.loads(line.removeprefix(b"data: "))
                        if "error" in event:
                            raise ServerError(f"generation failed: {_message(event)}")
                        for choice in event["choices"]:
                            yield choice

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self.session.request(method, self.url + path, allow_redirects=False, **options) as response:
            if response.status != 200:
                raise _error(response.status, await response.content.read(2**16))
            yield response


def _allow_many_sockets() -> None:
    """Each request takes a socket, and one server can run enough at once to reach the usual limit on open files."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource  # not on Windows

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2**16) if hard == resource.RLIM_INFINITY else hard, hard))


def _error(status: int, body: bytes) -> ServerError:
    try:
        message = _message(json.loads(body))
    except ValueError:
        message = ascii(body[:200].decode(errors="replace"))
    if status in (401, 403):
        return Unsuitable("it refused the API key. Set VLLM_API_KEY to the server's")
    if status in (404, 405) or 300 <= status < 400:
        return Unsuitable(f"it doesn't have jaxrl_llm's routes (HTTP {status}). Start it with `jaxrl-llm serve MODEL`")
    return Unsuitable(message) if status == 422 else ServerError(f"{message} (HTTP {status})")


def _message(reply: Any) -> str:
    match reply:
        case {"error": {"message": str(message)}} if message.isprintable():
            return message[:1000]
    return ascii(reply)[:1000]


@contextlib.contextmanager
def _failures(if_late: str) -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientConnectorCertificateError as error:
        raise Unsuitable(
            f"its certificate is not trusted: {error.certificate_error}. SSL_CERT_FILE can name your own authority's"
        ) from error
    except TimeoutError:
        raise ServerError(if_late) from None
    except (aiohttp.ClientError, OSError) as error:
        raise ServerError(str(error) or type(error).__name__) from error
    except ValueError as error:
        raise ServerError(f"its reply is not JSON: {error}") from error
