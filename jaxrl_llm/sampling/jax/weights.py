"""Prepares the trainer's weights for decoding. They are merged, cast, gathered and fused once, not for each token."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.models.hf.names import kept_dtype, stack_of
from jaxrl_llm.models.layers import Layer
from jaxrl_llm.models.model import ModelSpec, Params
from jaxrl_llm.parallel.mesh import shards, without_fsdp


class Weights(NamedTuple):
    """The layers are separate arrays, since a scan over their stack would copy them for every token."""

    decoder: Decoder  # without its layers
    layers: Sequence[Layer]


def without_layers(spec: ModelSpec, gather: bool, params: Params) -> Decoder:
    decoder = _ready(spec, gather, params)
    del decoder.layers
    return decoder


def layer(spec: ModelSpec, gather: bool, stack: str, params: Params, place: int) -> Layer:
    # The layer is sliced out first, so that the adapter is merged into it alone.
    one = {name: jax.lax.dynamic_slice_in_dim(x, place, 1) for name, x in params.items() if stack_of(name) == stack}
    own = jax.tree.map(lambda x: x[0], _ready(spec, gather, params | one).stack(stack))
    own.for_decoding(shards(spec.mesh, "heads"), gather)
    return own


def _ready(spec: ModelSpec, gather: bool, params: Params) -> Decoder:
    """The decoder with its adapter merged, in the compute type. With `gather`, FSDP no longer splits its weights."""
    params = jax.lax.with_sharding_constraint(params, spec.shardings)  # changes the mesh, and moves no data
    params = {name: spec.merged(spec.parts(params, name), kept_dtype(name, spec.dtype)) for name in spec.plain.abstract}
    layouts = jax.tree.map(without_fsdp, spec.plain.shardings) if gather else spec.plain.shardings
    return spec.plain.bind(jax.lax.with_sharding_constraint(params, layouts))
