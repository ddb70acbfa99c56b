"""A real server as the teacher of a run that samples with JAX."""

import threading

import pytest

from jaxrl_llm import UserError, fit
from jaxrl_llm.errors import ServerError
from jaxrl_llm.sampling.vllm.teacher import TeacherServers
from tests import tiny
from tests.endpoint import tiny_agent
from tests.vllm.proxy import Proxy
from tests.vllm.servers import KEY, REQUESTS, SAMPLING, connect, submit


@pytest.fixture(autouse=True)
def teacher(server, two_versions, key, monkeypatch):
    """The shared server keeps the last weights that it was sent."""
    monkeypatch.setenv("TEACHER_API_KEY", KEY)
    with connect(two_versions[1], server.url) as sampler:
        sampler.update_weights(two_versions[1], 0)
        submit(sampler, REQUESTS[:1], SAMPLING).result(60)


@pytest.mark.wide
@pytest.mark.parametrize("more", [{}, tiny_agent.SETTINGS | {"teacher__hint": "a hint"}], ids=["plain", "agent"])
def test_a_server_teaches_as_the_same_model_does_when_it_is_loaded(server, model_folder, other_model, tmp_path, more):
    def run(name, teacher):
        config = tiny.config(model_folder, tmp_path / name, "on_policy_distill", teacher__name=teacher)
        return fit(tiny.change(config, optimizer__name="sgd", optimizer__learning_rate=0.1, **more))

    served, loaded = run("served", server.url), run("loaded", str(other_model))
    for ours, expected in zip(tiny.untimed(served.metrics), tiny.untimed(loaded.metrics), strict=True):
        assert ours == pytest.approx(expected, abs=1e-3) and ours["teacher/kl"] > 0.1
    assert tiny.relative_error(tiny.tensors(served.export), tiny.tensors(loaded.export)) < 1e-4


def test_another_tokenizer_a_wrong_key_and_too_long_a_sequence_are_named(server, monkeypatch):
    servers, other = TeacherServers([server.url], 30), tiny.tokenizer()
    other.add_tokens(["moon"])
    with pytest.raises(UserError, match="has another tokenizer"):
        servers.check(other)
    with pytest.raises(UserError, match=r"refused a request.*512"):
        servers.logprobs([[5] * 600])
    monkeypatch.setenv("TEACHER_API_KEY", "another")
    with pytest.raises(UserError, match="Set TEACHER_API_KEY"):
        servers.check(tiny.tokenizer())


def test_a_replica_that_is_down_is_passed_over_and_the_last_is_waited_for(server):
    sequences = [[1, 5, 6 + n] for n in range(4)]
    expected = [pytest.approx(x, abs=1e-4) for x in TeacherServers([server.url], 30).logprobs(sequences)]
    with Proxy(server.url) as proxy:
        proxy.is_down = True
        assert TeacherServers([proxy.url, server.url], 30).logprobs(sequences) == expected
        with pytest.raises(ServerError, match=r"failed for rollout\.wait_seconds=0\.5"):
            TeacherServers([proxy.url], 0.5).logprobs(sequences)
        threading.Timer(0.5, setattr, [proxy, "is_down", False]).start()
        assert TeacherServers([proxy.url], 30).logprobs(sequences) == expected
