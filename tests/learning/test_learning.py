"""The bundled configs, unchanged, teach the real SmolLM2 their task."""

import contextlib
import io
import json
import subprocess
import sys

import pytest

from jaxrl_llm import cli
from tests import tiny
from tests.vllm.servers import KEY, RealServer

pytestmark = pytest.mark.timeout(3600)


def curve(config, folder, *more, metric="eval/reward"):
    flags = [f"--config=configs/{config}.py", f"--config.workdir={folder}", *(f"--config.{flag}" for flag in more)]
    subprocess.run(
        [sys.executable, "-m", "jaxrl_llm.train", *flags],
        cwd=tiny.ROOT,
        env=tiny.environment() | {"XLA_FLAGS": ""},
        check=True,
        timeout=2400,
        stdout=subprocess.DEVNULL,
    )
    values = [line[metric] for line in tiny.read_lines(folder / "metrics.jsonl") if metric in line]
    print(f"\n{config} {' '.join(more)}: {values}")
    return values


def accuracy(config, seed, folder, *more):
    first, *_, last = curve(config, folder, f"seed={seed}", *more)
    assert first < 0.1
    return last


def held_out_score(model):
    command = ["eval", "--config=grpo", f"--config.model.name={model}"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(command) == 0
    print(f"\n{model}: {(score := json.loads(output.getvalue())['reward'])}")
    return score


def test_grpo_learns_on_two_seeds_of_three(tmp_path):
    assert sum(accuracy("grpo", seed, tmp_path / str(seed)) >= 0.9 for seed in range(3)) >= 2


def test_rloo_learns(tmp_path):
    assert accuracy("rloo", 0, tmp_path) >= 0.9


@pytest.mark.parametrize("config", ["ppo", "online_dpo"])
def test_ppo_and_online_dpo_learn(config, tmp_path):
    assert accuracy(config, 0, tmp_path) >= 0.8


@pytest.mark.parametrize("lag", [0, 1])
def test_grpo_learns_through_vllm_on_one_seed_of_two(tmp_path, monkeypatch, lag):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    flags = ["--skip-load", "--max-model-len", "1024", "--kv-cache-memory-bytes", "1000000000"]
    with RealServer("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "log", *flags) as server:
        keys = {"backend": "vllm", "urls": server.wait().url, "max_lag": lag}
        flags = [f"rollout.{key}={value}" for key, value in keys.items()]
        assert any(accuracy("grpo", seed, tmp_path / str(seed), *flags) >= 0.9 for seed in range(2))


@pytest.mark.parametrize(
    ("config", "least"),
    [("dpo", 0.9), ("kto", 0.9), ("reward_model", 0.9), ("classifier", 0.8), ("process_reward", 0.8)],
)
def test_an_offline_method_learns_its_labels(config, least, tmp_path):
    first, *_, last = curve(config, tmp_path, metric="eval/accuracy")
    assert first < 0.7 and last >= least


def test_the_calculator_is_learned(tmp_path):
    first, *_, last = curve("calculator", tmp_path)
    assert first < 0.7 and last >= 0.9


def test_the_bundled_agent_learns_on_two_seeds_of_three(tmp_path):
    curves = [curve("agent", tmp_path / str(seed), f"seed={seed}") for seed in range(3)]
    assert sum(first < 0.6 and last > 0.9 for first, *_, last in curves) >= 2


@pytest.mark.parametrize("config", ["guess_number", "wordle", "counter", "coding"])
def test_an_example_gives_the_stock_model_something_to_learn_from(config, tmp_path):
    assert len(curve(config, tmp_path, "steps=2", "eval.max_rows=8")) == 2
    assert any(line.get("grad_norm") for line in tiny.read_lines(tmp_path / "metrics.jsonl"))


def test_sft_learns_its_replies(tmp_path):
    first, *_, last = curve("sft", tmp_path, metric="eval/loss")
    assert last < first / 10


def test_distillation_nears_the_teacher(tmp_path):
    first, *_, last = curve("distill", tmp_path, metric="eval/kl")
    assert last < first / 2


@pytest.mark.wide
def test_on_policy_distillation_with_no_reward_nears_a_teacher_that_has_learnt_the_task(tmp_path):
    teacher, student = tmp_path / "teacher" / "export", tmp_path / "student" / "export"
    quick = "data.eval=", "checkpoint.every=0"
    curve("sft", teacher.parent, "model.name=HuggingFaceTB/SmolLM2-360M-Instruct", "steps=10", *quick, metric="loss")
    limits = "rollout.max_new_tokens=12", "batch.micro_tokens=1280"
    taught = f"teacher.name={teacher}", "reward.functions=", *limits, *quick
    curve("on_policy_distill", student.parent, *taught, metric="teacher/kl")
    assert all(line["reward"] is None for line in tiny.rollouts(student.parent))
    after, best, before = map(held_out_score, [student, teacher, "HuggingFaceTB/SmolLM2-135M-Instruct"])
    assert before < 0.1 and best >= 0.9 and after >= best - 0.1


def test_sft_then_a_reward_model_then_rloo(tmp_path):
    """Four steps of SFT teach the answer's form, the only one that the reward model knows. The grader only watches."""
    sft, judge = tmp_path / "sft" / "export", tmp_path / "judge" / "export"
    curve("sft", sft.parent, "steps=4", "eval.max_rows=16", metric="eval/loss")
    common = f"model.name={sft}", "eval.every=0", "eval.max_rows=100", "checkpoint.every=0", "batch.micro_tokens=1024"
    assert (
        curve("reward_model", judge.parent, *common, "data.train=largest_comparisons", metric="eval/accuracy")[-1]
        >= 0.9
    )
    rewards = (
        f"reward.functions={judge},last_number",
        "reward.weights=1,0",
        "loss.beta=0.05",
        "rollout.max_new_tokens=12",
    )
    first, last = curve("rloo", tmp_path / "rloo", *common, *rewards, metric="eval/reward/last_number")
    assert last >= 0.9 and last > first + 0.1
