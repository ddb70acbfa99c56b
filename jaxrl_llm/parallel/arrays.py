"""Moves arrays between the hosts and the mesh. Every host calls these, in the same order."""

import dataclasses
import math
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxrl_llm.parallel import hosts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A tree of 32-bit integer arrays with one first axis, as one array. Each upload has a cost, however small."""

    numbers: Any
    structure: Any = dataclasses.field(metadata={"static": True})
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        numbers = np.concatenate([x.reshape(len(x), -1).view(np.int32) for x in leaves], axis=1)
        return cls(numbers, structure, tuple((x.shape, x.dtype) for x in leaves))

    def unpacked(self) -> Any:
        parts = jax.lax.split(self.numbers, [math.prod(shape[1:]) for shape, _ in self.leaves], axis=1)
        leaves = (x.reshape(shape).view(dtype) for x, (shape, dtype) in zip(parts, self.leaves, strict=True))
        return jax.tree.unflatten(self.structure, leaves)


def to_devices(tree: Any, layout: NamedSharding) -> Any:
    """Every host has the whole of `tree`, and uploads its own shards. `device_put` would first gather them all."""
    if hosts.count() > 1:
        hosts.check_same(zlib.crc32(np.ascontiguousarray(jax.tree.leaves(tree)[0]).data), "tokens in a batch")
    return jax.tree.map(lambda x: jax.make_array_from_callback(np.shape(x), layout, np.asarray(x).__getitem__), tree)


def to_host(tree: Any) -> Any:
    """Copies the arrays whole to every host."""
    return jax.device_get(jax.tree.map(readable, tree))


def readable(x: jax.Array) -> jax.Array:
    """`x`, replicated if some of it is on other hosts."""
    if x.is_fully_addressable or x.is_fully_replicated:
        return x
    assert isinstance(x.sharding, NamedSharding)
    return jax.device_put(x, NamedSharding(x.sharding.mesh, PartitionSpec()))


def in_memory(arrays: Mapping[str, Any], on_host: bool) -> dict[str, Any]:
    """Puts arrays, or their abstract shapes, in the hosts' memory or the devices'. An array that moves is copied."""

    def moved(x: Any) -> Any:
        if (x.sharding.memory_kind == "pinned_host") == on_host:
            return x
        layout = x.sharding.with_memory_kind("pinned_host" if on_host else "device")
        return jax.device_put(x, layout, may_alias=False) if isinstance(x, jax.Array) else x.update(sharding=layout)

    return {name: moved(x) for name, x in arrays.items()}


def delete(tree: Any) -> None:
    """Frees its arrays now. After an error, the traceback that a notebook keeps may refer to them in many ways."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array):
            leaf.delete()
