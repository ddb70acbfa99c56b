"""What XLA's GPU compiler makes of the real gradient, at real models' shapes."""

import collections
import functools
import json
import math
import re

import jax.numpy as jnp
import pytest

from jaxrl_llm.models.kernels.grouped import Tiles, tile_size
from tests.cuda.hlo import Program

GIB = 2**30
wide = functools.partial(pytest.param, marks=pytest.mark.wide)
_QWEN3 = {"vocab_size": 151936, "head_dim": 128}
SMALL = _QWEN3 | {"model_type": "qwen3", "num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072}
SMALL |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
MOE = _QWEN3 | {"model_type": "qwen3_moe", "num_hidden_layers": 2, "hidden_size": 2048, "intermediate_size": 6144}
MOE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "tie_word_embeddings": False}
MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
ROWS = 4096 * 8  # that the experts get
ROUTED = 2 * ROWS * 2048 * 768  # FLOPs of one product with one of the experts' three matrices


@pytest.fixture
def compiled(python_with_cuda):
    def step(gpus, config, tokens, remat, **options):
        asked = json.dumps({"gpus": gpus, "config": config, "tokens": tokens, "remat": remat} | options)
        temporaries, text = python_with_cuda("-m", "tests.cuda.step", asked).split("\n", 1)
        print(f"{int(temporaries) / GIB:.2f} GiB of temporaries")
        return int(temporaries), Program(text)

    return step


def in_layers(program):
    """The ops of the two loops over layers, which are the only ones of a known length."""
    return [(op, times) for op, times in program.run() if times > 1]


def assert_repeats_cheaply(program, most_sorted):
    """No two numbers are added to one place by atomics, and XLA didn't get there by sorting every one."""
    scatters = [op for op in program.ops.values() if op.kind == "scatter"]
    assert scatters and all("unique_indices=true" in op.rest for op in scatters)
    sorts = [op for op in program.ops.values() if op.kind == "sort" or "RadixSort" in op.rest]
    assert max(math.prod(op.results[0][1]) for op in sorts) <= most_sorted


@pytest.mark.parametrize("gpu", ["h100", wide("a100")])
def test_experts_do_the_routed_work_in_little_memory(compiled, gpu):
    temporaries, program = compiled(f"{gpu}:1", MOE, 4096, "matmuls")
    assert temporaries < 4 * GIB
    products, outers = program.calls("experts_matmul"), program.calls("experts_outer")
    assert (len(products), len(outers)) == (2 * 6, 2 * 3)  # for each matrix the output, and the two gradients
    for op in products:  # however the tokens are routed, it has no more tiles than its table of them holds
        (tiles,) = program.ops[op.operands[0]].results[0][1]
        assert ROWS <= tiles * tile_size(ROWS // 128, 16, 128) <= 1.5 * ROWS
    # All else is attention's four projections and the router, forward and backward.
    others = 3 * 2 * 4096 * 2048 * (2 * 32 * 128 + 2 * 4 * 128 + 128)
    assert sum(program.flops(op) * times for op, times in in_layers(program)) == 2 * others
    assert not [op for op, _ in in_layers(program) if op.kind == "while"]
    assert_repeats_cheaply(program, most_sorted=4096 * 128)  # the router's top-k
    written = [op for op, _ in in_layers(program) if op.kind in ("fusion", "copy", "dynamic-slice")]
    sizes = collections.Counter(math.prod(shape) for op in written for kind, shape in op.results if kind == "f32")
    assert (sizes[2 * 128 * 768 * 2048], sizes[128 * 768 * 2048]) == (3, 0)  # sums are added to, and no layer's copied


@pytest.mark.wide
def test_experts_do_the_routed_work_on_a_t4(compiled):
    """It computes in float32, where a layer's three matrices and the LM head's gradient alone are 3.4 GiB."""
    temporaries, program = compiled("t4:1", MOE, 4096, "full")
    assert temporaries < 6 * GIB
    of_experts = [op for op, _ in in_layers(program) if program.flops(op) and 768 in program.sizes(op)]
    assert len(of_experts) == 3 * 3 + 2  # each in a loop over tiles. Two of the products are computed again
    most_tiles = len(Tiles.of(jnp.zeros(128, int), ROWS, tile_size(ROWS // 128, 8, 1024)).groups)
    assert all(ROUTED <= program.flops(op) * most_tiles <= 1.5 * ROUTED for op in of_experts)


def attention_calls(program):
    is_kernel = re.compile('target="mosaic_gpu|name = "attention_').search
    ops = ((part, times) for op, times in program.run() for part in program.parts(op))
    return [op for op, times in ops if is_kernel(op.rest) for _ in range(times)]


def has_only_fused_attention(program):
    """XLA multiplies nothing in a layer but by weights, and nothing that a kernel writes is larger than the queries."""
    ops = [op for op, _ in in_layers(program)]
    weights = {(a, b) for size in (1024, 2048, 3072, 4096, 6144) for a, b in ((1024, size), (size, 1024))}
    products = [op for op in ops if program.flops(op)]
    kernels = attention_calls(program)
    return (
        all(program.flops(op) in {2 * 16384 * a * b for a, b in weights} for op in products)
        and not any(op.kind == "while" for op in ops)
        and all(math.prod(shape) <= 16384 * 16 * 128 for op in kernels for _, shape in op.results)
    )


@pytest.mark.parametrize("gpu", [wide("h100"), "a100"])
def test_long_rows_keep_their_scores_on_the_chip_and_attend_once(compiled, gpu):
    temporaries, program = compiled(f"{gpu}:1", SMALL, 16384, "attention")
    assert temporaries < 8 * GIB and has_only_fused_attention(program)
    calls = collections.Counter(op.name for op in attention_calls(program))
    assert list(calls.values()) == [28] * 3  # the output, the queries' gradient, and the keys' and values'
    assert all(("mosaic_gpu" in program.ops[name].rest) == (gpu == "h100") for name in calls)
    tile = {"h100": 128 * 64, "a100": 64 * 32}[gpu]  # of the backward pass, in mosaic and in triton
    assert_repeats_cheaply(program, most_sorted=16384**2 // tile)  # the table of them


@pytest.mark.parametrize("axes", [wide({"fsdp": 1}), wide({"data": 2, "fsdp": 2, "tensor": 2})], ids=str)
def test_the_embeddings_gradient_is_cheap_and_added_in_place(compiled, axes):
    devices, config = math.prod(axes.values()), SMALL | {"num_hidden_layers": 2, "tie_word_embeddings": False}
    _, program = compiled(f"h100:{devices}", config, 1024, "attention", axes=axes)
    assert_repeats_cheaply(program, most_sorted=1024 * axes["fsdp"])
    (added,) = (op for op, _ in program.run() if "scatter" in op.name and max(op.results[0][1]) > 1024 * 2)
    assert devices > 1 or "embed_tokens" in added.operands[0]  # replicas first sum theirs


@pytest.mark.wide
def test_plain_attention_would_be_noticed(compiled):
    assert not has_only_fused_attention(compiled("a100:1", SMALL, 16384, "attention", attention="xla")[1])


@pytest.mark.wide
def test_a_ring_and_parallel_experts_compile_together(compiled):
    """Eight devices share a row that has four key heads."""
    _, program = compiled("h100:16", MOE, 32768, "attention", axes={"context": 8, "expert": 2})
    assert list(collections.Counter(op.name for op in attention_calls(program)).values()) == [2 * 2] * 3
    assert_repeats_cheaply(program, most_sorted=2 * 4096 * 128)
    assert program.calls("experts_outer")[0].results[0][1][0] == 64
    assert any("collective-permute" in op.kind for op, _ in in_layers(program))
