"""Two processes of two devices, against one process."""

import numpy as np
import pytest

from jaxrl_llm import fit
from tests import episodes, offline, tiny
from tests.hosts.processes import finish, update_error, write_rows

# Adam would turn the rounding of a gradient that is nearly 0 into a whole step.
SGD = {"optimizer__name": "sgd", "optimizer__learning_rate": 0.3}
wide = pytest.mark.wide


def assert_same_metrics(ours, expected):
    for a, b in zip(tiny.untimed(ours), tiny.untimed(expected), strict=True):
        assert a == pytest.approx(b, abs=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"loss__beta": 0.1, "data__eval": "largest", "eval__max_rows": 3},
        pytest.param({"rollout__max_lag": 2, "rollout__max_refills": 1, "mesh__tensor": 2}, marks=wide),
        pytest.param({"batch__minibatches": 2, "mesh__data": 2, "mesh__tensor": 2}, marks=wide),
        pytest.param({"loss__beta": 0.1, "mesh__context": 2, "memory__offload": "reference,optimizer"}, marks=wide),
        pytest.param(episodes.SETTINGS | {"rollout__max_lag": 1}, marks=wide),
        pytest.param({"loss__type": "ppo", "memory__offload": "critic", "critic__learning_rate": 0.1}, marks=wide),
        pytest.param({"loss__type": "ppo", "critic__devices": 2, "critic__learning_rate": 0.1}, marks=wide),
        pytest.param(
            episodes.SETTINGS | {"rollout__top_p": 0.8, "rollout__stop": "a", "rollout__max_lag": 1, "mesh__tensor": 2},
            marks=wide,
        ),
    ],
    ids=["grpo", "lag", "minibatches", "context", "episodes", "ppo", "critic_apart", "top_p"],
)
def test_grpo_is_the_same_is_not_duplicated_and_resumes_in_one_process(model_folder, tmp_path, monkeypatch, changes):
    changes = changes | SGD | {"reward__functions": "tests.hosts.processes:logged_checksum"}
    monkeypatch.setenv("REWARD_LOG", str(calls := tmp_path / "two.log"))
    leader, other = finish(tiny.command(model_folder, two := tmp_path / "two", **changes))
    assert "on 2 hosts" in leader and "step 2/2" in leader and "step" not in other

    monkeypatch.setenv("REWARD_LOG", str(own_calls := tmp_path / "one.log"))
    one = fit(tiny.config(model_folder, tmp_path / "one", **changes))
    assert calls.read_text() == own_calls.read_text().replace("None", "0")
    assert update_error(two / "export", one.export, model_folder) < 1e-4
    assert_same_metrics(tiny.read_lines(two / "metrics.jsonl"), one.metrics)
    for ours, expected in zip(tiny.rollouts(two, 2), tiny.rollouts(one.workdir, 2), strict=True):
        assert ours["completion_ids"] == expected["completion_ids"] and ours["reward"] == expected["reward"]
    assert (two / "report.html").exists()

    resumed, longer = (fit(tiny.config(model_folder, x, **changes, steps=3)) for x in (two, one.workdir))
    assert resumed.steps_trained == 1 and update_error(resumed.export, longer.export, model_folder) < 1e-4


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("dpo", {}),
        pytest.param("dpo", offline.LORA | {"lora__base_bits": 8, "reference__cache": "cache"}, marks=wide),
        *(pytest.param(method, {}, marks=wide) for method in offline.METHODS if method != "dpo"),
    ],
)
def test_an_offline_method_is_the_same(model_folder, other_model, tmp_path, method, changes):
    rows = str(write_rows(tmp_path / "rows.jsonl", offline.rows(method)))
    changes = changes | SGD | {"data__train": rows, "data__eval": rows} | offline.needed(method, other_model)

    def settings(name):
        return changes | (
            {"reference__cache": str(tmp_path / f"{name}-cache")} if "reference__cache" in changes else {}
        )

    finish(tiny.command(model_folder, two := tmp_path / "two", method, **settings("two")))
    one = fit(tiny.config(model_folder, tmp_path / "one", method, **settings("one")))
    assert update_error(two / "export", one.export, model_folder) < 1e-4
    lines = tiny.read_lines(two / "metrics.jsonl")
    np.testing.assert_allclose(*([x["eval/loss"] for x in (m[0], m[-1])] for m in (lines, one.metrics)), atol=1e-4)


@wide
def test_a_reward_model_runs_on_every_host_and_a_function_beside_it_on_one(model_folder, tmp_path):
    judge = fit(offline.config("reward_model", model_folder, tmp_path / "judge"), train_data=offline.rows("dpo"))
    changes = SGD | {"reward__functions": f"{judge.export},tests.tiny:checksum", "rollout__max_lag": 1}
    finish(tiny.command(model_folder, tmp_path / "two", **changes))
    one = fit(tiny.config(model_folder, tmp_path / "one", **changes))
    assert update_error(tmp_path / "two" / "export", one.export, model_folder) < 1e-4
