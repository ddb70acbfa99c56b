"""Reads safetensors into sharded arrays."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.hf import fingerprint
from jaxrl_llm.models.hf.names import hf_names, may_be_float32
from jaxrl_llm.models.hf.peft import EMBEDDING, HEAD, ROW_IDS, ROWS, Adapter, is_replaceable
from jaxrl_llm.models.hf.pretrained import Pretrained
from jaxrl_llm.models.hf.tensor_files import DTYPES, open_tensors
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.model import ModelSpec, Params, weight_shapes
from jaxrl_llm.models.quantization import quantize

Index = tuple[slice, ...]
Read = Callable[[str, Index, jnp.dtype | type], np.ndarray]  # a part of one of our weights, in that type


def hf_shapes(arch: ModelConfig, lora: Lora | None = None) -> dict[str, tuple[int, ...]]:
    """Every Hugging Face tensor, in the order in which our weights hold them."""
    stacks = ((hf_names(name, arch), shape) for name, shape in weight_shapes(arch, lora).items())
    return {name: shape[names.ndim :] for names, shape in stacks for name in names.flat}


def load_weights(source: Pretrained, spec: ModelSpec, wanted: Mapping[str, Any], seed: int = 0) -> Params:
    """Loads weights with the types and shardings of `wanted`. It quantises one stack at a time, to bound memory."""
    if not wanted:
        return {}
    params = {}
    with reading(source, spec.arch, spec.lora, seed) as read:
        for name, leaf in wanted.items():
            if spec.lora and (scales := name.removesuffix("weight") + "scales") in spec.abstract:
                layouts = spec.shardings[name], spec.shardings[scales]
                convert = jax.jit(functools.partial(quantize, bits=spec.lora.base_bits), out_shardings=layouts)
                dense = spec.replace(lora=None, offloaded=False).abstract[name].update(dtype=lossless_dtype(source))
                params[name], params[scales] = jax.block_until_ready(convert(_sharded(read, name, dense)))
            elif not name.endswith(".scales"):
                params[name] = _sharded(read, name, leaf)
    return params


def lossless_dtype(source: Pretrained) -> jnp.dtype:
    """A type that holds the stored weights exactly, leaving aside those that are always kept in float32."""
    with open_tensors(source) as tensors:
        stored = {
            DTYPES.get(tensor.get_dtype(), "float32") for name, tensor in tensors.items() if not may_be_float32(name)
        }
        first, *others = stored or {"float32"}
    return jnp.dtype("float32" if others else first)


def stored_dtype(source: Pretrained) -> jnp.dtype:
    with open_tensors(source) as tensors:
        _check_tensors(source, tensors)
        return jnp.dtype(DTYPES[tensors[EMBEDDING].get_dtype()])


@contextlib.contextmanager
def reading(source: Pretrained, arch: ModelConfig, lora: Lora | None = None, seed: int = 0) -> Iterator[Read]:
    """Checks the source's files, and yields a function that reads parts of our weights from them.

    Without `lora`, the source's adapter is merged in. A head or an adapter that the source lacks is initialised from
    `seed`.
    """
    shapes, added = hf_shapes(arch, lora), source.adapter.tensors if source.adapter else {}
    scale = source.adapter.lora.scale if source.adapter and not lora else 0.0
    has_head = bool(arch.scorer and source.arch.scorer and arch.scorer.kind == source.arch.scorer.kind)

    def tensor(name: str, index: Index) -> np.ndarray:
        if name.startswith("score.") and not has_head:
            return _initial(name, shapes[name], seed)[index]
        if name in added or ".lora_" in name:
            is_transposed = bool(arch.clamped_experts) and ".experts." in name
            return (added[name] if name in added else _initial(name, shapes[name], seed, is_transposed))[index]
        a, b = (added.get(name.removesuffix(".weight") + part) for part in (".lora_A", ".lora_B"))
        if scale and a is not None and b is not None:
            return tensors[name][index].astype(np.float32) + scale * (b[index[:-1]] @ a[*index[:-2], :, index[-1]])
        return tensors[name][index]

    def read(name: str, index: Index, dtype: jnp.dtype | type) -> np.ndarray:
        if not (axes := (names := hf_names(name, arch)).ndim):
            return tensor(names.item(), index).astype(dtype, copy=False)
        names = names[index[:axes]]
        parts = (tensor(each, index[axes:]) for each in names.flat)
        first = next(parts)
        stack = np.fromiter(itertools.chain([first], parts), np.dtype((dtype, first.shape)), names.size)  # one copy
        return stack.reshape(*names.shape, *first.shape)

    with open_tensors(source) as tensors:
        _check_tensors(source, tensors)
        _check_base(source)
        if source.stored.tied_head:
            tensors[HEAD] = tensors[EMBEDDING]
        for table in (name for name in (EMBEDDING, HEAD) if name + ROWS in added):
            whole = np.array(tensor(table, (slice(None),)), np.float32)
            whole[added[table + ROW_IDS]] = added[table + ROWS]
            added = added | {table: whole}
        yield read


def base_fingerprint(source: Pretrained) -> str:
    return fingerprint.of_weights(dataclasses.replace(source, adapter=None))


def _check_base(source: Pretrained) -> None:
    if not (adapter := source.adapter) or not adapter.base_fingerprint:
        return
    if not fingerprint.matches(adapter.base_fingerprint, base_fingerprint(source)):
        message = f"The adapter {adapter.name} was trained on other weights than {source.name} has now."
        if source.is_named_by_adapter:
            raise UserError(
                f"{source.key}: {message} Name the base to use: as model.name, with the adapter as model.adapter, "
                "or to merge as --base."
            )
        logging.getLogger(__name__).warning(message)


def _sharded(read: Read, name: str, leaf: jax.ShapeDtypeStruct) -> jax.Array:
    """Each device's shard is read by itself, so a host never holds more than one weight."""
    return jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda index: read(name, index or (), leaf.dtype))


def _initial(name: str, shape: tuple[int, ...], seed: int, is_transposed: bool = False) -> np.ndarray:
    """Initialises a weight as torch does a linear layer's. Biases and an adapter's second matrix start at zero.

    The second matrix is B, or A where the weight is `[in, out]`.
    """
    if name.endswith(("lora_A" if is_transposed else "lora_B", "bias")):
        return np.zeros(shape, np.float32)
    random = np.random.RandomState([seed, zlib.crc32(name.encode())])
    return (random.uniform(-1, 1, shape) / math.sqrt(shape[-1 - is_transposed])).astype(np.float32)


def _check_tensors(source: Pretrained, tensors: Mapping[str, Any]) -> None:
    found = {name: tensor for name, tensor in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    problems = []
    stored_twice = source.stored.tied_head and {HEAD, EMBEDDING} <= found.keys()
    if stored_twice and not np.array_equal(found.pop(HEAD)[:], found[EMBEDDING][:]):
        problems.append(f"tie_word_embeddings is set, but {HEAD} differs from the embedding")
    problems += _mismatches(hf_shapes(source.stored), {name: tuple(x.get_shape()) for name, x in found.items()})
    problems += [
        f"{name} has type {tensor.get_dtype()}, not one of {', '.join(DTYPES)}"
        for name, tensor in found.items()
        if tensor.get_dtype() not in DTYPES
    ]
    _refuse(f"{source.key}: {source.name} doesn't match its config.json", problems)
    if adapter := source.adapter:
        _refuse(
            f"{source.key}: the adapter {adapter.name} doesn't fit {source.name}", _adapter_problems(adapter, source)
        )


def _adapter_problems(adapter: Adapter, source: Pretrained) -> list[str]:
    """Lists an adapter's problems. It may skip layers, but not one of A and B, nor the head of a resized vocabulary."""
    arch, found = source.arch, {name: value.shape for name, value in adapter.tensors.items()}
    adapted, shapes = {name.rpartition(".")[0] for name in found}, hf_shapes(arch, adapter.lora)
    adapted |= {"lm_head"} if (is_resized := arch.vocab_size != source.stored.vocab_size) else set()
    expected = {
        name: shape
        for name, shape in shapes.items()
        if name.rpartition(".")[0] in adapted
        and (".lora_" in name or name.startswith("score.") or is_replaceable(name))
    }
    problems = []
    if is_resized and arch.per_layer_size:
        problems.append("it resizes the vocabulary, but not the layers' own embeddings")
    for table in (EMBEDDING, HEAD):
        if (ids := adapter.tensors.get(table + ROW_IDS)) is not None:
            expected |= {table + ROW_IDS: ids.shape, table + ROWS: (len(ids), arch.hidden_size)}
            if (ids >= arch.vocab_size).any():
                problems.append("trainable_token_indices go past the vocabulary")
    for name in [name for name in found if name not in expected]:
        problems.append(f"{name} is not supported, only LoRA on projections, and whole embeddings, norms and heads")
        del found[name]
    return problems + _mismatches(expected, found) if adapter.tensors else ["it holds no tensors"]


def _mismatches(expected: Mapping[str, tuple[int, ...]], found: Mapping[str, tuple[int, ...]]) -> list[str]:
    problems = [f"{name} is missing" for name in expected if name not in found]
    for name, shape in found.items():
        if name not in expected:
            problems.append(f"{name} is not part of this architecture")
        elif shape != expected[name]:
            problems.append(f"{name} has shape {shape}, not {expected[name]}")
    return problems


def _refuse(summary: str, problems: list[str]) -> None:
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise UserError(f"{summary}: {'; '.join(problems[:5])}{more}.")
