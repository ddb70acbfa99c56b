"""Each kernel in each compute type, against the formula written out whole in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_llm.models import experts
from jaxrl_llm.models.architecture import Experts
from jaxrl_llm.models.attention import packed_attention
from jaxrl_llm.models.head import Draws, logprobs_and_entropy
from jaxrl_llm.models.kernels.choice import best_experts, unmet_need
from jaxrl_llm.models.lookup import take_rows
from tests.models.test_kernels import assert_close, forest, visible
from tests.models.test_paged_attention import assert_attends, make_layout

SCALE = 1 if jax.default_backend() == "cpu" else 16
FUSED = "mosaic", "triton"
DTYPES = "float32", "bfloat16"
ROWS = {
    "groups": [[n // 4 % 2] * 7 + [n // 4] * 21 + [n % 2] * 3 + [n] * (5 + 3 * n) for n in range(8)],
    "short": [[n] * (1 + n % 3) for n in range(60)],
    "long": [[0] * 250],
}


@pytest.mark.parametrize(
    ("kernel", "dtype", "row", "heads", "kv_heads", "head", "window"),
    [
        *((kernel, "bfloat16", row, 16, 8, 128, 0) for kernel in FUSED for row in ROWS),
        *((kernel, "bfloat16", "groups", 14, 2, 64, 0) for kernel in FUSED),
        *((kernel, "bfloat16", "groups", 4, 4, 96, 19) for kernel in FUSED),
        ("triton", "bfloat16", "groups", 4, 1, 256, 33),
        ("xla", "bfloat16", "groups", 14, 2, 64, 19),
        ("xla", "float32", "groups", 14, 2, 64, 0),
    ],
)
def test_attention(kernel, dtype, row, heads, kv_heads, head, window):
    if need := unmet_need(kernel, jax.devices()[0], jnp.dtype(dtype), head):
        pytest.skip(f"needs {need}")
    span_end = forest([np.repeat(x, SCALE).tolist()[SCALE // 3 :] for x in ROWS[row]], 255 * SCALE)[None]
    mask, real, window = visible(span_end), span_end[..., None, None] > 0, window * SCALE
    positions = mask.sum(-1) - 1
    if window:
        mask &= positions[:, :, None] - positions[:, None] < window
    layout = jnp.asarray(span_end), kernel, window, jnp.asarray(positions)

    def whole(q, k, v):
        bits = jax.lax.optimization_barrier(np.packbits(mask, -1))  # XLA is slow to fold a large constant
        return real * jax.nn.dot_product_attention(q, k, v, mask=jnp.unpackbits(bits, -1, mask.shape[-1])[:, None] > 0)

    assert_close(
        lambda q, k, v: real * packed_attention(q, k, v, *layout),
        whole,
        dtype,
        *((*span_end.shape, count, head) for count in (heads, kv_heads, kv_heads)),
    )


@pytest.mark.parametrize(("kernel", "dtype"), [("triton", "bfloat16"), *(("xla", dtype) for dtype in DTYPES)])
def test_experts(kernel, dtype):
    if SCALE > 1 and kernel not in ("xla", best_experts(jax.devices()[0], jnp.dtype(dtype))):
        pytest.skip("needs a GPU from Ampere on")
    tokens, count, hidden, wide = 50 * SCALE, 16, 32 * SCALE, 24 * SCALE
    uneven = np.random.default_rng(0).normal(np.r_[2, -50, np.zeros(count - 2)], size=(1, tokens, count))
    routing = experts.route(jnp.asarray(uneven, jnp.float32), Experts(count=count, active=4, normalize=True))
    shares = np.einsum("sta,stae->ste", routing.weights, np.eye(count, dtype=np.float32)[np.asarray(routing.chosen)])

    def every_expert(x, gate, up, down):
        gated = jax.nn.silu(jnp.einsum("std,ewd->stew", x / 16, gate)) * jnp.einsum("std,ewd->stew", x / 16, up)
        return jnp.einsum("stew,edw->std", gated * shares[..., None], down)

    assert_close(
        lambda x, *weights: experts.apply(
            kernel, lambda gate, up: jax.nn.silu(gate) * up, x / 16, routing, experts.Weights(*weights)
        ),
        every_expert,
        dtype,
        *((1, tokens, hidden), (count, wide, hidden), (count, wide, hidden), (count, hidden, wide)),
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_lookup(dtype):
    indices = np.random.default_rng(0).zipf(1.3, 999 * SCALE) % (500 * SCALE)
    picks = functools.partial(jax.nn.one_hot, num_classes=500 * SCALE)
    assert_close(
        lambda table: take_rows(table, jnp.asarray(indices), table.dtype),
        lambda table: picks(jax.lax.optimization_barrier(indices)) @ table,
        dtype,
        (500 * SCALE, 16 * SCALE),
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_head(dtype):
    tokens, vocab, hidden = 300 if SCALE == 1 else 1300, 9496 * SCALE, 16 * SCALE
    targets = jnp.asarray(np.random.default_rng(0).integers(vocab, size=(1, tokens)))

    def whole(x, weight):
        log_p = jax.nn.log_softmax(x / 8 @ weight.T / 0.7)
        return jnp.stack(
            [jnp.take_along_axis(log_p, targets[..., None], -1)[..., 0], -(jnp.exp(log_p) * log_p).sum(-1)]
        )

    def chunked(x, weight):
        return jnp.stack(logprobs_and_entropy(x / 8, weight, Draws(targets, 0.7), jnp.int32(tokens)))

    assert_close(chunked, whole, dtype, (1, tokens, hidden), (vocab, hidden))


@pytest.mark.parametrize(
    ("kernel", "dtype", "kind", "width", "heads", "kv_heads", "head", "window"),
    [
        ("triton", "bfloat16", "groups", 1, 16, 8, 128, 0),
        ("triton", "bfloat16", "chunks", 32, 16, 8, 128, 0),
        ("triton", "bfloat16", "chunks", 4, 14, 2, 64, 0),
        ("triton", "bfloat16", "groups", 1, 4, 4, 96, 19),
        ("triton", "bfloat16", "chunks", 16, 4, 1, 256, 33),
        *(("xla", dtype, "groups", 1, 14, 2, 64, 19) for dtype in DTYPES),
    ],
)
def test_paged_attention(kernel, dtype, kind, width, heads, kv_heads, head, window):
    if need := unmet_need(kernel, jax.devices()[0], jnp.dtype(dtype), head):
        pytest.skip(f"needs {need}")
    assert_attends(kernel, dtype, make_layout(kind, SCALE, width), heads, kv_heads, head, window * SCALE)
