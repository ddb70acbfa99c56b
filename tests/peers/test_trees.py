"""Each family on packed trees, against transformers on one sequence at a time."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxrl_llm
from jaxrl_llm import Example
from jaxrl_llm.models import decoder
from jaxrl_llm.models.kernels import delta_rule
from tests import matrix, tiny
from tests.peers import reference

ADVANTAGES = 1.0, -0.5, 2.0, -1.5, 0.7, -2.0, 0.3


def tree():
    """It forks within the delta rule's chunks and between them."""
    random = np.random.default_rng(0)
    sequences = [random.integers(64, size=150).tolist()]
    for kept, new in (149, 2), (140, 30), (64, 5), (63, 70), (2, 3), (0, 20):
        sequences.append(sequences[0][:kept] + random.integers(64, size=new).tolist())
    return sequences


def grpo(outputs, batch, counts):
    """On policy, where nothing is clipped."""
    ratio = jnp.exp(outputs.logprobs - jax.lax.stop_gradient(outputs.logprobs))
    error = jnp.abs(outputs.logprobs - batch.values["theirs"]).max(where=batch.mask, initial=0)
    return batch.reduce(-batch.values["advantages"] * ratio, counts), {"error/max": error}


def compared(model, theirs):
    """Our gradient, and the largest error of a logprob. Their gradient is left in their weights."""
    expected, examples = [reference.their_logprobs(theirs, ids) for ids in tree()], []
    torch.cat([-advantage * x for advantage, x in zip(ADVANTAGES, expected, strict=True)]).mean().backward()
    for ids, logprobs, advantage in zip(tree(), expected, ADVANTAGES, strict=True):
        values = {"theirs": logprobs.detach().numpy(), "advantages": np.full(len(logprobs), advantage, np.float32)}
        examples.append(Example(ids, np.arange(len(ids)) > 0, group=0, values=values))
    grads, metrics = jaxrl_llm.make_grad_fn(grpo, micro_tokens=1024)(model, examples)
    return grads, metrics["error/max"]


@pytest.mark.parametrize(
    "family",
    matrix.cases(reference.UNLIKE_LAYERS, narrow=["olmo_hybrid", "gpt_oss", "deepseek_v3"]),
)
def test_logprobs_and_the_gradient(family, tmp_path):
    folder = reference.write_model(tmp_path / "model", family)
    axes = dict.fromkeys(["fsdp", "tensor", "expert"] * (jax.device_count() == 8), 2)
    model, theirs = tiny.load(folder, remat="matmuls", **axes), reference.load(folder)
    grads, error = compared(model, theirs)
    assert error < 1e-4
    jaxrl_llm.export(model.with_params(grads), model.source.tokenizer, tmp_path / "grads")
    ours = {name: x.detach().numpy() for name, x in reference.parameters(reference.load(tmp_path / "grads")).items()}
    assert tiny.relative_error(ours, {name: x.grad.numpy() for name, x in reference.parameters(theirs).items()}) < 1e-4


@pytest.mark.wide
@pytest.mark.timeout(1800)
def test_the_same_on_a_mesh_with_fsdp_tensor_and_expert_axes():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", f"{__file__}::test_logprobs_and_the_gradient"]
    subprocess.run(command, env=os.environ | {"TEST_DEVICES": "8"}, cwd=tiny.ROOT, check=True, timeout=1700)


def attention_sees_siblings(monkeypatch):
    def attend(*heads, span_end, attend=decoder.packed_attention, **options):
        return attend(*heads, span_end=jnp.where(span_end > 0, span_end.shape[1], 0), **options)

    monkeypatch.setattr(decoder, "packed_attention", attend)


def states_follow_neighbours(monkeypatch):
    monkeypatch.setattr(delta_rule, "parents", lambda at: jnp.where(at > 0, jnp.arange(len(at)) - 1, -1))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "plant"),
    [
        *((family, attention_sees_siblings) for family in ("gpt_oss", "glm4_moe", "deepseek_v3", "gemma4")),
        *((family, states_follow_neighbours) for family in ("qwen3_5", "olmo_hybrid")),
    ],
)
def test_a_leak_between_siblings_would_be_seen(family, plant, tmp_path, monkeypatch):
    folder = reference.write_model(tmp_path, family, rms_norm_eps=2e-6)  # which no other test has compiled
    plant(monkeypatch)
    assert compared(tiny.load(folder), reference.load(folder))[1] > 1e-2
