"""What an environment, a tool or a parser of tool calls is written with."""

from jaxrl_llm.envs.interface import Call, Environment, Step, ToolError
from jaxrl_llm.sandbox import Sandbox, SandboxError
from jaxrl_llm.sandbox import Settings as SandboxSettings

__all__ = ["Call", "Environment", "Sandbox", "SandboxError", "SandboxSettings", "Step", "ToolError"]
