"""The sampler at a real model's widths, in the device's own compute type."""

import functools

import numpy as np
import pytest

from jaxrl_llm import Example, load_model, logprobs
from jaxrl_llm.sampling.jax import scheduler
from jaxrl_llm.sampling.jax.sampler import JaxSampler
from jaxrl_llm.sampling.sampler import DrawKey, Request, SamplingParams
from tests import tiny
from tests.gpu.test_runs import write_model
from tests.sampling.test_jax_sampler import BRANCHES, at_once, at_random, episodes


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "_HEADROOM", 0)  # so that more begin than can go on
    return load_model(write_model(tmp_path, "qwen3"), tiny.mesh())[0]


def sampler(model, cache_tokens):
    made = JaxSampler(model, cache_tokens=cache_tokens)
    made.open(500)
    made.update_weights(model, 0)
    return made


def gap_to_the_trainer(model, requests, groups):
    examples, sampled = [], []
    for request, group in zip(requests, groups, strict=True):
        for x in group:
            ids, kept = request.prompt_ids + x.ids, np.array(x.kept) if x.kept else None
            examples.append(Example(ids, np.arange(len(ids)) >= len(request.prompt_ids), kept=kept))
            sampled += x.logprobs
    print("logprob gap:", gap := abs(np.concatenate(logprobs(model, examples)) - sampled).mean())
    return gap


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_logprobs_are_the_trainers_through_preemption(model, top_p):
    made, requests = sampler(model, 1024), [Request(x, DrawKey(0, 0, n)) for n, x in enumerate(BRANCHES)]
    groups = made.generate(requests, SamplingParams(samples=4, max_new_tokens=80, top_p=top_p))
    assert made.counts["preemptions"] and gap_to_the_trainer(model, requests, groups) < 0.02


def test_neither_timing_nor_preemption_changes_a_bit_of_an_episode(model):
    roomy, tight = sampler(model, 65536), sampler(model, 1)
    run = functools.partial(episodes, count=8, turns=2, stop_ids=())  # so that some are sure to meet
    expected = run(roomy, tool=at_once)
    assert run(roomy, tool=at_random) == expected == run(tight, tool=at_random)
    requests, groups = ([x for found in expected for x in found[side]] for side in (0, 1))
    assert tight.counts["preemptions"] and gap_to_the_trainer(model, requests, groups) < 0.02
