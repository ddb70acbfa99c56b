import json

import jax.numpy as jnp
import numpy as np
import pytest
import transformers

from jaxrl_llm import UserError
from jaxrl_llm.models.export import export
from jaxrl_llm.models.hf_config import read_architecture
from jaxrl_llm.models.model import Network
from jaxrl_llm.models.pretrained import open_pretrained
from tests import tiny

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'.*llama, qwen2, qwen3"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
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
    model, params = tiny.load(model_folder, fsdp=2, tensor=2)
    assert params["layers.mlp.up_proj.weight"].addressable_shards[0].data.shape == (2, 24, 16)
    export(
        open_pretrained(str(model_folder)), Network(model, params), tmp_path / "out", "float32", max_file_bytes=20_000
    )
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    assert tiny.same_weights(tmp_path / "out", model_folder)
    assert all(np.array_equal(value, params[name]) for name, value in tiny.load(tmp_path / "out")[1].items())


def test_an_export_has_the_template_the_stop_ids_and_its_type(model_folder, tmp_path):
    for dtype in ("float32", "bfloat16"):  # the second replaces the first
        export(open_pretrained(str(model_folder)), Network(*tiny.load(model_folder)), tmp_path / "out", dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.TEMPLATE
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == tiny.STOPS
    assert json.loads((tmp_path / "out" / "config.json").read_text())["torch_dtype"] == "bfloat16"
    assert {value.dtype for value in tiny.tensors(tmp_path / "out").values()} == {jnp.dtype("bfloat16")}


def test_stop_ids_are_gathered_from_every_file(tmp_path):
    folder = tiny.write_model(tmp_path, eos_token_id=[5, 6], generation={"eos_token_id": 9})
    assert open_pretrained(str(folder)).stop_ids == (tiny.EOS, 5, 6, 9)


def test_flops_count_the_head():
    arch = read_architecture(tiny.CONFIG)
    assert arch.forward_flops(1, 0, 0) == 2 * 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32)
    assert arch.forward_flops(0, 0, 1) == 2 * 64 * 32
