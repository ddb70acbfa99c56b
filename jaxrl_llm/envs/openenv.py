"""An OpenEnv server as an environment. An instance is one WebSocket, which to the server is one session."""

import asyncio
import contextlib
import functools
import json
import urllib.parse
from collections.abc import Callable
from typing import Any

import aiohttp

from jaxrl_llm.background import event_loop
from jaxrl_llm.envs.interface import Call, Step, ToolError, as_text
from jaxrl_llm.envs.pool import Full
from jaxrl_llm.errors import EpisodeError, brief, failure
from jaxrl_llm.safe_text import redact

_PROBE_SECONDS, _CLOSE_SECONDS = 60, 5
_LARGEST_BYTES = 2**27  # of a message
_MCP_ACTIONS = ("CallToolAction", "ListToolsAction")


def open_server(url: str, key: str) -> Callable[[], Any]:
    """Asks the server what its actions are."""
    try:
        asking = asyncio.wait_for(_actions(url), _PROBE_SECONDS)
        actions = asyncio.run_coroutine_threadsafe(asking, event_loop("http")).result()
    except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
        raise failure(f"{key}: can't read the actions of an OpenEnv server at {url}: {brief(error)}.", error) from error
    return functools.partial(OpenEnv, url, *actions)


async def _actions(url: str) -> tuple[list[dict[str, Any]], str, bool]:
    """Returns the tools, the field that takes the text if there are none, and whether the tools are MCP's."""
    async with aiohttp.ClientSession(raise_for_status=True, trust_env=True) as client:
        async with client.get(_route(url, "schema")) as response:
            schema = (await response.json())["action"]
        fields = {name: field for name, field in schema["properties"].items() if name != "metadata"}
        if schema.get("title") in _MCP_ACTIONS or (schema.get("title") == "Action" and not fields):
            request = {"jsonrpc": "2.0", "method": "tools/list", "id": 1}
            async with client.post(_route(url, "mcp"), json=request) as response:
                if error := (answer := await response.json()).get("error"):
                    raise ValueError(error["message"])
            return list(map(_mcp_tool, answer["result"]["tools"])), "", True
    for name, field in fields.items() if len(fields) == 1 else ():
        if field.get("type") == "string" and not field.keys() & {"enum", "const"}:
            return [], name, False
    parameters = {name: value for name, value in schema.items() if name not in ("title", "description")}
    parameters["properties"] = fields
    return [{"name": "act", "description": schema.get("description", "Act."), "parameters": parameters}], "", False


def _mcp_tool(tool: dict[str, Any]) -> dict[str, Any]:
    parameters = tool.get("inputSchema", tool.get("input_schema"))
    return {"name": tool["name"], "description": tool.get("description") or "", "parameters": parameters or {}}


def _route(url: str, name: str) -> str:
    parts = urllib.parse.urlsplit(url)
    path = f"{parts.path.rstrip('/').removesuffix('/ws')}/{name}"
    return parts._replace(scheme=parts.scheme.replace("ws", "http"), path=path).geturl()


class OpenEnv:
    needs_main_thread = False

    def __init__(self, url: str, tools: list[dict[str, Any]], text_field: str, is_mcp: bool) -> None:
        self.tools, self._url, self._text_field, self._is_mcp = tools, url, text_field, is_mcp
        self._server = f"the OpenEnv server at {redact(url)}"
        self._stack = contextlib.AsyncExitStack()
        self._reader: asyncio.Task[None] | None = None

    async def reset(self, **arguments: Any) -> str:
        if not self._reader or self._reader.done():  # a server may end a session that waits in the pool
            await self.close()
            await self._connect()
        own = {name: value for name, value in arguments.items() if name not in ("tools", "env_config")}
        return _shown((await self._ask("reset", own))["observation"])

    async def step(self, action: str | Call) -> Step:
        if isinstance(action, str):
            data: dict[str, Any] = {self._text_field: action}
        elif self._is_mcp:
            data = {"type": "call_tool", "tool_name": action.name, "arguments": action.args}
        else:
            data = action.args
        answer = await self._ask("step", data)
        observation = answer["observation"]
        try:
            text = _tool_result(observation) if self._is_mcp else _shown(observation)
        except ToolError as error:
            if answer.get("reward") is None and not answer.get("done"):
                raise
            text = f"Error: {error}"  # the server has a verdict of its own on the mistake
        return Step(text, answer.get("reward") or 0.0, answer.get("done", False), answer.get("metadata"))

    async def close(self) -> None:
        """The server hangs up once the session's place is free."""
        async with self._stack:
            if self._reader and not self._reader.done():
                await self._send({"type": "close"})
                await asyncio.wait([self._reader], timeout=_CLOSE_SECONDS)

    async def _connect(self) -> None:
        client = await self._stack.enter_async_context(aiohttp.ClientSession(trust_env=True))
        try:
            self._socket = await client.ws_connect(_route(self._url, "ws"), max_msg_size=_LARGEST_BYTES)
        except (aiohttp.ClientError, OSError) as error:
            raise EpisodeError(f"can't connect to {self._server}: {brief(error)}") from error
        self._answers: asyncio.Queue[str | None] = asyncio.Queue()
        self._owed, self._has_ended, self._reader = 0, False, asyncio.create_task(self._read())
        self._stack.push_async_callback(self._socket.close)

    async def _read(self) -> None:
        """Reads all the time, since that answers the server's pings while the model samples."""
        try:
            async for message in self._socket:
                if message.type is aiohttp.WSMsgType.TEXT:
                    self._answers.put_nowait(message.data)
        finally:
            self._answers.put_nowait(None)

    async def _send(self, message: dict[str, Any]) -> None:
        with contextlib.suppress(aiohttp.ClientError, OSError):  # `_ask` reports that the server hung up
            await self._socket.send_str(json.dumps(message, default=str))

    async def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        self._owed += 1
        await self._send({"type": kind, "data": data})
        while self._owed and not self._has_ended:  # the answers to late calls come first
            if (text := await self._answers.get()) is None:
                self._answers.put_nowait(None)
                raise EpisodeError(f"{self._server} hung up") from ConnectionError()
            self._owed, self._answer = self._owed - 1, json.loads(text)
            self._has_ended = self._answer["data"].get("code") == "SESSION_ERROR"  # which an action can cause
        if self._answer["type"] != "error":
            return self._answer["data"]
        error = self._answer["data"]
        if error.get("code") == "CAPACITY_REACHED":
            raise Full(f"{self._server} is full", error["max_sessions"])
        if error.get("code") == "VALIDATION_ERROR" and kind == "step":
            causes = (": ".join(map(str, [*x["loc"], x["msg"]])) for x in error.get("errors", ()))
            raise ToolError(f"bad action: {'; '.join(causes)}.")
        raise EpisodeError(f"{kind} failed on {self._server}: {error.get('message')}")


def _shown(observation: dict[str, Any]) -> str:
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    return as_text(next(iter(fields.values()), "") if len(fields) < 2 else fields)


def _tool_result(observation: dict[str, Any]) -> str:
    if error := observation.get("error"):
        raise (EpisodeError if error["error_type"] in ("transport_error", "timeout") else ToolError)(error["message"])
    if isinstance(result := observation.get("result"), dict) and isinstance(result.get("content"), list):
        return "\n".join(block["text"] for block in result["content"] if "text" in block)
    return as_text(result) if "result" in observation else _shown(observation)
