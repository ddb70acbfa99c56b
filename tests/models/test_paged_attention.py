"""Each paged kernel against attention written out over each sequence's own keys."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged

from jaxrl_llm.models.kernel_check import paged_fault
from jaxrl_llm.models.kernels import paged_tpu, paged_triton
from jaxrl_llm.models.kernels.paged import PAGE_TOKENS
from jaxrl_llm.models.paged_attention import Layout, paged_attention, paged_kernel
from jaxrl_llm.sampling.jax.scheduler import _segments
from tests import tiny

wide = pytest.mark.wide


def make_layout(kind, scale=1, width=4):
    """`chunks`: parts of prompts beside single tokens. `groups`: single tokens, of which five share a prompt."""
    table, prompt = 1 + np.random.default_rng(0).permutation(8 * 12 * scale).reshape(8, -1), 80 * scale
    if kind == "chunks":
        spans = [range(70 * scale - 9, 70 * scale + width), range(3), range(15, 16), range(16, 17), [191 * scale]]
    else:
        spans = [[prompt + n] for n in (0, 15, 16, 100 * scale, 33)] + [[0], [130 * scale]]
        table[:5, : prompt // PAGE_TOKENS] = table[0, : prompt // PAGE_TOKENS]
    positions, rows = np.full(24 + width, -1), np.zeros(24 + width, int)
    found = [(x, row) for row, span in enumerate(spans) for x in span]
    positions[: len(found)], rows[: len(found)] = zip(*found, strict=True)
    slots = [np.flatnonzero((rows == row) & (positions >= 0)) for row in range(len(spans))]
    if kind == "chunks":
        own = [(x[n : n + width], row, 0, 0) for row, x in enumerate(slots) for n in range(0, len(x), width)]
        return Layout(positions, rows, table, (_segments(own, 20, width),))
    own = [(x, row, prompt * (row < 5), 0) for row, x in enumerate(slots)]
    shared = [([0, 1, 2], 0, 0, prompt), ([3, 4], 3, 0, prompt)]
    return Layout(positions, rows, table, (_segments(own, 8, 1), _segments(shared, 4, 3)))


def assert_attends(kernel, dtype, layout, heads, kv_heads, head, window):
    """What no query may see is NaN, so that reading it would show."""
    random, (positions, rows, table, *_) = np.random.default_rng(1), layout

    def normal(*shape):
        return np.array(jnp.asarray(random.normal(size=shape), dtype), np.float32)

    q, k, v = (normal(len(positions), n, head) for n in (heads, kv_heads, kv_heads))
    true, is_filled = normal((table.max() + 1) * PAGE_TOKENS, kv_heads, 2, head), np.zeros(table.max() + 1, bool)
    live = np.flatnonzero(positions >= 0)
    places = {
        n: (table[rows[n], :, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()[: positions[n] + 1] for n in live
    }
    before = true.copy()
    for n in live:
        true[places[n][-1]], is_filled[places[n] // PAGE_TOKENS] = np.stack([k[n], v[n]], 1), True
    expected = np.zeros_like(q)
    for n in live:
        keys, values = true[places[n][-window:]].repeat(heads // kv_heads, 1).transpose(2, 1, 0, 3)
        weights = np.exp(np.einsum("hd,hkd->hk", q[n], keys) / head**0.5)
        expected[n] = np.einsum("hk,hkd->hd", weights / weights.sum(1, keepdims=True), values)

    shape = len(is_filled), PAGE_TOKENS, 2 * kv_heads, paged_kernel(kernel).stored_head(head)
    cache = np.pad(before, [(0, 0)] * 3 + [(0, shape[-1] - head)]).reshape(shape)
    cache[~is_filled] = np.nan
    inputs = jnp.asarray(cache, dtype), *(jnp.asarray(x[None], dtype) for x in (q, k, v))
    layout = jax.tree.map(lambda x: x[None].astype(np.int32), layout)
    with jax.set_mesh(tiny.mesh()):
        out, after = jax.jit(paged_attention, static_argnums=(0, 6))(kernel, layout, *inputs, window)
    np.testing.assert_allclose(
        np.float32(out[0])[live], expected[live], atol={"float32": 2e-5, "bfloat16": 3e-2}[dtype]
    )
    assert np.isfinite(np.float32(out)).all() and np.isnan(np.float32(after)[~is_filled]).all()
    stored = np.float32(after)[is_filled][..., :head]
    np.testing.assert_array_equal(stored, true.reshape(*shape[:-1], head)[is_filled])


@pytest.mark.parametrize("kernel", ["xla", "triton"])
@pytest.mark.parametrize(
    ("kind", "heads", "kv_heads", "head", "window"),
    [
        ("chunks", 6, 2, 8, 0),
        ("groups", 4, 2, 24, 70),
        pytest.param("chunks", 7, 1, 32, 21, marks=wide),
        pytest.param("groups", 3, 3, 16, 0, marks=wide),
    ],
)
def test_a_query_sees_its_own_sequence_and_reads_no_other_page(kernel, kind, heads, kv_heads, head, window):
    assert_attends(kernel, "float32", make_layout(kind), heads, kv_heads, head, window)


@pytest.mark.parametrize("window", [0, pytest.param(21, marks=wide)])
def test_the_tpus_kernel_is_given_what_its_reference_expects(monkeypatch, window):
    """Pallas can't interpret it, so JAX's own checks of its arguments and JAX's plain version of it stand in."""

    def on_host(*arrays, num_kv_pages_per_block, num_queries_per_block, **options):
        q, cache, *layout = map(np.asarray, arrays)
        ragged.dynamic_validate_inputs(q, cache, *layout, **options)
        reference = jax.jit(lambda q, cache: ragged.ref_ragged_paged_attention(q, cache, *layout, **options))
        out = reference(q, np.nan_to_num(cache))
        return np.pad(out, [(0, len(q) - len(out)), (0, 0), (0, 0)], constant_values=np.nan)

    def plain(q, cache, kv_lens, page_indices, cu_q_lens, num_seqs, **options):
        arrays = q, cache, kv_lens, page_indices, cu_q_lens, num_seqs
        return jax.pure_callback(functools.partial(on_host, **options), q, *arrays)

    monkeypatch.setattr(paged_tpu, "ragged_paged_attention", plain)
    assert_attends("tpu", "float32", make_layout("chunks"), 4, 2, 64, window)


def test_a_kernel_that_loses_a_shared_prompt_is_caught_before_its_first_use(monkeypatch):
    trial, attend = ("triton", jax.devices()[0], jnp.dtype("float32"), 4, 2, 8, False), paged_triton.attend
    assert paged_fault.__wrapped__(*trial) == ""
    monkeypatch.setattr(paged_triton, "attend", lambda *x: [(own := attend(*x))[0], (0 * own[1][0], own[1][1])])
    assert paged_fault.__wrapped__(*trial).startswith("differs from xla")
