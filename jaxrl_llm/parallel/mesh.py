"""The mesh, and the one table from logical axes to mesh axes."""

import logging
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxrl_llm.errors import UserError
from jaxrl_llm.parallel import cluster

MESH_AXES: dict[str | None, str | tuple[str, ...] | None] = {
    "batch": ("data", "fsdp", "expert"),  # the leading axis of every batch: one row for each data shard
    "replica": "data",  # the two parts of that
    "within_replica": ("fsdp", "expert"),
    "tokens": "context",  # a row's, in activations
    "embed": ("fsdp", "context", "expert"),  # the hidden size, in weights; activations keep it whole
    "experts": "expert",
    "expert_embed": ("fsdp", "context"),  # the hidden size, in their weights
    "heads": "tensor",
    "all_heads": ("tensor", "context"),  # where a device needs whole rows
    "mlp": "tensor",
    "vocab": "tensor",
    "logits": ("tensor", "context"),  # the vocabulary, in the LM head's work
    None: None,
}


def make_mesh(
    data: int = 1,
    fsdp: int = -1,
    tensor: int = 1,
    context: int = 1,
    expert: int = 1,
    devices: Sequence[jax.Device] | None = None,
) -> Mesh:
    """Arranges the devices. On several hosts it first joins them, so call it before any other JAX code.

    Args:
        data: Devices that split the batch, and each hold the weights.
        fsdp: Devices that split the batch, the weights and the optimizer's state.
        tensor: Devices that split heads, MLPs and the vocabulary.
        context: Devices that split a row's tokens.
        expert: Devices that each hold some of a mixture's experts.
        devices: By default all of them, on all hosts.

    Returns:
        A `jax.sharding.Mesh` with those axes. One size may be -1, for the devices that remain. `fsdp` is that by
        default, unless another is.
    """
    if not devices:
        cluster.join()
    fsdp = 1 if fsdp == -1 and -1 in (data, tensor, context, expert) else fsdp
    # The last get the fastest links.
    sizes = {"data": data, "fsdp": fsdp, "context": context, "expert": expert, "tensor": tensor}
    devices = list(devices or jax.devices())
    fixed = math.prod(size for size in sizes.values() if size != -1)
    shape = [len(devices) // fixed if size == -1 else size for size in sizes.values()]
    if math.prod(shape) != len(devices):
        asked = ", ".join(f"mesh.{axis}={size}" for axis, size in sizes.items())
        raise UserError(
            f"The mesh ({asked}) doesn't fit the {len(devices)} {devices[0].platform} device(s) that JAX sees. "
            f"The sizes must multiply to {len(devices)}; one may be -1, for the remaining devices."
        )
    return Mesh(_arrange(shape, devices), tuple(sizes), (AxisType.Auto,) * len(sizes))


def _arrange(shape: list[int], devices: list[jax.Device]) -> np.ndarray:
    """A slice is what fast links join: a TPU slice, or a host's GPUs. The first axes span the slow links."""
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    if across[2] * across[4] > 1:
        message = "mesh.tensor x mesh.context doesn't divide the %d devices of a host or slice, so it will be slow."
        logging.getLogger(__name__).warning(message, len(devices) // slices)
    within = [size // part for size, part in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


def host_mesh() -> Mesh:
    """One CPU device, for work that needs a host's memory and no accelerator."""
    return make_mesh(devices=jax.local_devices(backend="cpu")[:1])


def without_context(mesh: Mesh) -> Mesh:
    """The same devices, with those of `context` given to `fsdp`. Each keeps its shards of the weights."""
    data, fsdp, context, *others = mesh.axis_sizes
    return Mesh(mesh.devices.reshape(data, fsdp * context, 1, *others), mesh.axis_names, mesh.axis_types)


def platform() -> str:
    """The platform that code is being traced for. That of `jax.set_mesh` need not be this host's."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()


def shards(mesh: Mesh, logical_axis: str | None) -> int:
    axes = MESH_AXES[logical_axis] or ()
    return math.prod(mesh.shape[axis] for axis in ([axes] if isinstance(axes, str) else axes))


def data_shards(mesh: Mesh) -> int:
    return shards(mesh, "batch")


def spec(*logical_axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(MESH_AXES[axis] for axis in logical_axes))


def sharding(mesh: Mesh, *logical_axes: str | None) -> NamedSharding:
    return NamedSharding(mesh, spec(*logical_axes))


def constrain(x: jax.Array, *logical_axes: str | None) -> jax.Array:
    """Lays `x` out on the mesh of `jax.set_mesh`, if there is one. Axes left unnamed are replicated."""
    if jax.sharding.get_abstract_mesh().empty:
        return x
    return jax.lax.with_sharding_constraint(x, spec(*logical_axes))


def without_fsdp(layout: NamedSharding) -> NamedSharding:
    """A weight's layout once it has been gathered for use."""
    axes = (None if axis in (MESH_AXES["embed"], MESH_AXES["expert_embed"]) else axis for axis in layout.spec)
    return NamedSharding(layout.mesh, PartitionSpec(*axes))
