"""A real server as the judge. Its model is random, so only the schema makes its verdicts readable."""

from tests import tiny
from tests.rewards.batches import values
from tests.vllm.servers import KEY, connect


def test_the_judge_reads_a_real_servers_verdicts(server, model_folder, monkeypatch):
    with connect(model := tiny.load(model_folder), server.url) as sampler:  # it began with no weights
        sampler.update_weights(model, 0)
        sampler.settle()
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    found = values("judge", ["4", "sun"], judge_url=server.url, judge_model=str(model_folder), judge_max_tokens=64)
    assert set(found) <= {n / 10 for n in range(11)}
