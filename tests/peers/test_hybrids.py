"""What models with delta nets need beyond the tests of every family."""

import asyncio
import json

import numpy as np
import peft
import pytest
import transformers

import jaxrl_llm
from jaxrl_llm import UserError, fit
from jaxrl_llm.models.hf.config import read_architecture
from jaxrl_llm.sampling.sampler import DrawKey, Request, SamplingParams
from tests import tiny
from tests.peers import reference
from tests.peers.reference import their_logprobs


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
