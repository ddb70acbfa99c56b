"""From a config's names of models to where their weights are, and how they lie on a mesh."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import FrozenConfigDict

from jaxrl_llm.config.keys import split_list
from jaxrl_llm.config.loading import flatten
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.hf.pretrained import Pretrained, open_pretrained
from jaxrl_llm.models.model import ModelSpec, make_spec
from jaxrl_llm.run import model_source
from jaxrl_llm.run.checkpoints.checkpointer import find_checkpoint
from jaxrl_llm.run.checkpoints.fingerprint import CRITIC_WEIGHTS
from jaxrl_llm.run.checkpoints.names import names_a_checkpoint
from jaxrl_llm.run.model_source import ModelSource, open_source


class Critic(NamedTuple):
    origin: ModelSource
    spec: ModelSpec  # the origin's, with a head for values if that has none


@dataclasses.dataclass(frozen=True)
class Sources:
    config: FrozenConfigDict
    mesh: Mesh
    dtype: jnp.dtype
    tries_kernels: bool

    def trained(self, source: Pretrained, remat: str) -> ModelSource:
        spec = model_source.policy_spec(flatten(self.config), source, self.mesh, self.dtype)
        spec = spec.replace(remat=remat, router_replay=self.config.model.router_replay)
        return self._placed(ModelSource(source, spec), "policy")

    def as_it_is(self, name: str, must_write: bool) -> ModelSource:
        """Any model in the policy's place, even a checkpoint."""
        keys = self.config.model
        found = open_source(name, "model.name", self.mesh, self.dtype, keys.adapter if name == keys.name else "")
        if must_write or self.config.method != "reward_model":
            found.check_writes_text()
        elif not found.spec.arch.scorer:
            raise UserError(f"{name} is a language model, and method=reward_model evaluates a reward model.")
        return self._placed(found, "policy")

    def read_only(self, name: str, key: str, role: str) -> ModelSource:
        return self._placed(open_source(name, key, self.mesh, self.dtype), role)

    def critic(self, policy: ModelSource) -> Critic:
        if policy.spec.mesh != self.mesh:
            policy = self.trained(policy.source, policy.spec.remat)
        pad_id = policy.source.pad_id
        origin = self._critics_origin(flatten(self.config), pad_id) if self.config.critic.name else policy
        spec = model_source.with_head(origin.spec, pad_id).replace(remat=policy.spec.remat)
        return Critic(origin, self._placed(ModelSource(origin.source, spec), "policy").spec)

    def is_offloaded(self, role: str) -> bool:
        return role in split_list(self.config.memory.offload)

    def _placed(self, model: ModelSource, role: str) -> ModelSource:
        keys = self.config.model
        return model.placed(keys.attention, keys.experts, self.is_offloaded(role), self.tries_kernels)

    def _critics_origin(self, values: Mapping[str, Any], pad_id: int | None, directory: str = "") -> ModelSource:
        """Of a checkpoint, its critic if it has one, and else its policy. `directory` is where `values` were used."""
        key = "critic.name"
        name, adapter = (values[key], "") if values[key] else (values["model.name"], values["model.adapter"])
        name, adapter = (model_source.located(directory, x) if directory else x for x in (name, adapter))
        if not (values[key] and names_a_checkpoint(name)):
            source = open_pretrained(name, key, adapter)
            lora = model_source.lora_of(values, source)
            return ModelSource(source, make_spec(source.arch, self.mesh, self.dtype, lora=lora))
        run = (checkpoint := find_checkpoint(name, key)).fingerprint
        if CRITIC_WEIGHTS not in run.fingerprints:
            return model_source.from_checkpoint(checkpoint, key, self.mesh, self.dtype)
        earlier = self._critics_origin(run.config, pad_id, run.directory)
        return ModelSource(earlier.source, model_source.with_head(earlier.spec, pad_id), checkpoint, "critic")
