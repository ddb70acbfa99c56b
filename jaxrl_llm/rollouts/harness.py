"""A harness makes a batch's agents: coroutines that call `generate` as often as they like, and return trajectories."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from jaxrl_llm.data.chat.dialogue import Dialogue
from jaxrl_llm.data.chat.prompts import Prompt
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.data.limits import LONGEST
from jaxrl_llm.envs.interface import EnvConfig
from jaxrl_llm.rollouts.episodes import Trajectory, packed_experts
from jaxrl_llm.rollouts.monitor import Monitor
from jaxrl_llm.rollouts.stops import StopStrings
from jaxrl_llm.rollouts.text import TextDecoder
from jaxrl_llm.sampling.sampler import Agent, DrawKey, Generate, Request, Sampler, SamplingParams

Agents = list[Agent[list[Trajectory]]]


class Harness:
    """The harness for episodes of a single turn, and the base class of the others."""

    sets_tasks = False  # whether it may add to a row's prompt, and give the reward
    needs_grader = False  # whether a run needs a reward function even though it sets tasks

    def limited(self, max_prompt_tokens: int, batch_episodes: int = 0) -> Self:
        """A copy with the limits of training or of an evaluation. Only training gives `batch_episodes`."""
        return self

    def prepare(self, row: Row) -> Row:
        """The row as the model is shown it."""
        return row

    def turn_sampling(self, sampling: SamplingParams) -> SamplingParams:
        """The parameters for one call of `generate` by its agents."""
        return sampling

    def concurrency(self, agents: int) -> int:
        return agents

    def agents(self, prompts: Sequence[Prompt], keys: Sequence[DrawKey], sampling: SamplingParams) -> Agents:
        """Their episodes are in the order of `prompts`. A group is one request here, which a server batches best."""
        return [functools.partial(_single_turn, prompt, key) for prompt, key in zip(prompts, keys, strict=True)]

    def room(self, sampling: SamplingParams, prompt_tokens: int) -> int:
        """The most tokens that may follow a prompt in one sequence."""
        return sampling.max_new_tokens

    def open(self) -> None:
        """Called before its first agent runs. Copies from `limited` share what is opened."""

    def close(self) -> None:
        """Called before the sampler is closed."""


@contextlib.contextmanager
def opened(sampler: Sampler, harness: Harness, longest: int) -> Iterator[None]:
    sampler.open(longest)
    with contextlib.closing(sampler), contextlib.closing(harness):
        harness.open()
        yield


async def _single_turn(prompt: Prompt, key: DrawKey, generate: Generate) -> list[Trajectory]:
    completions = await generate(Request(prompt.ids, key))
    return [Trajectory(*x[:4], kept=x.kept, experts=packed_experts([x]), top=x.top) for x in completions]


class Start(NamedTuple):
    """What one episode starts from."""

    group: int
    prompt: Prompt
    key: DrawKey
    sampling: SamplingParams
    monitor: Monitor  # shared by the episodes that run together


@dataclasses.dataclass
class MultiTurn(Harness):
    """A harness with one agent for each episode. Subclasses write that agent as `play`."""

    dialogue: Dialogue
    config: EnvConfig
    max_prompt_tokens: int = LONGEST.tokens
    batch_episodes: int = 0
    warned: set[str] = dataclasses.field(default_factory=set)

    async def play(self, start: Start, generate: Generate) -> Trajectory:
        raise NotImplementedError

    def limited(self, max_prompt_tokens: int, batch_episodes: int = 0) -> Self:
        return dataclasses.replace(self, max_prompt_tokens=max_prompt_tokens, batch_episodes=batch_episodes)

    def turn_tokens(self, sampling: SamplingParams) -> int:
        return min(sampling.max_new_tokens, self.config.turn_tokens or sampling.max_new_tokens)

    def turn_sampling(self, sampling: SamplingParams) -> SamplingParams:
        tokens, stop = self.turn_tokens(sampling), sampling.stop or self.stops  # a request may add to these
        return dataclasses.replace(sampling, samples=1, max_new_tokens=tokens, stop=stop, is_turn=True)

    def concurrency(self, agents: int) -> int:
        return min(agents, self.config.concurrency)

    def agents(self, prompts: Sequence[Prompt], keys: Sequence[DrawKey], sampling: SamplingParams) -> Agents:
        async def agent(start: Start, generate: Generate) -> list[Trajectory]:
            return [await self.play(start, generate)]

        episodes = max(self.batch_episodes, len(prompts) * sampling.samples)
        monitor = Monitor(episodes, self.config.max_failures, self.warned)
        return [
            functools.partial(agent, Start(group, prompt, key._replace(sample=sample), sampling, monitor))
            for group, (prompt, key) in enumerate(zip(prompts, keys, strict=True))
            for sample in range(sampling.samples)
        ]

    @functools.cached_property
    def decoder(self) -> TextDecoder:
        return TextDecoder(self.dialogue.encode.tokenizer)

    @functools.cached_property
    def stops(self) -> StopStrings:
        return StopStrings.none(self.dialogue.encode.tokenizer)
