"""Chooses the remat policy and the micro-batch that a config leaves open: the fastest pair that fits a device.

The estimate picks a pair and the compiler confirms it, so that a start seldom compiles more than one.
"""

import itertools
import math
from functools import cached_property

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

_OPEN = Sizes("auto", 0)  # the values with which a config leaves each one to be chosen
_FILLED = 0.9  # of a device. The rest is for fragmentation, and for what other phases leave behind.
_ROUND_TO, _MOST_TOKENS = 1024, 16384  # the second is for each device, unless a sequence needs more
# A rough model of time, in forward passes for each token. A micro-batch also moves every weight and its gradient,
# which takes about as long as a forward pass of `_OVERHEAD` tokens through all of them.
_PASSES = {"none": 3.0, "matmuls": 3.1, "attention": 3.8, "full": 4.0}
_OVERHEAD = 6000


def with_fitting_sizes(parts: Parts) -> Parts:
    """Call it on every host before any weights are loaded. All get the same answer."""
    config = parts.config
    if not _is_open(asked := _asked(config)):
        return parts
    longest = longest_row(parts)
    before = hosts.on_leader(lambda: sizes_to_keep(config.workdir))
    kept = _filled(asked, Sizes(*(before.get(key, x) for key, x in zip(SIZE_KEYS, _OPEN, strict=True))))
    devices = [device for mesh in (parts.mesh, parts.critic_mesh) if mesh for device in mesh.local_devices]
    chooser = SizeChooser(parts, longest, min(hosts.gather(min(map(_free_bytes, devices)))))
    sizes = _filled(kept, parts.sizes) if math.isinf(chooser.limit) else chooser.fitting(kept)
    return parts.with_sizes(sizes, chooser.grown(sizes).micro_tokens if asked.remat == _OPEN.remat else math.inf)


class SizeChooser:
    """A micro-batch has to hold `longest` tokens. Wherever sizes are `fixed`, only their open fields are chosen."""

    def __init__(self, parts: Parts, longest: int, device_bytes: float) -> None:
        self._parts, self._longest, self._asked = parts, longest, _asked(parts.config)
        budget = (parts.config.memory.budget_gb * GIB if _is_open(self._asked) else 0) or math.inf
        self.limit = min(budget, device_bytes)
        self._aim = min(budget, _FILLED * device_bytes)  # which a choice stays within, if any can

    @cached_property
    def memory(self) -> StepMemory:
        return StepMemory(self._parts)

    def fitting(self, kept: Sizes) -> Sizes:
        """Prefers the sizes that a resumed run has `kept`, and chooses again if they no longer fit."""
        is_built_in = ":" not in self._parts.config.method
        for fixed in dict.fromkeys([kept, self._asked]):
            sizes = self.by_estimate(fixed)
            if is_built_in and self._estimated(sizes) <= self._aim / 2:  # the estimate is never that far off
                return sizes
            try:
                sizes, phases = self.by_compiler(fixed)
            except (KeyError, TypeError):  # a user's loss may need its own values. Other faults recur in the first step
                if is_built_in:
                    raise
                return self.by_estimate(fixed, share=0.5)
            if (need := max(phases.values())) <= self.limit:
                return sizes
        needed = f"{need / GIB:.3g} GiB of each device" if math.isfinite(need) else "more than a device has"
        raise UserError(
            f"A step doesn't fit in {self.limit / GIB:.3g} GiB (memory.budget_gb, or what a device has free). With "
            f"model.remat={sizes.remat} and batch.micro_tokens={sizes.micro_tokens} it needs {needed}, and the longest "
            f"row has {self._longest} tokens. `jaxrl-llm plan` lists changes that fit."
        )

    def by_estimate(self, fixed: Sizes | None = None, share: float = 1.0) -> Sizes:
        """The fastest sizes whose estimate is within that `share` of the aim, or else the smallest."""
        *others, smallest = self._candidates(fixed)
        return next((sizes for sizes in others if self._estimated(sizes) <= share * self._aim), smallest)

    def by_compiler(self, fixed: Sizes | None = None) -> tuple[Sizes, dict[str, float]]:
        """The same by the compiler's count, which is returned too. Sizes that the estimate rules out are skipped."""
        candidates, error = self._candidates(fixed), 1.0
        for sizes in candidates:
            if error * (guess := self._estimated(sizes)) > self._aim and sizes != candidates[-1]:
                continue
            memory = StepMemory(self._parts.with_sizes(sizes))
            found = hosts.gather(memory.compiled_gradients(self.grown(sizes).micro_tokens))
            phases = {name: max(x[name] for x in found) for name in found[0]}  # GPUs tune programs, so hosts may differ
            if (need := max(phases.values())) <= self._aim:
                break
            error = (need if math.isfinite(need) else self.limit) / guess
        return sizes, phases

    def grown(self, sizes: Sizes) -> Sizes:
        """With the micro-batch that the longest row gets."""
        tokens = grown(sizes.micro_tokens, self._longest) if self._parts.config.batch.grow else sizes.micro_tokens
        return Sizes(sizes.remat, tokens)

    def _estimated(self, sizes: Sizes) -> float:
        return estimate_passes(self.memory, self.grown(sizes)).peak

    def _candidates(self, fixed: Sizes | None) -> list[Sizes]:
        """From the fastest to the slowest, which is also the smallest."""
        parts, longest, (remat, tokens) = self._parts, self._longest, fixed or self._asked
        config, context, experts = parts.config, shards(parts.mesh, "tokens"), parts.policy.spec.arch.experts
        least = _ROUND_TO * max(1, -(-longest // _ROUND_TO))
        rows = config.batch.size * (config.rollout.group_size if parts.is_online else 1) / config.batch.minibatches
        most = min(_MOST_TOKENS * context, power_of_two(math.ceil(rows * longest / data_shards(parts.mesh))))
        row_sizes = [tokens] if tokens else [least, *(2**n for n in range(least.bit_length(), most.bit_length()))]
        sparsity = experts.count / experts.active / shards(parts.mesh, "experts") if experts else 1
        overhead = _OVERHEAD * context * sparsity
        pairs = itertools.product(_PASSES if remat == _OPEN.remat else [remat], row_sizes)
        return sorted((Sizes(*pair) for pair in pairs), key=lambda x: _PASSES[x.remat] + overhead / x.micro_tokens)


def _free_bytes(device: jax.Device) -> float:
    """The caller of `fit` may hold arrays of its own, such as a model for its reward function."""
    stats = device.memory_stats() or {}
    return (stats.get("bytes_limit") or math.inf) - stats.get("bytes_in_use", 0)


def _asked(config: FrozenConfigDict) -> Sizes:
    """A micro-batch that may not grow is a limit on rows, so it can't depend on the device."""
    return Sizes(config.model.remat, config.batch.micro_tokens or (0 if config.batch.grow else USUAL_MICRO_TOKENS))


def _is_open(sizes: Sizes) -> bool:
    return sizes.remat == _OPEN.remat or not sizes.micro_tokens


def _filled(sizes: Sizes, other: Sizes) -> Sizes:
    return Sizes(other.remat if sizes.remat == _OPEN.remat else sizes.remat, sizes.micro_tokens or other.micro_tokens)
