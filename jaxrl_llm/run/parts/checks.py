"""Finds every mistake in a run's parts that can be found without the weights, and warns of what is seldom meant."""

import logging
from collections.abc import Iterator, Mapping

from jaxrl_llm.config.keys import split_list
from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.config.validation import has_agent
from jaxrl_llm.config.warnings import config_warnings
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.hf.pretrained import Pretrained
from jaxrl_llm.rollouts.harness import MultiTurn
from jaxrl_llm.rollouts.rollouts import Rollouts
from jaxrl_llm.run.model_source import ModelSource
from jaxrl_llm.run.parts.build import Parts

_FOR_AGENTS = ("max_turns", "turn_tokens", "episode_seconds", "concurrency", "max_failures", "parser")  # `env` keys


def check_parts(parts: Parts) -> None:
    parts.method, parts.data, parts.held_out, parts.optimizers  # noqa: B018 (building them checks them)
    check_same_tokens(parts.source, parts.others | ({"critic": parts.critic.origin} if parts.critic else {}))
    if parts.critic_mesh and not parts.critic:
        raise UserError("critic.devices would stand idle, since this method trains no critic. Unset it.")
    if isinstance(parts.data, Rollouts):
        parts.teachers.check(parts.datasets.train, parts.data.runner.sampling)
        if parts.config.checkpoint.keep_best and not parts.rewards:
            raise UserError("checkpoint.keep_best compares eval/reward, and this run has no reward. Name one to watch.")
    for warning in (*config_warnings(parts.config), *_of_models(parts), *_of_sampling(parts)):
        logging.getLogger(__name__).warning(warning)


def check_same_tokens(policy: Pretrained, others: Mapping[str, ModelSource]) -> None:
    for other in others.values():
        other.source.check_same_tokens(policy)
        if (size := other.spec.arch.vocab_size) < min(len(policy.tokenizer), policy.arch.vocab_size):
            raise UserError(f"{other.source.key}: its vocab_size, {size}, leaves out some of the policy's tokens.")


def _of_models(parts: Parts) -> Iterator[str]:
    config, arch, needs = parts.config, parts.source.arch, parts.method.needs
    if (config.reference.name or config.reference.cache) and "reference" not in needs:
        yield f"loss.type={config.loss.type} uses no reference here, so reference.name and .cache are ignored."
    if config.loss.balance_weight and not arch.experts:
        yield "loss.balance_weight is ignored: the model has no experts."
    of_experts = {"gate_proj", "up_proj", "down_proj"}
    is_partial = of_experts & set(split_list(config.lora.targets)) not in (set(), {"down_proj"}, of_experts)
    if arch.experts and not arch.fuses_experts and config.lora.rank and is_partial:
        yield "PEFT misreads an adapter on only some of the experts' projections. The merged export is right."
    used = {*needs} - {"teacher"} | {*parts.others, *parts.method.trains, *["reward"] * bool(parts.reward_models)}
    for role in filter(parts.is_offloaded, ("reference", "teacher", "reward", "critic")):
        if role not in used:
            yield f"memory.offload={role} is ignored: this run has no {role} model."
        elif role == "reference" and config.lora.rank and role not in parts.others:
            yield "memory.offload=reference saves nothing: with LoRA the reference shares the policy's weights."


def _of_sampling(parts: Parts) -> Iterator[str]:
    config, given = parts.config, parts.given
    if not isinstance(data := parts.data, Rollouts):
        return
    changed = [f"env.{name}" for name, value in config.env.items() if value != SCHEMA[f"env.{name}"].default]
    if changed and not isinstance(parts.harness, MultiTurn):
        yield f"With no environment or tool, this run ignores {', '.join(changed)}."
    elif has_agent(config) and (unused := [name for name in changed if name.removeprefix("env.") not in _FOR_AGENTS]):
        yield f"An agent runs its own tools, so this run ignores {', '.join(unused)}."
    if data.sampled_tokens > (context := parts.source.arch.max_positions):
        yield f"With its completion a prompt may have {data.sampled_tokens} tokens, over the context of {context}."
    prompts = config.steps * config.batch.size * (1 + config.rollout.max_refills)
    if config.rollout.curriculum and prompts <= len(parts.datasets.train.ids):
        yield "rollout.curriculum uses a row's earlier groups, and this run ends within its first epoch."
    if not (parts.source.stop_ids or config.rollout.stop):
        yield "The model names no eos_token_id, so every completion runs to rollout.max_new_tokens."
    if (given.env or config.env.name) and given.train_data is None and config.data.train == "largest":
        yield "The environment's prompts are the default task's. If its reset writes them, set data.train=env:reset."
