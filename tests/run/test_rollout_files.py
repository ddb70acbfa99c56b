"""rollouts/ is written in the background, and nothing that depends on it gets ahead of it."""

import datetime
import gc
import json
import math
import os
import signal
import threading
import time

import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import storage
from jaxrl_llm.data.formats.rows import make_row
from jaxrl_llm.errors import StorageError
from jaxrl_llm.rollouts.episodes import Episode
from jaxrl_llm.run import run_folder
from tests import tiny


@pytest.fixture(scope="module")
def state(model_folder):
    return jrl.TrainState.create(tiny.load(model_folder), optax.sgd(1.0))


class Batches:
    """In the place of a `Rollouts`: one episode a step."""

    def __init__(self, answer="4", **changes):
        fields = {"prompt_ids": [1], "completion_ids": [5, 6], "loss_mask": [1, 1], "sampler_logprobs": [-1.0, -2.0]}
        fields |= {"policy_versions": [0, 0], "finish_reason": "stop", "text": "the reply", "group": 7}
        row = make_row(0, "row", {"prompt": "a"})
        row.columns.update(answer=answer, level=3, topic="sums", essay="x" * 65, tests=["a"], api_key="abc")
        self.latest = [[Episode(row=row, **fields | changes)]]

    def get_state(self):
        return {}


@pytest.fixture
def gate(monkeypatch):
    """Holds up the writing of rollouts until it is set."""
    gate, replace = threading.Event(), storage.replace

    def held_up(path, content):
        assert path.parent.name != "rollouts" or gate.wait(60)
        replace(path, content)

    monkeypatch.setattr(storage, "replace", held_up)
    yield gate
    gate.set()


def written(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("rollouts/*.jsonl"))


def test_any_value_is_written_as_strict_json(state, tmp_path):
    logprobs = [math.nan, -math.inf, -1e-7, 0.0, float(np.float32(-0.1)), np.float64(-2.5)]
    text, answer = 'a\ud800 "b"\n\u2028é}', [10**40, datetime.date(2020, 1, 2), {1: math.inf}, b"x"]
    data = Batches(answer, text=text, sampler_logprobs=logprobs, completion_ids=[5, np.int32(6)], advantage=math.nan)
    with jrl.Run(tmp_path, samples=0) as run:
        run.save(1, run.restore(state, data), data)
    [line] = (tmp_path / "rollouts/step-000001.jsonl").read_text("ascii").splitlines()
    expected = {"group": 0, "episode": 0, "row_id": 0, "reward": None, "rewards": {}, "extracted": {}, "failures": {}}
    expected |= {"answer": [10**40, "2020-01-02", {"1": None}, "b'x'"], "prompt": "a", "completion": text}
    expected |= {"advantage": None, "finish_reason": "stop", "policy_version": 0, "prompt_ids": [1]}
    expected |= {"completion_ids": [5, 6], "loss_mask": [1, 1], "sampler_logprobs": [None, None, *logprobs[2:]]}
    expected |= {"columns": {"level": 3, "topic": "sums"}}
    assert json.loads(line, parse_constant=pytest.fail) == expected


def test_the_loop_goes_on_during_a_write_but_only_by_one_step(state, tmp_path, gate):
    data = Batches()
    with jrl.Run(tmp_path, save_every=0) as run:
        run.restore(state, data)
        run.log(1, {"loss": 1.0})
        run.save(1, state, data)
        assert written(tmp_path) == [] and len(run.metrics()) == 1
        data.latest[0][0].advantage = 2.0
        threading.Timer(0.2, gate.set).start()
        run.save(2, state, data)
        assert 1 in written(tmp_path)
    assert [tiny.rollouts(tmp_path, step)[0]["advantage"] for step in (1, 2)] == [0.0, 2.0]


@pytest.mark.parametrize("is_signalled", [False, True])
def test_a_checkpoint_and_the_report_wait_for_the_rollouts(state, tmp_path, gate, is_signalled):
    data, early = Batches(), []

    def look():
        early.extend([*tmp_path.glob("checkpoints/*"), *tmp_path.glob("report.html")])
        gate.set()

    with pytest.raises(SystemExit), jrl.Run(tmp_path, save_every=0 if is_signalled else 1) as run:
        run.restore(state, data)
        for step in run.steps(2):
            run.log(step, {"loss": 1.0})
            threading.Timer(0.5, look).start()
            run.save(step, state, data)
            os.kill(os.getpid(), signal.SIGTERM)
    assert not early and tiny.checkpoints(tmp_path) == written(tmp_path) == [1]
    assert "the reply" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("failing", [2, 3])
def test_a_failed_write_stops_the_run_and_no_checkpoint_follows_it(state, tmp_path, failing):
    data, threshold = Batches(), gc.get_threshold()
    message = f"Can't write .*step-00000{failing}.jsonl: .*Is a directory"
    with pytest.raises(StorageError, match=message), jrl.Run(tmp_path, save_every=0) as run:
        run.restore(state, data)
        for step in run.steps(3):
            (tmp_path / f"rollouts/step-00000{failing}.jsonl").mkdir(parents=True, exist_ok=True)
            run.save(step, state, data)
    assert tiny.checkpoints(tmp_path) == [] and gc.get_threshold() == threshold
    assert len(list((tmp_path / "rollouts").iterdir())) == failing


def test_a_failed_write_interrupts_the_next_step(config):
    calls = []

    def slow_reward(completions):
        calls.append(completions)
        if len(calls) == 1:
            (storage.locate(config.workdir) / "rollouts").touch()
        time.sleep(0.3 * (len(calls) - 1))
        return list(range(len(completions)))

    class Steps(list):
        log, close = lambda self, step, metrics: self.append(step), lambda self: None

    with pytest.raises(StorageError, match=r"Can't write .*rollouts: .*File exists"):
        jrl.fit(tiny.change(config, steps=1000), rewards=[slow_reward], loggers=[steps := Steps()])
    assert steps == [1] and tiny.checkpoints(config.workdir) == []


def test_a_write_that_hangs_is_given_up(state, tmp_path, gate, monkeypatch):
    monkeypatch.setattr(run_folder, "_WRITE_SECONDS", 0.1)
    with pytest.raises(StorageError, match=r"did not end in 0\.1 s"), jrl.Run(tmp_path) as run:
        run.save(1, run.restore(state, data := Batches()), data)
    assert tiny.checkpoints(tmp_path) == []
