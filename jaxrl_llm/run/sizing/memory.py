"""What a step needs of each device's memory, by the compiler's count."""

import collections
import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxrl_llm.data.batch import Batch, Counts, Example
from jaxrl_llm.data.twins import pack_with_twins
from jaxrl_llm.parallel.mesh import data_shards, sharding
from jaxrl_llm.run.parts.build import Parts
from jaxrl_llm.run.parts.episodes import truncation
from jaxrl_llm.run.parts.models import abstract_models
from jaxrl_llm.sampling.sampler import SamplingParams
from jaxrl_llm.training import logprobs
from jaxrl_llm.training.grad_fn import fixed_of

GIB = 2**30


class StepMemory:
    """A run's own models and programs, on abstract arrays. It needs no weights or data."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.models = parts, abstract_models(parts)
        # How training samples. An offline method has the defaults, which truncate nothing.
        keys, truncated = parts.config.rollout, truncation(parts.config) if parts.is_online else {}
        self.sampling = SamplingParams(samples=keys.group_size, max_new_tokens=keys.max_new_tokens, **truncated)

    def held(self, on_host: bool = False) -> dict[str, int]:
        """Bytes that outlive a program, on each device or in its share of the host's memory."""
        states, seen = self.models.states, set[int]()
        trees: dict[str, Any] = {"weights": states["policy"].model, "gradients": self._grads("policy")}
        trees |= {"optimizer": states["policy"].opt_state, "other models": self.models.frozen}
        trees |= {role: state for role, state in states.items() if role != "policy"}

        def unseen(tree: Any) -> list[Any]:  # models may share arrays, as LoRA's do
            leaves = {id(leaf): leaf for leaf in jax.tree.leaves(tree) if id(leaf) not in seen}
            seen.update(leaves)
            return list(leaves.values())

        return {name: shard_bytes(held_in(unseen(tree), on_host)) for name, tree in trees.items()}

    def resident(self, role: str = "") -> int:
        """Bytes on a device between programs. A role's update adds its gradients, and fetches offloaded weights."""
        held = {name: size for name, size in self.held().items() if name != "gradients"}
        if self.parts.critic_mesh:
            held = {name: size for name, size in held.items() if (name == "critic") == (role == "critic")}
        always = sum(held.values())
        if not role:
            return always
        return always + shard_bytes([self._grads(role), held_in(self.models.states[role].model.trainable, True)])

    def compiled_gradients(self, tokens: int) -> dict[str, float]:
        """Bytes on a device during each role's gradient, for micro-batches of that size."""
        return {
            "gradient" if role == "policy" else role: self.resident(role) + _working(self.lowered(tokens, role))
            for role in self.parts.trained
        }

    def compiled_others(self, tokens: int) -> dict[str, float]:
        """Bytes on a device during scoring and during the update, which remat doesn't change."""
        update = self.models.states["policy"].update.lower(self._grads("policy"))
        return {
            "scoring": self.resident() + _working(self.lowered(tokens, is_scoring=True)),
            "update": self.resident("policy") + _working(update),
        }

    def lowered(self, tokens: int, role: str = "policy", is_scoring: bool = False) -> jax.stages.Lowered:
        """The gradient's program for a full micro-batch, or that of a pass without gradients."""
        grad_fn, model = self.parts.grad_fns[role], self.models.states[role].model.for_jit()
        mesh = model.spec.mesh
        names = ["any", "ref_logprobs"] if "reference" in self.parts.method.needs else ["any"]
        values = dict.fromkeys(names, np.ones(tokens))
        if top := self.parts.config.loss.score_centering * self.parts.is_online:
            values |= dict.fromkeys(("top_ids", "sampler_top_logprobs"), np.ones((tokens, top)))
        own: dict[str, Any] = {"values": values, "kept": np.ones(tokens, int) if self.sampling.truncates else None}
        if (experts := (arch := model.spec.arch).experts) and model.spec.router_replay:
            own["experts"] = np.zeros((tokens + 1, arch.num_layers, experts.active), experts.index_type)
        examples = [Example(np.zeros(tokens + 1, np.int32), np.arange(tokens + 1) > 0, keeps_group=True, **own)]
        if self.parts.config.teacher.hint and self.models.teacher:  # a hint may double the row that a teacher reads
            examples[0].twin = Example(np.zeros(2 * tokens + 1, np.int32), np.arange(2 * tokens + 1) > tokens)
        batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh, "batch")),
            next(pack_with_twins(examples, data_shards(mesh), tokens)).batch,
        )

        def loss(outputs: Any, batch: Batch, counts: Counts) -> Any:
            batch = dataclasses.replace(batch, values=_with_any_name(batch.values))
            return grad_fn.loss_fn(outputs, batch, counts._replace(sums=_with_any_name(counts.sums)))

        programs = dataclasses.replace(grad_fn, loss_fn=loss, _programs={}).programs(model.spec)
        fixed = fixed_of(model, examples, self.models.teacher if role == "policy" else {})
        with jax.set_mesh(mesh):
            if not is_scoring:
                return programs.accumulate.lower(self._grads(role), model.trainable, fixed, batch)
            if reference := self.models.frozen.get("reference"):
                return logprobs.program(mesh).lower(reference, dataclasses.replace(batch, values={}, twin=None))
            return programs.measure.lower(model.trainable, fixed, batch)

    def _grads(self, role: str) -> dict[str, Any]:
        trainable, dtype = self.models.states[role].model.spec.trainable, self.parts.grad_fns[role].dtype
        return {name: leaf.update(dtype=dtype) for name, leaf in trainable.items()}


def shard_bytes(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def held_in(tree: Any, on_host: bool) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if (leaf.sharding.memory_kind == "pinned_host") == on_host]


def _with_any_name(values: Any) -> dict[str, Any]:
    """A method's values aren't known without its data, and all take the same memory."""
    return collections.defaultdict(lambda: values["any"], values)


def _working(program: jax.stages.Lowered) -> float:
    """The bytes that a program needs besides its arguments. Infinite if the compiler runs out of memory."""
    try:
        sizes: Any = program.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        summary = str(error).lower().partition("\n")[0]  # a TPU names the memory; a GPU runs out while it tunes
        if "resource_exhausted" in summary and ("hbm" in summary or "out of memory while" in summary):
            return math.inf
        raise
    new_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes + new_outputs
