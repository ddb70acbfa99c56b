import json

import jax.numpy as jnp
import numpy as np
import pytest
import transformers

from jaxrl_llm import UserError
from jaxrl_llm.models.export import export
from jaxrl_llm.models.hf.config import read_architecture
from jaxrl_llm.models.hf.pretrained import open_pretrained
from jaxrl_llm.models.model import make_spec
from tests import tiny

UP = "model.layers.1.mlp.up_proj.weight"
GEMMA, MOE = ({"model_type": name, "architectures": None} for name in ("gemma3_text", "qwen3_moe"))
GEMMA4 = {"model_type": "gemma4_text", "architectures": None, "vocab_size_per_layer_input": 64}
DEEPSEEK = {"model_type": "deepseek_v3", "architectures": None, "num_key_value_heads": 4, "first_k_dense_replace": 1}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            {"model_type": "gpt2"},
            "model_type 'gpt2'.*llama, mistral, ministral, qwen2, qwen3, qwen3_moe, .*gemma3_text",
        ),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "longrope", "factor": 4.0}}, "'longrope' .*default, linear, llama3, yarn"),
        ({"rope_scaling": {"type": "linear", "factor": "two"}}, "can't read its rope_parameters or rope_scaling"),
        ({"rope_parameters": {"full_attention": {}}}, "rope_parameters"),
        ({"model_type": "gemma3n"}, "model_type 'gemma3n'"),
        (GEMMA | {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0 .*Supported: None"),
        (GEMMA | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (GEMMA | {"hidden_activation": "relu"}, "hidden_activation 'relu' .*silu, gelu_pytorch_tanh"),
        (GEMMA | {"layer_types": ["full_attention", "linear_attention"]}, "'linear_attention' .*, sliding_attention"),
        (GEMMA | {"layer_types": ["full_attention"]}, "layer_types should be a list of 2"),
        (GEMMA | {"layer_types": ["sliding_attention"] * 2, "sliding_window": None}, "sliding_window"),
        ({"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        (GEMMA | {"rope_parameters": {"rope_type": "yarn", "factor": 8.0}}, "rope_parameters 'for all layers'"),
        (GEMMA | {"model_type": "olmo3", "rope_theta": 1e4}, "rope_theta 10000.0"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "above 0"),
        ({"model_type": "gemma3", "text_config": 3}, "text_config"),
        (MOE | {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        (MOE | {"mlp_only_layers": [0]}, "mlp_only_layers"),
        (MOE | {"decoder_sparse_step": 2}, "decoder_sparse_step 2 .*Supported: 1"),
        (MOE | {"num_experts": 4}, "num_experts_per_tok is 8"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [0]}}, "weight_block_size"),
        (DEEPSEEK | {"scoring_func": "softmax"}, "scoring_func 'softmax' .*sigmoid"),
        (DEEPSEEK | {"topk_method": "greedy"}, "topk_method"),
        (DEEPSEEK | {"moe_layer_freq": 2}, "moe_layer_freq"),
        (DEEPSEEK | {"n_group": 3}, "n_group"),
        (DEEPSEEK | {"num_key_value_heads": 2}, "num_key_value_heads 2"),
        (DEEPSEEK | {"model_type": "glm4_moe_lite", "first_k_dense_replace": 2}, "first_k_dense_replace"),
        (DEEPSEEK | {"model_type": "glm4_moe_lite", "mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        (GEMMA4 | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types should end"),
        (GEMMA4 | {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        (GEMMA4 | {"per_layer_config": {"0": {"head_dim": 16}}}, "per_layer_config"),
        (GEMMA4 | {"per_layer_config": {"1": {"sliding_window": 16}}}, "per_layer_config"),
        (GEMMA4 | {"per_layer_config": [3]}, "per_layer_config"),
        (GEMMA4 | {"vocab_size_per_layer_input": 32}, "vocab_size_per_layer_input"),
        (GEMMA4 | {"model_type": "gpt_oss", "swiglu_limit": None}, "swiglu_limit"),
        (GEMMA4 | {"model_type": "olmo_hybrid", "linear_use_gate": False}, "linear_use_gate"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_the_decoder_does_not_implement_is_refused_by_name(change, named):
    with pytest.raises(UserError, match=named):
        read_architecture(tiny.CONFIG | change)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda t: t.pop(UP), f"{UP} is missing"),
        (lambda t: t.update({"model.extra": t[UP]}), "model.extra is not part"),
        (lambda t: t.update({UP: t[UP][:3]}), r"shape \(3, 32\), not \(48, 32\)"),
        (lambda t: t.update({UP: t[UP].astype(np.int8)}), "type I8"),
        (lambda t: t.update({"lm_head.weight": -t["model.embed_tokens.weight"]}), "tie_word_embeddings"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_refused(tmp_path, edit, named):
    with pytest.raises(UserError, match=named):
        tiny.load(tiny.write_model(tmp_path, edit=edit))


def test_a_cut_file_is_refused(tmp_path):
    file = tiny.write_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match="not a whole safetensors file"):
        tiny.load(tmp_path)


def test_weights_are_sharded_and_survive_an_export_in_several_files(model_folder, tmp_path):
    params = (model := tiny.load(model_folder, fsdp=2, tensor=2)).params
    assert params["layers.mlp.up_proj.weight"].addressable_shards[0].data.shape == (2, 24, 16)
    export(model, tiny.tokenizer(), tmp_path / "out", dtype="float32", max_file_bytes=20_000)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    assert tiny.same_weights(tmp_path / "out", model_folder)
    assert all(np.array_equal(value, params[name]) for name, value in tiny.load(tmp_path / "out").params.items())


def test_an_export_has_the_template_the_stop_ids_and_its_type(model_folder, tmp_path):
    for dtype in ("float32", "bfloat16"):  # the second replaces the first
        export(tiny.load(model_folder), tiny.tokenizer(), tmp_path / "out", dtype=dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.TEMPLATE
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == tiny.STOPS
    assert json.loads((tmp_path / "out" / "config.json").read_text())["torch_dtype"] == "bfloat16"
    assert {value.dtype for value in tiny.tensors(tmp_path / "out").values()} == {jnp.dtype("bfloat16")}


def test_stop_ids_are_gathered_from_every_file(tmp_path):
    folder = tiny.write_model(tmp_path, eos_token_id=[5, 6], generation={"eos_token_id": 9})
    assert open_pretrained(str(folder)).stop_ids == (tiny.EOS, 5, 6, 9)


def test_flops_count_the_active_experts_and_the_window():
    experts = read_architecture(tiny.CONFIG | MOE | {"moe_intermediate_size": 5})
    assert experts.forward_flops(1, 0, 0) == 2 * 2 * 32 * (2 * 32 + 2 * 16 + 8 * 3 * 5 + 128)
    mixed = read_architecture(tiny.CONFIG | GEMMA | {"sliding_window_pattern": 2, "head_dim": 8})
    assert mixed.forward_flops(0, 10, 0, pairs_in_window=7) == 2 * (10 + 7) * 2 * 32


def test_the_expert_axis_must_divide_the_experts():
    with pytest.raises(UserError, match=r"mesh\.expert=4 must divide the model's num_experts \(10\)"):
        make_spec(read_architecture(tiny.CONFIG | MOE | {"num_experts": 10}), tiny.mesh(expert=4), jnp.float32)


def test_flops_count_the_head():
    arch = read_architecture(tiny.CONFIG)
    assert arch.forward_flops(1, 0, 0) == 2 * 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32)
    assert arch.forward_flops(0, 0, 1) == 2 * 64 * 32
