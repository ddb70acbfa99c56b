"""vLLM's record of each token's experts, against transformers' choices."""

import urllib.error
import urllib.request

import pytest

from jaxrl_llm import UserError, fit
from jaxrl_llm.array_text import array_from_text
from jaxrl_llm.sampling.sampler import DrawKey, Request, SamplingParams
from jaxrl_llm.sampling.vllm import completions
from tests import tiny
from tests.episodes import SETTINGS
from tests.peers import reference
from tests.peers.test_router_replay import assert_transformers_chooses, load
from tests.vllm.servers import KEY, RealServer, connect, submit, through


def test_episodes_and_interrupted_completions_have_every_tokens_experts(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    folder = reference.write_model(tmp_path / "model", "glm4_moe")
    theirs, model, body = reference.load(folder), load(folder), completions._body
    with RealServer(folder, tmp_path / "log", "--enable-return-routed-experts", "--skip-load") as server:
        with pytest.raises(urllib.error.HTTPError, match="412"):  # rather than an answer from random weights
            headers = {"Authorization": f"Bearer {KEY}"}
            urllib.request.urlopen(
                urllib.request.Request(f"{server.wait().url}/v1/completions", b"{}", headers), timeout=60
            )
        config = tiny.config(folder, tmp_path / "run", steps=1, model__router_replay=True, **SETTINGS)
        result = fit(through(config, server.wait().url))
        assert result.metrics[-1]["experts/overruled"] == 0
        for episode in tiny.rollouts(result.workdir, 1):
            ids = episode["prompt_ids"] + episode["completion_ids"]
            assert_transformers_chooses(theirs, ids, array_from_text(episode["experts"]))

        with connect(model, server.url) as sampler:
            sampler.update_weights(model, 0)
            request, sampling = (
                Request(list(range(3, 40)), DrawKey(0, 0, 0)),
                SamplingParams(samples=2, max_new_tokens=9),
            )
            monkeypatch.setattr(completions, "_body", lambda own: body(own) | {"max_tokens": 3})
            for completion in submit(sampler, [request], sampling).result(120)[0]:
                assert_transformers_chooses(theirs, [*request.prompt_ids, *completion.ids], completion.experts)
            monkeypatch.setattr(completions, "_body", lambda own: body(own) | {"vllm_xargs": {}})
            with pytest.raises(UserError, match="--enable-return-routed-experts"):
                submit(sampler, [request], sampling).result(120)
