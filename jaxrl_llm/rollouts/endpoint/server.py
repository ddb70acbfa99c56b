"""The HTTP server. A request's key says who answers it."""

import asyncio
import contextlib
import os
import resource
import socket
import urllib.request
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

from aiohttp import web

from jaxrl_llm.errors import UserError
from jaxrl_llm.rollouts.endpoint import responses
from jaxrl_llm.rollouts.endpoint.requests import ApiError, Query, read_query

Answer = Callable[[Query], Awaitable[Sequence[responses.Choice]]]
ANY_KEY = ""
MOST_BYTES = 8 << 20  # of a body: some two million tokens
_BODY_SECONDS, _IDLE_SECONDS, _CLOSE_SECONDS = 60, 120, 30
_BACKLOG, _FILES = 4096, 2**16
_ROUTES = {
    ("POST", "/v1/chat/completions"): "chat",
    ("POST", "/v1/completions"): "text",
    ("GET", "/v1/models"): "models",
}


class _Holder(NamedTuple):
    answer: Answer
    tasks: set[asyncio.Future[Any]]


class Endpoint:
    """It runs on the event loop of the sampler's agents, which `start` is called from. So nothing needs a lock."""

    def __init__(self, model: str, host: str = "127.0.0.1", port: int = 0) -> None:
        self.model, self._address, self.url = model, (host, port), ""
        self._holders: dict[str, _Holder] = {}
        self._socket: socket.socket | None = None
        self._started: asyncio.Task[web.BaseRunner] | None = None

    def listen(self) -> None:
        """Binds the port. Call it early, so that a port in use stops a run before its weights are loaded."""
        (host, port), is_v6 = self._address, ":" in self._address[0]
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET)
        except (OSError, OverflowError) as error:
            raise UserError(f"Can't listen on {host}, port {port}: {error}.") from error
        name = socket.gethostname() if host in ("0.0.0.0", "::") else host
        self.url = f"http://{f'[{name}]' if ':' in name else name}:{self._socket.getsockname()[1]}/v1"
        _bypass_proxies(name)
        _allow_many_files()

    async def start(self) -> None:
        self._started = self._started or asyncio.create_task(self._serve())
        await asyncio.shield(self._started)

    @contextlib.contextmanager
    def admitting(self, key: str, answer: Answer) -> Iterator[None]:
        """After the block the key is refused, also for requests that are under way."""
        self._holders[key] = _Holder(answer, set())
        try:
            yield
        finally:
            for task in self._holders.pop(key).tasks:
                task.cancel()

    def close(self) -> None:
        """Call it from another thread than the event loop's."""

        async def stop(started: asyncio.Task[web.BaseRunner]) -> None:
            await (await started).cleanup()

        started, listener = self._started, self._socket
        self._started = self._socket = None
        with contextlib.suppress(TimeoutError), listener or contextlib.nullcontext():
            if started and started.get_loop().is_running():
                asyncio.run_coroutine_threadsafe(stop(started), started.get_loop()).result(_CLOSE_SECONDS)

    async def _serve(self) -> web.BaseRunner:
        assert self._socket
        app = web.Application(client_max_size=MOST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        options: dict[str, Any] = {"access_log": None, "keepalive_timeout": _IDLE_SECONDS, "shutdown_timeout": 1}
        await (runner := web.AppRunner(app, handler_cancellation=True, **options)).setup()
        await web.SockSite(runner, self._socket, backlog=_BACKLOG).start()
        return runner

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            return await self._respond(request)
        except ApiError as error:
            return web.json_response(error.body, status=error.status)

    async def _respond(self, request: web.Request) -> web.Response:
        key = request.headers.get("Authorization", "").partition(" ")[2].strip()
        self._holder(key)  # a wrong key is refused before the body is read
        model = {"id": self.model, "object": "model", "created": 0, "owned_by": "jaxrl_llm"}
        if request.method == "GET" and request.path.startswith("/v1/models/"):
            return web.json_response(model)
        if not (route := _ROUTES.get((request.method, request.path.rstrip("/")))):
            served = ", ".join(" ".join(x) for x in _ROUTES)
            hint = " Have the client use chat completions." * request.path.startswith("/v1/responses")
            raise ApiError(f"This endpoint serves {served}.{hint}", "unknown_url", status=404)
        if route == "models":
            return web.json_response({"object": "list", "data": [model]})
        query = read_query(await _body(request), is_chat=route == "chat")
        answer, tasks = self._holder(key)  # again, since its episode may have ended meanwhile
        tasks.add(task := asyncio.ensure_future(answer(query)))
        try:
            await asyncio.wait([task])
        finally:  # the client may have hung up
            task.cancel()
            tasks.discard(task)
        if task.cancelled():
            raise ApiError("The key's episode has ended.", "invalid_api_key", status=401)
        write, kind = (responses.events, "text/event-stream") if query.stream else (responses.whole, "application/json")
        return web.Response(body=write(query, task.result(), self.model), content_type=kind)

    def _holder(self, key: str) -> _Holder:
        if holder := self._holders.get(key) or self._holders.get(ANY_KEY):
            return holder
        raise ApiError("The API key is wrong, or its episode has ended.", "invalid_api_key", status=401)


async def _body(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(f"The body is over {MOST_BYTES >> 20} MiB.", "request_too_large", status=413) from None
    except web.RequestPayloadError as error:
        raise ApiError(f"The body can't be read: {error}", "invalid_json") from None
    except TimeoutError:
        raise ApiError(f"The body took over {_BODY_SECONDS} s to arrive.", "timeout", status=408) from None


def _bypass_proxies(host: str) -> None:
    """HTTP clients would send their keys and prompts to the environment's proxy, even for a loopback address."""
    proxies = urllib.request.getproxies_environment()
    if proxies.keys() & {"http", "all"} and not urllib.request.proxy_bypass(host):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, [proxies.get("no"), host]))


def _allow_many_files() -> None:
    """Both ends of each connection may be in this process, and the usual limit is 1,024."""
    with contextlib.suppress(OSError, ValueError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := _FILES if hard == resource.RLIM_INFINITY else min(_FILES, hard)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
