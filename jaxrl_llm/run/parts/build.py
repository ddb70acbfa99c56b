"""A run's parts, from its config. Every command builds them here, each when it is first needed, and without weights."""

import contextlib
import copy
import dataclasses
import datetime
import json
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import FrozenConfigDict

from jaxrl_llm import sandbox, storage, user_code
from jaxrl_llm.config.keys import split_list, split_stops
from jaxrl_llm.config.loading import flatten
from jaxrl_llm.config.schema import SCHEMA, USUAL_MICRO_TOKENS
from jaxrl_llm.config.servers import needs_servers
from jaxrl_llm.config.validation import check_users_method, resolve, reward_weights, sampled_unit
from jaxrl_llm.data.chat.prompts import PromptEncoder, Rows
from jaxrl_llm.data.limits import Limits
from jaxrl_llm.data.offline import Batches, Reader
from jaxrl_llm.data.sources.dataset import Dataset
from jaxrl_llm.envs.interface import EnvConfig
from jaxrl_llm.envs.parsers import PARSERS, users_parser
from jaxrl_llm.errors import UserError
from jaxrl_llm.methods.method import Method
from jaxrl_llm.models.hf.pretrained import Pretrained, open_pretrained
from jaxrl_llm.models.model import Model, ModelSpec, make_spec
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.devices import compute_dtype
from jaxrl_llm.parallel.gpus import visible_gpus
from jaxrl_llm.parallel.mesh import make_mesh
from jaxrl_llm.rewards.interface import RewardConfig
from jaxrl_llm.rewards.loading import split_route
from jaxrl_llm.rewards.scoring import Reward
from jaxrl_llm.rollouts.command import Command
from jaxrl_llm.rollouts.evaluation import Evaluator
from jaxrl_llm.rollouts.harness import Harness, MultiTurn
from jaxrl_llm.rollouts.jobs import Jobs
from jaxrl_llm.rollouts.loading import make_sampling, open_harness, open_rewards
from jaxrl_llm.rollouts.rollouts import Rollouts
from jaxrl_llm.rollouts.user_agent import UserAgent
from jaxrl_llm.run import model_source
from jaxrl_llm.run.checkpoints.checkpointer import find_checkpoint
from jaxrl_llm.run.checkpoints.fingerprint import CRITIC_WEIGHTS, MODEL_KEYS
from jaxrl_llm.run.checkpoints.migration import SIZE_KEYS
from jaxrl_llm.run.checkpoints.names import names_a_checkpoint
from jaxrl_llm.run.model_source import ModelSource, open_source
from jaxrl_llm.run.parts import datasets
from jaxrl_llm.run.parts.methods import make_method, make_optimizers
from jaxrl_llm.run.parts.model_rewards import ModelReward, names_a_model
from jaxrl_llm.sampling.jax.sampler import JaxSampler
from jaxrl_llm.sampling.sampler import Sampler, SamplingParams
from jaxrl_llm.sampling.vllm.command import check_vllm_temperature
from jaxrl_llm.sampling.vllm.local import ServerConfig
from jaxrl_llm.sampling.vllm.sampler import VllmSampler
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


class Critic(NamedTuple):
    origin: ModelSource
    spec: ModelSpec  # the origin's, with a head for values if that has none


class Sizes(NamedTuple):
    """What trades a step's memory for its speed."""

    remat: str
    micro_tokens: int


class HeldOutExamples(NamedTuple):
    sets: dict[str, list[Any]]  # all the examples under "", and each source's if there are several
    dropped_rows: int
    longest: int


class Parts:
    """With a `mesh` of its own nothing is meant to run, so no kernel is tried and no server is prepared.

    Unless its `use` is to train, only the held-out rows are read: to `score` them by the method's loss, or to `sample`
    from their prompts, whatever the method. The policy may then be any `model`, as it is, even a checkpoint.
    """

    def __init__(
        self,
        config: FrozenConfigDict,
        given: Given | None = None,
        mesh: Mesh | None = None,
        dtype: str = "",
        use: Literal["train", "score", "sample"] = "train",
        model: str = "",
    ) -> None:
        self.config, self.given, self._is_real, self._use, self._model = config, given or Given(), not mesh, use, model
        self._server = self._reserved_server() if self._is_real else None  # before JAX has looked at its devices
        self.mesh = mesh or make_mesh(**config.mesh.to_dict())
        self.dtype: jnp.dtype = compute_dtype(dtype or config.model.dtype)
        usual = "attention" if config.lora.rank else "matmuls"  # LoRA is chosen to save memory
        remat = usual if config.model.remat == "auto" else config.model.remat
        self.sizes = Sizes(remat, config.batch.micro_tokens or USUAL_MICRO_TOKENS)  # until `with_sizes`
        self._sized_for = math.inf

    # The models.

    @cached_property
    def source(self) -> Pretrained:
        keys = self.config.model
        return self.policy.source if self._model else open_pretrained(keys.name, adapter=keys.adapter)

    @cached_property
    def policy(self) -> ModelSource:
        if self._model:
            return self._placed(self._as_it_is(self._model), "policy")
        spec = model_source.policy_spec(flatten(self.config), self.source, self.mesh, self.dtype)
        return self._placed(ModelSource(self.source, spec.replace(remat=self.sizes.remat)), "policy")

    @cached_property
    def others(self) -> dict[str, ModelSource]:
        """The reference and the teacher, where the config names them."""
        names = {role: self.config[role].name for role in self.method.needs if self.config[role].name}
        found = {role: self._opened(name, f"{role}.name", role) for role, name in names.items()}
        for other in found.values():
            other.check_writes_text()
        return found

    @cached_property
    def reward_models(self) -> dict[str, ModelSource]:
        """By their entries among the rewards."""
        entries = self._reward_entries if self.is_online else ()
        named = entries.values() if isinstance(entries, Mapping) else (split_route(entry)[1] for entry in entries)
        names = [name for name in named if isinstance(name, str) and names_a_model(name)]
        return {name: self._opened(name, "reward.functions", "reward") for name in names}

    @cached_property
    def critic(self) -> Critic | None:
        if not self.method.trains:
            return None
        origin = self._critics_origin(flatten(self.config)) if self.config.critic.name else self.policy
        spec = model_source.with_head(origin.spec, self.source.pad_id).replace(remat=self.policy.spec.remat)
        return Critic(origin, self._placed(ModelSource(origin.source, spec), "policy").spec)

    @property
    def read_only(self) -> dict[str, ModelSource]:
        """By what names them."""
        scorers = {
            f"the reward {x.name}": x.function.origin for x in self.rewards if isinstance(x.function, ModelReward)
        }
        return {f"{role}.name": other for role, other in self.others.items()} | scorers

    def is_offloaded(self, role: str) -> bool:
        return role in split_list(self.config.memory.offload)

    def with_sizes(self, sizes: Sizes, sized_for: float = math.inf) -> "Parts":
        """A micro-batch of over `sized_for` tokens may not fit, so it recomputes all that it can."""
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
        if ":" in config.method:
            check_users_method(config, is_online=not method.rows, has_teacher="teacher" in method.needs)
        if method.rows and (given.rewards is not None or given.advantage or given.env or given.tools):
            raise UserError(
                f"method={config.method} learns from its rows' replies, and takes no rewards, advantage, env or tools."
            )
        return method

    @property
    def is_online(self) -> bool:
        return self._use == "sample" or not self.method.rows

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

    @cached_property
    def held_out_rows(self) -> Dataset | None:
        return self.datasets.held_out if self._use == "train" else datasets.open_held_out(self.config, self.reader)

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
        keys, given, agent = self.config.env, self.given, self.config.agent
        if not self.is_online:
            return Harness()
        named = Command(agent.command) if agent.command else agent.function or None
        return open_harness(
            self.encoder,
            self._all_datasets,
            split_list(keys.name) if given.env is None else given.env,
            split_list(keys.tools) if given.tools is None else given.tools,
            named if given.agent is None else given.agent,
            config=EnvConfig(**{x.name: keys[x.name] for x in dataclasses.fields(EnvConfig)}),
            arguments=json.loads(keys.arguments or "{}"),
            settings=sandbox.Settings(**self.config.sandbox.to_dict()),
            address=(agent.host, agent.port),
        )

    @cached_property
    def rewards(self) -> list[Reward]:
        config, entries, harness, found = self.config, self._reward_entries, self.harness, self._all_datasets
        if not self.is_online or (self._use == "sample" and not (entries or isinstance(harness, MultiTurn))):
            return []
        is_default = self.given.rewards is None and config.reward.functions == SCHEMA["reward.functions"].default
        if is_default and harness.sets_tasks and not harness.needs_grader and "answer" not in found[0].columns:
            entries = []
        keys = config.reward.to_dict() | {f"judge_{name}": value for name, value in config.judge.items()}
        keys["sandbox"] = sandbox.Settings(**config.sandbox.to_dict())
        options = RewardConfig(**{field.name: keys[field.name] for field in dataclasses.fields(RewardConfig)})
        opened = open_rewards(
            entries, found, harness, reward_weights(config), options, config.env.combine, self._scorer
        )
        if entries and is_default and isinstance(harness, UserAgent):
            opened[0].is_fallback = True
        return opened

    @cached_property
    def sampler(self) -> Sampler:
        keys, shape = self.config.rollout, Model(self.policy.spec, {}, self.source)
        if keys.backend == "jax":
            return JaxSampler(shape, cache_tokens=keys.cache_tokens, gather_weights=keys.gather_weights)
        names = "urls", "urls_file", "in_flight", "stall_seconds", "wait_seconds", "logprob_tolerance", "snapshot_gb"
        return VllmSampler(shape, server=self._server, folder=self._folder, **{name: keys[name] for name in names})

    def sampling(self, max_new_tokens: int) -> SamplingParams:
        """Outside a run: with the `eval` keys, and the config's top-k, top-p and min-p."""
        options = {name: self.config.eval[name] for name in ("samples", "temperature")} | self._drawing
        return make_sampling(self.encoder, max_new_tokens=max_new_tokens, **options)

    @cached_property
    def data(self) -> Rollouts | Batches:
        """It measures the rows, and raises if too many would be dropped or one is over a budget that can't grow."""
        config, rows = self.config, self.rows(self.datasets.train, self.config.data.shuffle)
        data: Rollouts | Batches
        if self.reader:
            (data := Batches(rows, self.reader, config.batch.size)).survey()
        else:
            names = "group_size", "max_new_tokens", "temperature", "ignore_eos", "max_lag", "max_refills"
            options = {name: config.rollout[name] for name in names} | {"batch_size": config.batch.size} | self._drawing
            data = Rollouts(self.sampler, rows, rewards=self.rewards, env=self.harness, seed=config.seed, **options)
            data.reward_watch.last_version = config.steps - 1
        self.check_fits(data)
        return data

    @cached_property
    def held_out(self) -> Evaluator | HeldOutExamples | None:
        if not (dataset := self.held_out_rows):
            return None
        if self._use == "sample":
            return self._evaluator(self.rows(dataset))
        if not self.reader:
            assert isinstance(self.data, Rollouts)
            options = {name: self.config.eval[name] for name in ("samples", "temperature", "max_new_tokens")}
            return self.data.evaluator(self.rows(dataset), pass_reward=self._pass_reward, **options)
        sets = (batches := Batches(self.rows(dataset), self.reader, 1)).sets()
        self.check_fits(batches)
        return HeldOutExamples(sets, len(dataset.ids) - len({x.group for x in sets[""]}), batches.longest.tokens)

    @property
    def longest(self) -> tuple[int, int]:
        """Of the rows that were measured: a prompt that is sampled from, and what has to share a micro-batch's row."""
        trained, evaluated = self.data.longest.tokens, self.held_out.longest if self.held_out else 0
        return (
            (max(trained, evaluated), sampled_unit(self.config, trained))
            if self.is_online
            else (0, max(trained, evaluated))
        )

    def check_fits(self, data: Rollouts | Batches) -> None:
        """The budget may change on a resume, so it never decides which rows are dropped."""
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
        return self.config.data.date or hosts.on_leader(lambda: _first_day(self.config.workdir))

    @cached_property
    def pinned_config(self) -> FrozenConfigDict:
        """It names each model from the hub by commit, the sizes in use, and the date if a chat template writes that."""
        models = [self.policy, *self.others.values(), *([self.critic.origin] if self.critic else [])]
        pins = {name: pinned for model in models for name, pinned in model.source.pinned_names.items()}
        values = flatten(self.config)
        values.update(zip(SIZE_KEYS, self.sizes, strict=True))
        values |= {key: pins[values[key]] for key in MODEL_KEYS if values[key] in pins}
        templates = [x.source.tokenizer.chat_template for x in (self.policy, *self.reward_models.values())]
        return resolve(values | ({"data.date": self.date} if "strftime_now" in str(templates) else {}), training=False)

    @property
    def _folder(self) -> Any:
        return storage.locate_output(self.config.workdir) if self._use == "train" else None

    @property
    def _all_datasets(self) -> list[Dataset]:
        return list(filter(None, self.datasets if self._use == "train" else [self.held_out_rows]))

    @property
    def _reward_entries(self) -> Any:
        return split_list(self.config.reward.functions) if self.given.rewards is None else self.given.rewards

    @cached_property
    def _drawing(self) -> dict[str, Any]:
        keys, processor = self.config.rollout, self.given.logits_processor
        if processor is None and keys.logits_processor:
            processor = user_code.load_function(keys.logits_processor, "rollout.logits_processor")
        truncation = {name: keys[name] for name in ("top_k", "top_p", "min_p")}
        return truncation | {"logits_processor": processor, "stop": split_stops(keys.stop)}

    @property
    def _pass_reward(self) -> float | None:
        return float(text) if (text := self.config.eval.pass_reward) else None

    def _encoder_of(self, source: Pretrained) -> PromptEncoder:
        name, date = self.config.env.parser, datetime.date.fromisoformat(self.date)
        parser = users_parser(user_code.load_function(name, "env.parser")) if ":" in name else PARSERS.get(name)
        return PromptEncoder(source.tokenizer, source.arch.vocab_size, source.stop_ids, parser, date)

    def _scorer(self, entry: str) -> ModelReward | None:
        if not (origin := self.reward_models.get(entry)):
            return None
        origin.use_chat_template()  # never the policy's
        tokens = self.config.batch.micro_tokens or USUAL_MICRO_TOKENS  # rewards are built before sizes are chosen
        reward = ModelReward(entry, origin, self._encoder_of(origin.source), tokens)
        for dataset in self._all_datasets:
            reward.check_reads(dataset.rows[0].prompt)
        return reward

    def _evaluator(self, rows: Rows) -> Evaluator:
        """Without a run's `Rollouts`."""
        config = self.config
        key = "eval.max_new_tokens" if config.eval.max_new_tokens else "rollout.max_new_tokens"
        jobs, sampling = Jobs(self.sampler), self.sampling(config[key])
        return Evaluator(jobs, rows, sampling, config.seed, self.rewards, self.harness, key, self._pass_reward)

    def _as_it_is(self, name: str) -> ModelSource:
        keys = self.config.model
        found = open_source(name, "model.name", self.mesh, self.dtype, keys.adapter if name == keys.name else "")
        if self._use == "sample" or self.config.method != "reward_model":
            found.check_writes_text()
        elif not found.spec.arch.scorer:
            raise UserError(f"{name} is a language model, and method=reward_model evaluates a reward model.")
        return found

    def _opened(self, name: str, key: str, role: str) -> ModelSource:
        return self._placed(open_source(name, key, self.mesh, self.dtype), role)

    def _placed(self, model: ModelSource, role: str) -> ModelSource:
        kernels = self.config.model.attention, self.config.model.experts
        return model.placed(*kernels, self.is_offloaded(role), self._is_real)

    def _critics_origin(self, values: Mapping[str, Any], directory: str = "") -> ModelSource:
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
        earlier = self._critics_origin(run.config, run.directory)
        spec = model_source.with_head(earlier.spec, self.source.pad_id)
        return ModelSource(earlier.source, spec, checkpoint, "critic")

    def _reserved_server(self) -> ServerConfig | None:
        keys = self.config.rollout
        if keys.backend != "vllm":
            return None
        check_vllm_temperature("eval.temperature", self.config.eval.temperature)
        if not needs_servers(self.config):
            return None
        if hosts.count() > 1 and visible_gpus():
            raise UserError("A run on several hosts doesn't start its own vLLM server. List some in rollout.urls.")
        own = {name: keys[f"server_{name}"] for name in ("gpus", "memory", "python", "flags")}
        server = ServerConfig(**own, is_exact=self.config.data.max_prompt_tokens > 0)
        return server if hosts.is_leader() and server.reserved else None


def _first_day(workdir: str) -> str:
    with contextlib.suppress(Exception):  # a new folder has no record, and opening a faulty one names the fault
        recorded = json.loads((storage.locate(workdir) / "config.json").read_bytes())["config"]["data"]["date"]
        return datetime.date.fromisoformat(recorded).isoformat()
    return datetime.date.today().isoformat()
