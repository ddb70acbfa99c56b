"""Chooses the remat policy and the micro-batch that a config leaves open: the fastest pair that fits a device.

The estimate picks a pair and the compiler confirms it, so that a start seldom compiles more than one.
"""

import itertools
import math
from typing import NamedTuple

import jax
from ml_collections import FrozenConfigDict

from jaxrl_llm.config.schema import USUAL_MICRO_TOKENS
from jaxrl_llm.data.packing import grown, power_of_two
from jaxrl_llm.errors import UserError
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.mesh import data_shards, shards
from jaxrl_llm.run.checkpoints.migration import SIZE_KEYS, sizes_to_keep
from jaxrl_llm.run.parts.build import Parts, Sizes
from jaxrl_llm.run.sizing.estimate import estimate_passes
from jaxrl_llm.run.sizing.lengths import longest_row
from jaxrl_llm.run.sizing.memory import GIB, StepMemory

_OPEN = Sizes("auto", 0)  # how a config leaves each to be chosen
_FILLED = 0.9  # of a device. The rest is for fragmentation, and for what other phases leave behind.
_ROUND_TO, _MOST_TOKENS = 1024, 16384  # of a row, and of a device's part of one unless a sequence needs more
# A rough model of time, in forward passes for each token. A micro-batch also moves every weight and its gradient,
# which takes about as long as a forward pass of `_OVERHEAD` tokens through all of them.
_PASSES = {"none": 3.0, "matmuls": 3.1, "attention": 3.8, "full": 4.0}
_OVERHEAD = 6000


class Limit(NamedTuple):
    """Bytes of each device."""

    most: float
    aim: float  # that a choice stays within, if any can

    @classmethod
    def of(cls, config: FrozenConfigDict, device: float) -> "Limit":
        budget = (config.memory.budget_gb * GIB if _is_open(_asked(config)) else 0) or math.inf
        return cls(min(budget, device), min(budget, _FILLED * device))


def with_fitting_sizes(parts: Parts) -> Parts:
    """Before any weights are loaded. Every host calls it, and gets the same answer."""
    config = parts.config
    if not _is_open(asked := _asked(config)):
        return parts
    sizes = _fitting(parts, longest := longest_row(parts), asked)
    sized_for = largest(config, sizes, longest).micro_tokens if asked.remat == _OPEN.remat else math.inf
    return parts.with_sizes(sizes, sized_for)


def _fitting(parts: Parts, longest: int, asked: Sizes) -> Sizes:
    config = parts.config
    had = hosts.on_leader(lambda: sizes_to_keep(config.workdir))
    kept = _filled(asked, Sizes(*(had.get(key, x) for key, x in zip(SIZE_KEYS, _OPEN, strict=True))))
    devices = [device for mesh in (parts.mesh, parts.critic_mesh) if mesh for device in mesh.local_devices]
    free = min(hosts.gather(min(map(_free_bytes, devices))))
    if math.isinf((limit := Limit.of(config, free)).most):
        return _filled(kept, parts.sizes)

    memory = StepMemory(parts)
    for fixed in dict.fromkeys([kept, asked]):  # a run that moves to smaller devices chooses again
        sizes = by_estimate(memory, longest, limit, fixed)
        # The estimate is never off by half, unless the method is one that it doesn't know.
        if ":" not in config.method and _estimated(memory, sizes, longest) <= limit.aim / 2:
            return sizes
        try:
            sizes, phases = by_compiler(memory, longest, limit, fixed)
        except (KeyError, TypeError):  # a user's loss may need its own values. Any other fault recurs in the first step
            if ":" not in config.method:
                raise
            return by_estimate(memory, longest, limit._replace(aim=limit.aim / 2), fixed)
        if (need := max(phases.values())) <= limit.most:
            return sizes
    needed = f"{need / GIB:.3g} GiB of each device" if math.isfinite(need) else "more than a device has"
    raise UserError(
        f"A step doesn't fit in {limit.most / GIB:.3g} GiB (memory.budget_gb, or what a device has free). With "
        f"model.remat={sizes.remat} and batch.micro_tokens={sizes.micro_tokens} it needs {needed}, and the longest "
        f"row has {longest} tokens. `jaxrl-llm plan` lists changes that fit."
    )


def by_estimate(memory: StepMemory, longest: int, limit: Limit, fixed: Sizes | None = None) -> Sizes:
    """The fastest sizes that are within the aim, or else the smallest. A row has to hold `longest` tokens."""
    *others, smallest = _candidates(memory.parts, longest, fixed)
    return next((x for x in others if _estimated(memory, x, longest) <= limit.aim), smallest)


def by_compiler(
    memory: StepMemory, longest: int, limit: Limit, fixed: Sizes | None = None
) -> tuple[Sizes, dict[str, float]]:
    """Likewise, and with their `compiled_gradients`."""
    parts, candidates, error = memory.parts, _candidates(memory.parts, longest, fixed), 1.0
    for sizes in candidates:
        if error * (guess := _estimated(memory, sizes, longest)) > limit.aim and sizes != candidates[-1]:
            continue
        tokens = largest(parts.config, sizes, longest).micro_tokens
        found = hosts.gather(StepMemory(parts.with_sizes(sizes)).compiled_gradients(tokens))
        phases = {name: max(x[name] for x in found) for name in found[0]}  # GPUs tune programs, so hosts may differ
        if (need := max(phases.values())) <= limit.aim:
            break
        error = (need if math.isfinite(need) else limit.most) / guess
    return sizes, phases


def largest(config: FrozenConfigDict, sizes: Sizes, longest: int) -> Sizes:
    """With the micro-batch that the longest row gets."""
    return sizes._replace(micro_tokens=grown(sizes.micro_tokens, longest)) if config.batch.grow else sizes


def _candidates(parts: Parts, longest: int, fixed: Sizes | None) -> list[Sizes]:
    """From the fastest to the slowest, which is also the smallest."""
    config, context, spec = parts.config, shards(parts.mesh, "tokens"), parts.policy.spec
    remat, tokens = fixed or _asked(config)
    least = _ROUND_TO * max(1, -(-longest // _ROUND_TO))
    rows = config.batch.size * (config.rollout.group_size if parts.is_online else 1) / config.batch.minibatches
    most = min(_MOST_TOKENS * context, power_of_two(math.ceil(rows * longest / data_shards(parts.mesh))))
    row_sizes = [tokens] if tokens else [least, *(2**n for n in range(least.bit_length(), most.bit_length()))]
    experts = spec.arch.experts
    overhead = _OVERHEAD * context * (experts.count / experts.active / shards(parts.mesh, "experts") if experts else 1)
    pairs = itertools.product(_PASSES if remat == _OPEN.remat else [remat], row_sizes)
    return sorted((Sizes(*pair) for pair in pairs), key=lambda x: _PASSES[x.remat] + overhead / x.micro_tokens)


def _free_bytes(device: jax.Device) -> float:
    """The caller of `fit` may hold arrays of its own, such as a model for its reward function."""
    stats = device.memory_stats() or {}
    return (stats.get("bytes_limit") or math.inf) - stats.get("bytes_in_use", 0)


def _estimated(memory: StepMemory, sizes: Sizes, longest: int) -> float:
    return estimate_passes(memory, largest(memory.parts.config, sizes, longest)).peak


def _asked(config: FrozenConfigDict) -> Sizes:
    """A micro-batch that may not grow is a limit on rows, so it can't depend on the device."""
    return Sizes(config.model.remat, config.batch.micro_tokens or (0 if config.batch.grow else USUAL_MICRO_TOKENS))


def _is_open(sizes: Sizes) -> bool:
    return sizes.remat == _OPEN.remat or not sizes.micro_tokens


def _filled(sizes: Sizes, other: Sizes) -> Sizes:
    return Sizes(other.remat if sizes.remat == _OPEN.remat else sizes.remat, sizes.micro_tokens or other.micro_tokens)
