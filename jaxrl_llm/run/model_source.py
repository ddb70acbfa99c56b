"""Where a model's weights are: in Hugging Face's files, in a PEFT adapter, or in one of our checkpoints."""

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrl_llm import storage
from jaxrl_llm.config.keys import split_list
from jaxrl_llm.config.loading import flatten, parse
from jaxrl_llm.config.validation import check_values
from jaxrl_llm.errors import UserError
from jaxrl_llm.models import weights
from jaxrl_llm.models.architecture import ModelConfig, Scorer
from jaxrl_llm.models.hf import fingerprint
from jaxrl_llm.models.hf.names import hf_names, is_buffer, may_be_float32
from jaxrl_llm.models.hf.pretrained import Pretrained, open_pretrained
from jaxrl_llm.models.kernel_check import checked
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.model import Model, ModelSpec, Params, make_spec, projections
from jaxrl_llm.parallel.compilation import enable_compilation_cache
from jaxrl_llm.parallel.devices import compute_dtype
from jaxrl_llm.run.checkpoints.checkpointer import Checkpoint, find_checkpoint
from jaxrl_llm.run.checkpoints.fingerprint import CRITIC_BASE, START_WEIGHTS
from jaxrl_llm.run.checkpoints.names import names_a_checkpoint

Shapes = dict[str, Any]  # of jax.ShapeDtypeStruct, which stands in for an array where only shapes matter
SCORERS = {"sequence": "bradley_terry", "token": "classifier", "steps": "process"}  # and the loss.type that trains each


def load_model(
    name: str | Path,
    mesh: Mesh,
    *,
    trainable: bool = True,
    dtype: str = "auto",
    lora_rank: int = 0,
    lora_alpha: float = 0.0,
    lora_targets: str | Sequence[str] = "all",
    lora_base_bits: int = 0,
    adapter: str = "",
    head: bool = False,
    remat: str = "matmuls",
    attention: str = "auto",
    experts: str = "auto",
    router_replay: bool = False,
    offload: bool = False,
    chat_template: str = "",
    seed: int = 0,
) -> tuple[Model, Any]:
    """Loads a model onto a mesh, each device reading only its own shards.

    Args:
        name: A hub id (`ID` or `ID@REVISION`), a folder, a URL or a PEFT adapter. With `trainable=False` it may also
            be a checkpoint, as `RUN/STEP`.
        mesh: From `make_mesh`.
        trainable: A trainable model has float32 weights. Otherwise they get the smallest type that changes no result.
        dtype: The type to compute in: `float32`, `bfloat16`, or `auto` for bfloat16 where the device has it.
        lora_rank: The rank of a LoRA adapter, which is then all that is trained. 0 trains every weight.
        lora_alpha: The adapter is scaled by `lora_alpha / lora_rank`. 0 means that alpha is the rank.
        lora_targets: `all`, or a list of projections such as `["q_proj", "v_proj"]`.
        lora_base_bits: QLoRA: quantise the frozen projections to 8 or 4 bits. 0 is off.
        adapter: A PEFT adapter for `name`. If `lora_rank` is set, training continues it. Otherwise it is merged in.
        head: Add a head that gives one value for each token, as a reward model or a critic has, unless there is one.
        remat: Gradient checkpointing. `none` keeps every activation for the backward pass, `matmuls` the matmuls'
            results, `attention` each layer's input and attention output, and `full` only each layer's input.
        attention: The attention kernel: `auto`, `xla`, `splash`, `triton` or `mosaic`.
        experts: The kernel for a mixture of experts: `auto` or `xla`.
        router_replay: Send each token to the experts that the sampler chose for it. Set it only for the policy.
        offload: With `trainable=False`: keep the weights in host memory, and fetch one layer at a time.
        chat_template: A Jinja chat template, or a file that holds one, to use in place of the model's.
        seed: Seeds a new adapter or head.

    Returns:
        The model, and its tokenizer from transformers.

    Raises:
        UserError: If it can't be found or isn't supported, or the mesh doesn't divide it.
    """
    lora = {"rank": lora_rank, "alpha": lora_alpha, "targets": lora_targets, "base_bits": lora_base_bits}
    model = {"dtype": dtype, "remat": remat, "attention": attention, "experts": experts}
    given = flatten({"lora": lora, "model": model})
    check_values(values := {key: parse(key, value) for key, value in given.items()})
    if remat == "auto" or (offload and trainable) or (lora_base_bits and not lora_rank):
        raise UserError("load_model needs a remat by name, trainable=False to offload, and a lora_rank to quantise.")
    enable_compilation_cache()
    found = open_source(str(name), "load_model", mesh, compute_dtype(dtype), adapter)
    if found.checkpoint and trainable:
        raise UserError(f"load_model: to train on from the checkpoint {name}, use Run(fork=...), or export it first.")
    found.use_chat_template(chat_template)
    spec = found.spec if found.checkpoint else found.spec.replace(lora=lora_of(values, found.source))
    spec = (with_head(spec, found.source.pad_id) if head else spec).replace(remat=remat, router_replay=router_replay)
    found = dataclasses.replace(found, spec=spec).placed(attention, experts, offload)
    tokenizer, arch = found.source.tokenizer, spec.arch
    tokenizer.model_info = arch.vocab_size, found.source.stop_ids, arch.max_positions  # for `load_prompts`
    return found.load("train" if trainable else "read", seed), tokenizer


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model whose weights have not been loaded yet."""

    source: Pretrained  # for a checkpoint, what its run began from
    spec: ModelSpec
    checkpoint: Checkpoint | None = None
    role: str = "policy"  # in the checkpoint

    def shapes(
        self,
        use: Literal["train", "read", "export"] = "read",
        stored: Callable[[Pretrained], jnp.dtype] = weights.lossless_dtype,
    ) -> Shapes:
        """The weights' shapes and types once loaded. Frozen ones get the narrowest type that changes no result.

        `stored` returns the type of the weights in a model's files.
        """
        source, spec = self.source, self.spec
        if use == "train" or spec.lora or (use == "export" and self.checkpoint):
            dtype = jnp.dtype("float32")
        elif self.checkpoint or source.adapter or spec.mesh.devices.flat[0].platform == "cpu":
            dtype = spec.dtype  # on a CPU, XLA would widen a copy in every pass
        else:
            dtype = jnp.dtype("bfloat16") if stored(source) == jnp.bfloat16 else spec.dtype
        shapes = {name: leaf.update(dtype=dtype) for name, leaf in spec.trainable.items()}
        base, replaced = spec.lora and stored(source), set(source.adapter.replaced if source.adapter else ())
        for name, leaf in spec.abstract.items():
            is_fixed = leaf.dtype != jnp.float32 or name.endswith(".scales") or is_buffer(name)
            if name not in shapes:  # LoRA's frozen weights: quantised, the adapter's own, or as they are stored
                shapes[name] = (
                    leaf if is_fixed or replaced & {*hf_names(name, spec.arch).flat} else leaf.update(dtype=base)
                )
        return shapes | {name: leaf for name, leaf in spec.abstract.items() if may_be_float32(name)}

    def read(self, wanted: Shapes, seed: int = 0) -> Params:
        source, checkpoint = self.source, self.checkpoint
        trained = {name: leaf for name, leaf in wanted.items() if checkpoint and name in self.spec.trainable}
        rest, params = {name: leaf for name, leaf in wanted.items() if name not in trained}, Params()
        if checkpoint and trained:
            began_from = checkpoint.fingerprint.fingerprints[START_WEIGHTS if self.role == "policy" else CRITIC_BASE]
            if (self.spec.lora or rest) and not fingerprint.matches(began_from, fingerprint.of_weights(source)):
                raise UserError(f"{source.key}: {checkpoint.path} began from other weights than {source.name} has now.")
            params = checkpoint.restore_weights(self.role, trained)
        return params | weights.load_weights(source, self.spec, rest, seed)

    def load(self, use: Literal["train", "read", "export"] = "read", seed: int = 0) -> Model:
        return Model(self.spec, self.read(self.shapes(use), seed), self.source)

    def placed(self, attention: str, experts: str, offloaded: bool = False, is_tried: bool = True) -> "ModelSource":
        """Returns a copy that uses those kernels. With `is_tried` they are first tested on the devices."""
        spec = self.spec.replace(attention=attention, experts=experts, offloaded=offloaded)
        return dataclasses.replace(self, spec=checked(spec, attention) if is_tried else spec)

    def use_chat_template(self, given: str = "") -> None:
        """Sets the `given` template, or else the model's own. A checkpoint of format 1 only names its template."""
        set_chat_template(given, self.source)
        if given or not self.checkpoint or (run := self.checkpoint.fingerprint).chat_template:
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
        _check_writes_text(self.source, self.spec.arch)

    def fingerprint(self) -> str:
        """Identifies the weights, wherever their files are kept."""
        if not self.checkpoint:
            return fingerprint.of_weights(self.source)
        step, line = self.checkpoint.progress.step, self.checkpoint.progress.metrics
        inputs = self.checkpoint.fingerprint.fingerprints
        facts: tuple[Any, ...] = inputs, step, line.get("total_tokens", 0), line.get("grad_norm")
        if self.role != "policy":  # the policy's gradient is 0 while a critic warms up
            facts += tuple(value for name, value in sorted(line.items()) if name.startswith(self.role))
        untimed = {name: x for name, x in line.items() if not name.startswith(("time/", "perf/", "sync/"))}
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16] + fingerprint.of_data(untimed)

    def digest(self) -> str:
        """A hash of everything that the model's outputs depend on. It reads every file."""
        source, spec = self.source, self.spec
        lora = spec.lora and (spec.lora.base_bits if not (self.checkpoint or source.adapter) else spec.lora)
        # Fields at their defaults are left out, so that adding a field leaves caches valid.
        arch = [
            (x.name, value) for x in dataclasses.fields(spec.arch) if (value := getattr(spec.arch, x.name)) != x.default
        ]
        digest = hashlib.sha256(
            repr((arch, spec.dtype.name, lora or None, source.adapter and source.adapter.lora)).encode()
        )
        files = [*source.weight_files, *([source.adapter.file] if source.adapter else [])]
        files += storage.files_under(self.checkpoint.path / "state").values() if self.checkpoint else []
        for path in files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:32]


def open_source(name: str, key: str, mesh: Mesh, dtype: jnp.dtype, adapter: str = "") -> ModelSource:
    """`name` is a hub id, a folder, or RUN/STEP."""
    if names_a_checkpoint(name) and not adapter:
        return from_checkpoint(find_checkpoint(name, key), key, mesh, dtype)
    source = open_pretrained(name, key, adapter)
    return ModelSource(source, make_spec(source.arch, mesh, dtype))


def from_checkpoint(checkpoint: Checkpoint, key: str, mesh: Mesh, dtype: jnp.dtype, base: str = "") -> ModelSource:
    """`base` is where the run's model.name is now, if it has moved."""
    run, blame = checkpoint.fingerprint, f"{key}, the model.name of its run"
    find = functools.partial(located, run.directory)
    source = open_pretrained(base or find(run.config["model.name"]), blame, find(run.config["model.adapter"]))
    if changes := run.changed_settings(settings_of(source, "model.name")):
        raise UserError(f"{key}: {source.name} has changed since {checkpoint.path} was saved: {'; '.join(changes)}.")
    if run.chat_template:
        source.tokenizer.chat_template = run.chat_template
    return ModelSource(source, policy_spec(run.config, source, mesh, dtype), checkpoint)


def policy_spec(values: Mapping[str, Any], source: Pretrained, mesh: Mesh, dtype: jnp.dtype) -> ModelSpec:
    """Describes the model that a run with these keys trains."""
    arch, eos = source.arch, source.tokenizer.eos_token_id if values["loss.type"] == "classifier" else None
    if values["method"] != "reward_model":
        _check_writes_text(source, arch)
    elif values["loss.type"] == "bradley_terry":
        arch = dataclasses.replace(arch, scorer=Scorer("sequence", source.pad_id))
    elif values["loss.type"] == "process":
        arch = dataclasses.replace(arch, scorer=Scorer("steps", separator=values["data.step_separator"]))
    elif eos is None or (source.stored.scorer and source.stored.scorer.labels):
        raise UserError(f"loss.type=classifier reads the EOS token's logit, and {source.name} has none.")
    else:
        arch = dataclasses.replace(arch, scorer=Scorer("token", eos))
    return make_spec(arch, mesh, dtype, lora=lora_of(values, source))


def lora_of(values: Mapping[str, Any], source: Pretrained) -> Lora | None:
    """The adapter that the `lora` keys ask for. If the model came with an adapter, training continues that one."""
    rank, alpha, names, bits = (values[f"lora.{key}"] for key in ("rank", "alpha", "targets", "base_bits"))
    if not rank:
        return None
    own = projections(source.arch)
    for name in sorted({*split_list(names)} - {"all", *own}):
        raise UserError(f"lora.targets: {source.name} has no {name}. Its projections are {', '.join(own)}.")
    asked = Lora(rank, alpha or rank, tuple(x for x in own if names == "all" or x in split_list(names)), bits)
    if not source.adapter:
        return asked
    found = dataclasses.replace(source.adapter.lora, base_bits=bits)
    for key, is_set in (("rank", True), ("alpha", alpha), ("targets", names != "all")):
        if is_set and getattr(asked, key) != getattr(found, key):
            raise UserError(
                f"lora.{key}={values[f'lora.{key}']}, but that of the adapter {source.adapter.name} is "
                f"{getattr(found, key)}. Match it to go on training that adapter, or merge the adapter first: "
                "jaxrl-llm merge."
            )
    return found


def with_head(spec: ModelSpec, pad_id: int | None) -> ModelSpec:
    arch = dataclasses.replace(spec.arch, scorer=spec.arch.scorer or Scorer("sequence", pad_id))
    return spec.replace(arch=arch, router_replay=False)


def set_chat_template(template: str, source: Pretrained) -> None:
    """Jinja text, or a file of it. It is set on the tokenizer, so that the export has it too."""
    if not template:
        return
    if "{{" not in template and "{%" not in template:
        try:
            template = Path(template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"data.chat_template should be Jinja text, or a UTF-8 file of it: {error}.") from error
    source.tokenizer.chat_template = template


def settings_of(source: Pretrained, key: str) -> dict[str, Any]:
    return {f"the {name} of {key}": value for name, value in fingerprint.of_settings(source).items()}


def template_fingerprint(source: Pretrained) -> str:
    return hashlib.sha256(repr(source.tokenizer.chat_template).encode()).hexdigest()[:12]


def located(directory: str, name: str) -> str:
    """Resolves a relative path as a run that was started in `directory` did. Any other name is returned as it is."""
    path = Path(directory, name)
    return str(path) if name and (os.path.exists(path) or names_a_checkpoint(str(path))) else name


def _check_writes_text(source: Pretrained, arch: ModelConfig) -> None:
    if arch.scorer:
        raise UserError(
            f"{source.key}: that is a reward model, and a language model is needed here. "
            "A reward model goes in reward.functions."
        )
