"""Checkpoints as their makers store them: quantised, fused, or with tensors that we don't compute with."""

import json

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import jaxrl_llm
from jaxrl_llm import UserError, cli
from tests import tiny
from tests.peers import reference


def stored(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in safetensors.torch.load_file(file).items()}


def rewrite(folder, tensors, **fields):
    for path in folder.glob("model*"):
        path.unlink()
    tensors = {name: x.clone().contiguous() for name, x in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return tensors


def exported(folder, output, dtype="float32", **axes):
    model = tiny.load(folder, dtype, **axes)
    jaxrl_llm.export(model, model.source.tokenizer, output, max_file_bytes=40_000)
    return stored(output)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "unused"),
    [
        ("qwen3_5_multimodal", "mtp.fc.weight"),
        ("gemma3_multimodal", ""),
        ("gemma4_moe_multimodal", ""),
        ("gemma4", "model.layers.5.self_attn.k_proj.weight"),
        ("deepseek_v3", "model.layers.3.eh_proj.weight"),
    ],
)
def test_an_export_and_a_merge_keep_towers_and_prediction_heads(family, unused, tmp_path):
    folder = reference.write_model(tmp_path / "model", family)
    extra = {unused: torch.full((3,), 0.3, dtype=torch.bfloat16)} if unused else {}  # it could misalign the next
    tensors, is_multimodal = rewrite(folder, stored(folder) | extra), family.endswith("multimodal")
    (folder / "preprocessor_config.json").write_text('{"size": 3}')
    exported(folder, tmp_path / "export")
    assert cli.main(["merge", str(folder), str(tmp_path / "export"), f"--output={tmp_path / 'merged'}"]) == 0
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    original, expected = auto.from_pretrained(folder, output_loading_info=True)
    for output in tmp_path / "export", tmp_path / "merged":
        assert_same(stored(output), tensors)
        assert (output / "preprocessor_config.json").exists() == is_multimodal
        whole, report = auto.from_pretrained(output, output_loading_info=True)
        assert type(whole) is type(original) and report == expected and not report["missing_keys"]


def test_towers_that_differ_are_merged_too(tmp_path):
    folders = [reference.write_model(tmp_path / name, "gemma3_multimodal") for name in "ab"]
    rewrite(folders[1], {name: 3 * x for name, x in stored(folders[1]).items()})
    assert cli.main(["merge", *map(str, folders), f"--output={tmp_path / 'merged'}"]) == 0
    torch.testing.assert_close(stored(tmp_path / "merged"), {name: 2 * x for name, x in stored(folders[0]).items()})


def test_a_merged_tower_keeps_what_bfloat16_would_round_and_holds_no_nan(tmp_path, capsys):
    def merge(output, *values):
        for folder, value in zip(folders, values, strict=True):
            rewrite(
                folder,
                {
                    name: torch.full_like(x, value if "vision" in name else 1).bfloat16()
                    for name, x in stored(folder).items()
                },
            )
        return cli.main(["merge", *map(str, folders), f"--output={tmp_path / output}"])

    folders = [reference.write_model(tmp_path / name, "gemma3_multimodal") for name in "ab"]
    assert merge("merged", 1, 1 + 2**-7) == 0
    tower = [x for name, x in stored(tmp_path / "merged").items() if "vision" in name]
    assert tower and all(x.dtype == torch.float32 and (x == 1 + 2**-8).all() for x in tower)
    assert merge("refused", 1, float("nan")) == 2 and "holds NaN" in capsys.readouterr().err


def test_more_layers_than_a_config_has_do_not_pass_for_prediction_heads(tmp_path):
    folder = reference.write_model(tmp_path, "deepseek_v3")
    rewrite(folder, stored(folder), num_hidden_layers=2, num_nextn_predict_layers=0)
    with pytest.raises(UserError, match=r"layers\.2\..* is not part of this architecture"):
        tiny.load(folder)


@pytest.mark.parametrize(("family", "targets"), [("deepseek_v3", "q_a_proj,kv_b_proj"), ("gpt_oss", "gate_up_proj")])
def test_an_adapter_is_read_with_the_targets_that_it_was_written_with(family, targets, tmp_path):
    folder, options = reference.write_model(tmp_path / "model", family), {"lora_rank": 2, "lora_targets": targets}
    model, tokenizer = jaxrl_llm.load_model(folder, tiny.mesh(), **options)
    jaxrl_llm.export(model, tokenizer, tmp_path / "export")
    again = jaxrl_llm.load_model(tmp_path / "export" / "adapter", tiny.mesh(), seed=1, **options)[0]
    np.testing.assert_equal(*(jax.device_get(x.trainable) for x in (again, model)))


def test_a_language_model_that_transformers_saved_alone_loads(tmp_path):
    folder = reference.write_model(tmp_path / "whole", "qwen3_5_multimodal")
    reference.load(folder).save_pretrained(tmp_path / "text")
    tiny.tokenizer().save_pretrained(tmp_path / "text")
    np.testing.assert_equal(*(jax.device_get(tiny.load(x).params) for x in (folder, tmp_path / "text")))


@pytest.mark.parametrize(("family", "wide"), [("qwen3_5", "A_log"), ("deepseek_v3", "correction_bias")])
def test_a_few_float32_tensors_stay_exact_and_widen_no_others(family, wide, tmp_path):
    folder = reference.write_model(tmp_path / "model", family)
    tensors = rewrite(folder, {k: x if wide in k or ".gate." in k else x.bfloat16() for k, x in stored(folder).items()})
    params = jaxrl_llm.load_model(folder, tiny.mesh(), lora_rank=2)[0].params
    assert params["layers.like_0.mlp.up_proj.weight"].dtype == "bfloat16"
    found = exported(folder, tmp_path / "export", "bfloat16")
    kept = [name for name in tensors if wide in name or "proj" in name]
    assert_same({name: found[name] for name in kept}, {name: tensors[name] for name in kept})


@pytest.mark.parametrize("family", ["qwen3_5_moe", "olmo_hybrid", "deepseek_v3"])
def test_tensors_load_alike_as_transformers_holds_them_and_as_it_saves_them(family, tmp_path):
    folder = reference.write_model(tmp_path, family)
    expected, held = jax.device_get(tiny.load(folder).params), reference.load(folder).state_dict()
    assert held.keys() != stored(folder).keys()
    rewrite(folder, held)
    np.testing.assert_equal(jax.device_get(tiny.load(folder, expert=2, tensor=2).params), expected)


def as_mxfp4(folder):
    """With every code, and with what transformers makes of them."""
    tensors, expected = stored(folder), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 125, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales)
    return rewrite(folder, tensors, quantization_config={"quant_method": "mxfp4"}), expected


def test_mxfp4_experts_are_read_exactly_and_exported_plain(tmp_path):
    folder = reference.write_model(tmp_path / "model", "gpt_oss", intermediate_size=96)  # a shard ends within a block
    _, expected = as_mxfp4(folder)
    found = exported(folder, tmp_path / "export", fsdp=2, tensor=2)
    assert_same({name: found[name] for name in expected}, {name: x.float() for name, x in expected.items()})
    assert not hasattr(reference.load(tmp_path / "export").config, "quantization_config")


def as_fp8(folder, block):
    """With their values, worked out a block at a time."""
    tensors, expected = stored(folder), {}
    tensors["model.layers.3.eh_proj.weight"] = torch.randn(32, 64)
    for name in [name for name in tensors if "proj" in name and name.endswith(".weight")]:
        rows, columns = block or tensors[name].shape
        tensors[name] = codes = (tensors[name] * 100).to(torch.float8_e4m3fn)
        scales = (torch.rand(-(-codes.shape[0] // rows), -(-codes.shape[1] // columns)) + 0.5) / 100
        tensors[f"{name}_scale_inv"], values = scales if block else scales[0, 0], codes.float()
        for i, j in np.ndindex(scales.shape):
            values[i * rows : (i + 1) * rows, j * columns : (j + 1) * columns] *= scales[i, j]
        expected[name] = values.bfloat16()
    return rewrite(folder, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": block}), expected


@pytest.mark.parametrize("block", [[7, 10], None], ids=str)
def test_fp8_matrices_are_read_with_their_blocks_scales(block, tmp_path):
    folder = reference.write_model(tmp_path / "model", "deepseek_v3")
    _, expected = as_fp8(folder, block)
    found = exported(folder, tmp_path / "export", fsdp=2, tensor=2)
    assert_same({name: found[name].float() for name in expected}, {name: x.float() for name, x in expected.items()})
    assert not any("scale_inv" in name for name in found)


def test_fp8_matrices_are_those_that_transformers_dequantises(tmp_path):
    folder = reference.write_model(tmp_path / "model", "deepseek_v3")
    as_fp8(folder, [4, 4])
    exported(folder, tmp_path / "export")
    options = {"dtype": torch.bfloat16, "quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", dtype=torch.bfloat16)
    assert_same(ours.state_dict(), theirs.state_dict())


def test_quantised_tensors_that_do_not_fit_their_scales_are_refused(tmp_path):
    folder = reference.write_model(tmp_path / "fp8", "deepseek_v3")
    tensors, name = as_fp8(folder, [4, 4])[0], "model.layers.0.mlp.up_proj.weight"
    rewrite(folder, tensors | {f"{name}_scale_inv": torch.ones(8, 12)})
    with pytest.raises(UserError, match=rf"{name}_scale_inv should hold floats of shape \(12, 8\)"):
        tiny.load(folder)
    rewrite(folder, {key: x for key, x in tensors.items() if key != f"{name}_scale_inv"})
    with pytest.raises(UserError, match=f"{name} has type F8_E4M3"):
        tiny.load(folder)
    folder, name = reference.write_model(tmp_path / "mxfp4", "gpt_oss"), "model.layers.0.mlp.experts.down_proj"
    rewrite(folder, as_mxfp4(folder)[0] | {f"{name}_scales": torch.ones(4, 32, 1)})
    with pytest.raises(UserError, match=f"{name}_blocks should hold 16 bytes"):
        tiny.load(folder)
