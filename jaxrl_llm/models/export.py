"""Writes a model as a Hugging Face folder."""

import contextlib
import dataclasses
import itertools
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxrl_llm import storage
from jaxrl_llm.errors import writing
from jaxrl_llm.models import peft
from jaxrl_llm.models.architecture import Architecture
from jaxrl_llm.models.gather import cut, gather
from jaxrl_llm.models.hf_config import with_scorer
from jaxrl_llm.models.model import Network
from jaxrl_llm.models.names import unstacked
from jaxrl_llm.models.pretrained import WEIGHTS, WEIGHTS_INDEX, Pretrained
from jaxrl_llm.models.weights import base_fingerprint, hf_shapes, stored_dtype
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.arrays import to_host

Tensors = Iterator[tuple[str, np.ndarray]]  # by Hugging Face's names, in the order of `hf_shapes`
_MAX_FILE_BYTES = 4 * 2**30


def export(
    source: Pretrained, network: Network, folder: Path, dtype: str = "auto", max_file_bytes: int = _MAX_FILE_BYTES
) -> None:
    """With the source's config and tokenizer. An adapter is merged in, and also written to `adapter/`.

    Every host calls it. The leader writes, and holds one file's worth at a time.
    """
    model, chosen = network.model, export_dtype(source, dtype)
    pieces = cut(model, chosen)

    def tensors() -> Tensors:
        for piece, values in zip(pieces, gather(network, pieces, chosen), strict=True):
            if piece.name.startswith("layers."):
                yield from unstacked(piece.name, model.arch, values, piece.first)
                continue
            if not piece.first:
                whole = np.empty((model.plain.abstract[piece.name].shape[0], *values.shape[1:]), chosen)
            whole[piece.first : piece.first + piece.length] = values
            if piece.first + piece.length == len(whole):
                yield from unstacked(piece.name, model.arch, whole)

    with whole_or_nothing(folder) as output:
        if lora := model.lora:
            trained = (unstacked(name, model.arch, to_host(network.params[name])) for name in model.trainable)
            adapter = dict(itertools.chain.from_iterable(trained))
            base = str(source.folder.resolve()) if Path(source.name).expanduser().exists() else source.name
            output.write(
                lambda local: peft.write_adapter(
                    local / "adapter",
                    base,
                    base_fingerprint(source),
                    lora,
                    model.arch.scorer,
                    adapter,
                    source.is_multimodal,
                )
            )
        write_model(source, model.arch, tensors(), output, chosen, max_file_bytes)


def export_dtype(source: Pretrained, name: str) -> jnp.dtype:
    return stored_dtype(source) if name == "auto" else jnp.dtype(name)


@dataclasses.dataclass(frozen=True)
class Output:
    folder: Path
    staging: Path  # local

    def write(self, writer: Callable[[Path], object]) -> None:
        """On the leader, into a local folder. For a URL the files then move there, so one at a time needs the disk."""

        def write() -> None:
            with writing(self.folder, safetensors.SafetensorError):
                writer(self.staging)
            if storage.is_url(self.folder):
                storage.upload(self.staging, self.folder, last="config.json")

        hosts.lead(write)


@contextlib.contextmanager
def whole_or_nothing(folder: Path) -> Iterator[Output]:
    """What is written takes the place of `folder` only if nothing fails.

    A bucket can't rename. There the old model goes first, and the new one's config.json comes last.
    """
    if storage.is_url(folder):
        hosts.lead(lambda: storage.remove(folder))
        with tempfile.TemporaryDirectory(prefix="jaxrl_llm-") as local:
            yield Output(folder, Path(local))
        return
    staging, replaced = (folder.with_name(f"{folder.name}.{suffix}") for suffix in ("partial", "replaced"))
    output = Output(folder, staging)

    def swap(_: Path) -> None:
        storage.remove(replaced)
        if folder.exists():
            folder.rename(replaced)
        staging.rename(folder)
        shutil.rmtree(replaced, ignore_errors=True)

    hosts.lead(lambda: storage.remove(staging))
    try:
        output.write(storage.make_folder)
        yield output
        output.write(swap)
    finally:
        if hosts.is_leader():
            shutil.rmtree(staging, ignore_errors=True)


def write_model(
    source: Pretrained,
    arch: Architecture,
    tensors: Tensors,
    output: Output,
    dtype: jnp.dtype,
    max_file_bytes: int = _MAX_FILE_BYTES,
) -> None:
    _write_tensors(arch, tensors, output, dtype, max_file_bytes)
    config = source.config if arch.scorer == source.stored.scorer else with_scorer(source.config, arch.scorer)
    config = config | dict.fromkeys({"dtype"} | {"torch_dtype"} & config.keys(), dtype.name)
    # Whatever ended a reply in training also ends it for whoever loads the export.
    generation = source.generation_config | {"eos_token_id": list(source.stop_ids) or None}
    generation.pop("_from_model_config", None)  # would let transformers replace these by config.json's

    def write_the_rest(folder: Path) -> None:
        for name, content in (("config.json", config), ("generation_config.json", generation)):
            (folder / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
        source.tokenizer.save_pretrained(folder)

    output.write(write_the_rest)


def _write_tensors(arch: Architecture, tensors: Tensors, output: Output, dtype: jnp.dtype, max_file_bytes: int) -> None:
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in hf_shapes(arch).items()}
    counts, room = [0], max_file_bytes
    for size in sizes.values():
        if size > room and counts[-1]:
            counts.append(0)
            room = max_file_bytes
        counts[-1] += 1
        room -= size

    def write_file(name: str, count: int) -> list[str]:
        held = {key: x.astype(dtype, copy=False) for key, x in itertools.islice(tensors, count) if hosts.is_leader()}
        output.write(lambda folder: safetensors.numpy.save_file(held, folder / name, metadata={"format": "pt"}))
        return list(held)

    if len(counts) == 1:
        write_file(WEIGHTS, counts[0])
        return
    files = [f"model-{number + 1:05d}-of-{len(counts):05d}.safetensors" for number in range(len(counts))]
    weight_map = {key: file for file, count in zip(files, counts, strict=True) for key in write_file(file, count)}
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    output.write(lambda folder: (folder / WEIGHTS_INDEX).write_text(json.dumps(index)))
