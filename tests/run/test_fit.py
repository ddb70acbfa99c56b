"""Whole runs, in this process."""

import gc
import json
import logging
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_llm
from jaxrl_llm import UserError, fit
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.config.warnings import config_warnings
from tests import matrix, tiny

ROWS = [{"prompt": f"{n} and {n}", "answer": str(n)} for n in range(6)]


def test_a_run_leaves_the_folder_of_the_contract(config):
    result = fit(tiny.change(config, steps=3, eval__every=2, data__eval="auto", eval__max_rows=5, loss__beta=0.1))
    assert result.metrics == tiny.read_lines(result.workdir / "metrics.jsonl")
    assert [line["step"] for line in result.metrics] == [0, 1, 2, 3]
    assert [line["step"] for line in result.metrics if "eval/reward" in line] == [0, 2, 3]
    keys = """loss grad_norm reward/mean reward/checksum kl entropy rollout/logprob_gap rollout/lag sync/bytes
        sync/seconds time/step time/rollout time/train time/data perf/tokens_per_second_per_device perf/mfu
        rollout/length rollout/truncated reward/std reward/tied_groups clip/low clip/high ratio/min ratio/max
        learning_rate skipped_steps total_tokens"""
    assert set(keys.split()) <= result.metrics[1].keys()
    assert result.metrics[1]["kl"] == pytest.approx(0, abs=1e-7) and result.metrics[3]["kl"] > 1e-5

    record = json.loads((result.workdir / "config.json").read_text())
    assert (record["format_version"], record["config"], record["versions"]["jax"]) == (
        3,
        tiny.change(config, model__remat="matmuls").to_dict(),  # what auto came to
        jax.__version__,
    )
    episodes = tiny.rollouts(result.workdir, 3)
    assert [episode["group"] for episode in episodes] == [n // 4 for n in range(16)]
    for episode in episodes:
        assert len(episode["completion_ids"]) == len(episode["sampler_logprobs"]) == sum(episode["loss_mask"])
        assert episode["policy_version"] == 2 and episode["rewards"] == {"checksum": episode["reward"]}
    assert result.metrics[3]["reward/mean"] == pytest.approx(np.mean([episode["reward"] for episode in episodes]))
    assert tiny.checkpoints(result.workdir) == [3] and not tiny.same_weights(result.export, config.model.name)


@pytest.mark.parametrize("preset", matrix.cases(["grpo", "rloo", "reinforce_pp"], narrow=["grpo"]))
def test_a_tiny_model_learns(config, preset):
    def digits(completion_ids, **_):
        return [np.mean([3 <= token < 13 for token in ids]) for ids in completion_ids]

    tiny.change(config, steps=25, loss__type=preset, optimizer__learning_rate=0.01)
    rewards = [line["reward/mean"] for line in fit(config, rewards=[digits], train_data=ROWS).metrics]
    assert rewards[0] < 0.3 and np.mean(rewards[-3:]) > 0.8


def test_sampler_and_trainer_agree_whatever_the_settings(tmp_path):
    penalties = {"repetition_penalty": 5.0, "temperature": 0.1, "top_k": 1, "do_sample": True}
    config = tiny.config(tiny.write_model(tmp_path / "model", generation=penalties), tmp_path / "run")
    tiny.change(config, rollout__temperature=0.6, rollout__top_k=50, rollout__top_p=0.95, optimizer__learning_rate=0.01)
    result = fit(tiny.change(config, mesh__fsdp=2, mesh__tensor=2))
    assert max(line["rollout/logprob_gap"] for line in result.metrics) < 1e-5
    sampled = {token for episode in tiny.rollouts(result.workdir) for token in episode["completion_ids"]}
    assert max(sampled) >= len(tiny.VOCAB), "ids beyond the tokenizer should have been decoded too"


def test_the_sampled_ids_are_trained_though_their_text_encodes_otherwise(tmp_path):
    su, n = tiny.VOCAB.index("su"), tiny.VOCAB.index("n")

    def favour(tensors):  # a shared direction that only these two tokens read
        tensors["model.embed_tokens.weight"][:, 0] = 3
        tensors["model.embed_tokens.weight"][[su, n], 0] = 5

    result = fit(tiny.config(tiny.write_model(tmp_path / "model", edit=favour), tmp_path / "run", steps=1))
    episodes = tiny.rollouts(result.workdir)
    assert any("sun" in e["completion"] and tiny.VOCAB.index("sun") not in e["completion_ids"] for e in episodes)
    assert result.metrics[0]["rollout/logprob_gap"] < 1e-5


def test_each_reward_meets_its_own_row_and_long_rows_are_counted(config):
    def own_row(prompts, completions, answer, **_):
        assert all(isinstance(text, str) for text in completions)
        return [float(prompt == f"{gold} and {gold}") for prompt, gold in zip(prompts, answer, strict=True)]

    rows = [*ROWS, {"prompt": "x" * 100, "answer": ""}]
    tiny.change(config, steps=3, reward__weights="2, 0", data__shuffle=False)
    result = fit(config, rewards=[own_row, tiny.checksum], train_data=rows, eval_data=rows)
    assert [line["reward/mean"] for line in result.metrics[1:]] == [2.0] * 3
    assert [line["data/dropped_rows"] for line in result.metrics[1:]] == [0, 1, 1]
    assert (result.metrics[0]["eval/reward"], result.metrics[0]["eval/dropped_rows"]) == (2.0, 1)
    assert [episode["row_id"] for episode in tiny.rollouts(result.workdir, 2)[::4]] == [4, 5, 0, 1]


def test_masked_replies_leave_the_numerator_and_the_denominator(config):
    result = fit(tiny.change(config, steps=1, loss__mask_truncated=True))
    kept = [episode for episode in tiny.rollouts(result.workdir) if episode["finish_reason"] == "stop"]
    lengths = [len(episode["completion_ids"]) for episode in kept]
    assert 0 < len(kept) < 16
    assert result.metrics[0]["loss"] == pytest.approx(
        -np.average([e["advantage"] for e in kept], weights=lengths), abs=1e-6
    )


def test_a_step_with_nothing_scored_changes_nothing_and_is_counted(tmp_path):
    def never_stop(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 3
        tensors["model.embed_tokens.weight"][tiny.STOPS, 0] = -9

    model = tiny.write_model(tmp_path / "model", edit=never_stop)
    config = tiny.config(
        model, tmp_path / "run", loss__mask_truncated=True, optimizer__weight_decay=0.5, loss__beta=0.1
    )
    result = fit(config)
    assert [line["skipped_steps"] for line in result.metrics] == [1, 2]
    assert tiny.same_weights(result.export, model)
    with pytest.raises(UserError, match="No step of 10 had anything to train on"):
        fit(tiny.change(config, steps=10))


def test_large_rewards_keep_their_differences_and_missing_ones_stay_out(config):
    result = fit(tiny.change(config, steps=1), rewards=[lambda prompts: [1e9 + 0.5, None, 1e9, 1e9 + 0.25] * 4])
    assert [e["advantage"] for e in tiny.rollouts(result.workdir)[:4]] == pytest.approx(
        [0.9996, 0, -0.9996, 0], abs=1e-5
    )
    assert result.metrics[0]["reward/missing"] == 0.25


def test_evaluation_does_not_touch_the_training_stream(config, tmp_path):
    without = fit(config)
    tiny.change(config, workdir=str(tmp_path / "b"), data__eval="auto", eval__max_rows=4, eval__every=1)
    result = fit(tiny.change(config, eval__temperature=1.0, eval__samples=4, eval__max_new_tokens=2))
    assert tiny.same_weights(result.export, without.export)
    assert 1 < result.metrics[0]["eval/length"] <= 2


def test_several_updates_go_off_policy(config):
    tiny.change(config, steps=1, batch__minibatches=2, batch__epochs=2, optimizer__learning_rate=0.01)
    (line,) = fit(tiny.change(config, optimizer__schedule="linear")).metrics
    assert line["ratio/min"] < 0.8 < 1.2 < line["ratio/max"] and line["clip/high"] > 0
    assert line["learning_rate"] == pytest.approx(0.01 * np.mean([1, 0.75, 0.5, 0.25]))
    assert line["rollout/logprob_gap"] < 1e-5


def my_loss(inputs):
    return -inputs.advantages * inputs.logprobs, {
        "drift/max": inputs.logprobs - inputs.ref_logprobs + 7,
        "one": jnp.ones(()),
    }


def my_advantage(rewards):
    return rewards - rewards.mean(-1, keepdims=True)


@pytest.mark.wide
def test_a_users_loss_and_advantage_equal_the_built_in_ones(config, tmp_path):
    tiny.change(config, steps=1, optimizer__name="sgd", optimizer__learning_rate=1.0, loss__keep_reference=True)
    given = fit(config, loss=my_loss, advantage=my_advantage)
    assert (given.metrics[0]["drift/max"], given.metrics[0]["one"]) == pytest.approx((7, 1), abs=1e-5)
    built_in = fit(tiny.change(config, workdir=str(tmp_path / "b"), loss__advantage="centered"))
    assert tiny.relative_error(tiny.tensors(given.export), tiny.tensors(built_in.export)) < 1e-6
    tiny.change(config, loss__type=f"{__file__}:my_loss", loss__advantage=f"{__file__}:my_advantage")
    assert tiny.same_weights(fit(tiny.change(config, workdir=str(tmp_path / "c"))).export, given.export)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": lambda inputs: (inputs.logprobs.mean(), {})}, "unreduced"),
        ({"loss": my_loss}, "loss.keep_reference"),
        ({"advantage": lambda rewards: rewards[0]}, "shape"),
        ({"advantage": lambda rewards: rewards / 0}, "NaN or infinity"),
        ({"rewards": [lambda completions, label: label]}, "label"),
        ({"train_data": {"prompt": ["a"]}}, "list of rows"),
        ({"train_data": [{"prompt": "a", "completions": "b"}]}, "rename the column"),
        ({"advantage": "centered"}, "set loss.advantage"),
        ({"loggers": [object()]}, "needs the methods"),
        ({"eval_data": []}, "eval_data is empty"),
    ],
)
def test_mistakes_in_what_fit_is_given(config, arguments, message):
    with pytest.raises(UserError, match=message):
        fit(config, **arguments)


@pytest.mark.wide
def test_each_function_compiles_once_for_each_shape(config, caplog):
    rows = [{"prompt": "abcdefghij"[n % 10] * n} for n in range(2, 60)]
    tiny.change(config, steps=20, eval__every=5, rollout__cache_tokens=400, loss__beta=0.1, batch__micro_tokens=256)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        fit(config, train_data=rows, eval_data=rows[:11])
    counts = Counter(re.findall(r"Compiling jit\((\w+)\)", caplog.text))
    assert counts["_updated"] == 1 and 1 <= counts["accumulate"] <= 2 and 1 <= counts["score"] <= 2  # two buckets
    assert counts["decode"] == counts["prefill"] == 2  # for training and for evaluation


@pytest.mark.wide
@pytest.mark.parametrize(
    "failing", ["jaxrl_llm.training.grad_fn.combine", "jaxrl_llm.sampling.jax.engine.as_completion"]
)
def test_fit_frees_its_memory_even_while_a_traceback_is_held(config, monkeypatch, failing):
    def alive():
        return sum(array.nbytes for array in jax.live_arrays())

    gc.collect()
    before = alive()
    with monkeypatch.context() as patch, pytest.raises(TypeError) as held:
        patch.setattr(failing, None)  # while the gradients, or the KV cache, exist
        fit(tiny.change(config, loss__beta=0.1))
    assert held.traceback and alive() < before + 1000
    assert isinstance(fit(config), jaxrl_llm.Result) and alive() < before + 1000


@pytest.mark.wide
def test_fit_frees_its_memory_after_a_failure_within_the_gradient_pass(config):
    """As when a device's memory runs out, after which a notebook's user calls it again with less."""

    def loss(outputs, batch, counts):
        raise MemoryError

    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())
    with pytest.raises(MemoryError) as held:
        fit(config, method=jaxrl_llm.Method(prepare=lambda groups, _: jaxrl_llm.to_examples(groups), loss=loss))
    # What is left is a micro-batch, in the loss's own frame. The weights alone are 70,272 bytes.
    assert held.traceback and sum(array.nbytes for array in jax.live_arrays()) < before + 35_000


@pytest.mark.wide
def test_bfloat16_sampler_trainer_and_reference_agree(config):
    result = fit(tiny.change(config, model__dtype="bfloat16", loss__beta=0.1, mesh__fsdp=2, mesh__tensor=2))
    assert result.metrics[0]["kl"] < 1e-5 and 1e-5 < result.metrics[1]["rollout/logprob_gap"] < 0.02
    assert result.metrics[1]["skipped_steps"] == 0 and not tiny.same_weights(result.export, config.model.name)


@pytest.mark.parametrize(
    ("name", "changes", "warning"),
    [
        ("on_policy_distill", {"loss__score_centering": 8}, "ignores loss.score_centering"),
        ("on_policy_distill", {"loss__type": "ppo"}, "loss.type=ppo changes at most"),
        ("grpo", {"loss__dppo_mask": "tv"}, "ignores loss.dppo_mask"),
    ],
)
def test_a_stabiliser_with_nothing_to_act_on_is_warned_of(name, changes, warning):
    config = tiny.config("model", "run", name, teacher__name="teacher")
    assert not any(warning in x for x in config_warnings(resolve(config)))
    assert any(warning in x for x in config_warnings(resolve(tiny.change(config, **changes))))


def test_doubtful_settings_and_useless_data_are_warned_of(config, caplog):
    tiny.change(config, steps=1, optimizer__warmup_steps=5, data__shuffle=False)
    tiny.change(config, loss__beta=0.1, loss__kl_estimator="k1", loss__kl_times_ratio=False)
    rows = [{"prompt": "x" * 100, "answer": "1"}, {"prompt": "capital?", "answer": "paris"}]
    with pytest.raises(UserError, match="No completion got a reward"):
        fit(config, rewards=["last_number"], train_data=rows)
    for warning in (
        "k1 in the loss",
        "ignores optimizer.warmup_steps",
        "Dropped train_data[0]",
        "can't read the answer of 1 of 2 rows",
    ):
        assert warning in caplog.text
