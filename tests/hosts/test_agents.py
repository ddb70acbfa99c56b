"""An agent's sequences reach the other hosts."""

import pytest

from tests import tiny
from tests.endpoint import tiny_agent
from tests.hosts.processes import finish


@pytest.mark.wide
def test_two_hosts_train_on_what_the_first_ones_agents_sampled(model_folder, tmp_path):
    finish(tiny.command(model_folder, tmp_path, **tiny_agent.SETTINGS))
    line = tiny.read_lines(tmp_path / "metrics.jsonl")[-1]
    assert len(tiny.rollouts(tmp_path, 2)) == 16 * line["env/sequences"] > 32
    assert line["rollout/logprob_gap"] < 1e-4 < line["grad_norm"]
