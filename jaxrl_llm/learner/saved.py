"""A model that is only read: a Hugging Face model, a PEFT adapter, or the policy in one of our checkpoints."""

import contextlib
import dataclasses
import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import FrozenConfigDict

from jaxrl_llm import storage
from jaxrl_llm.config.keys import split_list
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.errors import UserError
from jaxrl_llm.learner.checkpoint_names import names_a_checkpoint
from jaxrl_llm.learner.checkpoints import Checkpoint, find_checkpoint
from jaxrl_llm.learner.datasets import set_chat_template
from jaxrl_llm.learner.identity import CRITIC_BASE, START_WEIGHTS
from jaxrl_llm.learner.methods import check_writes_text, policy_architecture, policy_lora
from jaxrl_llm.models import fingerprint, weights
from jaxrl_llm.models.kernel_check import checked
from jaxrl_llm.models.model import Model, Network, Params, build_model
from jaxrl_llm.models.pretrained import Pretrained, open_pretrained


@dataclasses.dataclass(frozen=True)
class Saved:
    source: Pretrained  # for a checkpoint, what its run began from
    model: Model
    checkpoint: Checkpoint | None = None
    network: str = "policy"  # of the checkpoint

    def load(self, exact: bool = False) -> Network:
        """In as little memory as computing with it allows. With `exact`, a checkpoint's weights stay float32."""
        source, model = self.source, self.model
        if model.lora or (exact and self.checkpoint):
            dtype = jnp.dtype("float32")
        else:
            dtype = model.dtype if self.checkpoint else weights.frozen_dtype(source, model)
        trained = self.load_trained(dtype)
        return Network(model, weights.load_base(source, model) | trained)

    def load_trained(self, dtype: jnp.dtype | type, seed: int = 0) -> Params:
        source, model = self.source, self.model
        if not self.checkpoint:
            return weights.load_weights(source, model, dtype, seed)
        began_from = self.checkpoint.identity.fingerprints[START_WEIGHTS if self.network == "policy" else CRITIC_BASE]
        if model.lora and not fingerprint.matches(began_from, fingerprint.of_weights(source)):
            raise UserError(
                f"{source.key}: {self.checkpoint.path} began from other weights than {source.name} has now."
            )
        return self.checkpoint.restore_weights(self.network, model.trainable, dtype)

    def configured(self, config: FrozenConfigDict, role: str) -> "Saved":
        """With the config's attention kernel, and in the hosts' memory if memory.offload names its role."""
        model = self.model.replace(attention=config.model.attention, offloaded=is_offloaded(config, role))
        return dataclasses.replace(self, model=checked(model, config.model.attention))

    def use_chat_template(self, given: str = "") -> None:
        """The given one, or else the model's own, for which a checkpoint of format 1 has only a key."""
        set_chat_template(given, self.source)
        if given or not self.checkpoint or (run := self.checkpoint.identity).chat_template:
            return
        if template := run.config["data.chat_template"]:
            with contextlib.suppress(UserError):
                set_chat_template(located(run.directory, template), self.source)
            if template_fingerprint(self.source) != run.fingerprints["data.chat_template"]:
                raise UserError(
                    f"{self.checkpoint.path} was trained with the chat template in {template}, which is missing or has "
                    "changed. Put it back, or name one: --chat-template for export, and else data.chat_template."
                )

    def check_writes_text(self) -> None:
        check_writes_text(self.source, self.model.arch)

    def fingerprint(self) -> str:
        """Of its weights, and the same wherever the files are kept."""
        if not self.checkpoint:
            return fingerprint.of_weights(self.source)
        position = self.checkpoint.position
        facts: tuple[Any, ...] = (
            self.checkpoint.identity.fingerprints,
            position.step,
            position.tokens,
            position.metrics.get("grad_norm"),
        )
        if self.network != "policy":  # whose gradient is 0 while a critic warms up
            facts += tuple(value for name, value in sorted(position.metrics.items()) if name.startswith(self.network))
        untimed = {name: x for name, x in position.metrics.items() if not name.startswith(("time/", "perf/", "sync/"))}
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16] + fingerprint.of_data(untimed)

    def digest(self) -> str:
        """Of everything that its outputs depend on. It reads every file."""
        source, model = self.source, self.model
        lora = model.lora and (model.lora.base_bits if not (self.checkpoint or source.adapter) else model.lora)
        # Without what is at its default, so that a new field leaves caches valid.
        arch = [
            (x.name, value)
            for x in dataclasses.fields(model.arch)
            if (value := getattr(model.arch, x.name)) != x.default
        ]
        digest = hashlib.sha256(
            repr((arch, model.dtype.name, lora or None, source.adapter and source.adapter.lora)).encode()
        )
        files = [*source.weight_files, *([source.adapter.file] if source.adapter else [])]
        files += storage.files_under(self.checkpoint.path / "state").values() if self.checkpoint else []
        for path in files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:32]


def is_offloaded(config: FrozenConfigDict, role: str) -> bool:
    return role in split_list(config.memory.offload)


def open_saved(name: str, key: str, mesh: Mesh, dtype: jnp.dtype, adapter: str = "") -> Saved:
    """`name` is a hub id, a folder, or RUN/STEP."""
    if names_a_checkpoint(name) and not adapter:
        return from_checkpoint(find_checkpoint(name, key), key, mesh, dtype)
    source = open_pretrained(name, key, adapter)
    return Saved(source, build_model(source.arch, mesh, dtype))


def from_checkpoint(checkpoint: Checkpoint, key: str, mesh: Mesh, dtype: jnp.dtype, base: str = "") -> Saved:
    """`base` is where the run's model.name is now, if it has moved."""
    config, find = config_of(checkpoint), functools.partial(located, checkpoint.identity.directory)
    blame = f"{key}, the model.name of its run"
    source = open_pretrained(base or find(config.model.name), blame, find(config.model.adapter))
    identity = checkpoint.identity
    if changes := identity.changed_settings(settings_of(source, "model.name")):
        raise UserError(f"{key}: {source.name} has changed since {checkpoint.path} was saved: {'; '.join(changes)}.")
    if identity.chat_template:
        source.tokenizer.chat_template = identity.chat_template
    model = build_model(policy_architecture(config, source), mesh, dtype, lora=policy_lora(config, source))
    return Saved(source, model, checkpoint)


def settings_of(source: Pretrained, key: str) -> dict[str, Any]:
    return {f"the {name} of {key}": value for name, value in fingerprint.of_settings(source).items()}


def template_fingerprint(source: Pretrained) -> str:
    return hashlib.sha256(repr(source.tokenizer.chat_template).encode()).hexdigest()[:12]


def located(directory: str, name: str) -> str:
    """`name`, as a run that was started in `directory` meant it."""
    path = Path(directory, name)
    return str(path) if name and (os.path.exists(path) or names_a_checkpoint(str(path))) else name


def config_of(checkpoint: Checkpoint) -> FrozenConfigDict:
    return resolve(checkpoint.identity.config, training=False)
