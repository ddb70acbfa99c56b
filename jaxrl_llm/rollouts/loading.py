"""From a user's arguments to the sampling, the harness and the rewards, each checked against the rows."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl_llm import sandbox, user_code
from jaxrl_llm.data.chat.dialogue import Dialogue
from jaxrl_llm.data.chat.prompts import PromptEncoder
from jaxrl_llm.data.sources.dataset import Dataset
from jaxrl_llm.envs.interface import EnvConfig
from jaxrl_llm.envs.registry import EnvRegistry, named_by
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.distribution import checked_processor
from jaxrl_llm.rewards.interface import RewardConfig, RewardInput
from jaxrl_llm.rewards.loading import RewardFunction, check_golds, load_rewards, split_route
from jaxrl_llm.rewards.of_episodes import agent_reward, environment_reward
from jaxrl_llm.rewards.scoring import Reward
from jaxrl_llm.rollouts.endpoint.server import Endpoint
from jaxrl_llm.rollouts.environments import Environments
from jaxrl_llm.rollouts.harness import Harness
from jaxrl_llm.rollouts.stops import StopStrings
from jaxrl_llm.rollouts.user_agent import UserAgent
from jaxrl_llm.sampling.sampler import SamplingParams

_GOLDS_CHECKED = 50_000  # with more rows, an even spread of them is checked


def listed(entries: Any) -> Any:
    """One entry stands for a list of it."""
    return () if entries is None else entries if isinstance(entries, list | tuple | Mapping) else [entries]


def make_sampling(
    encoder: PromptEncoder, *, stop: str | Sequence[str], logits_processor: Any, ignore_eos: bool = False, **others: Any
) -> SamplingParams:
    return SamplingParams(
        logits_processor=checked_processor(logits_processor, encoder.vocab_size),
        stop=StopStrings.of(stop, encoder.tokenizer),
        stop_ids=() if ignore_eos else encoder.stop_ids,
        **others,
    )


def open_harness(
    encoder: PromptEncoder,
    datasets: Sequence[Dataset],
    env: Any = None,
    tools: Any = None,
    agent: Any = None,
    *,
    config: EnvConfig | None = None,
    arguments: Mapping[str, Any] | None = None,
    settings: sandbox.Settings | None = None,
    address: tuple[str, int] = ("127.0.0.1", 0),
) -> Harness:
    """`address` is where the endpoint for an `agent` listens."""
    own = config or EnvConfig()
    if agent is not None:
        if env or tools:
            raise UserError("An agent brings its own tools and environment, so env.name and env.tools don't apply.")
        return UserAgent(Dialogue(encoder), own, function=_checked(agent), endpoint=Endpoint("policy", *address))
    rows = (row for dataset in datasets if "env_config" in dataset.columns for row in dataset.rows)
    chosen = dict.fromkeys(name for row in rows if (name := named_by(row.columns)))
    if not (env or tools or chosen):
        return Harness()
    registry = EnvRegistry(listed(env), listed(tools), arguments, settings or sandbox.Settings(), chosen)
    needs_grader = registry.needs_grader and not chosen
    return Environments(
        Dialogue(encoder), own, registry=registry, sets_tasks=bool(env or chosen), needs_grader=needs_grader
    )


def _checked(agent: Any) -> Callable[..., Any]:
    function = user_code.load_function(agent, "agent.function") if isinstance(agent, str) else agent
    try:
        inspect.signature(function).bind(None, None)
    except TypeError as error:
        raise UserError(f"An agent should be a function of two arguments, row and client: {error}.") from None
    return function


def open_rewards(
    entries: Any,
    datasets: Sequence[Dataset],
    harness: Harness,
    weights: Sequence[float] = (),
    options: RewardConfig | None = None,
    combine: str = "sum",
    open_model: Callable[[str], RewardFunction | None] = lambda name: None,
    is_default: bool = False,
) -> list[Reward]:
    """Environments and agents have a reward of their own, which comes last, and then there need be no other.

    `is_default` says that `entries` are the config's default, which gives way to that reward.
    """
    is_spare = is_default and harness.sets_tasks and not harness.needs_grader and "answer" not in datasets[0].columns
    entries = () if is_spare else listed(entries)
    own = [environment_reward(combine, has_graders=bool(entries))] if isinstance(harness, Environments) else []
    own += [agent_reward()] if isinstance(harness, UserAgent) else []
    if own and not entries:
        if weights:
            raise UserError(f"reward.weights are for reward.functions, and this run has only the reward {own[0].name}.")
        return own
    sources = {source for dataset in datasets for source in dataset.data_sources}
    named = entries if isinstance(entries, Mapping) else (split_route(entry)[0] for entry in entries)
    if {name.strip().lower() for route in named for name in route.split("|")} - {"", *sources}:
        # Only a sample of a large dataset was read, and it may have missed a rare source.
        sources = {source for dataset in datasets for row in dataset.rows for source in row.data_sources}
    rewards = load_rewards(entries, weights, options or RewardConfig(), sources, open_model)
    for reward, dataset in itertools.product(rewards, datasets):
        reward.adapter.has_environments = isinstance(harness, Environments) and harness.registry.has_trls
        if not reward.data_sources or dataset.data_sources & set(reward.data_sources):
            reward.adapter.check(reward.name, dataset.columns, dataset.name)
        reward.is_fallback = is_default and isinstance(harness, UserAgent)
        if own and reward.name == own[0].name:
            reward.name += "_function"
    for dataset in datasets if any(reward.has_gold for reward in rewards) else ():
        rows = (dataset.rows[id] for id in dataset.ids[:: -(-len(dataset.ids) // _GOLDS_CHECKED)])
        samples = [RewardInput(text="", columns=x.columns, data_sources=x.data_sources, where=x.where) for x in rows]
        check_golds(rewards + own, samples, dataset.name)
    return rewards + own
