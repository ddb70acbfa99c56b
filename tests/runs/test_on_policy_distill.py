"""Whole runs with a teacher. Each step's KL is worked out again from the saved rollouts."""

import json
import shutil

import numpy as np
import pytest

from jaxrl_llm import UserError, cli, fit
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.run.parts.build import Parts
from jaxrl_llm.run.sizing.memory import StepMemory
from tests import episodes, tiny
from tests.endpoint import tiny_agent
from tests.vllm.servers import trainer_logprobs

ROWS = [{"question": f"is {n} up?", "secret": str(n), "data_source": "ab"[n % 2]} for n in range(8)]
SGD = {"optimizer__name": "sgd", "optimizer__learning_rate": 0.1, "optimizer__clip_norm": 0.0}


@pytest.fixture
def make(model_folder, other_model, tmp_path):
    def config(name="run", **changes):
        own = {"teacher__name": str(other_model), "reward__functions": ""}
        return tiny.change(tiny.config(model_folder, tmp_path / name, "on_policy_distill"), **own | changes)

    return config


def sampled_kl(result, teacher_of, prompt_of=lambda line: line["prompt_ids"], step=1):
    gaps = [
        (x["sampler_logprobs"] - trainer_logprobs(teacher_of(x), prompt_of(x), x["completion_ids"], 1.0))[
            np.bool_(x["loss_mask"])
        ]
        for x in tiny.rollouts(result.workdir, step)
    ]
    return pytest.approx(np.concatenate(gaps).mean(), abs=1e-4)


def hinted(line):
    text = f"<s>u:{line['prompt'][0]['content']}\n\nsay {line['row_id']}</s>a:"
    return tiny.tokenizer().encode(text, add_special_tokens=False)


def test_each_row_gets_its_teacher_and_its_hint_with_no_reward(make, model_folder, other_model):
    config = make(
        teacher__name=f"A={other_model},policy", teacher__hint="say {secret}", reward__functions="last_number"
    )
    result, teachers = fit(config, train_data=ROWS), [tiny.load(other_model), tiny.load(model_folder)]
    assert result.metrics[0]["teacher/kl"] == sampled_kl(result, lambda x: teachers[x["row_id"] % 2], hinted)
    assert all(line["grad_norm"] > 0 and "reward/mean" not in line for line in result.metrics)


@pytest.mark.wide
def test_the_policy_teaches_with_its_newest_weights(make):
    config = make(teacher__name="policy", teacher__hint="say {secret}", steps=1, **SGD)
    after_one = tiny.load(fit(config, train_data=ROWS).export)
    result = fit(tiny.change(config, steps=2), train_data=ROWS)
    assert result.metrics[1]["teacher/kl"] == sampled_kl(result, lambda _: after_one, hinted, step=2)


@pytest.mark.wide
def test_teachers_by_row_over_the_whole_vocabulary(make, model_folder, other_model):
    """The start model has nothing to teach at step 1, so each source's share of the KL shows alone."""

    def kl(a, b):
        name = f"a={a},b={b}" if a != b else str(a)
        config = make(a.name + b.name, teacher__name=name, teacher__loss="reverse_kl", steps=1)
        return fit(config, train_data=ROWS).metrics[0]["teacher/kl"]

    shares = kl(other_model, model_folder), kl(model_folder, other_model)
    assert min(shares) > 0.05 and sum(shares) == pytest.approx(kl(other_model, other_model), rel=1e-4)


@pytest.mark.wide
@pytest.mark.parametrize("settings", [episodes.SETTINGS, tiny_agent.SETTINGS], ids=["environment", "agent"])
def test_only_the_sampled_tokens_of_an_episode_are_taught(make, other_model, settings):
    result, teacher = fit(make(steps=1, **settings)), tiny.load(other_model)
    assert any(0 in line["loss_mask"] for line in tiny.rollouts(result.workdir))
    assert result.metrics[0]["teacher/kl"] == sampled_kl(result, lambda _: teacher)


def change(result, start):
    before, after = tiny.tensors(start), tiny.tensors(result.export)
    return np.concatenate([(after[name] - before[name]).ravel() for name in before])


@pytest.mark.wide
@pytest.mark.parametrize(("loss_type", "kind"), [("grpo", "sampled"), ("rloo", "sampled"), ("ppo", "forward_kl")])
def test_the_teachers_gradient_adds_to_the_rewards(make, model_folder, loss_type, kind):
    common = SGD | {"steps": 1, "reward__functions": "tests.tiny:checksum", "teacher__loss": kind}
    own = {
        "loss__type": loss_type,
        "loss__advantage": {"grpo": "group", "rloo": "leave_one_out", "ppo": "gae"}[loss_type],
    }
    both = change(fit(make("both", teacher__weight=0.5, **common | own)), model_folder)
    rewarded = change(fit(make("rewarded", teacher__name="", **common | own)), model_folder)
    taught = change(fit(make("taught", **common)), model_folder)
    assert min(np.abs(rewarded).max(), np.abs(taught).max()) > 1e-3
    np.testing.assert_allclose(both, rewarded + taught / 2, atol=2e-6)


@pytest.mark.wide
def test_an_agents_hinted_update_does_not_depend_on_micro_batches_or_the_mesh(make, model_folder):
    common = tiny_agent.SETTINGS | SGD | {"steps": 1, "teacher__loss": "reverse_kl", "batch__grow": True}
    common |= {"teacher__name": "policy", "teacher__hint": "a long hint, " * 8}
    whole = fit(make("whole", **common | {"batch__micro_tokens": 1024, "mesh__data": -1}))
    split = fit(make("split", **common | {"batch__micro_tokens": 64, "mesh__context": 2, "mesh__tensor": 2}))
    assert np.abs(change(whole, model_folder)).max() > 1e-3
    np.testing.assert_allclose(change(split, model_folder), change(whole, model_folder), atol=1e-5)


@pytest.mark.wide
@pytest.mark.parametrize("lora", [0, 4])
def test_a_resume_is_the_same_run_and_needs_the_same_teachers(make, model_folder, other_model, lora):
    options = {"lora__rank": lora, "rollout__max_lag": 1, "teacher__name": f"a={other_model},{model_folder}"}
    whole = fit(make("whole", steps=3, **options), train_data=ROWS)
    fit(make(steps=1, **options), train_data=ROWS)
    with pytest.raises(UserError, match=r"the entries of teacher\.name changed"):
        fit(make(steps=3, **options | {"teacher__name": f"b={other_model},{model_folder}"}), train_data=ROWS)
    assert tiny.same_weights(fit(make(steps=3, **options), train_data=ROWS).export, whole.export)


@pytest.mark.wide
def test_check_plan_and_eval_take_the_config(model_folder, other_model, capsys):
    flags = ["--config=on_policy_distill", f"--config.model.name={model_folder}", "--config.eval.max_rows=4"]
    flags += [
        f"--config.teacher.name={other_model}",
        "--config.teacher.hint={answer}",
        "--config.teacher.loss=reverse_kl",
    ]
    for command in (["check"], ["eval"], ["plan", "--topology=h100:1", "--compile-seconds=0"]):
        assert cli.main([*command, *flags]) == 0
    assert "other models" in capsys.readouterr().out


@pytest.mark.wide
def test_the_gradient_is_sized_with_a_hint_score_centering_and_a_critic_apart(make):
    changes = {"teacher__loss": "reverse_kl", "teacher__hint": "x", "loss__score_centering": 4, "critic__devices": 2}
    memory = StepMemory(Parts(resolve(make(loss__advantage="gae", **changes))))
    policy, critic = (memory.lowered(64, role).args_info[0][3] for role in ("policy", "critic"))
    assert policy.twin.tokens.shape == (2, 128) and policy.values["top_ids"].shape == (2, 64, 4)
    assert critic.tokens.shape == (2, 64)


@pytest.mark.wide
def test_the_teacher_is_not_truncated_as_the_policy_is(make, other_model):
    result = fit(make(steps=1, rollout__top_k=2), train_data=ROWS)
    assert result.metrics[0]["teacher/kl"] == sampled_kl(result, lambda _: tiny.load(other_model))


def test_another_tokenizer_is_refused(make, other_model, tmp_path):
    file = shutil.copytree(other_model, tmp_path / "teacher") / "tokenizer.json"
    vocab = (saved := json.loads(file.read_text()))["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(saved))
    with pytest.raises(UserError, match=r"teacher\.name: .* has another tokenizer"):
        fit(make(teacher__name=f"a={other_model},{file.parent}"), train_data=ROWS)


SERVER = "http://127.0.0.1:1"  # each of these is refused before anything is sent


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher__name": ""}, "needs a teacher"),
        ({"teacher__name": "policy"}, "Give it a teacher.hint"),
        ({"teacher__hint": "{solution}"}, "names `solution`"),
        ({"teacher__hint": "{"}, "other braces doubled"),
        ({"teacher__name": "a=policy", "teacher__hint": "x"}, "no entry of teacher.name has the row's data_source"),
        ({"teacher__name": "c=policy,policy", "teacher__hint": "x"}, "no row has the data_source 'c'"),
        ({"teacher__name": "a=policy,a|b=policy", "teacher__hint": "x"}, "two entries teach the rows from 'a'"),
        ({"teacher__name": SERVER, "teacher__loss": "reverse_kl"}, "Set teacher.loss=sampled"),
        ({"teacher__name": SERVER, "rollout__temperature": 0.7}, "scores at temperature 1"),
        ({"teacher__name": SERVER, "rollout__urls": SERVER}, "would hold the policy's weights"),
        ({"loss__type": "online_dpo"}, "needs a policy gradient"),
        ({"loss__advantage": "group"}, "reward.functions is empty"),
        ({"loss__beta": 0.1, "loss__kl_in": "reward"}, "Set loss.kl_in=loss"),
        ({"rollout__max_refills": 1}, "this run has none"),
        ({"checkpoint__keep_best": True, "data__held_out": 2.0}, "this run has no reward"),
    ],
)
def test_a_mistake_is_named(make, changes, message):
    with pytest.raises(UserError, match=message):
        fit(make(**changes), train_data=ROWS)
