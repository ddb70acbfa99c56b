"""mini-swe-agent with its own prompts, and its commands in a sandbox. A row's `check` is a command that grades it."""

import os

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # else importing litellm downloads a price list

from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

from jaxrl_llm import Client
from jaxrl_llm.envs import Sandbox

MINI = get_config_from_spec("mini.yaml")


class Confined(LocalEnvironment):
    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    def execute(self, action: dict, cwd: str = "") -> dict:
        text, status, limit = self.sandbox.run(str(action["command"]))
        output = {"output": text, "returncode": status, "exception_info": limit and f"It hit the {limit} limit."}
        self._check_finished(output)
        return output


def agent(row: dict, client: Client) -> bool:
    endpoint = {"model_kwargs": {"api_base": client.base_url, "api_key": client.api_key}}
    model = LitellmModel(model_name=f"openai/{client.model}", cost_tracking="ignore_errors", **MINI["model"] | endpoint)
    with Sandbox() as sandbox:
        DefaultAgent(model, Confined(sandbox), **MINI["agent"] | {"step_limit": 20}).run(row["prompt"][-1]["content"])
        return sandbox.run(row["check"]).status == 0
