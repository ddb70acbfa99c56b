"""PPO's critic: where its weights come from, and keeping them off the devices between its passes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict, FrozenConfigDict

from jaxrl_llm.algorithms.algorithm import Algorithm
from jaxrl_llm.background import Poll
from jaxrl_llm.data.packing import Example
from jaxrl_llm.learner.checkpoint_names import names_a_checkpoint
from jaxrl_llm.learner.checkpoints import find_checkpoint
from jaxrl_llm.learner.identity import CRITIC_WEIGHTS
from jaxrl_llm.learner.methods import policy_lora
from jaxrl_llm.learner.optimizer import Optimizer, TrainState, make_optimizer
from jaxrl_llm.learner.saved import Saved, config_of, from_checkpoint, is_offloaded, located
from jaxrl_llm.learner.step import Learner
from jaxrl_llm.models import weights
from jaxrl_llm.models.architecture import Scorer
from jaxrl_llm.models.model import Model, Network, Params, build_model
from jaxrl_llm.models.pretrained import open_pretrained

_KEY = "critic.name"


@dataclasses.dataclass(frozen=True)
class Critic:
    origin: Saved
    model: Model  # the origin's, with a head for values if that has none
    algorithm: Algorithm
    optimizer: Optimizer
    is_parked: bool  # its weights are in the hosts' memory between its passes, as its moments always are then
    shares_base: bool  # LoRA's frozen weights are the policy's

    @classmethod
    def plan(cls, config: FrozenConfigDict, policy: Saved, algorithm: Algorithm) -> "Critic":
        origin = _origin(config, policy) if config.critic.name else policy
        model = _with_head(origin, policy).replace(remat=policy.model.remat, attention=config.model.attention)
        options = ConfigDict(config.optimizer.to_dict() | {"learning_rate": config.critic.learning_rate})
        optimizer = make_optimizer(options, config.steps, config.batch.minibatches * config.batch.epochs, config.memory)
        is_parked = is_offloaded(config, "critic")
        optimizer = dataclasses.replace(optimizer, network="critic", offload=optimizer.offload or is_parked)
        return cls(origin, model, algorithm, optimizer, is_parked, shares_base=not config.critic.name)

    def with_remat(self, remat: str) -> "Critic":
        return dataclasses.replace(self, model=self.model.replace(remat=remat))

    def abstract_state(self) -> TrainState:
        state = self.optimizer.abstract_state(self.model)
        if not self.is_parked:
            return state
        params = jax.tree.map(lambda x: x.update(sharding=x.sharding.with_memory_kind("pinned_host")), state.params)
        return state._replace(params=params)

    def initial_state(self, seed: int) -> TrainState:
        """A new head is zero, so that the first advantages come from the rewards and not from its noise."""
        wanted = self.model.trainable
        params = {name: x for name, x in self.origin.load_trained(jnp.float32, seed).items() if name in wanted}
        for name in (name for name in wanted if name not in params):
            params[name] = jnp.zeros(wanted[name].shape, device=wanted[name].sharding)
        state = self.optimizer.init(self.model, params)
        return _moved(state, "pinned_host") if self.is_parked else state

    def learner(self, micro_tokens: int, policy_base: Params) -> Learner:
        learner = (_Parked if self.is_parked else Learner)(self.model, self.algorithm, self.optimizer, micro_tokens)
        base = policy_base if self.shares_base else weights.load_base(self.origin.source, self.model)
        learner.frozen["critic"] = Network(self.model, {k: x for k, x in base.items() if k in self.model.abstract})
        return learner


class _Parked(Learner):
    def trained(self, state: TrainState) -> Network:
        return super().trained(_moved(state, "device"))

    def score(self, state: TrainState, *others: Any) -> list[np.ndarray]:
        return super().score(_moved(state, "device"), *others)

    def update(
        self,
        state: TrainState,
        examples: Sequence[Example],
        poll: Poll = lambda: None,
        last_use: Callable[[], None] = lambda: None,
    ) -> tuple[TrainState, dict[str, float]]:
        state, metrics = super().update(_moved(state, "device"), examples, poll, last_use)
        return _moved(state, "pinned_host"), metrics


def _moved(state: TrainState, memory: str) -> TrainState:
    """As copies, since an update overwrites its weights, and a checkpoint may still be reading the host's."""

    def move(x: jax.Array) -> jax.Array:
        is_there = x.sharding.memory_kind == memory
        return x if is_there else jax.device_put(x, x.sharding.with_memory_kind(memory), may_alias=False)

    return state._replace(params=jax.tree.map(move, state.params))


def _origin(config: FrozenConfigDict, policy: Saved, directory: str = "") -> Saved:
    """Of a checkpoint, its critic if it has one, and else its policy. `directory` is where `config` was used."""
    mesh, dtype = policy.model.mesh, policy.model.dtype
    name, adapter = (config.critic.name, "") if config.critic.name else (config.model.name, config.model.adapter)
    name, adapter = (located(directory, x) if directory else x for x in (name, adapter))
    if not (config.critic.name and names_a_checkpoint(name)):
        source = open_pretrained(name, _KEY, adapter)
        return Saved(source, build_model(source.arch, mesh, dtype, lora=policy_lora(config, source)))
    checkpoint = find_checkpoint(name, _KEY)
    if CRITIC_WEIGHTS not in checkpoint.identity.fingerprints:
        return from_checkpoint(checkpoint, _KEY, mesh, dtype)
    earlier = _origin(config_of(checkpoint), policy, checkpoint.identity.directory)
    return Saved(earlier.source, _with_head(earlier, policy), checkpoint, "critic")


def _with_head(saved: Saved, policy: Saved) -> Model:
    arch = saved.model.arch
    scorer = arch.scorer or Scorer("sequence", policy.source.pad_id)
    return saved.model.replace(arch=dataclasses.replace(arch, scorer=scorer))
