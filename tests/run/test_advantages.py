"""GDPO and MaxRL in a run, where they meet the rewards' weights and failures."""

import numpy as np
import pytest

from jaxrl_llm import UserError, fit
from tests import tiny


def advantages(config, advantage, rewards, **changes):
    result = fit(tiny.change(config, steps=1, batch__size=1, loss__advantage=advantage, **changes), rewards=rewards)
    return [episode["advantage"] for episode in tiny.rollouts(result.workdir)]


def test_gdpo_weighs_each_reward_whatever_its_scale(config):
    rewards = [lambda completions: [2, 1, 0, None], lambda completions: [100, 300, 200, None]]
    expected = np.array([-1, 2, -1, 0]) / np.sqrt(3)
    np.testing.assert_allclose(advantages(config, "gdpo", rewards, reward__weights="1,2"), expected, atol=2e-4)


@pytest.mark.wide
def test_under_gdpo_a_completion_gains_nothing_by_making_a_reward_fail(config):
    calls = iter(range(4))

    def fragile(solution_str, **_):
        return [1, 0, 1, 1][number := next(calls)] / (number != 3)

    found = advantages(config, "gdpo", [fragile, lambda completions: [1, 0, 1, 9]], reward__weights="1,5")
    assert found[3] == min(found) < 0


@pytest.mark.wide
def test_maxrl_divides_by_the_mean_and_refuses_a_negative_reward(config, tmp_path):
    assert advantages(config, "maxrl", lambda completions: [1, 0, 0, 0]) == pytest.approx([3, -1, -1, -1], abs=1e-4)
    with pytest.raises(UserError, match=r"none may be negative.* got -1"):
        advantages(config, "maxrl", lambda completions: [1, -1, 1, 1], workdir=str(tmp_path / "other"))
