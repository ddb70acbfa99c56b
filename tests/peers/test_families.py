"""Each family in each method, under LoRA and in bfloat16; the experts' balance loss; and the real OLMo 2."""

import json
import re

import numpy as np
import peft
import pytest
import torch
import transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from jaxrl_llm import cli, fit
from jaxrl_llm.models.hf.config import read_architecture
from jaxrl_llm.models.hf.pretrained import open_pretrained
from tests import matrix, offline, tiny
from tests.peers import reference
from tests.peers.test_exports import IDS, chat_ids, held_out_loss, load
from tests.peers.test_transformers import our_logits, their_logits

NEW = ["mistral", "gemma3", "gemma3_multimodal", "olmo2", "olmo3", "qwen3_moe"]
NEW += ["olmo_hybrid", "gpt_oss", "glm4_moe", "deepseek_v3", "gemma4", "gemma4_moe_multimodal"]
OLMO = "allenai/OLMo-2-0425-1B-Instruct"
LINEAR, YARN = {"rope_type": "linear", "factor": 8.0}, reference.YARN | {"rope_theta": 5e5}
OLD_YARN = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 64}
GLOBAL_HEADS = {"global_head_dim": 8, "num_global_key_value_heads": 2}
SIZES = {"num_hidden_layers": 12, "hidden_size": 64, "num_attention_heads": 32, "intermediate_size": 8, "vocab_size": 8}


@pytest.mark.parametrize(
    "fields",
    [
        *({"model_type": name} for name in ("mistral", "gemma3_text", "olmo2", "olmo3", "qwen3_moe")),
        *({"model_type": name, "head_dim": 8} for name in ("olmo_hybrid", "gpt_oss", "glm4_moe")),
        *({"model_type": name, "num_key_value_heads": 32} for name in ("deepseek_v3", "glm4_moe_lite")),
        *(
            {"model_type": "olmo_hybrid", "num_hidden_layers": 3, name: None}
            for name in ("rope_theta", "rope_parameters")
        ),
        {"model_type": "gpt_oss", "rope_scaling": YARN, "num_local_experts": 32, "rope_parameters": None},
        {"model_type": "glm4_moe", "partial_rotary_factor": 1.0, "first_k_dense_replace": 3},
        {"model_type": "deepseek_v3", "num_key_value_heads": 32, "rope_scaling": OLD_YARN},
        {"model_type": "gemma4_text", "vocab_size_per_layer_input": 8, "num_hidden_layers": 14},
        {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, **GLOBAL_HEADS},
        {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e6},
        {"model_type": "gemma3_text", "rope_scaling": LINEAR, "rope_local_base_freq": 5.0, "sliding_window_pattern": 3},
        {"model_type": "olmo3", "rope_scaling": YARN, "rope_theta": 5e5},
        {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 9, "rope_scaling": YARN},
        {"model_type": "qwen3", "sliding_window": 8, "max_window_layers": 9},
    ],
    ids=str,
)
def test_a_sparse_or_older_config_means_what_it_does_to_transformers(fields):
    written_out = transformers.AutoConfig.for_model(**json.loads(json.dumps(SIZES | fields))).to_json_string(False)
    assert read_architecture(SIZES | fields) == read_architecture(json.loads(written_out))


@pytest.mark.parametrize("family", matrix.cases(NEW, narrow=["qwen3_moe"]))
def test_peft_and_merge_give_the_logits_of_a_lora_run(family, tmp_path):
    folder = reference.write_model(tmp_path / "model", family)
    axes = {"mesh__expert": 2, "mesh__tensor": 2}
    result = fit(tiny.config(folder, tmp_path / "run", optimizer__learning_rate=0.01, **offline.LORA | axes))
    assert all(line["rollout/logprob_gap"] < 1e-4 for line in result.metrics)
    unmoved = [name for name, x in tiny.tensors(result.export / "adapter").items() if not x.any()]
    assert all(re.search(r"\.experts\.\d", name) for name in unmoved)  # the last layer's, which no scored token chose
    assert len({name.rsplit(".", 3)[0] for name in unmoved}) <= 1
    merged = their_logits(result.export, IDS)
    adapted = peft.PeftModel.from_pretrained(reference.load(folder), result.export / "adapter")
    assert abs(adapted(input_ids=torch.tensor([IDS])).logits[0].detach().numpy() - merged).max() < 1e-4
    assert abs(their_logits(folder, IDS) - merged).max() > 1e-2
    assert cli.main(["merge", str(result.export / "adapter"), "--output", str(tmp_path / "merged")]) == 0
    assert abs(their_logits(tmp_path / "merged", IDS) - merged).max() < 1e-4


@pytest.mark.wide
@pytest.mark.parametrize("family", ["gemma3", "olmo3", "qwen3_moe", "gpt_oss", "deepseek_v3", "gemma4"])
def test_qlora_and_ppo_in_bfloat16(family, tmp_path):
    changes = offline.LORA | {"lora__base_bits": 4, "model__dtype": "bfloat16", "memory__accumulate_dtype": "bfloat16"}
    folder = reference.write_model(tmp_path / "model", family)
    last = fit(tiny.config(folder, tmp_path / "run", "ppo", mesh__expert=2, mesh__tensor=2, **changes)).metrics[-1]
    assert last["rollout/logprob_gap"] < 0.05 and last["grad_norm"] > 0 and last["critic/grad_norm"] > 0


@pytest.mark.wide
@pytest.mark.parametrize(
    ("method", "family"),
    [
        *zip(
            offline.METHODS,
            ["olmo3", "gemma3_multimodal", "olmo2", "qwen3_moe", "gemma3", "olmo3", "mistral"],
            strict=True,
        ),
        ("reward_model", "qwen3_moe"),
        ("reward_model", "olmo2"),
    ],
)
def test_an_offline_methods_export_has_its_held_out_loss(method, family, other_model, tmp_path):
    folder, rows = reference.write_model(tmp_path / "model", family), offline.rows(method)
    config = offline.config(method, folder, tmp_path / "run", other_model, optimizer__learning_rate=0.01)
    result = fit(config, train_data=rows, eval_data=rows[:5])
    models = load(method, result.export), reference.load(folder), reference.load(other_model)
    assert result.metrics[-1]["eval/loss"] == pytest.approx(held_out_loss(method, *models, rows[:5]), abs=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"mesh__expert": 2, "batch__micro_tokens": 48},
        pytest.param({"mesh__data": 4, "batch__micro_tokens": 512}, marks=pytest.mark.wide),
    ],
    ids=str,
)
def test_the_balance_loss_is_that_of_the_whole_step(changes, tmp_path):
    """The rows begin alike, and a shared token counts for each."""
    folder, rows = reference.write_model(tmp_path / "model", "qwen3_moe"), offline.rows("sft")
    config = tiny.config(folder, tmp_path / "run", "sft", batch__size=12, loss__balance_weight=5.0, **changes)
    result = fit(tiny.change(config, **reference.ONE_SGD_STEP), train_data=rows)

    model, routers, terms = reference.load(folder), [], []
    for row in rows:
        start, ids = (
            len(chat_ids(row["prompt"], add_generation_prompt=True)),
            chat_ids(row["prompt"] + row["completion"]),
        )
        output = model(torch.tensor([ids[:-1]]), output_router_logits=True)
        terms.append(-output.logits[0, start - 1 :].log_softmax(-1)[range(len(ids) - start), ids[start:]])
        routers.append(output.router_logits)
    layers = [torch.cat(layer) for layer in zip(*routers, strict=True)]
    balance = torch.stack([load_balancing_loss_func((logits,), 4, 2) for logits in layers]).mean()
    (loss := torch.cat(terms).mean() + 5 * balance).backward()
    reference.assert_sgd_step(model, reference.load(result.export), 0.5)
    load = np.array([logits.topk(2).indices.flatten().bincount() / len(logits) * 2 for logits in layers])
    expected = {"loss": loss.item(), "experts/balance_loss": balance.item(), "experts/idle": 0}
    expected |= {"experts/load/max": load.max(), "experts/load/min": load.min()}
    assert {name: result.metrics[-1][name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_moe_multimodal"])
@pytest.mark.parametrize("targets", [["experts.gate_up_proj", "experts.down_proj"], ["1.down_proj"]], ids=str)
def test_pefts_adapter_on_fused_experts_merges_as_in_peft(family, targets, tmp_path):
    model = reference.load(folder := reference.write_model(tmp_path / "model", family))
    if targets == ["1.down_proj"]:
        targets = [name for name, _ in model.named_parameters() if re.search(r"1\..*experts.down_proj$", name)]
    options = peft.LoraConfig(r=2, lora_alpha=3, target_modules=[], target_parameters=targets, init_lora_weights=False)
    (adapted := peft.get_peft_model(model, options)).save_pretrained(tmp_path / "adapter")
    assert cli.main(["merge", str(tmp_path / "adapter"), f"--base={folder}", f"--output={tmp_path / 'merged'}"]) == 0
    merged, before = reference.load(tmp_path / "merged").state_dict(), reference.load(folder).state_dict()
    torch.testing.assert_close(merged, adapted.merge_and_unload().state_dict())
    assert sum(not x.equal(before[name]) for name, x in merged.items()) == (4 if len(targets) == 2 else 1)


@pytest.mark.wide
def test_a_routers_bias_is_never_trained_and_a_checkpoint_has_it(tmp_path):
    folder = reference.write_model(tmp_path / "model", "glm4_moe")
    config = tiny.config(
        folder, tmp_path / "run", "ppo", steps=1, optimizer__weight_decay=1.0, loss__balance_weight=0.1
    )
    fit(config)
    result, name = fit(tiny.change(config, steps=2)), "model.layers.1.mlp.gate.e_score_correction_bias"
    assert cli.main(["export", str(tmp_path / "run" / "2"), str(tmp_path / "again")]) == 0
    assert tiny.same_weights(result.export, tmp_path / "again")
    for output in result.export, result.workdir / "critic":
        np.testing.assert_array_equal(tiny.tensors(output)[name], tiny.tensors(folder)[name])


def test_no_token_is_dropped_when_all_choose_the_same_experts(tmp_path):
    folder = reference.write_model(tmp_path, "qwen3_moe")
    ids = [7] * 100
    assert abs(our_logits(tiny.load(folder, tensor=2), ids) - their_logits(folder, ids)).max() < 1e-4


@pytest.mark.wide
@pytest.mark.timeout(1800)
def test_the_real_olmo2_gives_the_same_logits_and_takes_a_lora_step(tmp_path):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids = open_pretrained(OLMO).tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    print(f"\nLogits differ by {(gap := abs(our_logits(tiny.load(OLMO), ids) - their_logits(OLMO, ids)).max()):.1e}")
    assert gap < 1e-3
    config = tiny.config(OLMO, tmp_path, steps=1, batch__size=2, mesh__fsdp=1, mesh__tensor=4, lora__rank=8)
    print(line := fit(config).metrics[-1])
    assert line["rollout/logprob_gap"] < 1e-3 and line["grad_norm"] > 0
    assert all(x.any() for x in tiny.tensors(tmp_path / "export" / "adapter").values())
