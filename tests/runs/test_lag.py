"""Sampling ahead and dynamic sampling, with the JAX sampler."""

import itertools
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

from jaxrl_llm import UserError, fit
from tests import matrix, tiny

ROWS = [{"prompt": f"{n} and {n}", "n": n} for n in range(50)]
DATA = {"train_data": ROWS, "eval_data": ROWS[:4]}
RUN = {"steps": 7, "rollout__max_lag": 2, "optimizer__learning_rate": 0.02, "data__shuffle": False, "eval__every": 3}
REFILL = RUN | {"rollout__max_refills": 2, "reward__functions": "tests.runs.test_lag:thirds_tie"}


def thirds_tie(completion_ids, n):
    return [score if row % 3 else 0.0 for score, row in zip(tiny.checksum(completion_ids), n, strict=True)]


def by_step(result, key):
    steps = range(1, result.metrics[-1]["step"] + 1)
    return [[episode[key] for episode in tiny.rollouts(result.workdir, step)[::4]] for step in steps]


@pytest.fixture(scope="module")
def left_alone(model_folder, tmp_path_factory):
    config = tiny.config(model_folder, tmp_path_factory.mktemp("run"), checkpoint__keep_every=1, **RUN)
    return fit(config, **DATA)


def test_each_step_fixes_its_version_and_rows_keep_their_order(left_alone):
    assert by_step(left_alone, "policy_version") == [[version] * 4 for version in (0, 0, 0, 1, 2, 3, 4)]
    assert sum(by_step(left_alone, "row_id"), []) == list(range(28))  # noqa: RUF017
    lines = left_alone.metrics
    assert [line["step"] for line in lines] == list(range(8))
    assert [line["step"] for line in lines if "eval/reward" in line] == [0, 3, 6, 7]
    assert [line["rollout/lag"] for line in lines[1:]] == [0, 1, 2, 2, 2, 2, 2]
    assert lines[1]["rollout/logprob_gap"] < 1e-4 and lines[3]["rollout/logprob_gap"] > 0.05
    assert lines[3]["correction/outside"] > 0


@pytest.mark.wide
def test_a_lagged_batch_is_what_its_version_samples_on_policy(config, left_alone):
    tiny.change(config, **RUN | {"steps": 3, "rollout__max_lag": 0, "checkpoint__fork": f"{left_alone.workdir}/2"})
    tiny.change(config, batch__size=12)
    fork = fit(config, **DATA)  # a changed fork samples its pending rows anew: steps 3 to 5's, from version 2

    def replies(episodes):
        return [(episode["row_id"], episode["completion_ids"]) for episode in episodes]

    assert replies(tiny.rollouts(fork.workdir, 3)[32:]) == replies(tiny.rollouts(left_alone.workdir, 5))


@pytest.mark.wide
def test_an_extended_run_and_an_unchanged_fork_are_the_same_run(config, left_alone, tmp_path):
    fit(tiny.change(config, **RUN | {"steps": 3}), **DATA)
    result = fit(tiny.change(config, steps=7), **DATA)
    assert tiny.same_weights(result.export, left_alone.export)
    assert tiny.untimed(result.metrics) == tiny.untimed(left_alone.metrics)
    fork = fit(tiny.change(config, workdir=str(tmp_path / "fork"), checkpoint__fork=f"{left_alone.workdir}/4"), **DATA)
    assert tiny.same_weights(fork.export, left_alone.export)


def test_the_correction_is_on_by_default_and_matters(config, left_alone):
    result = fit(tiny.change(config, loss__correction="none", **RUN | {"steps": 2}), **DATA)
    first, second = ([run.metrics[step]["loss"] for run in (result, left_alone)] for step in (1, 2))
    assert first[0] == pytest.approx(first[1], abs=1e-5) and second[0] != pytest.approx(second[1], abs=1e-5)


@pytest.mark.wide
@pytest.mark.parametrize(  # call 5 is the evaluation of step 3
    ("call", "fault"), [(3, ZeroDivisionError), (5, ZeroDivisionError), (5, SystemExit), (7, SystemExit)]
)
def test_a_reward_that_fails_or_hangs_loses_no_batch_and_no_evaluation(config, left_alone, call, fault):
    calls, released = itertools.count(1), threading.Event()

    def checksum(completion_ids):
        if next(calls) >= call and not released.is_set():  # also when it is called again
            if fault is ZeroDivisionError:
                raise fault
            time.sleep(1)
            signal.raise_signal(signal.SIGTERM)
            released.wait(120)
        return tiny.checksum(completion_ids)

    with pytest.raises(fault):
        fit(tiny.change(config, **RUN), rewards=[checksum], **DATA)
    released.set()
    result = fit(config, rewards=[checksum], **DATA)
    assert result.steps_trained < 7 and tiny.same_weights(result.export, left_alone.export)
    assert tiny.untimed(result.metrics) == tiny.untimed(left_alone.metrics)


@pytest.mark.wide
def test_rewards_run_while_the_trainer_goes_on_and_a_late_evaluation_warns(config, left_alone, caplog):
    calls = itertools.count(1)

    def checksum(completion_ids):
        if (call := next(calls)) == 3:  # step 4's batch, which blocks until step 3 has been trained
            deadline = time.monotonic() + 60
            while not Path(config.workdir, "rollouts", "step-000003.jsonl").exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
        time.sleep(3 if call == 5 else 0)  # the evaluation of step 3
        return tiny.checksum(completion_ids)

    result = fit(tiny.change(config, **RUN), rewards=[checksum], **DATA)
    assert tiny.untimed(result.metrics) == tiny.untimed(left_alone.metrics)
    assert "evaluation of step 3 fell behind" in caplog.text


@pytest.mark.parametrize("lag", matrix.cases([0, 2], narrow=[2]))
def test_tied_groups_are_replaced_by_the_next_rows_and_resume_is_exact(config, lag):
    tiny.change(config, checkpoint__keep_every=1, **REFILL | {"rollout__max_lag": lag})
    whole = fit(config, train_data=ROWS)
    assert sum(by_step(whole, "row_id"), []) == [n for n in range(42) if n % 3]  # noqa: RUF017
    assert by_step(whole, "group") == [[0, 1, 2, 3]] * 7
    assert all(line["rollout/replaced_groups"] == 2 and line["rollout/lag"] <= lag for line in whole.metrics)
    assert all(
        line["reward/tied_groups"] == pytest.approx(1 / 3) and not line["data/dropped_rows"] for line in whole.metrics
    )

    expected = shutil.copytree(whole.export, whole.workdir / "expected")
    for step in range(4, 8):
        shutil.rmtree(whole.workdir / "checkpoints" / str(step))
    assert tiny.same_weights(fit(config, train_data=ROWS).export, expected)


@pytest.mark.wide
def test_when_every_group_is_tied_the_bound_holds_and_the_batch_is_full(config, caplog):
    tiny.change(config, rollout__max_refills=2, data__shuffle=False)
    result = fit(config, rewards=[lambda prompts: [1.0] * len(prompts)], train_data=ROWS)
    assert by_step(result, "row_id") == [[0, 1, 2, 3], [12, 13, 14, 15]]
    assert [line["rollout/replaced_groups"] for line in result.metrics] == [8, 8]
    assert caplog.text.count("rollout.max_refills") == 1


def test_updates_in_flight_need_vllm_and_lag(config):
    with pytest.raises(UserError, match=r"rollout\.in_flight needs"):
        fit(tiny.change(config, rollout__in_flight=True, rollout__max_lag=1))
