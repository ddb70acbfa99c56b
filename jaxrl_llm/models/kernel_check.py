"""Tries a model's kernels on the real devices, since a wrong one would train on without complaint."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import LayerSpec
from jaxrl_llm.models.attention import packed_attention
from jaxrl_llm.models.kernels.choice import best_attention, best_paged, for_head, unmet_need
from jaxrl_llm.models.kernels.grouped import Groups
from jaxrl_llm.models.kernels.paged import PAGE_TOKENS, Segments
from jaxrl_llm.models.model import ModelSpec
from jaxrl_llm.models.ops import pad_to_multiple
from jaxrl_llm.models.paged_attention import Layout, paged_attention, paged_kernel
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.compilation import compiler_options
from jaxrl_llm.parallel.mesh import make_mesh

_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}  # of a row's error, relative to its size


def checked(spec: ModelSpec, asked: str) -> ModelSpec:
    """Returns `spec`, with the next best kernel in place of any that fails on some host. Every host calls this.

    If the user `asked` for an attention kernel by name, its failure is an error.
    """
    arch, tensor, place = spec.arch, spec.mesh.shape["tensor"], (spec.mesh.local_devices[0], spec.dtype)
    faults = {}
    if spec.attention != "xla":
        trials = dict.fromkeys(
            (*_trial(layer, tensor), layer.config.sinks)
            for layer in arch.layers
            if not layer.config.delta
            and ((head := layer.config.head_dim) == arch.head_dim or for_head(spec.attention, head) != "xla")
        )
        faults["attention"] = next(filter(None, (attention_fault(spec.attention, *place, *x) for x in trials)), "")
    if arch.experts and spec.experts != "xla":
        faults["experts"] = experts_fault(spec.experts, *place, arch.intermediate_size // tensor, arch.hidden_size)
    for part, own in faults.items():
        if fault := next(filter(None, hosts.gather(own)), ""):
            problem = f"{getattr(spec, part)} {part} {fault}"
            if part == "attention" and asked != "auto":
                raise UserError(f"model.attention={asked}: {problem}. Use auto or xla.")
            slower = best_attention(*place, arch.head_dim, after=spec.attention) if part == "attention" else "xla"
            logging.getLogger(__name__).warning("%s. Using %s, which is slower.", problem, slower)
            return checked(spec.replace(**{part: slower}), asked)
    return spec


def checked_for_paging(spec: ModelSpec) -> ModelSpec:
    """Returns `spec`, with XLA's attention if the sampler's paged kernel fails. Every host calls this."""
    tensor = spec.mesh.shape["tensor"]
    for layer in dict.fromkeys(x for x in spec.arch.layers if not x.config.delta):
        if (kernel := best_paged(spec.attention, spec.dtype, layer.config, tensor)) != "xla":
            own = paged_fault(kernel, spec.mesh.local_devices[0], spec.dtype, *_trial(layer, tensor))
            if fault := next(filter(None, hosts.gather(own)), ""):
                logging.getLogger(__name__).warning("%s paged attention %s. Using xla, which is slower.", kernel, fault)
                return spec.replace(attention="xla")
    return spec


def _trial(layer: LayerSpec, tensor: int) -> tuple[int, int, int, bool]:
    own = layer.config
    return own.num_heads // tensor, own.num_kv_heads // tensor, own.head_dim, bool(layer.window)


@functools.cache
def attention_fault(
    kernel: str, device: jax.Device, dtype: jnp.dtype, heads: int, kv_heads: int, head: int, slides: bool, sinks: bool
) -> str:
    if need := unmet_need(kernel, device, dtype, head):
        return f"needs {need}. This is {dtype} on {device.device_kind}, with heads of {head}"
    span_end = _trial_row(unit := 3 if device.platform == "cpu" else 12)
    index = np.arange(span_end.size)
    positions = ((index < index[:, None]) & (index[:, None] < span_end)).sum(1)[None]  # a token's ancestors

    def attend(kernel: str, q: Array, k: Array, v: Array, scores: Array | None = None) -> Array:
        scores = None if scores is None else scores.astype(jnp.float32)
        window = 8 * unit * slides
        out = packed_attention(q, k, v, jnp.asarray(span_end), kernel, window, jnp.asarray(positions), scores)
        return out * (span_end > 0)[..., None, None]

    shapes = [(*span_end.shape, n, head) for n in (heads, kv_heads, kv_heads)] + [(heads,)] * sinks
    return _fault(attend, kernel, device, dtype, shapes)


@functools.cache
def experts_fault(kernel: str, device: jax.Device, dtype: jnp.dtype, wide: int, hidden: int) -> str:
    """The trial has an idle expert, one with less than a tile of rows, two with several, and rows of no expert."""
    chosen = np.random.default_rng(0).permutation(np.repeat([0, 2, 3, 4], [1, 700, 300, 99]))

    def multiply(kernel: str, x: Array, stack: Array) -> Array:
        groups = Groups.of(jnp.asarray(chosen), len(stack))
        products = (groups.multiply(kernel, groups.sort(x), stack, n) for n in (1, 2, 4, 8))  # each size of tile
        return jnp.concatenate([groups.unsort(product) for product in products])

    return _fault(multiply, kernel, device, dtype, [(len(chosen), hidden), (4, wide, hidden)])


@functools.cache
def paged_fault(
    kernel: str, device: jax.Device, dtype: jnp.dtype, heads: int, kv_heads: int, head: int, slides: bool
) -> str:
    """The trial has a chunk of a prompt, three sequences' single tokens and an idle slot, over shuffled pages."""
    positions, rows = np.array([98, 99, 100, 101, 0, 16, 300, -1]), np.array([0, 0, 0, 0, 1, 2, 3, 0])
    slots = np.array([[0, 1, 2, 3], *([n, -1, -1, -1] for n in (4, 5, 6, -1))])
    levels = [Segments(slots, np.array([0, 1, 2, 3, 0]), *np.zeros((2, 5), int))]
    if kernel != "tpu":  # the last two read their first page together
        levels[0] = levels[0]._replace(starts=np.array([0, 0, 1, 1, 0]) * PAGE_TOKENS)
        levels += [Segments(np.array([[5, 6], [-1, -1]]), *np.array([[2, 0], [0, 0], [PAGE_TOKENS, 0]]))]
    table = np.random.default_rng(0).permutation(4 * 32).reshape(4, 32)
    layout = jax.tree.map(lambda x: x[None].astype(np.int32), Layout(positions, rows, table, tuple(levels)))

    def attend(kernel: str, cache: Array, q: Array, k: Array, v: Array) -> Array:
        cache = pad_to_multiple(cache, paged_kernel(kernel).stored_head(head), axis=3)
        return paged_attention(kernel, layout, cache, q, k, v, 70 * slides)[0]

    shapes = [(table.size, PAGE_TOKENS, 2 * kv_heads, head), *((1, 8, n, head) for n in (heads, kv_heads, kv_heads))]
    return _fault(attend, kernel, device, dtype, shapes, has_gradient=False)


def _fault(
    function: Callable[..., Array],
    kernel: str,
    device: jax.Device,
    dtype: jnp.dtype,
    shapes: Any,
    has_gradient: bool = True,
) -> str:
    """Compares `function(kernel, *inputs)` and its gradients with XLA's. Returns what is wrong, or an empty string.

    It runs on one device, so that a host that fails leaves no other waiting.
    """

    def results(kernel: str) -> list[Array]:
        inputs = (jax.random.normal(jax.random.key(seed), shape, dtype) for seed, shape in enumerate(shapes, start=1))
        if not has_gradient:
            return [function(kernel, *inputs).astype(jnp.float32)]
        out, backward = jax.vjp(functools.partial(function, kernel), *inputs)
        return [x.astype(jnp.float32) for x in (out, *backward(jax.random.normal(jax.random.key(0), out.shape, dtype)))]

    @jax.jit(compiler_options=compiler_options(device.platform))
    def largest_error() -> Float[Array, ""]:
        errors = []
        for got, expected in zip(results(kernel), results("xla"), strict=True):
            sizes = jnp.linalg.norm(expected, axis=-1)
            error = jnp.linalg.norm(got - expected, axis=-1) / (sizes + sizes.mean())
            errors.append(jnp.nan_to_num(error, nan=jnp.inf).max())
        return jnp.stack(errors).max()

    try:
        with jax.set_mesh(make_mesh(devices=[device])):
            error = float(largest_error())
    except Exception as failure:  # libraries, compilers and drivers each raise their own
        return f"failed on {device.device_kind} ({type(failure).__name__}: {str(failure).strip()[:300]})"
    return "" if error < _TOLERANCES[dtype.name] else f"differs from xla by {error:.1e} on {device.device_kind}"


def _trial_row(unit: int) -> Int[np.ndarray, "1 token"]:
    """A long prompt with three replies, of which two start alike, then many short sequences, then padding."""
    lengths = np.array([100, 10, 25, 5, 20, *[2] * 20, 7]) * unit
    ends = lengths.cumsum()
    ends[[0, 1, -1]] = ends[4], ends[3], 0
    return ends.repeat(lengths)[None].astype(np.int32)
