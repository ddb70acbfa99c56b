"""The plugin's HTTP routes, and the guards on all of the server's."""

import argparse
import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, State
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from jaxrl_llm.vllm_plugin import NAME, experts, kept, wire
from jaxrl_llm.vllm_plugin.mirror import Refusal
from jaxrl_llm.vllm_plugin.receiver import LEASE_SECONDS, Receiver
from jaxrl_llm.vllm_plugin.serve import api_keys, check_exposure

Run = Annotated[str, Header(alias=wire.RUN_HEADER, min_length=1, max_length=64)]
Holder = Annotated[str, Body(embed=True, max_length=500)]
router = APIRouter(prefix=wire.ROUTES)


class Plugin:
    name, required_tasks = NAME, ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        kept.report_in(OpenAIServingCompletion)
        experts.report_in(OpenAIServingCompletion)
        app.include_router(router)
        app.add_exception_handler(Refusal, lambda _, refusal: _reply(refusal))
        app.add_middleware(_OwnWeightsOnly)
        if keys := api_keys(app.state.args.api_key):
            app.add_middleware(_KeyRequired, keys)

    async def init_state(self, engine: EngineClient, state: State, args: argparse.Namespace) -> None:
        check_exposure(args.host, args.api_key)
        state.jaxrl_llm = Receiver(engine)
        await state.jaxrl_llm.start()


@router.post("/claim")
async def claim(request: Request, run: Run, holder: Holder) -> dict[str, Any]:
    return _receiver(request).claim(run, holder)


@router.post("/identify")
async def identify(request: Request) -> str:
    return _receiver(request).instance


@router.post("/hold")
async def hold(request: Request, run: Run, holder: Holder) -> None:
    """Renews the lease and waits. A trainer that is killed drops this connection, which frees the server at once."""
    _receiver(request).claim(run, holder)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LEASE_SECONDS / 4):
            while (await request.receive())["type"] != "http.disconnect":
                pass
        _receiver(request).release(run)


@router.post("/release")
async def release(request: Request, run: Run) -> None:
    _receiver(request).release(run)


@router.post("/weights/{version}/announce")
async def announce(request: Request, run: Run, version: int, tensors: list[wire.Tensor]) -> dict[str, Any]:
    return await _receiver(request).announce(run, version, tensors)


@router.put("/weights/{version}")
async def stage(
    request: Request, run: Run, version: int, upload: str, start: int, stop: int, base: int | None = None
) -> None:
    async def chunks() -> AsyncIterator[bytes]:
        with contextlib.suppress(ClientDisconnect):  # the mirror notices what is missing
            async for chunk in request.stream():
                yield chunk

    await _receiver(request).stage(run, upload, version, base, range(start, stop), chunks())


@router.post("/weights/{version}/commit")
async def commit(request: Request, run: Run, version: int) -> None:
    await asyncio.shield(_receiver(request).commit(run, version))  # once begun it ends, whoever is still listening


class _KeyRequired:
    """vLLM asks for its key under /v1 and a few other paths, but also generates at /invocations."""

    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app, self._has_key = app, AuthenticationMiddleware(app, keys).verify_token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"].removeprefix(scope["root_path"]) == "/health"
        app = self._app if is_open or self._has_key(Headers(scope=scope)) else _reply(Refusal(401, "it needs its key"))
        await app(scope, receive, send)


class _OwnWeightsOnly:
    """A run's requests are never answered from other weights, as they would be by a server that has restarted.

    Nor are anyone's answered from the random weights of a server that read none.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and wire.ROUTES not in scope["path"]:
            run, state = Headers(scope=scope).get(wire.RUN_HEADER), scope["app"].state
            if run and wire.parse_label(state.jaxrl_llm.loaded, run) is None:
                app = _reply(Refusal(412, "it doesn't hold this run's weights"))
            elif scope["method"] == "POST" and state.args.load_format == "dummy" and not state.jaxrl_llm.loaded:
                app = _reply(
                    Refusal(412, "it has read no weights, and awaits a trainer's. Use `vllm serve` to serve alone")
                )
        await app(scope, receive, send)


def _receiver(request: Request) -> Receiver:
    return request.app.state.jaxrl_llm


def _reply(refusal: Any) -> JSONResponse:
    return JSONResponse({"error": {"message": str(refusal)}}, refusal.status)  # the shape of vLLM's own errors
