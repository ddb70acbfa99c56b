"""A run's environments and tools."""

import dataclasses

from jaxrl_llm.data.formats.rows import Row, as_turns
from jaxrl_llm.envs.registry import EnvRegistry, EpisodeSpec
from jaxrl_llm.envs.session import Session
from jaxrl_llm.rollouts.agents import EnvAgent
from jaxrl_llm.rollouts.episodes import Trajectory
from jaxrl_llm.rollouts.harness import MultiTurn, Start
from jaxrl_llm.sampling.sampler import Generate


@dataclasses.dataclass(kw_only=True)
class Environments(MultiTurn):
    registry: EnvRegistry
    sets_tasks: bool = True  # unless it has only tools
    needs_grader: bool = False

    def for_row(self, row: Row) -> EpisodeSpec:
        return self.registry.for_row(row.where, row.prompt, row.columns)

    def prepare(self, row: Row) -> Row:
        """A chat, with its tools."""
        spec = self.for_row(row)
        if not spec.arguments:
            return row
        if tools := [definition for _, definition in spec.tools.values()]:
            self.dialogue.encode.template.parser  # noqa: B018 (it may refuse the template)
            row = dataclasses.replace(row, columns=row.columns | {"tools": tools})
        return dataclasses.replace(row, prompt=as_turns(row.prompt))

    def close(self) -> None:
        self.registry.close(self.config.timeout_seconds)

    async def play(self, start: Start, generate: Generate) -> Trajectory:
        return await EnvAgent(self, start, Session(self.for_row(start.prompt.row), self.config))(generate)
