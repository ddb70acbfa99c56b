"""What Qwen3.5 needs beyond the tests of every family."""

import asyncio
import json

import jax
import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import jaxrl_llm
from jaxrl_llm import Example, UserError, cli, fit
from jaxrl_llm.models.hf.config import read_architecture
from jaxrl_llm.sampling.sampler import DrawKey, Request, SamplingParams
from tests import tiny
from tests.peers import reference


def their_logprobs(model, ids):
    return reference.logprobs_and_entropy(model, {"prompt_ids": ids[:1], "completion_ids": ids[1:]})[0]


def test_logprobs_and_the_gradient_on_a_tree_that_forks_within_and_across_chunks(tmp_path):
    folder, random = reference.write_model(tmp_path, "qwen3_5"), np.random.default_rng(0)
    sequences = [random.integers(64, size=150).tolist()]
    for kept, new in (149, 2), (140, 30), (64, 5), (63, 70), (2, 3), (0, 20):
        sequences.append(sequences[0][:kept] + random.integers(64, size=new).tolist())
    weights = [random.normal(size=len(ids) - 1).astype(np.float32) for ids in sequences]
    examples = [
        Example(ids, np.arange(len(ids)) > 0, values={"w": w}) for ids, w in zip(sequences, weights, strict=True)
    ]
    model, theirs = tiny.load(folder, remat="matmuls"), reference.load(folder)

    def loss(outputs, batch, counts):
        return batch.reduce(outputs.logprobs * batch.values["w"], counts), {}

    grads, _ = jaxrl_llm.make_grad_fn(loss, micro_tokens=1024)(model, examples)
    expected = [their_logprobs(theirs, ids) for ids in sequences]
    ours = np.concatenate(jaxrl_llm.logprobs(model, examples, micro_tokens=1024))
    assert abs(ours - torch.cat(expected).detach().numpy()).max() < 1e-4
    (torch.cat(expected) * torch.tensor(np.concatenate(weights))).mean().backward()
    jaxrl_llm.export(model.with_params(grads), model.source.tokenizer, tmp_path / "grads")
    expected = {name: weight.grad.numpy() for name, weight in theirs.named_parameters()}
    assert tiny.relative_error(tiny.tensors(tmp_path / "grads"), expected) < 1e-4


def test_turns_go_on_from_their_states_and_repeat_bit_for_bit_in_any_order(tmp_path):
    model = tiny.load(folder := reference.write_model(tmp_path, "qwen3_5_moe"), tensor=2)
    (sampler := jaxrl_llm.JaxSampler(model)).update_weights(model, 0)
    sampler.open(128)

    def episode(sample, delay):
        async def agent(generate):
            ids, logprobs = list(range(3, 43)), []
            for turn in range(3):
                await asyncio.sleep(delay)
                [completion] = await generate(Request(ids, DrawKey(0, 0, 0, turn, sample)))
                logprobs += [(len(ids) - 1 + n, x) for n, x in enumerate(completion.logprobs)]
                ids = ids + completion.ids + [5] * sample
            return ids, logprobs

        return agent

    sampling = SamplingParams(samples=1, max_new_tokens=7, is_turn=True)
    found = sampler.run([episode(n, 0) for n in range(4)], sampling).result()
    assert sampler.counts["computed"] == 39 + sum(3 * 7 + 2 * n for n in range(4))
    assert sampler.run([episode(n, 0.03 * (4 - n)) for n in range(4)], sampling).result() == found
    for ids, logprobs in found:
        places, sampled = zip(*logprobs, strict=True)
        np.testing.assert_allclose(
            sampled, their_logprobs(reference.load(folder), ids).detach()[list(places)], atol=1e-4
        )


def rewritten(folder, change):
    tensors = change(tiny.tensors(folder))
    for path in folder.glob("model*"):
        path.unlink()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return tensors


def test_an_export_and_a_merge_keep_the_vision_tower_and_the_prediction_heads(tmp_path):
    folder = reference.write_model(tmp_path / "model", "qwen3_5_multimodal")
    stored = rewritten(folder, lambda tensors: tensors | {"mtp.fc.weight": np.full((32, 64), 0.3, np.float32)})
    (folder / "preprocessor_config.json").write_text('{"size": 3}')
    model = tiny.load(folder)
    jaxrl_llm.export(model, model.source.tokenizer, tmp_path / "export", max_file_bytes=40_000)
    assert cli.main(["merge", str(folder), str(tmp_path / "export"), f"--output={tmp_path / 'merged'}"]) == 0
    for output in tmp_path / "export", tmp_path / "merged":
        np.testing.assert_equal(tiny.tensors(output), stored)
        assert (output / "preprocessor_config.json").read_text() == '{"size": 3}'
        whole, report = transformers.AutoModelForImageTextToText.from_pretrained(output, output_loading_info=True)
        assert type(whole).__name__ == "Qwen3_5ForConditionalGeneration" and not any(report.values())


def test_a_language_model_that_transformers_saved_alone_loads(tmp_path):
    folder = reference.write_model(tmp_path / "whole", "qwen3_5_multimodal")
    reference.load(folder).save_pretrained(tmp_path / "text")
    tiny.tokenizer().save_pretrained(tmp_path / "text")
    np.testing.assert_equal(*(jax.device_get(tiny.load(x).params) for x in (folder, tmp_path / "text")))


def test_a_few_float32_tensors_stay_exact_and_do_not_widen_a_frozen_base(tmp_path):
    folder = reference.write_model(tmp_path, "qwen3_5")
    stored = rewritten(folder, lambda x: {k: v if "A_log" in k else v.astype(jax.numpy.bfloat16) for k, v in x.items()})
    params = jaxrl_llm.load_model(folder, tiny.mesh(), lora_rank=2)[0].params
    assert params["layers.linear_attn.out_proj.weight"].dtype == "bfloat16"
    np.testing.assert_array_equal(params["layers.linear_attn.A_log"][0], stored["model.layers.0.linear_attn.A_log"])


def test_experts_that_are_stored_fused_load_alike(tmp_path):
    folder = reference.write_model(tmp_path, "qwen3_5_moe")
    expected, fused = tiny.load(folder).params, reference.load(folder).state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in fused)
    rewritten(folder, lambda _: {name: weight.numpy().copy() for name, weight in fused.items()})
    found = tiny.load(folder, expert=2, tensor=2).params
    assert all(np.array_equal(found[name], weight) for name, weight in expected.items())


@pytest.mark.wide
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_multimodal"])
def test_an_adapter_covers_the_delta_nets_and_loads_in_peft(family, tmp_path):
    folder = reference.write_model(tmp_path / "model", family)
    result = fit(tiny.config(folder, tmp_path / "run", lora__rank=2, optimizer__learning_rate=0.03))
    assert result.metrics[-1]["rollout/logprob_gap"] < 1e-4
    trained = {
        name.split(".")[-3]
        for name, x in tiny.tensors(result.export / "adapter").items()
        if "lora_B" in name and x.any()
    }
    assert trained >= {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj"}
    auto = transformers.AutoModelForImageTextToText if "multimodal" in family else transformers.AutoModelForCausalLM
    adapted, ids = (
        peft.PeftModel.from_pretrained(auto.from_pretrained(folder), result.export / "adapter"),
        list(range(64)),
    )
    expected = their_logprobs(reference.load(result.export), ids)
    assert (
        abs(their_logprobs(adapted, ids) - expected).max()
        < 1e-4
        < abs(their_logprobs(reference.load(folder), ids) - expected).max()
    )


@pytest.mark.wide
@pytest.mark.parametrize(
    "changes", [{"loss__type": "ppo"}, {"model__dtype": "bfloat16", "optimizer__name": "muon"}], ids=str
)
def test_a_critic_and_bfloat16_stay_on_policy(changes, tmp_path):
    folder = reference.write_model(tmp_path / "model", "qwen3_5_multimodal")
    result = fit(tiny.config(folder, tmp_path / "run", **changes))
    assert result.metrics[-1]["rollout/logprob_gap"] < (0.05 if "model__dtype" in changes else 1e-4)
    if "loss__type" in changes:
        _, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            result.workdir / "critic", output_loading_info=True
        )
        assert not any(report.values())


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "gelu_pytorch_tanh"},
        {"output_gate_type": "sigmoid"},
        {"linear_num_value_heads": 3},
        {"layer_types": ["sliding_attention"] * 6},
        {"layer_types": ["linear_attention"] * 6},
    ],
    ids=str,
)
def test_what_would_be_computed_otherwise_is_refused_by_name(changes, tmp_path):
    config = json.loads((reference.write_model(tmp_path, "qwen3_5") / "config.json").read_text())
    with pytest.raises(UserError, match=next(iter(changes))):
        read_architecture(config | changes)
