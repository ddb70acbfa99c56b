"""A run's models with their weights, or as shapes alone."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from jaxrl_llm import storage
from jaxrl_llm.data.batch import Example
from jaxrl_llm.data.offline import Batches
from jaxrl_llm.methods.method import Context
from jaxrl_llm.models import weights
from jaxrl_llm.models.hf.pretrained import Pretrained
from jaxrl_llm.models.model import Model, Params
from jaxrl_llm.run.checkpoints.checkpointer import Progress
from jaxrl_llm.run.model_source import ModelSource, Shapes
from jaxrl_llm.run.parts.build import HeldOutExamples, Parts
from jaxrl_llm.run.parts.teachers import served_logprobs
from jaxrl_llm.sampling.vllm.teacher import TeacherServers
from jaxrl_llm.training.logprob_cache import LogprobCache
from jaxrl_llm.training.logprobs import Logprobs, logprobs
from jaxrl_llm.training.state import TrainState

_SECONDS_BETWEEN_SAVES = 60


@dataclasses.dataclass
class Models:
    """Each dict's keys are roles, such as `policy`, `critic`, `reference` and `teacher`."""

    states: dict[str, TrainState]
    frozen: dict[str, Model]
    micro_tokens: int
    cached: dict[str, LogprobCache] = dataclasses.field(default_factory=dict)  # which replaces a frozen model
    served: dict[str, TeacherServers] = dataclasses.field(default_factory=dict)  # teachers on vLLM servers
    compared: Sequence[str] = ("teacher",)  # the teachers that run inside the policy's gradient pass

    def logprobs(self, role: str, examples: Sequence[Example]) -> Logprobs:
        if role in self.cached:
            return self.cached[role].read(examples)
        if role in self.served:
            return served_logprobs(self.served[role], examples)
        if role not in self.states | self.frozen:
            raise KeyError(f"The method has no {role!r}. Name it in its needs.")
        return logprobs(self.model(role), examples, micro_tokens=self.micro_tokens)

    def model(self, role: str) -> Model:
        return self.states[role].model if role in self.states else self.frozen[role]

    @property
    def teacher(self) -> dict[str, Model]:
        """The teachers to pass to the policy's `grad_fn`, as keywords."""
        return {role: self.model(role) for role in self.compared if role in self.states | self.frozen}


def load_models(parts: Parts, progress: Progress, is_restored: Callable[[str], bool] = lambda role: False) -> Models:
    """The state of a role that `is_restored` gets only shapes, which a checkpoint then fills."""
    # First, so that the reference is gone by the time that the rest is loaded.
    cached = {"reference": _cache_reference(parts, progress)} if _has_cache(parts) else {}
    models = _models(parts, ModelSource.read, weights.lossless_dtype, is_restored)
    return dataclasses.replace(models, cached=cached, served=parts.teachers.served)


def abstract_models(parts: Parts) -> Models:
    """Shapes and shardings, from the models' config.json alone. Models that share an array share its shape."""
    models = _models(parts, lambda source, wanted, seed=0: wanted, _declared_dtype, lambda role: True)
    for entry, origin in parts.reward_models.items():
        models.frozen[f"reward {entry}"] = Model(origin.spec, origin.shapes("read", _declared_dtype))
    return models


def _models(
    parts: Parts,
    read: Callable[..., Params],
    stored: Callable[[Pretrained], jnp.dtype],
    is_restored: Callable[[str], bool],
) -> Models:
    def split(source: ModelSource) -> tuple[Shapes, Shapes]:
        shapes, trained = source.shapes("train", stored), source.spec.trainable
        return {name: leaf for name, leaf in shapes.items() if name not in trained}, {x: shapes[x] for x in trained}

    def state(role: str, model: Model, offload: Sequence[str] = ()) -> TrainState:
        offload = [*offload, *["optimizer"] * parts.is_offloaded("optimizer")]
        return TrainState.create(model, parts.optimizers[role][0], offload=offload)

    policy, seed, frozen, states = parts.policy, parts.config.seed, {}, {}
    base_shapes, trained = split(policy)
    base = read(policy, base_shapes)
    roles = ["reference"] * ("reference" in parts.method.needs and not _has_cache(parts))
    for role in roles + [role for role in parts.others if role != "reference"]:
        if role in parts.others or not policy.spec.lora:
            other = read_only(parts, role)
            frozen[role] = Model(other.spec, read(other, other.shapes("read", stored)))
        elif parts.source.adapter:
            frozen[role] = Model(policy.spec.replace(router_replay=False), base | read(policy, trained))
        else:  # LoRA's start model is its base
            frozen[role] = Model(policy.spec, base).without_adapter()
    if critic := parts.critic:  # before the policy, since it may be moved off the devices
        origin, with_head = critic.origin, ModelSource(critic.origin.source, critic.spec)
        own_base, own = split(with_head)
        if not is_restored("critic"):
            stored_part = {name: leaf for name, leaf in own.items() if name in origin.spec.abstract}
            # A new head is zero, so that the first advantages come from the rewards and not from its noise.
            head = {name: jnp.zeros(x.shape, device=x.sharding) for name, x in own.items() if name not in stored_part}
            own = head | read(origin, stored_part, seed)
        shares_base = not (parts.config.critic.name or parts.critic_mesh)
        own |= {name: base[name] for name in own_base} if shares_base else read(with_head, own_base)
        offload = ("optimizer", "weights") if parts.is_offloaded("critic") else ()
        states["critic"] = state("critic", Model(critic.spec, own, origin.source), offload)
    own = trained if is_restored("policy") else read(policy, trained, seed)
    states["policy"] = state("policy", Model(policy.spec, base | own, parts.source))
    return Models(states, frozen, parts.sizes.micro_tokens, compared=parts.teachers.compared)


def _has_cache(parts: Parts) -> bool:
    return "reference" in parts.method.needs and bool(parts.config.reference.cache)


def read_only(parts: Parts, role: str) -> ModelSource:
    """The model that the config names for `role`, or else the start model."""
    spec = parts.policy.spec.replace(offloaded=parts.is_offloaded(role), router_replay=False)
    return parts.others.get(role) or ModelSource(parts.source, spec)


def _declared_dtype(source: Pretrained) -> jnp.dtype:
    named = source.config.get("dtype") or source.config.get("torch_dtype")
    return jnp.dtype(named if named in ("bfloat16", "float16") else "float32")


def _cache_reference(parts: Parts, progress: Progress) -> LogprobCache:
    """Goes through the run's remaining batches, and computes the reference logprobs that the cache lacks."""
    config, data, reference = parts.config, parts.data, read_only(parts, "reference")
    assert isinstance(data, Batches)
    cache = LogprobCache(storage.locate(config.reference.cache) / reference.digest())

    @functools.cache
    def loaded() -> Model:
        print(f"Computing the reference's logprobs into {config.reference.cache}.", flush=True)
        return reference.load()

    def score(role: str, examples: Sequence[Example]) -> Logprobs:
        if role == "reference":
            return cache.fill(examples, lambda some: logprobs(loaded(), some, micro_tokens=parts.sizes.micro_tokens))
        return [np.zeros(len(example.targets_at)) for example in examples]

    cursor, saved_at = progress.states[0]["cursor"] if progress.states else 0, time.monotonic()
    try:
        for examples in parts.held_out.sets.values() if isinstance(parts.held_out, HeldOutExamples) else ():
            parts.method.prepare(examples, Context(score))
        for step in range(progress.step + 1, config.steps + 1):
            examples, cursor = data.take(cursor)
            parts.method.prepare(examples, Context(score))
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                cache.save()
                saved_at = time.monotonic()
                print(f"The reference's logprobs are cached up to step {step} of {config.steps}.", flush=True)
    finally:
        cache.save()
        loaded.cache_clear()
    return cache
