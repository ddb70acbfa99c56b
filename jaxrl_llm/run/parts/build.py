"""Builds a run's parts from its config. Each is built when it is first needed, and no weights are loaded."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import FrozenConfigDict

from jaxrl_llm import storage
from jaxrl_llm.config.keys import split_list
from jaxrl_llm.config.loading import flatten
from jaxrl_llm.config.schema import USUAL_MICRO_TOKENS
from jaxrl_llm.config.validation import check_users_method, resolve, sampled_unit
from jaxrl_llm.data.chat.prompts import PromptEncoder, Rows
from jaxrl_llm.data.limits import Limits
from jaxrl_llm.data.offline import Batches, Reader
from jaxrl_llm.data.sources.dataset import Dataset
from jaxrl_llm.errors import UserError
from jaxrl_llm.methods.method import Method
from jaxrl_llm.models.hf.pretrained import Pretrained, open_pretrained
from jaxrl_llm.models.model import Model
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.devices import compute_dtype
from jaxrl_llm.rewards.loading import split_route
from jaxrl_llm.rewards.scoring import Reward
from jaxrl_llm.rollouts.evaluation import Evaluator
from jaxrl_llm.rollouts.harness import Harness
from jaxrl_llm.rollouts.rollouts import Rollouts
from jaxrl_llm.run.checkpoints.fingerprint import MODEL_KEYS
from jaxrl_llm.run.checkpoints.migration import SIZE_KEYS
from jaxrl_llm.run.model_source import ModelSource, open_source, policy_spec, with_head
from jaxrl_llm.run.parts import datasets, episodes
from jaxrl_llm.run.parts.critic import Critic, critic_origin
from jaxrl_llm.run.parts.meshes import make_meshes
from jaxrl_llm.run.parts.methods import make_method, make_optimizers
from jaxrl_llm.run.parts.model_rewards import ModelReward, names_a_model
from jaxrl_llm.run.parts.teachers import Teachers
from jaxrl_llm.sampling.sampler import Sampler
from jaxrl_llm.training.grad_fn import GradFn, make_grad_fn


@dataclasses.dataclass(frozen=True)
class Given:
    """What a caller of `fit` passed in place of the config's keys."""

    rewards: Any = None
    train_data: Any = None
    eval_data: Any = None
    loss: Any = None
    advantage: Any = None
    env: Any = None
    tools: Any = None
    method: Any = None
    optimizer: Any = None
    logits_processor: Any = None
    agent: Any = None


class Sizes(NamedTuple):
    """The two settings that trade a step's memory for its speed."""

    remat: str
    micro_tokens: int


class HeldOutExamples(NamedTuple):
    sets: dict[str, list[Any]]  # all the examples under "", and each source's if there are several
    dropped_rows: int
    longest: int


class Parts:
    """A caller that passes a `mesh` only inspects the run, so no kernel is tested and no GPU is reserved for vLLM."""

    def __init__(
        self,
        config: FrozenConfigDict,
        given: Given | None = None,
        mesh: Mesh | None = None,
        critic_mesh: Mesh | None = None,
        dtype: str = "",
    ) -> None:
        self.config, self.given, self._will_run = config, given or Given(), not mesh
        self._server = episodes.reserve_server(config) if self._will_run else None
        self.mesh, self.critic_mesh = (mesh, critic_mesh) if mesh else make_meshes(config)
        self.dtype: jnp.dtype = compute_dtype(dtype or config.model.dtype)
        usual = "attention" if config.lora.rank else "matmuls"  # LoRA is chosen to save memory
        remat = usual if config.model.remat == "auto" else config.model.remat
        self.sizes = Sizes(remat, config.batch.micro_tokens or USUAL_MICRO_TOKENS)  # until `with_sizes`
        self._sized_for = math.inf

    # The models.

    @cached_property
    def source(self) -> Pretrained:
        return open_pretrained(self.config.model.name, adapter=self.config.model.adapter)

    @cached_property
    def policy(self) -> ModelSource:
        return self._policy_on(self.mesh)

    @cached_property
    def teachers(self) -> Teachers:
        return Teachers(self.config)

    @cached_property
    def others(self) -> dict[str, ModelSource]:
        """The reference and the teachers that the config names and that have to be loaded, by role."""
        named = [("reference", self.config.reference.name, "reference")] * ("reference" in self.method.needs)
        named += [(x.role, x.entry, "teacher") for x in self.teachers.each if x.is_loaded]
        found = {role: self._open(name, f"{kind}.name", kind) for role, name, kind in named if name}
        for other in found.values():
            other.check_writes_text()
        return found

    @cached_property
    def reward_models(self) -> dict[str, ModelSource]:
        """The rewards that are models, by their names in `reward.functions`."""
        entries = episodes.reward_entries(self.config, self.given.rewards) if self.is_online else ()
        named = entries.values() if isinstance(entries, Mapping) else (split_route(entry)[1] for entry in entries)
        names = [name for name in named if isinstance(name, str) and names_a_model(name)]
        return {name: self._open(name, "reward.functions", "reward") for name in names}

    @cached_property
    def critic(self) -> Critic | None:
        if not self.method.trains:
            return None
        mesh, pad_id = self.critic_mesh or self.mesh, self.source.pad_id
        if self.config.critic.name:
            origin = critic_origin(flatten(self.config), mesh, self.dtype, pad_id)
        else:
            origin = self._policy_on(mesh) if self.critic_mesh else self.policy
        spec = with_head(origin.spec, pad_id).replace(remat=self.sizes.remat)
        return Critic(origin, self._placed(ModelSource(origin.source, spec)).spec)

    @property
    def read_only(self) -> dict[str, ModelSource]:
        """All of `others` and `reward_models`, by the names that a run's fingerprint gives them."""
        scorers = {
            f"the reward {x.name}": x.function.origin for x in self.rewards if isinstance(x.function, ModelReward)
        }
        return {f"{role}.name": other for role, other in self.others.items()} | scorers

    def is_offloaded(self, role: str) -> bool:
        return role in split_list(self.config.memory.offload)

    def with_sizes(self, sizes: Sizes, sized_for: float = math.inf) -> "Parts":
        """Returns a copy. A micro-batch of over `sized_for` tokens might not fit, so it gets full remat."""
        other, remat = copy.copy(self), sizes.remat
        other.sizes, other._sized_for = sizes, sized_for
        for name in ("grad_fns", "pinned_config"):  # which are built again
            vars(other).pop(name, None)
        other.policy = dataclasses.replace(self.policy, spec=self.policy.spec.replace(remat=remat))
        other.critic = self.critic and self.critic._replace(spec=self.critic.spec.replace(remat=remat))
        return other

    # How they are trained.

    @cached_property
    def method(self) -> Method:
        config, given = self.config, self.given
        method = make_method(config, self.policy.spec.arch.scorer, given.loss, given.advantage, given.method)
        if config.method == "online" and config.teacher.name:
            method = self.teachers.added_to(method, lambda: self.encoder)
        if ":" in config.method:
            check_users_method(config, is_online=not method.rows, has_teacher="teacher" in method.needs)
        if method.rows and (given.rewards is not None or given.advantage or given.env or given.tools):
            raise UserError(
                f"method={config.method} learns from its rows' replies, and takes no rewards, advantage, env or tools."
            )
        return method

    @property
    def is_online(self) -> bool:
        return not self.method.rows

    @property
    def trained(self) -> dict[str, Method]:
        return {"policy": self.method, **self.method.trains}

    @cached_property
    def optimizers(self) -> dict[str, Any]:
        return make_optimizers(self.config, self.method, self.given.optimizer)

    @cached_property
    def grad_fns(self) -> dict[str, GradFn]:
        config = self.config
        options = {"accumulate_dtype": config.memory.accumulate_dtype, "balance_weight": config.loss.balance_weight}
        made = {
            role: make_grad_fn(method.loss, micro_tokens=self.sizes.micro_tokens, outputs=method.outputs, **options)
            for role, method in self.trained.items()
        }
        return {role: dataclasses.replace(x, full_remat_above=self._sized_for) for role, x in made.items()}

    # The data.

    @cached_property
    def reader(self) -> Reader | None:
        return None if self.is_online else datasets.with_template(self.method.reader, self.config.data.template)

    @cached_property
    def datasets(self) -> datasets.Datasets:
        return datasets.open_datasets(self.config, self.reader, self.given.train_data, self.given.eval_data)

    @property
    def held_out_rows(self) -> Dataset | None:
        return self.datasets.held_out

    @cached_property
    def encoder(self) -> PromptEncoder:
        self.policy.use_chat_template(self.config.data.chat_template)
        return self._encoder_of(self.source)

    @property
    def limits(self) -> Limits:
        data = self.config.data
        return Limits(self.source.arch.max_positions, data.max_prompt_tokens, data.max_tokens, data.max_dropped)

    def rows(self, dataset: Dataset, is_shuffled: bool = False) -> Rows:
        return Rows(dataset, self.encoder, self.limits, self.config.seed if is_shuffled else None)

    @cached_property
    def harness(self) -> Harness:
        if not self.is_online:
            return Harness()
        given = self.given.env, self.given.tools, self.given.agent
        return episodes.make_harness(self.config, self.encoder, self._all_datasets, *given)

    @cached_property
    def rewards(self) -> list[Reward]:
        if not self.is_online:
            return []
        return episodes.make_rewards(
            self.config, self.given.rewards, self._all_datasets, self.harness, self._scorer, self._needs_reward
        )

    @cached_property
    def sampler(self) -> Sampler:
        return self._make_sampler(storage.locate_output(self.config.workdir))

    @cached_property
    def data(self) -> Rollouts | Batches:
        """Also measures the rows, and raises if too many would be dropped or one can't fit a micro-batch."""
        config, rows = self.config, self.rows(self.datasets.train, self.config.data.shuffle)
        data: Rollouts | Batches
        if self.reader:
            (data := Batches(rows, self.reader, config.batch.size)).survey()
        else:
            own = self.rewards, self.harness, self.given.logits_processor, self._needs_reward
            data = episodes.make_rollouts(config, self.sampler, rows, *own)
        self.check_fits(data)
        return data

    @cached_property
    def held_out(self) -> Evaluator | HeldOutExamples | None:
        if not (dataset := self.held_out_rows):
            return None
        if not self.reader:
            assert isinstance(self.data, Rollouts)
            options = {name: self.config.eval[name] for name in ("samples", "temperature", "max_new_tokens")}
            return self.data.evaluator(self.rows(dataset), pass_reward=self._pass_reward, **options)
        sets = (batches := Batches(self.rows(dataset), self.reader, 1)).sets()
        self.check_fits(batches)
        return HeldOutExamples(sets, len(dataset.ids) - len({x.group for x in sets[""]}), batches.longest.tokens)

    @property
    def longest(self) -> tuple[int, int]:
        """The tokens of the longest measured prompt to sample from, and the most that one micro-batch has to hold."""
        trained, evaluated = self.data.longest.tokens, self.held_out.longest if self.held_out else 0
        if self.is_online:
            return max(trained, evaluated), sampled_unit(self.config, trained)
        return 0, max(trained, evaluated)

    def check_fits(self, data: Rollouts | Batches) -> None:
        """A row over `batch.micro_tokens` is an error and is not dropped, since that key may change on a resume."""
        config, budget, (tokens, where) = self.config, self.sizes.micro_tokens, data.longest
        if self.is_online:
            tokens, limit = sampled_unit(config, tokens), f"data.max_prompt_tokens={budget - sampled_unit(config, 0)}"
        else:
            limit = f"data.max_tokens={budget // (2 if self.reader and self.reader.is_paired else 1)}"
        if tokens > budget and not config.batch.grow:
            raise UserError(
                f"{where}: the row needs {tokens} tokens of a micro-batch, and batch.micro_tokens is {budget}. "
                f"Raise that, set batch.grow=true, or drop such rows with {limit}."
            )

    # What the run records.

    @cached_property
    def date(self) -> str:
        """The day that the run began, so that its rows have the same tokens after midnight, and after a resume."""
        return self.config.data.date or hosts.on_leader(lambda: datasets.first_day(self.config.workdir))

    @cached_property
    def pinned_config(self) -> FrozenConfigDict:
        """The config to record: with each hub model's commit, the chosen sizes, and any date that a template writes."""
        models = [self.policy, *self.others.values(), *([self.critic.origin] if self.critic else [])]
        pins = {name: pinned for model in models for name, pinned in model.source.pinned_names.items()}
        values = flatten(self.config)
        values.update(zip(SIZE_KEYS, self.sizes, strict=True))
        values |= {key: pins[values[key]] for key in MODEL_KEYS if values[key] in pins}
        values["teacher.name"] = self.teachers.pinned(pins)
        templates = [x.source.tokenizer.chat_template for x in (self.policy, *self.reward_models.values())]
        return resolve(values | ({"data.date": self.date} if "strftime_now" in str(templates) else {}), training=False)

    @property
    def _all_datasets(self) -> list[Dataset]:
        return list(filter(None, self.datasets))

    @property
    def _needs_reward(self) -> bool:
        """False for a run that can learn from a teacher alone."""
        if self.config.method != "online":
            return "teacher" not in self.method.needs
        return self.config.loss.advantage != "none" or bool(self.given.advantage)

    @property
    def _pass_reward(self) -> float | None:
        return float(text) if (text := self.config.eval.pass_reward) else None

    def _policy_on(self, mesh: Mesh) -> ModelSource:
        spec = policy_spec(flatten(self.config), self.source, mesh, self.dtype)
        spec = spec.replace(remat=self.sizes.remat, router_replay=self.config.model.router_replay)
        return self._placed(ModelSource(self.source, spec))

    def _open(self, name: str, key: str, role: str, adapter: str = "") -> ModelSource:
        return self._placed(open_source(name, key, self.mesh, self.dtype, adapter), self.is_offloaded(role))

    def _placed(self, model: ModelSource, is_offloaded: bool = False) -> ModelSource:
        return model.placed(self.config.model.attention, self.config.model.experts, is_offloaded, self._will_run)

    def _make_sampler(self, folder: Path | None) -> Sampler:
        return episodes.make_sampler(self.config, Model(self.policy.spec, {}, self.source), self._server, folder)

    def _encoder_of(self, source: Pretrained) -> PromptEncoder:
        return datasets.make_encoder(source, self.config.env.parser, self.date)

    def _scorer(self, entry: str) -> ModelReward | None:
        if not (origin := self.reward_models.get(entry)):
            return None
        origin.use_chat_template()  # never the policy's
        tokens = self.config.batch.micro_tokens or USUAL_MICRO_TOKENS  # rewards are built before sizes are chosen
        reward = ModelReward(entry, origin, self._encoder_of(origin.source), tokens)
        for dataset in self._all_datasets:
            reward.check_reads(dataset.rows[0].prompt)
        return reward
