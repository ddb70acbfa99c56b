"""The attention kernels and the chunked head, against the formulas written out whole."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl_llm.data.batch import Example
from jaxrl_llm.data.packing import PrefixTree, pack
from jaxrl_llm.models import experts
from jaxrl_llm.models.architecture import Experts
from jaxrl_llm.models.attention import packed_attention
from jaxrl_llm.models.head import Draws, logprobs_and_entropy
from jaxrl_llm.models.kernels import grouped, mosaic, splash, views, xla
from jaxrl_llm.models.kernels.mask import Mask
from jaxrl_llm.parallel.compilation import compiler_options
from tests import tiny

wide = functools.partial(pytest.param, marks=pytest.mark.wide)


def assert_same_values_and_gradients(ours, expected, *inputs):
    def both(function, *inputs):
        values, backward = jax.vjp(function, *inputs)
        return values, backward(jax.tree.map(lambda x: np.random.default_rng(1).normal(size=x.shape), values))

    got, wanted = (jax.tree.leaves(jax.jit(both, static_argnums=0)(f, *inputs)) for f in (ours, expected))
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5, rtol=1e-4)


def assert_close(ours, expected, dtype, *shapes):
    """Relative to their norms: the values, and the gradient of each input, against `expected` in float32."""
    random = np.random.default_rng(0)
    inputs = [jnp.asarray(random.normal(size=shape), dtype) for shape in shapes]

    def results(function, *inputs):
        values, backward = jax.vjp(lambda *x: function(*x).astype(jnp.float32), *inputs)
        return values, *backward(jax.random.normal(jax.random.key(1), values.shape))

    with jax.set_mesh(tiny.mesh()):
        got = jax.jit(results, static_argnums=0, compiler_options=compiler_options(jax.default_backend()))(
            ours, *inputs
        )
        with jax.default_matmul_precision("highest"):
            wanted = jax.jit(results, static_argnums=0)(expected, *(x.astype(jnp.float32) for x in inputs))
    errors = [
        np.linalg.norm(np.float32(a) - np.asarray(b)) / np.linalg.norm(b) for a, b in zip(got, wanted, strict=True)
    ]
    assert all(error < {"float32": 1e-4, "bfloat16": 2e-2}[dtype] for error in errors), errors


def visible(span_end):
    key = np.arange(span_end.shape[-1])
    query = key[:, None]
    return (key == query) | (key < query) & (query < span_end[..., None, :])


def assert_attends(attend, span_end=None, heads=6, kv_heads=2, head=8, window=0, sinks=False):
    if span_end is None:
        random = np.random.default_rng(0)
        sequences = [np.r_[[n % 3] * 9, random.integers(0, 3, random.integers(2, 12))] for n in range(12)]
        span_end = next(pack([Example(s, np.arange(len(s)) > 8) for s in sequences], 2, 50)).batch.span_end
    real, random = span_end[..., None, None] > 0, np.random.default_rng(0)
    assert not real.all()
    mask = visible(span_end)
    if window:
        positions = mask.sum(-1) - 1
        attend = functools.partial(attend, window=window, positions=jnp.asarray(positions))
        mask &= positions[:, :, None] - positions[:, None] < window
    inputs = [random.normal(0, 2, (*span_end.shape, n, head)).astype(np.float32) for n in (heads, kv_heads, kv_heads)]
    if sinks:
        assert_same_values_and_gradients(
            lambda q, k, v, sinks: real * attend(q, k, v, jnp.asarray(span_end), sinks=sinks / 8),
            lambda q, k, v, sinks: real * with_sinks(q, k, v, sinks / 8, mask),
            *inputs,
            random.normal(32, 16, heads).astype(np.float32),
        )
    else:
        assert_same_values_and_gradients(
            lambda q, k, v: real * attend(q, k, v, jnp.asarray(span_end)),
            lambda q, k, v: real * jax.nn.dot_product_attention(q, k, v, mask=mask[:, None]),
            *inputs,
        )


def with_sinks(q, k, v, sinks, mask):
    k, v = (x.repeat(q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    weights = jnp.exp(jnp.einsum("sqhd,skhd->shqk", q, k) / q.shape[-1] ** 0.5) * mask[:, None]
    return jnp.einsum("shqk,skhd->sqhd", weights / (weights.sum(-1, keepdims=True) + jnp.exp(sinks)[:, None, None]), v)


def forest(sequences, size):
    """The span ends of as many as fit."""
    tree = PrefixTree()
    for sequence in map(np.array, sorted(sequences)):
        if tree.size + tree.growth(sequence) <= size:
            tree.add(sequence)
    return tree.arrays(size)[2]


@pytest.mark.parametrize(("block_size", "window"), [(4, 0), wide(16, 0), (64, 0), (4, 5), wide(16, 1)])
def test_attention(block_size, window, monkeypatch):
    monkeypatch.setattr(xla, "tile", lambda tokens: block_size)
    assert_attends(packed_attention, window=window)


@pytest.mark.parametrize(
    ("kernel", "window", "axes"),
    [
        ("xla", 5, {"context": 4}),
        wide("triton", 0, {"tensor": 2}),
        *(wide("splash", window, {"context": 4}) for window in (0, 9)),
    ],
    ids=str,
)
def test_sinks_take_their_share_of_each_softmax(kernel, window, axes):
    with jax.set_mesh(tiny.mesh(**axes)):
        assert_attends(functools.partial(packed_attention, kernel=kernel), window=window, sinks=True)


def long_tree():
    """Its tiles of 128 tokens are of every kind: hidden, partly and wholly visible."""
    replies = [[0] * 270 + [a] * 20 + [b] * length for a, b, length in [(1, 1, 150), (1, 2, 30), (2, 1, 90)]]
    return forest([*replies, [1] * 40], 701)[None]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head", "window", "axes"),
    [
        (4, 2, 10, 300, {}),
        *(wide(4, 2, 8, window, {"context": 4}) for window in (0, 300)),
    ],
    ids=str,
)
def test_triton_matches_attention_written_out_whole(heads, kv_heads, head, window, axes):
    with jax.set_mesh(tiny.mesh(**axes)):
        assert_attends(functools.partial(packed_attention, kernel="triton"), long_tree(), heads, kv_heads, head, window)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "window", "axes"),
    [
        (6, 2, 0, {"context": 4}),  # two rings of two
        wide(2, 1, 5, {"context": 3}),
        wide(9, 3, 0, {"context": 2, "fsdp": 2}),
        wide(8, 8, 0, {"context": 2, "tensor": 2}),
        wide(4, 2, 4, {"context": 2, "tensor": 2}),
        wide(1, 1, 0, {"context": 4}),
    ],
    ids=str,
)
def test_context_devices_need_divide_neither_heads_nor_tokens(heads, kv_heads, window, axes, monkeypatch):
    monkeypatch.setattr(xla, "tile", lambda tokens: 4)
    with jax.set_mesh(tiny.mesh(**axes)):
        assert_attends(packed_attention, heads=heads, kv_heads=kv_heads, window=window)


block_masks = jax.jit(splash.block_masks, static_argnums=1)
tiles_of = jax.jit(grouped.Tiles.of, static_argnums=(1, 2))


@settings(max_examples=100)
@given(st.lists(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 9)), min_size=1, max_size=6), max_size=30))
def test_splash_is_given_exactly_the_trees_mask(runs):
    span_end = forest([[token for token, count in sequence for _ in range(count)] for sequence in runs], 96)
    expected = visible(span_end).reshape(32, 3, 32, 3).swapaxes(1, 2)
    by_query, by_key = jax.device_get(block_masks(span_end, 3))
    for info, block, axes in ((by_query, 1, (0, 1, 2)), (by_key, 0, (0, 2, 1))):
        kinds, patterns = info.block_mask[0], info.partial_mask_blocks.transpose(axes)
        np.testing.assert_array_equal(kinds, expected.any((2, 3)).astype(int) + expected.all((2, 3)))
        np.testing.assert_array_equal(patterns[info.mask_next[0]][kinds == 1], expected[kinds == 1])
        np.testing.assert_array_equal(info.data_next[0][kinds > 0], np.nonzero(kinds)[block])
        assert len(patterns) == 4 * 32


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def schedule(span_end, positions, window, keeps_keys, stripes):
    mask = Mask.of(span_end, positions if window else None, window).between(0, stripes - 1, stripes)
    return mask.schedule(32, 16, keeps_keys)


@given(st.lists(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 100)), min_size=1, max_size=3), max_size=8))
def test_a_gpu_kernel_visits_every_visible_tile_and_masks_every_partial_one(runs):
    span_end = forest([[token for token, count in sequence for _ in range(count)] for sequence in runs], 256)
    positions = visible(span_end).sum(-1) - 1
    for window, keeps_keys, stripes in ((0, False, 1), (75, True, 1), (0, True, 2)):
        mask = (visible(span_end) & (positions[:, None] - positions < (window or 256)))[
            ::stripes, stripes - 1 :: stripes
        ]
        tiles = (mask.T if keeps_keys else mask).reshape(8 // stripes, 32, -1, 16)
        table = np.asarray(schedule(span_end, positions, window, keeps_keys, stripes))
        assert sorted(table[:, 0]) == list(range(len(tiles)))
        for tile, unmasked, needed, *order in table:
            some, every = (set(np.flatnonzero(x(tiles[tile], axis=(0, 2)))) for x in (np.any, np.all))
            assert set(order[:unmasked]) == every and len(set(order)) == tiles.shape[2]
            assert some <= set(order[:needed]) if window or stripes > 1 else some == set(order[:needed])


def assert_attends_closely(kernel, dtype, head, window):
    span_end = np.repeat([380, 250, 380, 0], [140, 110, 130, 3])[None]
    mask, real = visible(span_end), span_end[..., None, None] > 0
    positions = mask.sum(-1) - 1
    mask &= positions[:, :, None] - positions[:, None] < (window or span_end.size)
    layout = jnp.asarray(span_end), kernel, window, jnp.asarray(positions)
    assert_close(
        lambda q, k, v: real * packed_attention(q, k, v, *layout),
        lambda q, k, v: real * jax.nn.dot_product_attention(q, k, v, mask=mask[:, None]),
        dtype,
        *((*span_end.shape, heads, head) for heads in (2, 1, 1)),
    )


@pytest.mark.wide
@pytest.mark.parametrize(("dtype", "head", "window"), [("float32", 128, 0), ("float32", 256, 7), ("bfloat16", 96, 200)])
def test_tritons_tiles_for_wider_heads(dtype, head, window):
    assert_attends_closely("triton", dtype, head, window)


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="needs the GPU interpreter of JAX 0.12.1")
@pytest.mark.parametrize("window", [wide(0), 200])
def test_mosaic_matches_attention_written_out_whole_with_no_race(window):
    with mosaic.gpu.force_gpu_interpret_mode(mosaic.gpu.InterpretGPUParams(detect_races=True)):
        assert_attends_closely("mosaic", "bfloat16", 40, window)


@pytest.mark.wide
@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="needs the GPU interpreter of JAX 0.12.1")
def test_mosaic_takes_the_stripes_of_a_ring():
    """A turn at a time, on one device, where the interpreter works."""
    span_end = np.repeat([500, 330, 500, 0], [140, 190, 170, 12])
    q, k, v, d_out = (jax.random.normal(jax.random.key(n), (512, 1, 64), jnp.bfloat16) for n in range(4))
    d_out *= (span_end > 0)[:, None, None]
    whole = functools.partial(jax.nn.dot_product_attention, mask=visible(span_end)[None])
    out, backward = jax.vjp(whole, *(x.astype(jnp.float32) for x in (q, k, v)))
    mask, baseline = Mask.of(jnp.asarray(span_end), None, 0), (d_out * out).sum(-1).T

    # The even queries, against each stripe of keys. The first sees none of the odd ones.
    turns = [(q[::2], k[n::2], v[n::2], mask.between(0, n, 2)) for n in range(2)]
    with mosaic.gpu.force_gpu_interpret_mode(mosaic.gpu.InterpretGPUParams()):
        parts = [mosaic.forward(*turn) for turn in turns]
        log_total = jnp.logaddexp(parts[0][1], parts[1][1])
        grads = [mosaic.backward(*turn, d_out[::2], log_total, baseline[:, ::2]) for turn in turns]
    dq, dk, dv = backward(d_out.at[1::2].set(0).astype(jnp.float32))
    pairs = [(sum(x * jnp.exp(own - log_total).T[..., None] for x, own in parts)[:250], out[:500:2])]
    pairs += [
        (grads[0][0] + grads[1][0], dq[::2]),
        *((grads[n][i], x[n::2]) for n in range(2) for i, x in ((1, dk), (2, dv))),
    ]
    assert all(np.linalg.norm(np.float32(a) - b) < 2e-2 * np.linalg.norm(b) for a, b in pairs)


@pytest.mark.parametrize("window", [0, wide(7)])
def test_views_hold_every_sequence_of_the_tree(window):
    def side_by_side(q, k, v, sinks, lengths, _):
        slot = jnp.arange(len(q))[:, None]
        sequence = (slot >= lengths.cumsum()).sum(1, keepdims=True)
        mask = (sequence == sequence.T) & (slot - slot.T < (window or len(q)))
        out = jax.nn.dot_product_attention(q, k, v, mask=mask[None], is_causal=True)
        return jnp.where(slot[..., None] < lengths.sum(), out, jnp.nan)

    def attend(*rows, **_):
        return views.by_sequences(side_by_side, 8, *(x[0] for x in rows[:3]), None, rows[3][0])[None]

    long = [[0] * 60 + [a] * 5 + [b] * 4 for a in (1, 2) for b in (3, 4)]  # one to a view, but for the last
    span_end = forest(long + [[n] * 2 for n in range(1, 19)], 125)[None]
    assert_attends(attend, span_end, window=window)


@pytest.mark.parametrize("kernel", ["xla", "triton", "ragged"])
@pytest.mark.parametrize(("rows", "shape"), [(30, (3, 5)), wide(1200, (130, 70)), wide(1200, (128, 256))], ids=str)
def test_each_row_meets_the_matrix_of_its_group(kernel, rows, shape):
    """The first and the last of `sizes` count rows that belong to other devices."""
    random = np.random.default_rng(0)
    x, stack, d_y = (
        random.normal(size=s).astype(np.float32) for s in [(rows, shape[1]), (4, *shape), (rows, shape[0])]
    )

    @jax.jit
    def ours(chosen, x, stack, d_y):
        groups = grouped.Groups.of(chosen, 4)
        y, backward = jax.vjp(lambda x, stack: groups.unsort(groups.multiply(kernel, groups.sort(x), stack)), x, stack)
        return y, *backward(d_y)

    for sizes in (0, 0, 30, 0, 0, 0), (3, 9, 0, 1, 8, 9), (0, 5, 5, 5, 13, 2), (0, 0, 1, 0, 29, 0), (30, 0, 0, 0, 0, 0):
        chosen = random.permutation(np.repeat(np.arange(-1, 5), np.array(sizes) * rows // 30))
        own = chosen[:, None] == np.arange(4)
        formulas = ("rg,ri,goi->ro", x, stack), ("rg,ro,goi->ri", d_y, stack), ("rg,ro,ri->goi", d_y, x)
        for got, (formula, a, b) in zip(ours(chosen, x, stack, d_y), formulas, strict=True):
            np.testing.assert_allclose(got, np.einsum(formula, own, a, np.float64(b), optimize=True), atol=3e-4)


@given(st.lists(st.integers(0, 400), min_size=8, max_size=8), st.sampled_from([8, 128]))
def test_tiles_hold_each_row_once(sizes, size):
    tiles = jax.device_get(tiles_of(np.array(sizes), 3200, size))
    owners = [group for group, start, end in zip(*tiles, strict=True) for _ in range(start, min(start + size, end))]
    rows = [row for _, start, end in zip(*tiles, strict=True) for row in range(start, min(start + size, end))]
    assert owners == np.arange(8).repeat(sizes).tolist() and rows == list(range(sum(sizes)))


@pytest.mark.parametrize("devices", [1, 4])
def test_an_experts_tile_is_half_its_average_rows_however_many_devices_share_them(devices, monkeypatch):
    """1,024 tokens choose 2 of 32 experts, so each gets 64 rows."""
    sizes, of = [], grouped.Tiles.of
    monkeypatch.setattr(grouped.Tiles, "of", lambda *arguments: sizes.append(arguments[-1]) or of(*arguments))

    def apply(x, stack):
        routing = experts.route(x, Experts(count=32, active=2, normalize=True))
        return experts.apply("xla", lambda gate, up: jax.nn.silu(gate) * up, x, routing, experts.Weights(*[stack] * 3))

    with jax.set_mesh(tiny.mesh(expert=devices)):
        jax.eval_shape(apply, np.ones((devices, 1024 // devices, 32), np.float32), np.ones((32, 32, 32), np.float32))
    assert set(sizes) == {32}


@pytest.mark.parametrize("chunk_size", [3, wide(4), wide(64)])
def test_head(chunk_size):
    random = np.random.default_rng(0)
    targets = jnp.asarray(random.integers(0, 37, (2, 13)))

    def whole(hidden, weight):
        log_p = jax.nn.log_softmax(hidden[:, :7] @ weight.T / 0.7)
        return jnp.take_along_axis(log_p, targets[:, :7, None], -1)[..., 0], -(jnp.exp(log_p) * log_p).sum(-1)

    def chunked(hidden, weight):
        return tuple(
            x[:, :7] for x in logprobs_and_entropy(hidden, weight, Draws(targets, 0.7), jnp.int32(7), chunk_size)
        )

    inputs = (random.normal(size=shape).astype(np.float32) for shape in [(2, 13, 8), (37, 8)])
    assert_same_values_and_gradients(chunked, whole, *inputs)
