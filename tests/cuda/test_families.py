"""Each kind of layer through the GPU's compiler, at real models' widths, with two periods of their pattern."""

import json

import pytest

from tests.cuda.hlo import Program
from tests.cuda.test_step import GIB, attention_calls

pytestmark = [pytest.mark.wide, pytest.mark.timeout(900)]
_GEMMA = {"model_type": "gemma4_text", "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}
_GEMMA |= {"num_hidden_layers": 6, "final_logit_softcapping": 30.0}
MODELS = {
    "gpt-oss-20b": {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880}
    | {"num_hidden_layers": 4, "num_attention_heads": 64, "num_local_experts": 32},
    "GLM-4.7-Flash": {"model_type": "glm4_moe_lite", "vocab_size": 154880, "hidden_size": 2048}
    | {"intermediate_size": 10240, "num_hidden_layers": 3, "num_attention_heads": 20},
    "gemma-4-E2B": _GEMMA
    | {"hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1}
    | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True},
    "gemma-4-26B-A4B": _GEMMA
    | {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
}


def compiled(python_with_cuda, module, **asked):
    temporaries, text = python_with_cuda("-m", f"tests.cuda.{module}", json.dumps(asked)).split("\n", 1)
    print(f"{int(temporaries) / GIB:.2f} GiB of temporaries")
    return int(temporaries), Program(text)


@pytest.mark.parametrize("model", MODELS)
def test_the_gradient_has_fused_attention_and_no_racing_sum(python_with_cuda, model):
    _, program = compiled(python_with_cuda, "step", gpus="h100:8", config=MODELS[model], tokens=4096, remat="attention")
    assert attention_calls(program)
    sums = [op for op in program.ops.values() if op.kind == "scatter" and "f" in op.results[0][0]]  # of floats
    assert sums and all("unique_indices=true" in op.rest for op in sums)


@pytest.mark.parametrize("model", MODELS)
def test_decoding_copies_no_cache(python_with_cuda, model):
    """A layer's has 1 GiB or more. The logits take half of that, and as much again once they are capped."""
    options = {"requests": 512, "longest": 512, "cache_tokens": 2**20}
    temporaries, _ = compiled(python_with_cuda, "decode", gpus="h100:1", config=MODELS[model], part="decode", **options)
    assert temporaries < (1.25 if "gemma" in model else 0.75) * GIB
