"""A device's memory by formula: the arrays that each phase of a step has to hold at its fullest moment."""

import collections
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
from ml_collections import FrozenConfigDict

from jaxrl_llm.config.schema import USUAL_MICRO_TOKENS
from jaxrl_llm.config.validation import has_agent
from jaxrl_llm.models.gather import cut
from jaxrl_llm.models.hf.names import stack_of, stacked_axes
from jaxrl_llm.models.kernels import delta_rule
from jaxrl_llm.models.kernels.choice import for_head
from jaxrl_llm.models.kernels.paged import PAGE_TOKENS
from jaxrl_llm.models.mixers.delta_net import AT_ONCE, empty_states
from jaxrl_llm.models.model import Model, ModelSpec
from jaxrl_llm.parallel.mesh import shards, without_context, without_fsdp
from jaxrl_llm.run.parts.build import Sizes
from jaxrl_llm.run.parts.datasets import most_held_out_rows
from jaxrl_llm.run.sizing.memory import StepMemory, held_in, shard_bytes
from jaxrl_llm.sampling.jax.programs import cache_kinds, empty_cache
from jaxrl_llm.sampling.jax.sizes import choose_sizes
from jaxrl_llm.sampling.sampler import SamplingParams

_CHUNK = 1024  # tokens: of the head, and of the XLA kernel's blocks


class Estimate(NamedTuple):
    parts: dict[str, float]
    phases: dict[str, float]  # all that is on a device during each

    @property
    def peak(self) -> float:
        return max(self.phases.values())


def estimate(memory: StepMemory, sizes: Sizes) -> Estimate:
    config, state, passes = memory.parts.config, memory.models.states["policy"], estimate_passes(memory, sizes)
    # An offloaded optimizer has the largest weight's two moments on the device, both old and new.
    fetched = 2 * 2 * max(map(shard_bytes, held_in(state.opt_state, on_host=True)), default=0)
    parts, phases = memory.held() | passes.parts, passes.phases | {"update": memory.resident("policy") + fetched}
    if memory.parts.is_online and config.rollout.backend == "jax":
        sampler = _sampler(config, state.model)
        parts, phases["sampling"] = parts | sampler, memory.resident() + sum(sampler.values())
    elif memory.parts.is_online:
        spec = state.model.spec
        phases["sync"] = memory.resident() + 2 * max(piece.nbytes for piece in cut(spec, spec.dtype))
    return Estimate(parts, phases)


def estimate_passes(memory: StepMemory, sizes: Sizes) -> Estimate:
    """Only the phases that `sizes` change: the passes over a micro-batch."""
    remat, models = sizes.remat, {role: x.model for role, x in memory.models.states.items()} | memory.models.frozen
    for_rewards = max(sizes.micro_tokens, memory.parts.config.batch.micro_tokens or USUAL_MICRO_TOKENS)
    passes = {
        role: _Pass(model, for_rewards if role.startswith("reward") else sizes.micro_tokens)
        for role, model in models.items()
    }
    policy, teacher, critic = passes["policy"], passes.get("teacher"), passes.pop("critic", None)
    head = policy.head(backward=True, truncates=memory.sampling.truncates) + (teacher.head() if teacher else 0)
    layer = max(policy.layer(backward=True), teacher.layer() if teacher else 0)
    phases = {
        "scoring": memory.resident() + max(max(each.layer(), each.head()) for each in passes.values()),
        "gradient": memory.resident("policy") + policy.saved(remat) + max(layer, head),
    }
    if critic:
        phases["critic"] = memory.resident("critic") + critic.saved(remat) + critic.layer(backward=True)
    return Estimate({"activations": policy.saved(remat), "one layer": layer, "head": head}, phases)


def cache_bytes_per_token(spec: ModelSpec) -> int:
    """The KV cache's bytes, summed over the devices of `mesh.tensor`."""
    return _cache_bytes(spec, pages=1, states=0) // PAGE_TOKENS


def _cache_bytes(spec: ModelSpec, pages: int, states: int) -> int:
    stacks = collections.Counter(cache_kinds(spec).values())
    caches = {name: jax.eval_shape(functools.partial(empty_cache, spec, name, pages, states)) for name in stacks}
    return sum(stacks[name] * x.size * x.dtype.itemsize for name in stacks for x in jax.tree.leaves(caches[name]))


class _Pass:
    """One device's share of a model's pass over a full row."""

    def __init__(self, model: Model, tokens: int) -> None:
        self.spec, self.tokens, self.item = model.spec, tokens, model.spec.dtype.itemsize
        self.kinds = [_Layer(model.spec, name, tokens) for name in model.spec.arch.stacks]
        # XLA may cast float32 weights all at once, before the loop over layers.
        stacks = (model.params[name] for name in model.spec.plain.abstract if stacked_axes(name))
        self.cast = (
            0 if model.spec.lora else shard_bytes([x for x in stacks if x.dtype.itemsize > self.item]) * self.item / 4
        )

    def saved(self, remat: str) -> float:
        """What the forward pass leaves for the backward pass."""
        return sum(kind.arch.num_layers * kind.saved(remat) for kind in self.kinds)

    def layer(self, backward: bool = False) -> float:
        return self.cast + max(kind.working(backward) for kind in self.kinds)

    def head(self, backward: bool = False, truncates: bool = False) -> float:
        """Its gathered weight, a chunk's logits, and the hidden states before and after the scored ones are picked."""
        arch, layer = self.spec.arch, self.kinds[0]
        states = (1 + backward) * 2 * layer.hidden
        if arch.scorer:
            return states
        rows = arch.vocab_size / (1 if arch.vocab_size % layer.tensor else layer.tensor) / layer.context
        logits = min(_CHUNK, self.tokens) * rows * (4 + backward * self.item + truncates * 8)
        gradient = 2 * 4 * backward * (not self.spec.lora)  # each device's own sum, and the sum over devices
        return self.cast + states + logits + rows * arch.hidden_size * (self.item + gradient)


class _Layer:
    """One device's share of one layer's pass over a full row."""

    def __init__(self, spec: ModelSpec, stack: str, tokens: int) -> None:
        self.spec, self.tokens, self.item, self.arch = spec, tokens, spec.dtype.itemsize, spec.arch.stacks[stack].config
        arch, mesh = self.arch, spec.mesh
        self.tensor, self.context = shards(mesh, "heads"), shards(mesh, "tokens")
        # Bytes of one activation of each width.
        self.hidden = arch.hidden_size * self.item * tokens / self.context
        beside = arch.shared_expert_size + arch.parallel_mlp_size
        self.queries, self.keys, self.wide, beside_wide = (
            self.hidden * width / arch.hidden_size / self.tensor
            for width in (
                arch.num_heads * arch.head_dim,
                arch.num_kv_heads * arch.head_dim,
                arch.intermediate_size,
                beside,
            )
        )
        # Each of a token's experts gets a copy of it, on every device of `expert`, since all might be that device's.
        experts, copies = shards(mesh, "experts"), arch.experts.active * shards(mesh, "experts") if arch.experts else 0
        self.wide, self.routed = self.wide * (copies or 1) + beside_wide, self.hidden * copies
        self.recurrence = 0.0
        if delta := arch.delta:  # its projections, and in float32 what the rule works with and keeps of each chunk
            share, channels = tokens / self.context / self.tensor, delta.key_heads * delta.channels
            self.queries, self.keys = (
                share * self.item * delta.value_heads * delta.value_dim,
                share * self.item * channels / 2,
            )
            scores, states = 4 * delta_rule.CHUNK, delta.key_dim * delta.value_dim / delta_rule.CHUNK
            each = scores + states + 3 * delta.key_dim + 4 * delta.value_dim
            self.recurrence = share * 4 * (delta.value_heads * each + 2 * channels)
        self.activations = 4 * self.hidden + 2 * self.queries + 2 * self.keys + 3 * self.wide + 3 * self.routed
        own = {name: leaf for name, leaf in spec.plain.abstract.items() if stack_of(name) == stack}
        self.gathered = sum(leaf.size / (experts if stacked_axes(name) > 1 else 1) for name, leaf in own.items())
        self.gathered *= self.item / arch.num_layers / self.tensor

    def saved(self, remat: str) -> float:
        arch, in_float32 = self.arch, 4 / self.item
        results = 2 * self.hidden + 2 * self.queries + 2 * self.keys + 2 * self.wide + self.routed  # with the input
        normed = (4 if arch.norms == "both" else 2) * self.hidden + (self.queries + self.keys) * bool(arch.qk_norm)
        everything = normed * (2 * in_float32 + 1) + 2 * self.hidden + 2 * self.queries + 2 * self.keys + 6 * self.wide
        everything += 2 * self.routed + self.recurrence + self.gathered * bool(arch.experts or self.spec.arch.overrides)
        attention = self.hidden + self.queries * (not arch.delta)
        each = {"full": self.hidden, "attention": attention, "matmuls": results, "none": everything}
        return each[remat] + 4 * self.hidden * arch.per_layer_size / arch.hidden_size

    def working(self, backward: bool) -> float:
        """Its gathered weights, and each matmul's input and result. A backward pass has their gradients too."""
        lora = self.spec.lora  # its merged weights pass through float32, and so do dequantised ones
        merging = (1 + bool(lora.base_bits)) * self.gathered * 4 / self.item if lora else 0
        return (
            merging + (1 + backward) * (self.gathered + self.activations + self.recurrence) + self._attention(backward)
        )

    def _attention(self, backward: bool) -> float:
        if self.arch.delta:
            return 0.0
        if (kernel := for_head(self.spec.attention, self.arch.head_dim)) == "splash":
            return (1 + backward) * 4 * self.tokens * 512 * 4  # int32 masks, four for each block, and their transposes
        if kernel in ("triton", "mosaic"):  # the keys' and values' gradients, by query head
            return backward * 2 * self.queries
        sums = (self.queries + backward * 2 * self.keys) * 4 / self.item
        heads = self.arch.num_heads / self.tensor / self.context
        return sums + (1 + backward) * heads * min(_CHUNK, self.tokens) ** 2 * (4 + self.item)


def _sampler(config: FrozenConfigDict, model: Model) -> dict[str, float]:
    spec, rollout = model.spec.replace(mesh=without_context(model.spec.mesh)), config.rollout
    arch, tensor = spec.arch, shards(spec.mesh, "heads")
    layout = without_fsdp if rollout.gather_weights else lambda same: same
    weights = [leaf.update(dtype=spec.dtype, sharding=layout(leaf.sharding)) for leaf in spec.plain.abstract.values()]
    sizes = [choose_sizes(spec, rollout.cache_tokens, *call) for call in _sampler_calls(config)]
    logits = max(x.decode[0].slots for x in sizes) * arch.vocab_size * 4 * 2 / tensor  # and their exponentials
    slots = max((x.prefill or x.decode[0]).slots for x in sizes)
    layers = (_Layer(spec, name, slots) for name in arch.stacks)
    layer = max(x.activations + x.gathered * (not rollout.gather_weights) for x in layers)
    state = jax.eval_shape(lambda: arch.delta and empty_states(arch.delta, min(slots, AT_ONCE), spec.dtype))
    return {
        "sampler's weights": shard_bytes(weights),
        "KV cache": _cache_bytes(spec, max(x.pages for x in sizes), max(x.states for x in sizes)) / tensor,
        # A recurrent layer holds some states as they were, and as they will be.
        "sampler's batch": logits + layer + 2 * sum(x.size * x.dtype.itemsize for x in state or ()) / tensor,
    }


def _sampler_calls(config: FrozenConfigDict) -> Iterator[tuple[SamplingParams, int, int, int]]:
    """The last arguments of `choose_sizes` at the longest prompt or history, for training and for evaluation."""
    rollout, env, is_turn = config.rollout, config.env, bool(config.env.name or config.env.tools) or has_agent(config)
    calls = [(config.batch.size, rollout.group_size, rollout.max_new_tokens)]
    if rows := most_held_out_rows(config):
        calls.append((rows, config.eval.samples, config.eval.max_new_tokens or rollout.max_new_tokens))
    longest = config.data.max_prompt_tokens + max(new for _, _, new in calls)
    for prompts, samples, new in calls:
        prompt = config.data.max_prompt_tokens
        if is_turn:
            prompts, samples, new = min(prompts * samples, env.concurrency), 1, min(new, env.turn_tokens or new)
            prompt = longest - new
        yield SamplingParams(samples=samples, max_new_tokens=new, is_turn=is_turn), prompts, longest, prompt
