"""examples/grpo_loop.py under signals and with each change that docs/loop.md makes to it, and a user's method."""

import signal
import subprocess
import time

import jax
import numpy as np
import psutil
import pytest

import jaxrl_llm as jrl
from tests import manual, tiny
from tests.examples import scripts

STEPS = 13  # past the first checkpoint, at 10
EDITS = manual.edits(tiny.ROOT / "docs" / "loop.md")


def metrics(workdir):
    return tiny.untimed(tiny.read_lines(workdir / "metrics.jsonl"))


@pytest.fixture(scope="module")
def whole(model_folder, tmp_path_factory):
    """A run that nothing interrupts."""
    workdir = tmp_path_factory.mktemp("whole")
    scripts.finish(scripts.command("grpo_loop", model_folder, workdir, STEPS))
    return workdir


@pytest.mark.parametrize(
    ("number", "status", "saved"),
    [(signal.SIGKILL, -9, [10]), pytest.param(signal.SIGTERM, 143, [10, 11], marks=pytest.mark.wide)],
    ids=["SIGKILL", "SIGTERM"],
)
def test_it_resumes_bit_for_bit(number, status, saved, whole, model_folder, tmp_path):
    workdir, last = tmp_path / "run", tmp_path / "run" / "metrics.jsonl"
    command, stalled = scripts.command("grpo_loop", model_folder, workdir, STEPS), last.with_suffix(".stalled")
    process = psutil.Popen(command, env=tiny.environment() | {"STALL_AFTER": str(last)}, stdout=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 300
        while not stalled.exists():
            assert time.monotonic() < deadline and process.poll() is None
            time.sleep(0.02)
        process.send_signal(number)
        assert process.wait(100) == status
    finally:
        if tiny.is_alive(process):
            process.kill()
    stalled.unlink()
    assert tiny.checkpoints(workdir) == saved

    first = (workdir / "rollouts" / "step-000001.jsonl").stat().st_mtime_ns
    scripts.finish(command)
    assert (workdir / "rollouts" / "step-000001.jsonl").stat().st_mtime_ns == first  # it didn't start again
    assert tiny.same_weights(workdir / "export", whole / "export")
    assert metrics(workdir) == metrics(whole)


@pytest.fixture
def train(model_folder, tmp_path):
    """Runs the example with a section's changes. Returns its variables and its metrics."""

    def train(heading, steps, name="loop", rewrites=None):
        code = manual.edited(scripts.path("grpo_loop").read_text(), EDITS[heading])
        for old, new in (rewrites or {}).items():
            code = code.replace(old, new)
        return scripts.run("grpo_loop", model_folder, tmp_path / name, steps, code=code), metrics(tmp_path / name)

    return train


def test_every_change_has_a_test():
    assert [*EDITS] == ["LoRA", "Lag", "Evaluation", "Several updates from one batch", "Two states"]


def test_lora(train, model_folder, tmp_path):
    variables, lines = train("LoRA", 2)
    assert all(".lora_" in name for name in variables["state"].model.trainable)
    assert all(x is variables["state"].model.params[name] for name, x in variables["reference"].params.items())
    assert abs(lines[0]["kl"]) < 1e-9 < lines[1]["kl"]
    assert (tmp_path / "loop" / "export" / "adapter" / "adapter_config.json").exists()
    assert tiny.relative_error(tiny.tensors(tmp_path / "loop" / "export"), tiny.tensors(model_folder)) > 1e-3


def test_lag(train):
    _, lines = train("Lag", 3)
    assert [line["rollout/lag"] for line in lines] == [0, 1, 1]
    assert abs(lines[0]["correction/weight"] - 1) < 1e-5 < abs(lines[2]["correction/weight"] - 1)


def test_evaluation(train, tmp_path):
    sampled = {"step % 10": "step % 2", "held_out=True)": "held_out=True), temperature=1"}  # greedy, it never varies
    _, lines = train("Evaluation", 4, rewrites=sampled)
    scores = {line["step"]: line["eval/reward"] for line in lines if "eval/reward" in line}
    assert [*scores] == [2, 4] and scores[2] != scores[4]
    assert len(list((tmp_path / "loop" / "eval_rollouts").iterdir())) == 2


def test_several_updates(train):
    variables, lines = train("Several updates from one batch", 2)
    assert int(variables["state"].step) == 4 and all(line["ratio/max"] > 1.01 for line in lines)


@pytest.mark.wide
def test_two_states_both_learn_and_resume_bit_for_bit(train):
    whole, expected = train("Two states", 3, "whole")
    train("Two states", 2)
    resumed, lines = train("Two states", 3)

    assert lines == expected and all(min(line["grad_norm"], line["critic/grad_norm"]) > 0 for line in lines)
    assert [int(resumed[name].step) for name in ("state", "critic")] == [3, 3]
    for name in ("state", "critic"):
        for ours, theirs in zip(jax.tree.leaves(resumed[name]), jax.tree.leaves(whole[name]), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_a_method_may_ask_its_teacher_for_logprobs_alone(model_folder, other_model, tmp_path):
    seen = []

    def prepare(groups, context):
        seen.extend(examples := jrl.to_examples(groups))
        return jrl.with_values(examples, teacher=context.logprobs("teacher", examples))

    def loss(outputs, batch, counts):
        return batch.reduce(outputs.logprobs - batch.values["teacher"], counts), {}

    config = tiny.config(model_folder, tmp_path, steps=1, teacher__name=str(other_model))
    (line,) = jrl.fit(config, method=jrl.Method(prepare=prepare, loss=loss, needs=("teacher",))).metrics
    student, teacher = (np.concatenate(jrl.logprobs(tiny.load(x), seen)) for x in (model_folder, other_model))
    assert line["loss"] == pytest.approx((student - teacher).mean(), rel=1e-4) and line["loss"] > 0.01
