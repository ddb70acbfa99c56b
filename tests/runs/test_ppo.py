"""Where a critic starts and is kept, its warm-up, and the adaptive KL weight."""

import gc
import itertools
import shutil
import threading

import jax
import numpy as np
import pytest

from jaxrl_llm import Rollouts, UserError, fit
from jaxrl_llm.training.grad_fn import GradFn
from tests import offline, tiny

wide = pytest.mark.wide
FAST = {"critic__learning_rate": 0.01, "optimizer__learning_rate": 0.01}
RUN = FAST | {"steps": 4, "critic__warmup_steps": 2, "checkpoint__keep_every": 1}
RUN |= {"loss__beta": 0.1, "loss__kl_target": 1e-3, "loss__kl_horizon": 32}


def ppo(model, workdir, **changes):
    return tiny.config(model, workdir, "ppo", **RUN | changes)


@pytest.fixture(scope="module")
def left_alone(model_folder, tmp_path_factory):
    return fit(ppo(model_folder, tmp_path_factory.mktemp("run")))


def column(result, name):
    return [line.get(name) for line in result.metrics]


def assert_same_run(ours, expected):
    assert tiny.untimed(ours.metrics) == tiny.untimed(expected.metrics)
    assert all(tiny.same_weights(ours.workdir / name, expected.workdir / name) for name in ("export", "critic"))


def test_the_critic_warms_up_alone_and_the_kl_weight_follows_its_target(left_alone):
    assert [norm > 0 for norm in column(left_alone, "grad_norm")] == [False, False, True, True]
    assert all(column(left_alone, "critic/grad_norm")) and column(left_alone, "skipped_steps")[-1] == 0
    assert column(left_alone, "critic/learning_rate") == pytest.approx([0.01] * 4)
    first, *_, last = column(left_alone, "critic/value")
    assert first == 0 and last > 0.1  # towards the rewards' mean
    # The policy first moves in step 3. 16 episodes are half the horizon, so the weight then changes by a tenth.
    assert column(left_alone, "kl/episode")[:3] == pytest.approx([0, 0, 0], abs=1e-5)
    assert column(left_alone, "kl/beta") == pytest.approx([0.1, 0.1, 0.1, 0.09])


@pytest.mark.wide
@pytest.mark.parametrize("offload", ["critic", "", "optimizer"])
def test_a_resume_within_the_warm_up_is_the_same_run(left_alone, model_folder, tmp_path, offload):
    shutil.copytree(left_alone.workdir, run := tmp_path / "run")
    for step in (2, 3, 4):
        shutil.rmtree(run / "checkpoints" / str(step))

    class OnDevices(list):
        def log(self, step, metrics):
            gc.collect()
            self.append(sum(x.shape == (1, 32) and x.sharding.memory_kind == "device" for x in jax.live_arrays()))

        def close(self): ...

    resumed = fit(ppo(model_folder, run, memory__offload=offload), loggers=[heads := OnDevices()])
    assert resumed.steps_trained == 3 and heads[-1] == {"critic": 0, "optimizer": 1, "": 3}[offload]
    if not offload:
        assert_same_run(resumed, left_alone)
    for name in ("export", "critic"):  # an offloaded update is other programs, which round otherwise
        assert tiny.relative_error(tiny.tensors(run / name), tiny.tensors(left_alone.workdir / name)) < 1e-4
    assert column(resumed, "kl/beta") == column(left_alone, "kl/beta")


@wide
@pytest.mark.parametrize("lora", [{}, offline.LORA], ids=["full", "lora"])
def test_a_critic_starts_from_a_reward_model_a_checkpoint_or_an_export(model_folder, other_model, tmp_path, lora):
    def start(name, origin):
        critic = fit(ppo(model_folder, tmp_path / name, steps=0, critic__name=str(origin), **lora)).workdir / "critic"
        return tiny.tensors(critic)

    judge = fit(offline.config("reward_model", other_model, tmp_path / "judge", **lora), train_data=offline.rows("dpo"))
    earlier = fit(ppo(model_folder, tmp_path / "earlier", steps=2, critic__name=str(judge.export), **lora)).workdir
    for n, (origin, expected) in enumerate(
        [
            (judge.export, judge.export),
            (judge.workdir / "2", judge.export),
            (earlier / "2", earlier / "critic"),
            (earlier / "critic", earlier / "critic"),
        ]
    ):
        assert tiny.relative_error(start(str(n), origin), tiny.tensors(expected)) < 1e-6
    assert tiny.relative_error(tiny.tensors(earlier / "critic"), tiny.tensors(judge.export)) > 1e-3
    fresh = start("other", other_model)
    assert not fresh.pop("score.weight").any() and tiny.relative_error(fresh, tiny.tensors(other_model)) == 0


def test_a_folder_named_critic_is_not_replaced(model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path / "critic")
    for name, message in (("", "has a critic but no checkpoint"), (tmp_path / "critic", "the run ends by replacing")):
        with pytest.raises(UserError, match=message):
            fit(ppo(model_folder, tmp_path, critic__name=str(name)))


@wide
def test_a_fork_that_names_another_critic_gets_it(left_alone, model_folder, tmp_path):
    slow = fit(ppo(model_folder, tmp_path / "slow", steps=2, critic__learning_rate=1e-5))
    first = fit(ppo(model_folder, tmp_path / "a", steps=1, critic__name=f"{left_alone.workdir}/2"))
    forked = {"critic__name": f"{slow.workdir}/2", "checkpoint__fork": f"{first.workdir}/1", "steps": 2}
    second = fit(ppo(model_folder, tmp_path / "b", **forked))
    assert second.metrics[-1]["critic/value"] < 0.01 < first.metrics[-1]["critic/value"]


@wide
def test_online_dpos_gap_is_from_before_the_steps_updates(model_folder, tmp_path):
    result = fit(tiny.config(model_folder, tmp_path, "online_dpo", batch__epochs=2, optimizer__learning_rate=0.01))
    assert max(column(result, "rollout/logprob_gap")) < 1e-4 < min(column(result, "kl"))


@wide
def test_a_fork_gains_or_drops_a_critic(left_alone, model_folder, tmp_path):
    grpo = fit(tiny.config(model_folder, tmp_path / "grpo", steps=5, checkpoint__fork=f"{left_alone.workdir}/4"))
    assert "critic/loss" not in grpo.metrics[-1] and not (grpo.workdir / "critic").exists()
    again = fit(ppo(model_folder, tmp_path / "ppo", steps=8, checkpoint__fork=f"{grpo.workdir}/5"))
    assert column(again, "critic/value")[-3] == 0 and [x > 0 for x in column(again, "grad_norm")[-3:]] == [0, 0, 1]


@wide
@pytest.mark.parametrize(
    "change",
    [
        {"critic__gamma": 0.9},
        {"critic__gae_lambda": 0.5},
        {"critic__whiten": False},
        {"critic__value_clip": 1e-3},
        {"critic__learning_rate": 0.02},
        {"loss__kl_target": 0.0},
    ],
    ids=str,
)
def test_each_option_changes_the_policy(change, model_folder, tmp_path):
    common = {"steps": 3, "critic__warmup_steps": 0, "batch__epochs": 2}
    plain, changed = (fit(ppo(model_folder, tmp_path / str(bool(x)), **common | x)) for x in ({}, change))
    assert not tiny.same_weights(plain.export, changed.export)


@wide
@pytest.mark.parametrize("name", ["ppo", "online_dpo"])
def test_an_episode_without_a_reward_is_not_trained_on(model_folder, tmp_path, name):
    config = tiny.config(model_folder, tmp_path, name, steps=1)
    result = fit(config, rewards=lambda completions: [None, 1.0, 0.0, None] * 4)
    advantages = np.array([episode["advantage"] for episode in tiny.rollouts(result.workdir)]).reshape(4, 4)
    assert (np.sign(advantages) == [0, 1, -1, 0]).all() and result.metrics[-1]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ppo", {"critic__name": "./nowhere"}, r"critic\.name: .*nowhere"),
        ("ppo", {"loss__kl_target": 1.0}, "loss.beta above 0"),
        ("grpo", {"loss__kl_target": 1.0, "loss__beta": 0.1}, "loss.kl_in=reward"),
        ("online_dpo", {"loss__beta": 0.0}, "a loss.beta above 0"),
        ("online_dpo", {"rollout__group_size": 1}, "group_size of at least 2"),
        ("online_dpo", {"rollout__max_new_tokens": 64}, "2 x rollout.max_new_tokens = 128"),
    ],
)
def test_a_mistake_is_named(model_folder, tmp_path, name, change, message):
    with pytest.raises(UserError, match=message):
        fit(tiny.config(model_folder, tmp_path, name, **change))


APART = {"critic__devices": 2, "optimizer__name": "sgd", "batch__minibatches": 2, "critic__warmup_steps": 1, "steps": 3}


@wide
@pytest.mark.parametrize(
    "more",
    [
        {},
        offline.LORA | {"critic__devices": 1, "mesh__data": -1, "memory__offload": "critic"},
        {"mesh__tensor": 2, "critic__name": "other"},
    ],
)
def test_a_critic_on_its_own_devices_trains_at_the_same_time_and_to_the_same_weights(
    model_folder, other_model, tmp_path, monkeypatch, more
):
    options = APART | more | ({"critic__name": str(other_model)} if "critic__name" in more else {})
    shared = fit(ppo(model_folder, tmp_path / "shared", **options | {"critic__devices": 0}))
    both, call, devices = threading.Barrier(2, timeout=120), GradFn.__call__, []

    def meeting(self, model, examples):
        devices.append({device.id for weight in model.params.values() for device in weight.sharding.device_set})
        if len(devices) > 2:  # after the critic's warm-up
            both.wait()
        return call(self, model, examples)

    monkeypatch.setattr(GradFn, "__call__", meeting)
    apart, own = fit(ppo(model_folder, tmp_path / "apart", **options)), 4 - options["critic__devices"]
    assert sorted(map(sorted, devices)) == [[*range(own)]] * 4 + [[*range(own, 4)]] * 6
    for ours, expected in zip(tiny.untimed(apart.metrics), tiny.untimed(shared.metrics), strict=True):
        assert ours == pytest.approx(expected, rel=1e-3, abs=1e-5)
    for name in ("export", "critic"):
        assert tiny.relative_error(*(tiny.tensors(x.workdir / name) for x in (apart, shared))) < 1e-4


def test_a_run_that_loses_its_servers_during_a_pass_is_saved_with_the_critic_apart(
    model_folder, tmp_path, monkeypatch, capsys
):
    call = GradFn.__call__

    def stranding(self, model, examples):
        if model.spec.arch.scorer:
            return call(self, model, examples)
        with monkeypatch.context() as patch:
            patch.setattr(Rollouts, "is_stranded", True)
            return call(self, model, examples)

    monkeypatch.setattr(GradFn, "__call__", stranding)
    result = fit(ppo(model_folder, tmp_path / "run", **APART | {"steps": 2}, checkpoint__keep_every=0))
    assert result.steps_trained == 2 and "Saved step 1." in capsys.readouterr().out


@wide
def test_a_run_with_the_critic_apart_is_saved_on_an_error_and_resumes_either_way(model_folder, tmp_path, monkeypatch):
    whole, call, calls = fit(ppo(model_folder, tmp_path / "whole", **APART)), GradFn.__call__, itertools.count()

    def failing(self, model, examples):
        if model.spec.arch.scorer and next(calls) == 4:
            raise MemoryError("in the critic's third step")
        return call(self, model, examples)

    config = ppo(model_folder, tmp_path / "run", **APART, checkpoint__keep_every=0)
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="third step"):
        patch.setattr(GradFn, "__call__", failing)
        fit(config)
    assert tiny.checkpoints(tmp_path / "run") == [2]
    shutil.copytree(tmp_path / "run", tmp_path / "moved")
    assert_same_run(fit(config), whole)
    moved = fit(tiny.change(config, workdir=str(tmp_path / "moved"), critic__devices=0))
    assert tiny.relative_error(*(tiny.tensors(x.workdir / "critic") for x in (moved, whole))) < 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"critic__devices": 4}, "leave the policy some"),
        ({"critic__devices": 1, "mesh__fsdp": 4}, "leaves 3 on each host"),
        ({"critic__devices": 1, "mesh__context": 3}, "is no multiple of"),
    ],
)
def test_devices_that_do_not_divide_are_refused(model_folder, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        fit(ppo(model_folder, tmp_path, **changes))
