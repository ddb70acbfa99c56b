"""Top-k, top-p, min-p and stop strings through a real server."""

import dataclasses

import numpy as np
import pytest

from jaxrl_llm import JaxSampler, UserError, fit
from jaxrl_llm.rollouts.stops import StopStrings
from jaxrl_llm.sampling.sampler import SamplingParams
from jaxrl_llm.vllm_plugin import wire
from tests import episodes, tiny
from tests.sampling.test_stops import STOPS, until_a_stop
from tests.vllm.servers import FAST, REQUESTS, assert_on_policy, connect, submit, through


@pytest.fixture
def both(server, two_versions):
    own = JaxSampler(model := two_versions[0])
    with connect(model, server.url) as served:
        for sampler in (own, served):
            sampler.update_weights(model, 0)
        yield lambda sampling: [
            [x for group in submit(sampler, REQUESTS, sampling).result(60) for x in group] for sampler in (own, served)
        ]


@pytest.mark.parametrize(
    "options", [{}, {"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.3}, {"top_k": 9, "top_p": 0.7, "min_p": 0.2}], ids=str
)
def test_both_samplers_keep_as_many_tokens(both, options):
    own, served = both(SamplingParams(samples=2, max_new_tokens=1, temperature=0.7, **options))
    assert [x.kept for x in own] == [x.kept for x in served]
    assert all(len(x.kept) == bool(options) for x in served)


@pytest.mark.parametrize("changes", [{}, episodes.SETTINGS | {"rollout__stop": STOPS}], ids=["grpo", "episodes"])
def test_with_top_p_the_trainer_has_the_servers_logprobs(server, config, changes):
    tiny.change(config, rollout__top_p=0.8, loss__correction="sequence_mask", **FAST | changes)
    assert_on_policy(result := fit(through(config, server.url)), 2)
    assert all([int(0 < n < 50) for n in x["kept"]] == x["loss_mask"] for x in tiny.rollouts(result.workdir))
    assert result.metrics[-1]["correction/weight"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("server_stops", [True, False])
def test_both_samplers_end_at_the_same_token(both, monkeypatch, server_stops):
    if not server_stops:  # as when a string spans an interruption
        monkeypatch.setattr(wire, "STOP_STRINGS", 0)
    tokenizer, sampling = tiny.tokenizer(), SamplingParams(samples=1, max_new_tokens=24, temperature=0.0)
    endless, _ = both(sampling)
    stops = [tokenizer.decode(endless[0].ids[:10]), *STOPS]
    own, served = both(dataclasses.replace(sampling, stop=StopStrings.of(stops, tokenizer)))
    assert [x.ids for x in own] == [x.ids for x in served] == [until_a_stop(x.ids, stops) for x in endless]
    assert [x.finish_reason for x in own] == [x.finish_reason for x in served] and served[0].finish_reason == "stop"

    sampling = SamplingParams(samples=8, max_new_tokens=40, top_p=0.95)
    stops = ["</s>", "un", "a", "12", "q", "x"]
    (_, endless), (_, served) = map(
        both, (sampling, dataclasses.replace(sampling, stop=StopStrings.of(stops, tokenizer)))
    )
    assert [x.ids for x in served] == [until_a_stop(x.ids, stops) for x in endless]
    assert all(len(x.ids) == len(x.logprobs) == len(x.kept) == len(x.policy_versions) for x in served)
    assert np.mean([x.finish_reason == "stop" for x in served]) > 0.5


def test_a_logits_processor_is_refused(both):
    with pytest.raises(UserError, match="vLLM can't run a logits processor"):
        both(SamplingParams(samples=1, max_new_tokens=1, logits_processor=lambda logits, *_: logits))


def test_a_server_that_reports_no_counts_is_refused_at_the_start(server, config, monkeypatch):
    monkeypatch.setattr(wire, "KEPT", "unknown")
    with pytest.raises(UserError, match="doesn't report what top-k, top-p and min-p kept"):
        fit(through(config, server.url, rollout__top_p=0.8))
