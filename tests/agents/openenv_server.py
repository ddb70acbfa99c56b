"""Environments that the `openenv` package serves: `python openenv_server.py DESCRIPTOR` listens on that socket."""

import socket
import sys
import time
import zlib
from typing import Literal

import fastapi
import fastmcp
import pydantic
import pydantic_core
import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

COUNTS = {"made": 0, "closed": 0}


class Say(Action):
    message: str


class Heard(Observation):
    text: str


class Base(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    @property
    def state(self):
        return State()


class Walk(Base):
    """As `tests.episodes.Walk`, but for the completions that make it fail."""

    def __init__(self):
        super().__init__()
        COUNTS["made"] += 1

    def reset(self, seed=None, greeting="go"):
        self._place = seed
        return Heard(text=f"{greeting} {seed % 1000}")

    def step(self, action):
        if action.message == "crash":
            raise KeyError("lost")
        time.sleep(3 * (action.message == "hang"))
        place = self._place = zlib.crc32(action.message.encode(), self._place)
        text = f"{'sun' * (place % 3)}</s>"[: 3 + place % 8]
        return Heard(text=text, reward=place / 2**32, done=place % 5 == 0, metadata={"size": len(action.message)})

    def close(self):
        COUNTS["closed"] += 1


class Stride(pydantic.BaseModel):
    cells: int


class Move(Action):
    """Move along the line."""

    way: Literal["left", "right"]
    stride: Stride

    @pydantic.model_validator(mode="after")
    def is_short(self):
        if self.stride.cells > 9:
            raise pydantic_core.PydanticCustomError("far", "too far")
        if not self.stride.cells:
            raise ValueError("no move")
        return self


class Place(Observation):
    at: int
    goal: int


class Line(Base):
    def reset(self, goal=0):
        self._at, self._goal = 0, goal
        return Place(at=0, goal=goal)

    def step(self, action):
        self._at += action.stride.cells * (1 if action.way == "right" else -1)
        return Place(at=self._at, goal=self._goal, reward=self._at == self._goal, done=self._at == self._goal)


class Purse(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools, self._coins = fastmcp.FastMCP("purse"), 0

        @tools.tool
        def spend(coins: int) -> str:
            """Spend coins."""
            if coins > self._coins:
                raise ValueError("too few coins")
            self._coins -= coins
            return f"{self._coins} left"

        super().__init__(tools)

    def reset(self, coins=0):
        self._coins = coins
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    app = fastapi.FastAPI()
    app.get("/counts")(lambda: COUNTS)
    app.mount("/walk", create_app(Walk, Say, Heard, max_concurrent_envs=64))
    app.mount("/narrow", create_app(Walk, Say, Heard, max_concurrent_envs=2))
    app.mount("/line", create_app(Line, Move, Place))
    app.mount("/purse", create_app(Purse, CallToolAction, CallToolObservation, max_concurrent_envs=4))
    config = uvicorn.Config(app, log_level="critical", ws_ping_interval=0.5, ws_ping_timeout=2)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
