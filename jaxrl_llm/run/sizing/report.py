"""All that `plan` finds, as plain data. Sizes are bytes, or None where the compiler ran out of memory."""

import math
from typing import Any

import jax
from ml_collections import FrozenConfigDict

from jaxrl_llm.config.loading import flatten
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.errors import UserError
from jaxrl_llm.run.parts.build import Parts
from jaxrl_llm.run.sizing.advice import suggest
from jaxrl_llm.run.sizing.choice import SizeChooser
from jaxrl_llm.run.sizing.compiler import compile_step
from jaxrl_llm.run.sizing.estimate import cache_bytes_per_token, estimate
from jaxrl_llm.run.sizing.lengths import find_longest
from jaxrl_llm.run.sizing.memory import GIB, StepMemory
from jaxrl_llm.run.sizing.target import Target, named_chip

MemoryReport = dict[str, Any]
_SERVER_SHARE = 0.9  # of a GPU, for vLLM's weights and KV cache
_MOST_FOR_JAX = 0.95
_ESTIMATE_ERROR = 0.2


def make_report(config: FrozenConfigDict, target: Target, rollout_gpu: str, compile_seconds: float) -> MemoryReport:
    (prompt, row), why_assumed = find_longest(config, target)
    config = resolve(flatten(config) | {"data.max_prompt_tokens": prompt}, training=False)
    chooser = SizeChooser(parts := target.parts(config), row, target.limit(config))
    memory, limit = chooser.memory, chooser.limit
    spec, vllm = parts.policy.spec, _vllm(parts, target, rollout_gpu) if config.rollout.backend == "vllm" else None
    compiled = compile_step(config, target, row, compile_seconds)
    sizes = chooser.grown(compiled.sizes or chooser.by_estimate())
    guess = estimate(memory, sizes)

    peak = max((guess.phases | compiled.phases).values())
    # Where the compiler found more than the estimate, a suggestion has to leave that much room.
    shortfall = peak / guess.peak if math.isfinite(peak) else max(limit / guess.peak, 1) * (1 + _ESTIMATE_ERROR)
    changes = suggest(config, target, limit / max(shortfall, 1), row) if peak > limit else []
    share = math.ceil(100 * peak / (target.chip.gib * GIB)) / 100 if math.isfinite(peak) else math.inf
    may_take_more = limit < peak and limit == target.limit(config) and not config.rollout.server_memory
    return {
        "model": parts.source.name,
        "parameters": sum(leaf.size for leaf in spec.plain.abstract.values()),
        "topology": target.name,
        "mesh": dict(spec.mesh.shape),
        "critic_devices": parts.critic_mesh.size if parts.critic_mesh else 0,
        "dtype": str(spec.dtype),
        "attention": compiled.attention or spec.attention,
        "remat": sizes.remat,
        "longest_prompt": prompt,
        "longest_row": row,
        "micro_tokens": sizes.micro_tokens,
        "lengths_assumed": why_assumed,
        "parts": _whole(guess.parts),
        "estimated": _whole(guess.phases),
        "compiled": _whole(compiled.phases),
        "not_compiled": compiled.why_not,
        "peak": round(peak) if math.isfinite(peak) else None,
        "limit": round(limit),
        "fits": peak <= limit and (not vllm or vllm["fits"]),
        "suggestions": [{"set": change, "peak": round(need)} for change, need in changes],
        "mem_fraction": share if may_take_more and target.chip.platform == "gpu" and share <= _MOST_FOR_JAX else None,
        "host": _whole(_host(memory, target, vllm["sync_bytes"] if vllm else 0)),
        "vllm": vllm,
    }


def _host(memory: StepMemory, target: Target, sync_bytes: int) -> dict[str, float]:
    config, held = memory.parts.config, memory.held(on_host=True)
    hosts, devices = target.trainers(config)
    apart = memory.parts.critic_mesh.size // hosts if memory.parts.critic_mesh else 0
    state = [(x.model.trainable, x.opt_state) for x in memory.models.states.values()]
    saved = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    return {
        "offloaded": sum(x * (apart if apart and name == "critic" else devices - apart) for name, x in held.items()),
        "a checkpoint being written": saved / hosts,
        "weights kept for vLLM, on the first": (config.rollout.max_lag + 2) * sync_bytes,
    }


def _vllm(parts: Parts, target: Target, gpu: str) -> dict[str, Any]:
    """What vLLM needs to run a whole batch of full-length completions at once, if a group shares its prompt."""
    config, spec, own = parts.config, parts.policy.spec, target.server_gpus(parts.config)
    rollout, prompt = config.rollout, config.data.max_prompt_tokens
    if own or not gpu:
        gpu = target.name.partition(":")[0] if target.chip.platform == "gpu" else "h100"
    if (chip := named_chip(gpu, "--rollout-gpu")).platform != "gpu":
        raise UserError(f"--rollout-gpu: {gpu} is not a GPU.")
    room = chip.gib * GIB * (rollout.server_memory if own and rollout.server_memory else _SERVER_SHARE)
    weights = sum(leaf.size for leaf in spec.plain.abstract.values()) * spec.dtype.itemsize
    width = rollout.server_gpus if own else next((n for n in (1, 2, 4) if weights <= n * room / 2), 8)
    held = max(0, int((width * room - weights) / cache_bytes_per_token(spec)))
    tokens = config.batch.size * (prompt + rollout.group_size * rollout.max_new_tokens)
    fits = held >= prompt + rollout.max_new_tokens
    return {
        "sync_bytes": weights,
        "cache_tokens": tokens,
        "cache_bytes": tokens * cache_bytes_per_token(spec),
        "gpu": gpu,
        "is_local": bool(own),
        "servers": own // width,
        "gpus_per_server": width,
        "tokens_per_server": held,
        "fits": fits,
        "gpus": width * math.ceil(tokens / held) if fits else None,
    }


def _whole(sizes: dict[str, float]) -> dict[str, int | None]:
    return {name: round(size) if math.isfinite(size) else None for name, size in sizes.items()}
