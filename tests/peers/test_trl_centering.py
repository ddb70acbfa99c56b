"""Score centering against the loss of TRL's AsyncGRPOTrainer, through a whole model."""

import collections
import types

import accelerate
import numpy as np
import pytest
import torch
from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer

from jaxrl_llm import Example, losses, make_grad_fn
from jaxrl_llm.methods.method import Reduction
from jaxrl_llm.methods.policy_gradient import policy_gradient
from jaxrl_llm.models.hf.names import hf_names
from tests import tiny
from tests.peers import reference

LENGTH, TOP, TEMPERATURE, BOUNDS = 40, 6, 0.8, (0.7, 1.25)
COUNTERS = ("forward_tokens", "trained_tokens", "seq_len_weighted", "samples", "forward_s")


def test_the_gradient(model_folder, monkeypatch):
    """TRL's trainer needs a server to start, so only its `compute_loss` runs, on a head that is written out here."""
    monkeypatch.setattr("trl.trainer.async_grpo_trainer.unpad_tree", lambda inputs: {})  # only its model reads that
    generator, theirs = torch.Generator().manual_seed(0), reference.load(model_folder)
    tokens = torch.randint(3, 64, (LENGTH + 1,), generator=generator)
    logprobs = (theirs(tokens[None, :-1]).logits[0] / TEMPERATURE).log_softmax(-1)
    sampler = (logprobs.detach() + 0.5 * torch.randn(logprobs.shape, generator=generator)).log_softmax(-1)
    (top, top_ids), at = sampler.topk(TOP), torch.arange(LENGTH)
    advantages, drawn = torch.randn(LENGTH, generator=generator), sampler[at, tokens[1:]]

    def model(score_ids, **_):
        found = {"log_probs": logprobs[at, tokens[1:]], "score_log_probs": logprobs[None].gather(-1, score_ids)}
        return types.SimpleNamespace(entropy=torch.zeros(LENGTH), **found)

    args = {f"vllm_importance_sampling_clip_{x}": y for x, y in zip(("min", "max"), BOUNDS, strict=True)}
    trainer = {"aux_loss_enabled": False, "epsilon_low": 0.2, "epsilon_high": 0.2}
    trainer |= dict.fromkeys((f"_step_{x}" for x in COUNTERS), 0.0)
    trainer |= {
        "args": types.SimpleNamespace(score_centering=True, **args),
        "accelerator": accelerate.Accelerator(cpu=True),
    }
    trainer["_metrics"] = {"train": collections.defaultdict(list)}
    inputs = {"input_ids": tokens[:-1], "shift_labels": tokens[1:], "position_ids": at, "token_index": at}
    inputs |= {"attention_mask": at >= 0, "segment_id": at * 0, "sampling_mask_counts": at * 0}
    inputs |= {"old_log_probs": drawn, "advantages": advantages, "sampler_ids": top_ids, "sampler_log_probs": top}
    inputs |= dict.fromkeys(("global_n_tokens", "global_n_forward_tokens", "mean_seq_len"), torch.tensor(float(LENGTH)))
    inputs = {name: value[None] for name, value in inputs.items()}
    AsyncGRPOTrainer.compute_loss(types.SimpleNamespace(**trainer), model, inputs).backward()

    bounds = {"correction_floor": BOUNDS[0], "correction_cap": BOUNDS[1]}
    objective = losses.Objective(score_centering=TOP, correction="token_mask", **bounds)
    values = {"advantages": advantages, "sampler_logprobs": drawn, "top_ids": top_ids, "sampler_top_logprobs": top}
    values = {name: value.float().numpy() for name, value in values.items()}
    example = Example(tokens.numpy(), np.arange(LENGTH + 1) > 0, values=values, temperature=TEMPERATURE)
    method, ours = (
        policy_gradient(objective=objective, estimator=None, reduce=Reduction()),
        tiny.load(model_folder, tensor=2),
    )
    grads, metrics = make_grad_fn(method.loss, micro_tokens=64)(ours, [example])
    assert metrics["centering/mass"] == pytest.approx(
        trainer["_metrics"]["train"]["sampling/sampler_mass"][0], rel=1e-5
    )
    assert 0.2 < metrics["correction/outside"] < 0.8
    for name, gradient in grads.items():
        expected = np.stack([theirs.get_parameter(x).grad for x in hf_names(name, ours.spec.arch).flat])
        assert tiny.relative_error({name: gradient}, {name: expected.reshape(gradient.shape)}) < 1e-3
