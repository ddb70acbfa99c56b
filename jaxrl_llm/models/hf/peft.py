"""Adapters in PEFT's format."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from jaxrl_llm.choices import PROJECTIONS
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import ModelConfig, Scorer
from jaxrl_llm.models.hf import hub, peft_experts
from jaxrl_llm.models.hf.names import as_multimodal, as_text_only, is_norm
from jaxrl_llm.models.lora import Lora

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ROWS, ROW_IDS = ".rows", ".row_ids"  # after one of those: the rows that were trained alone, and their tokens
_PREFIX = "base_model.model."
_TASKS = {"sequence": "SEQ_CLS", "steps": "TOKEN_CLS"}
# Each makes the adapted weight something else than base + scale * B @ A.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("layer_replication", "alora_invocation_tokens", "arrow_config", "kasa_config"),
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # other initialisations, such as PiSSA, rewrite it


@dataclasses.dataclass(frozen=True)
class Adapter:
    name: str
    file: Path
    lora: Lora
    scorer: Scorer | None
    tensors: dict[str, np.ndarray]  # by Hugging Face name, such as model.layers.0.mlp.up_proj.lora_A or score.weight
    base_fingerprint: str  # of the weights that it was trained on, if it is one of ours
    unties: bool = False  # its embedding and LM head differ, where the base has one matrix for both

    @property
    def replaced(self) -> list[str]:
        """The base's tensors that it has its own of, whole or in some rows."""
        return sorted(filter(is_replaceable, {name.removesuffix(ROWS) for name in self.tensors}))


class Base(NamedTuple):
    name: str
    revision: str | None
    fingerprint: str
    is_multimodal: bool  # PEFT then has to find the language model inside it


def is_replaceable(name: str) -> bool:
    return name in (EMBEDDING, HEAD) or is_norm(name)


def read_base(folder: Path) -> str:
    """The name of the model that an adapter was trained on."""
    config = hub.read_json(folder / CONFIG)
    return hub.at_revision(str(config.get("base_model_name_or_path")), config.get("revision"))


def read_adapter(name: str, folder: Path, arch: ModelConfig) -> Adapter:
    config, is_tied = hub.read_json(folder / CONFIG), arch.tied_head
    if config.get("target_parameters") and not arch.fuses_experts:
        raise UserError(
            f"{name}: target_parameters, as PEFT uses for fused experts, is not supported. Merge it in PEFT."
        )
    refused = [field for field in _UNSUPPORTED if config.get(field)]
    refused += ["peft_type"] * (config.get("peft_type") != "LORA")
    refused += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _KEEP_THE_BASE)
    if refused:
        raise UserError(f"{name}: {refused[0]}={config.get(refused[0])!r} is not supported, only plain LoRA.")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float) and math.isfinite(alpha)):
        raise UserError(f"{name}: {CONFIG} needs a positive r and a lora_alpha, not {rank!r} and {alpha!r}.")

    (file,) = hub.weight_files(name, folder, [WEIGHTS])
    try:
        with safetensors.safe_open(file, framework="numpy") as opened:
            renamed = ((_from_peft(key), key) for key in opened.keys())  # noqa: SIM118
            tensors = {new: opened.get_tensor(key).astype(np.float32) for new, key in renamed if new}
            ours = opened.metadata() or {}
            scorer = Scorer(**json.loads(ours["scorer"])) if "scorer" in ours else None
    except (safetensors.SafetensorError, OSError, ValueError, TypeError) as error:
        raise UserError(f"{file} is not a whole safetensors file: {error}") from error
    with hub.blaming(name):
        tensors = peft_experts.from_peft(tensors, config.get("target_parameters") or [], arch)
    if not scorer and "score.weight" in tensors:
        scorer = Scorer("steps" if config.get("task_type") == _TASKS["steps"] else "sequence")
    targets = tuple(target for target in PROJECTIONS if any(key.endswith(f".{target}.lora_A") for key in tensors))
    lora = Lora(rank, alpha * math.sqrt(rank) if config.get("use_rslora") else alpha, targets)
    for table in (EMBEDDING, HEAD):
        if table + ROWS in tensors:
            tensors[table + ROW_IDS] = _row_ids(name, config.get("trainable_token_indices"), table)
    unties = is_tied and not (scorer and scorer.labels) and _unties(config, tensors)
    tensors = {key: x for key, x in tensors.items() if unties or not is_tied or not key.startswith(HEAD)}
    return Adapter(name, file, lora, scorer, tensors, ours.get("base", ""), unties)


def _row_ids(name: str, indices: Any, table: str) -> np.ndarray:
    """The tokens of a table's trained rows. A tied head that the config doesn't name has the embedding's."""
    if isinstance(indices, dict):
        named = (ids for own in (table, EMBEDDING) for module, ids in indices.items() if _is_of(own, module))
        indices = next(named, None)
    if not (isinstance(indices, list) and all(isinstance(x, int) and 0 <= x < 2**31 for x in indices)):
        raise UserError(f"{name}: trainable_token_indices should list the tokens of the rows that it has of {table}.")
    return np.array(indices, np.int32)


def _unties(config: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> bool:
    """Gives the head what it shares with the embedding: all but the copy that modules_to_save makes."""
    is_copy = any(_is_of(EMBEDDING, module) for module in config.get("modules_to_save") or ())
    for part in [ROWS, ROW_IDS] + [""] * bool(config.get("ensure_weight_tying") or not is_copy):
        if EMBEDDING + part in tensors:
            tensors.setdefault(HEAD + part, tensors[EMBEDDING + part])
    pairs = ((tensors.get(EMBEDDING + part, ()), tensors.get(HEAD + part, ())) for part in ("", ROWS, ROW_IDS))
    return not all(np.array_equal(*pair) for pair in pairs)


def _is_of(tensor: str, module: Any) -> bool:
    return tensor.endswith(f"{str(module).rpartition('.')[2]}.weight")


def write_adapter(folder: Path, base: Base, lora: Lora, arch: ModelConfig, tensors: Mapping[str, np.ndarray]) -> None:
    scorer, (tensors, parameters) = arch.scorer, peft_experts.to_peft(tensors, arch)
    if is_tied := arch.tied_head and EMBEDDING in tensors and not (scorer and scorer.labels):
        tensors = {**tensors, HEAD: tensors[EMBEDDING]}
    if multimodal := base.is_multimodal:
        tensors = {as_multimodal(name): x for name, x in tensors.items()}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _TASKS.get(scorer.kind if scorer else "", "CAUSAL_LM"),
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": rf".*language_model\..*\.({'|'.join(lora.targets)})" if multimodal else list(lora.targets),
        "modules_to_save": [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")] or None,
        "inference_mode": True,
    } | ({"ensure_weight_tying": True} if is_tied else {})
    config |= {"target_parameters": parameters} if parameters else {}
    metadata = {"format": "pt", "base": base.fingerprint} | ({"scorer": json.dumps(vars(scorer))} if scorer else {})
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    safetensors.numpy.save_file({_to_peft(key): x for key, x in tensors.items()}, folder / WEIGHTS, metadata=metadata)


def _to_peft(name: str) -> str:
    return _PREFIX + name + ".weight" * (".lora_" in name)


def _from_peft(name: str) -> str | None:
    """With a resized vocabulary, PEFT saves all that its wrappers hold, and so the weights that they replace too."""
    if ".original_module." in name:
        return None
    name = re.sub(r"\.token_adapter\.base_layer|\.modules_to_save", "", name)
    name = name.replace(".token_adapter.trainable_tokens_delta", f".weight{ROWS}")
    return as_text_only(name.removeprefix(_PREFIX).removesuffix(".weight" * (".lora_" in name)))
