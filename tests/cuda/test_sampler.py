"""What XLA's GPU compiler makes of the sampler's programs, at a real model's shape."""

import collections
import json
import math

import pytest

from tests.cuda.hlo import Program
from tests.cuda.test_step import MOE, SMALL, wide

MIB = 2**20
_FREE = "parameter", "get-tuple-element", "tuple", "bitcast", "constant", "while"


@pytest.fixture
def compiled(python_with_cuda):
    def program(part, config=SMALL, gpus="h100:1", **options):
        asked = json.dumps({"gpus": gpus, "config": config, "part": part} | options)
        temporaries, text = python_with_cuda("-m", "tests.cuda.decode", asked).split("\n", 1)
        print(f"{int(temporaries) / MIB:.0f} MiB of temporaries")
        return int(temporaries), Program(text)

    return program


def test_a_decoding_step_copies_no_weights_and_no_cache(compiled):
    """256 sequences, and a cache of 28 GiB. The smallest matrix has 2 Mi numbers."""
    temporaries, program = compiled("decode")
    ops, logits, cache = [op for op, _ in program.run() if op.kind not in _FREE], 256 * 151936, 262144 * 16 * 128

    def sizes(op):
        return [math.prod(shape) for kind, shape in op.results if kind != "s8"]  # that is cuBLAS's scratch

    assert collections.Counter(n for op in ops for n in sizes(op) if n >= 2 * MIB) == {cache: 28, logits: 1}
    assert temporaries < 4 * logits + 32 * MIB  # so those 28 are in place
    # Only two ops of a layer get its cache: the scatter of the new tokens, and the kernel, which is told their lengths.
    users = [op for op in ops if any(cache in sizes(program.ops[name]) for name in op.operands)]
    kernels = program.calls("paged_attention")
    assert len(kernels) == 28 and all("scatter" in op.name for op in users if op not in kernels) and len(users) == 56
    assert sum(program.flops(op) > 0 for op in ops) == 4 * 28 + 1  # with q, k and v fused, and gate and up


@pytest.mark.parametrize(
    ("part", "options"),
    [
        wide("prefill", {}),
        wide("decode", {"is_turn": True, "requests": 256, "samples": 1}),
        wide("decode", {"gpus": "a100:1", "requests": 1}),
        wide("decode", {"gpus": "t4:1", "cache_tokens": 65536}),
        wide("decode", {"gpus": "h100:4", "axes": {"fsdp": 2, "tensor": 2}}),
        wide("decode", {"config": MOE}),
    ],
    ids=str,
)
def test_the_other_programs_update_the_cache_in_place(compiled, part, options):
    temporaries, program = compiled(part, **{"config": SMALL | {"num_hidden_layers": 2}} | options)
    assert temporaries < 480 * MIB  # less than a layer's cache
    assert not [op for op in program.ops.values() if "all-to-all" in op.kind]
