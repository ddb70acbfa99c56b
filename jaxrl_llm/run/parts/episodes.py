"""From a config to what samples, plays and scores its episodes."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ml_collections import FrozenConfigDict

from jaxrl_llm import sandbox, user_code
from jaxrl_llm.config.keys import split_list, split_stops
from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.config.servers import needs_servers
from jaxrl_llm.config.validation import reward_weights
from jaxrl_llm.data.chat.prompts import PromptEncoder, Rows
from jaxrl_llm.data.sources.dataset import Dataset
from jaxrl_llm.envs.interface import EnvConfig
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.model import Model
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.gpus import visible_gpus
from jaxrl_llm.rewards.interface import RewardConfig
from jaxrl_llm.rewards.scoring import Reward
from jaxrl_llm.rollouts.command import Command
from jaxrl_llm.rollouts.harness import Harness, MultiTurn
from jaxrl_llm.rollouts.loading import open_harness, open_rewards
from jaxrl_llm.rollouts.rollouts import Rollouts
from jaxrl_llm.rollouts.watch import RewardWatch
from jaxrl_llm.sampling.jax.sampler import JaxSampler
from jaxrl_llm.sampling.sampler import Sampler
from jaxrl_llm.sampling.vllm.local import ServerConfig
from jaxrl_llm.sampling.vllm.sampler import VllmSampler


def make_harness(
    config: FrozenConfigDict, encoder: PromptEncoder, datasets: Sequence[Dataset], env: Any, tools: Any, agent: Any
) -> Harness:
    """`env`, `tools` and `agent` replace their config keys, unless they are None."""
    keys, own = config.env, config.agent
    named = Command(own.command) if own.command else own.function or None
    return open_harness(
        encoder,
        datasets,
        split_list(keys.name) if env is None else env,
        split_list(keys.tools) if tools is None else tools,
        named if agent is None else agent,
        config=EnvConfig(**{x.name: keys[x.name] for x in dataclasses.fields(EnvConfig)}),
        arguments=json.loads(keys.arguments or "{}"),
        settings=sandbox.Settings(**config.sandbox.to_dict()),
        address=(own.host, own.port),
    )


def reward_entries(config: FrozenConfigDict, given: Any) -> Any:
    return split_list(config.reward.functions) if given is None else given


def make_rewards(
    config: FrozenConfigDict,
    given: Any,
    datasets: Sequence[Dataset],
    harness: Harness,
    open_model: Callable[..., Any],
    needs_reward: bool,
) -> list[Reward]:
    """Unless the run `needs_reward`, the result may be empty."""
    keys = config.reward.to_dict() | {f"judge_{name}": value for name, value in config.judge.items()}
    keys["sandbox"] = sandbox.Settings(**config.sandbox.to_dict())
    options = RewardConfig(**{field.name: keys[field.name] for field in dataclasses.fields(RewardConfig)})
    is_default = given is None and config.reward.functions == SCHEMA["reward.functions"].default
    entries, weights = reward_entries(config, given), reward_weights(config)
    if not needs_reward and is_default and config.loss.advantage == "none" and "answer" not in datasets[0].columns:
        entries = []
    if not needs_reward and not (entries or isinstance(harness, MultiTurn)):
        return []
    rewards = open_rewards(entries, datasets, harness, weights, options, config.env.combine, open_model, is_default)
    if config.loss.advantage == "gdpo" and any(
        x.weight != y for x, y in zip(rewards, weights + [1] * len(rewards), strict=False)
    ):
        raise UserError("loss.advantage=gdpo needs a weight for each grader. In place of by_source, name each of them.")
    return rewards


def reserve_server(config: FrozenConfigDict) -> ServerConfig | None:
    """Reserves GPUs for a local vLLM server, if this host starts one. Call it before JAX has listed its devices."""
    keys = config.rollout
    if not needs_servers(config):
        return None
    if hosts.count() > 1 and visible_gpus():
        raise UserError("A run on several hosts doesn't start its own vLLM server. List some in rollout.urls.")
    own = {name: keys[f"server_{name}"] for name in ("gpus", "memory", "python", "flags")}
    server = ServerConfig(**own, is_exact=config.data.max_prompt_tokens > 0)
    return server if hosts.is_leader() and server.reserved else None


def make_sampler(config: FrozenConfigDict, shape: Model, server: ServerConfig | None, folder: Path | None) -> Sampler:
    keys = config.rollout
    if keys.backend == "jax":
        return JaxSampler(shape, cache_tokens=keys.cache_tokens, gather_weights=keys.gather_weights)
    names = "urls", "urls_file", "in_flight", "stall_seconds", "wait_seconds", "logprob_tolerance", "snapshot_gb"
    return VllmSampler(shape, server=server, folder=folder, **{name: keys[name] for name in names})


def truncation(config: FrozenConfigDict) -> dict[str, Any]:
    return {name: config.rollout[name] for name in ("top_k", "top_p", "min_p")}


def logits_processor(config: FrozenConfigDict) -> Callable[..., Any] | None:
    name = config.rollout.logits_processor
    return user_code.load_function(name, "rollout.logits_processor") if name else None


def sampling_options(config: FrozenConfigDict, processor: Any = None) -> dict[str, Any]:
    """The keywords for how a token is drawn and where a completion stops. `processor` replaces its config key."""
    processor = logits_processor(config) if processor is None else processor
    return truncation(config) | {"logits_processor": processor, "stop": split_stops(config.rollout.stop)}


def make_rollouts(
    config: FrozenConfigDict,
    sampler: Sampler,
    rows: Rows,
    rewards: list[Reward],
    harness: Harness,
    processor: Any,
    needs_reward: bool,
) -> Rollouts:
    names = "group_size", "max_new_tokens", "temperature", "ignore_eos", "max_lag", "max_refills", "curriculum"
    options = {name: config.rollout[name] for name in names} | sampling_options(config, processor)
    options |= {"batch_size": config.batch.size, "seed": config.seed, "top_logprobs": config.loss.score_centering}
    rollouts = Rollouts(sampler, rows, rewards=rewards or None, env=harness, **options)
    rollouts.reward_watch = RewardWatch(last_version=config.steps - 1) if needs_reward else None
    return rollouts
