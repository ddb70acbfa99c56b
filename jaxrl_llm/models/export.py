"""Writes a model as a Hugging Face folder, a piece at a time."""

import contextlib
import copy
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_llm import storage
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.export_folder import Output, whole_or_nothing
from jaxrl_llm.models.gather import cut, gather
from jaxrl_llm.models.hf import hub, peft, tensor_files
from jaxrl_llm.models.hf.config import with_scorer
from jaxrl_llm.models.hf.names import as_multimodal, hf_names, kept_dtype, unstacked
from jaxrl_llm.models.hf.pretrained import WEIGHTS, WEIGHTS_INDEX, Pretrained
from jaxrl_llm.models.hf.tensor_files import ALL_DTYPES, Stored
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.weights import base_fingerprint, hf_shapes, stored_dtype
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.arrays import to_host
from jaxrl_llm.safe_text import redact

Tensors = dict[str, Stored]
_MAX_FILE_BYTES = 4 * 2**30


def export(
    model: Model, tokenizer: Any, folder: str | Path, *, dtype: str = "auto", max_file_bytes: int = _MAX_FILE_BYTES
) -> None:
    """Writes a model as a Hugging Face folder that transformers and vLLM load. Every host calls it.

    Args:
        model: From `load_model`, or a `TrainState`'s. An adapter is merged in, and also written to `adapter/`.
        tokenizer: It is saved beside the weights, with its chat template.
        folder: A path or a URL. An earlier export in it is replaced only once the new one is whole.
        dtype: `float32`, `bfloat16`, or `auto`, which holds every weight that the model computes with exactly, and is
            never narrower than the matrices in its files.
        max_file_bytes: The size at which the weights are split into several files.
    """
    if not model.source:
        raise UserError("export needs a model from load_model, which knows its config.")
    source, model = copy.copy(model.source), model.for_jit()
    source.tokenizer, spec = tokenizer, model.spec
    chosen = jnp.promote_types(stored_dtype(source), spec.dtype) if dtype == "auto" else jnp.dtype(dtype)
    pieces = cut(spec, chosen)
    gathered = gather(model, pieces, own=set(pieces if hosts.is_leader() else ()))
    with whole_or_nothing(storage.locate_output(folder) if isinstance(folder, str) else folder) as output:
        write_model(source, spec.arch, gathered, output, chosen, max_file_bytes)
        if spec.lora:
            _write_adapter(source, model, output)


def write_model(
    source: Pretrained,
    arch: ModelConfig,
    pieces: Iterable[np.ndarray],
    output: Output,
    dtype: jnp.dtype,
    max_file_bytes: int = _MAX_FILE_BYTES,
    replaced: Mapping[str, Callable[[], np.ndarray]] = {},
) -> None:
    """`pieces` are our weights in their order, each cut along its leading axis in any way, and in any type.

    The source's other tensors, such as a vision tower's, are copied as they are, unless `replaced` gives new values.
    """
    config = source.config if arch.scorer == source.stored.scorer else with_scorer(source.config, arch.scorer)
    resized = (arch.vocab_size, arch.tied_head) != (source.stored.vocab_size, source.stored.tied_head)  # by an adapter
    changes: dict[str, Any] = {"vocab_size": arch.vocab_size, "tie_word_embeddings": arch.tied_head} if resized else {}
    changes |= dict.fromkeys(["dtype", "torch_dtype"] if "torch_dtype" in config else ["dtype"], dtype.name)
    config, shapes, beside = config | changes, hf_shapes(arch), []
    if not arch.scorer and (whole := source.whole_config):  # transformers has heads only for the language model
        config = whole | changes | {"text_config": _loadable(whole.get("text_config") or {}) | changes}
        shapes = dict(zip(map(_naming_in_whole(source), shapes), shapes.values(), strict=True))
        beside = [path for name in hub.PROCESSORS if (path := source.folder / name).exists()]
    with contextlib.ExitStack() as stack:
        kept = stack.enter_context(tensor_files.open_tensors(source, others=True)) if not arch.scorer else {}
        tensors = {name: Stored(shape, kept_dtype(name, dtype)) for name, shape in shapes.items()}
        for name, tensor in kept.items():
            own = kept_dtype(name, dtype) if name in replaced else jnp.dtype(ALL_DTYPES[tensor.get_dtype()])
            tensors[name] = Stored(tuple(tensor.get_shape()), own)
        others = (replaced[name]() if name in replaced else tensor[...] for name, tensor in kept.items())
        _write_tensors(tensors, itertools.chain(pieces, others), output, max_file_bytes)
    # Whatever ended a reply in training also ends it for whoever loads the export.
    generation = source.generation_config | {"eos_token_id": list(source.stop_ids) or None}
    generation.pop("_from_model_config", None)  # would let transformers replace these by config.json's

    def write_the_rest(folder: Path) -> None:
        for name, content in (("config.json", _loadable(config)), ("generation_config.json", generation)):
            (folder / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
        for path in beside:
            (folder / path.name).write_bytes(path.read_bytes())
        source.tokenizer.save_pretrained(folder)

    output.write(write_the_rest)


def _loadable(config: dict[str, Any]) -> dict[str, Any]:
    """An export is not quantised, and holds no code."""
    return {name: value for name, value in config.items() if name not in ("quantization_config", "auto_map")}


def _naming_in_whole(source: Pretrained) -> Callable[[str], str]:
    """Older files have `language_model.` before the whole of a name."""
    names = (name for path in source.weight_files for name in tensor_files.locate_tensors(path))
    return "language_model.{}".format if any(name.startswith("language_model.") for name in names) else as_multimodal


def _write_adapter(source: Pretrained, model: Model, output: Output) -> None:
    spec, commit = model.spec, hub.commit(source.name, source.folder)
    replaced = set(source.adapter.replaced if source.adapter else ())  # frozen here, but the base doesn't have them
    tensors = {
        hf_name: values
        for name in spec.abstract
        if name in spec.trainable or replaced.intersection(hf_names(name, spec.arch).flat)
        for hf_name, values in unstacked(name, spec.arch, to_host(model.params[name]))
        if name in spec.trainable or hf_name in replaced
    }
    if commit:
        name = source.name.partition("@")[0]
    else:
        name = redact(source.name) if storage.is_url(source.name) else str(source.folder.resolve())

    def write(folder: Path) -> None:
        assert spec.lora
        base = peft.Base(name, commit, base_fingerprint(source), source.is_multimodal)
        peft.write_adapter(folder / "adapter", base, spec.lora, spec.arch, tensors)
        source.tokenizer.save_pretrained(folder / "adapter")  # its chat template may not be the base's

    output.write(write)


def _write_tensors(tensors: Tensors, pieces: Iterator[np.ndarray], output: Output, max_file_bytes: int) -> None:
    shards = _split(tensors, max_file_bytes)
    files = dict(zip(output.shard_names(len(shards)) if len(shards) > 1 else [WEIGHTS], shards, strict=True))
    rest = np.empty(0)  # of a piece, which may reach into the next file
    for name, shard in files.items():
        text, starts = tensor_files.header(shard)
        output.write(functools.partial(_write_at, name, 0, np.frombuffer(text, np.uint8)))
        for dtype, (first, *others) in itertools.groupby(shard, lambda tensor: tensors[tensor].dtype):
            at, end = starts[first], starts[first] + sum(shard[tensor].nbytes for tensor in (first, *others))
            while at < end:
                rest = rest if rest.size else next(pieces).reshape(-1)
                part, rest = np.split(rest, [(end - at) // dtype.itemsize])
                output.write(functools.partial(_write_at, name, at, part.astype(dtype, copy=False)))
                at += part.size * dtype.itemsize
        if name != WEIGHTS:
            output.send_shard()
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {tensor: name for name, shard in files.items() for tensor in shard},
        }
        output.write(lambda folder: (folder / WEIGHTS_INDEX).write_text(json.dumps(index)))


def _split(tensors: Tensors, max_bytes: int) -> list[Tensors]:
    """Splits the tensors into files without reordering them, since the pieces arrive in that order."""
    shards: list[Tensors] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append({})
            room = max_bytes
        shards[-1][name] = tensor
        room -= tensor.nbytes
    return shards


def _write_at(name: str, offset: int, values: np.ndarray, folder: Path) -> None:
    with (folder / name).open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(values.view(np.uint8).data)
