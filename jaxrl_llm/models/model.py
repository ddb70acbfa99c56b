"""The decoder in functional form: a `ModelSpec` holds its structure and sharding, and a `Model` adds the weights."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jax.sharding import Mesh

from jaxrl_llm.choices import PROJECTIONS
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.models.hf.names import is_buffer
from jaxrl_llm.models.hf.pretrained import Pretrained
from jaxrl_llm.models.kernels.choice import best_attention, best_experts
from jaxrl_llm.models.lora import Lora, Parts, merge
from jaxrl_llm.parallel.arrays import in_memory
from jaxrl_llm.parallel.mesh import sharding, shards

# By dotted path, such as "layers.mlp.up_proj.weight". These names are part of the checkpoint format.
Params = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """Everything about a model except the values of its weights."""

    arch: ModelConfig
    mesh: Mesh
    dtype: jnp.dtype
    remat: str
    lora: Lora | None
    attention: str  # the name of the attention kernel
    offloaded: bool  # its weights are in the hosts' memory, and are only read
    experts: str  # the name of the kernel for the experts' matmuls
    router_replay: bool  # its samplers record each token's experts, and it uses those that an example has
    graph: nnx.GraphDef = dataclasses.field(compare=False, repr=False)
    # Shapes and shardings; float32 unless quantised.
    abstract: dict[str, jax.ShapeDtypeStruct] = dataclasses.field(compare=False, repr=False)

    def bind(self, params: Params) -> Decoder:
        if self.offloaded:
            # The decoder fetches the layers' matrices one at a time. A TPU can't take a bfloat16 vector from a stack.
            now = {name: x for name, x in params.items() if x.ndim < 3 or not name.endswith(".weight")}
            params = params | jax.device_put(now, jax.memory.Space.Device)
        nested: Any = traverse_util.unflatten_dict(params, sep=".")
        return nnx.merge(self.graph, nested)

    @property
    def shardings(self) -> dict[str, Any]:
        return {name: leaf.sharding for name, leaf in self.abstract.items()}

    @functools.cached_property
    def trainable(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: leaf
            for name, leaf in self.abstract.items()
            if not is_buffer(name) and (not self.lora or ".lora_" in name or name.startswith("score."))
        }

    @functools.cached_property
    def plain(self) -> "ModelSpec":
        """The same model without an adapter or quantisation, whose weights are Hugging Face's. `merged` makes them."""
        return self.replace(lora=None)

    def replace(self, **changes: Any) -> "ModelSpec":
        """Builds it again with other arguments of `make_spec`, such as `remat`."""
        own = {name: getattr(self, name) for name in inspect.signature(make_spec).parameters}
        return self if own | changes == own else make_spec(**own | changes)

    def parts(self, params: Mapping[str, jax.Array], name: str) -> Parts:
        """What the plain model's weight `name` is made of."""
        stem, _, leaf = name.rpartition(".")
        return Parts(params[name], *(params.get(f"{stem}.{part}") for part in Parts._fields[1:] if leaf == "weight"))

    def merged(self, parts: Parts, dtype: jnp.dtype) -> jax.Array:
        return merge(parts, self.lora.scale if self.lora else 0.0, dtype)

    def fill(self, values: Callable[[str, tuple[int, ...]], jax.Array]) -> Params:
        """Weights from `values(name, shape)`, each device making only its own shards."""
        return jax.jit(
            lambda: {name: values(name, leaf.shape) for name, leaf in self.abstract.items()},
            out_shardings=self.shardings,
        )()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """A model with its weights. It is a pytree.

    Attributes:
        spec: Its structure, its mesh, and settings such as its compute type.
        params: Its weights by name, such as `layers.mlp.up_proj.weight`. Each is stacked over the layers along its
            first axis, and a matrix is `[out, in]`. If the layers are of several kinds, each kind has its own stacks,
            which are named after its first layer, as in `layers.like_3.mlp.up_proj.weight`.
        source: The files that it was loaded from. An export gets their config.
    """

    spec: ModelSpec = dataclasses.field(metadata={"static": True})
    params: Params = dataclasses.field(repr=False)
    source: Pretrained | None = dataclasses.field(default=None, repr=False, metadata={"static": True})

    @property
    def trainable(self) -> Params:
        """The weights that get gradients: all except a few constants, or with LoRA the adapter and any score head."""
        return {name: self.params[name] for name in self.spec.trainable}

    def with_params(self, params: Params) -> "Model":
        """A model with `params` in place of the weights of the same names."""
        return dataclasses.replace(self, params=self.params | params)

    def without_adapter(self) -> "Model":
        """The frozen model under a LoRA adapter. It shares this one's memory, so it is a reference at no cost."""
        if not self.spec.lora or "score.weight" in self.spec.trainable:
            raise UserError("Only a language model that was loaded with a lora_rank has a frozen model under it.")
        spec = self.spec.replace(lora=dataclasses.replace(self.spec.lora, targets=()), router_replay=False)
        return Model(spec, {name: self.params[name] for name in spec.abstract}, self.source)

    def for_jit(self) -> "Model":
        """Fetches the weights that a TrainState has offloaded, and drops `source`, which programs would keep alive."""
        return Model(self.spec, self.params if self.spec.offloaded else in_memory(self.params, on_host=False))

    def bind(self) -> Decoder:
        return self.spec.bind(self.params)


def make_spec(
    arch: ModelConfig,
    mesh: Mesh,
    dtype: jnp.dtype,
    remat: str = "none",
    lora: Lora | None = None,
    attention: str = "auto",
    offloaded: bool = False,
    experts: str = "auto",
    router_replay: bool = False,
) -> ModelSpec:
    if router_replay and not arch.experts:
        raise UserError("model.router_replay is for a mixture of experts, and this model has none.")
    _check_divisible(arch, mesh)
    attention = best_attention(mesh.devices.flat[0], dtype, arch.head_dim) if attention == "auto" else attention
    experts = best_experts(mesh.devices.flat[0], dtype) if experts == "auto" else experts
    graph, weights = _structure(arch, dtype, remat, lora, attention, offloaded, experts)
    abstract = {}
    for name, weight in weights.items():
        # An axis that the mesh doesn't divide stays unsharded, such as a vocabulary with a few added tokens.
        axes = (
            None if size % shards(mesh, axis) else axis
            for axis, size in zip(weight.logical_axes, weight.shape, strict=True)
        )
        layout = sharding(mesh, *axes).with_memory_kind("pinned_host") if offloaded else sharding(mesh, *axes)
        abstract[name] = jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=layout)
    return ModelSpec(arch, mesh, dtype, remat, lora, attention, offloaded, experts, router_replay, graph, abstract)


def weight_shapes(arch: ModelConfig, lora: Lora | None = None) -> dict[str, tuple[int, ...]]:
    return {name: weight.shape for name, weight in _structure(arch, jnp.dtype("float32"), "none", lora)[1].items()}


def projections(arch: ModelConfig) -> tuple[str, ...]:
    """The names of the projections that LoRA can adapt in this model."""
    adapted = {name.split(".")[-2] for name in weight_shapes(arch, Lora(1, 1.0)) if name.endswith(".lora_A")}
    return tuple(name for name in PROJECTIONS if name in adapted)


@functools.lru_cache(maxsize=32)
def _structure(*arguments: Any) -> tuple[nnx.GraphDef, dict]:
    graph, state = nnx.split(nnx.eval_shape(lambda: Decoder(*arguments)))
    return graph, {".".join(map(str, path)): weight for path, weight in nnx.to_flat_state(state)}


def _check_divisible(arch: ModelConfig, mesh: Mesh) -> None:
    kinds = [stack.config for stack in arch.stacks.values()]
    heads = {f"num_{'global_' * (x.num_kv_heads != arch.num_kv_heads)}key_value_heads": x.num_kv_heads for x in kinds}
    heads |= {"linear_num_key_heads": arch.delta.key_heads} if arch.delta else {}
    split = {
        ("tensor",): heads | {"intermediate_size": math.gcd(*(x.intermediate_size for x in kinds))},
        ("fsdp", "context", "expert"): {"hidden_size": arch.hidden_size},
        ("expert",): {"num_experts": arch.experts.count} if arch.experts else {},
    }
    for axes, sizes in split.items():
        if (common := math.gcd(*sizes.values())) % math.prod(mesh.shape[axis] for axis in axes):
            asked = " x ".join(f"mesh.{axis}={mesh.shape[axis]}" for axis in axes if mesh.shape[axis] > 1)
            fields = " and ".join(f"{field} ({size})" for field, size in sizes.items())
            raise UserError(
                f"{asked} must divide the model's {fields}. "
                f"Use a divisor of {common}, and give the other devices to mesh.data."
            )
