"""The endpoint without a run: it records nothing, and each request stands alone."""

import asyncio
import contextlib
import itertools
from collections.abc import Sequence

from jaxrl_llm.data.chat.dialogue import Dialogue
from jaxrl_llm.data.chat.prompts import PromptEncoder
from jaxrl_llm.envs.interface import EnvConfig
from jaxrl_llm.rollouts.endpoint.requests import Query
from jaxrl_llm.rollouts.endpoint.responses import Choice
from jaxrl_llm.rollouts.endpoint.server import ANY_KEY, Endpoint
from jaxrl_llm.rollouts.endpoint.session import Session
from jaxrl_llm.rollouts.harness import MultiTurn
from jaxrl_llm.sampling.sampler import DrawKey, Generate, Sampler, SamplingParams

_AT_ONCE = 8  # requests that the batch and the cache are sized for. More wait their turn
_CURSORS = 2**16  # cursors wrap around here, since the sampler remembers each one


def serve_model(
    endpoint: Endpoint,
    keys: Sequence[str],
    sampler: Sampler,
    encoder: PromptEncoder,
    sampling: SamplingParams,
    max_prompt_tokens: int,
    seed: int,
) -> None:
    """Serves until it is interrupted. With no `keys`, any API key is accepted."""
    harness = MultiTurn(Dialogue(encoder), EnvConfig(), max_prompt_tokens)
    draw_keys = (DrawKey(seed, 0, number % _CURSORS) for number in itertools.count())

    async def agent(generate: Generate) -> None:
        async def answer(query: Query) -> list[Choice]:
            return await Session(harness, sampling, next(draw_keys), generate, {}).answer(query)

        with contextlib.ExitStack() as stack:
            for key in {*keys} or [ANY_KEY]:
                stack.enter_context(endpoint.admitting(key, answer))
            await endpoint.start()
            await asyncio.Future()

    with contextlib.closing(endpoint):
        sampler.run([agent], harness.turn_sampling(sampling), _AT_ONCE).result()
