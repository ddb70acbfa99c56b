"""The public parts in loops that are not like the examples."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import UserError
from tests import tiny
from tests.matrix import cases

ROWS = [{"prompt": f"{n} and {n}", "answer": str(n)} for n in range(10)]


@pytest.fixture
def state(model_folder):
    return jrl.TrainState.create(tiny.load(model_folder), optax.sgd(1.0))


@pytest.fixture(scope="module")
def model(model_folder):
    return tiny.load(model_folder)


@pytest.fixture(scope="module")
def make_rollouts(model):
    sampler = jrl.JaxSampler(model)

    def make(order=0, **changes):
        options = {"rewards": [tiny.checksum], "batch_size": 2, "group_size": 4, "max_new_tokens": 8, "max_lag": 1}
        return jrl.Rollouts(sampler, jrl.load_prompts(ROWS, model.source.tokenizer, seed=order), **options | changes)

    return make


@pytest.mark.parametrize(
    "change",
    cases([{}, {"order": 1}, {"group_size": 2}, {"temperature": 0.5}, {"ignore_eos": True}], narrow=[{}, {"order": 1}]),
    ids=str,
)
def test_what_was_sampled_ahead_is_used_only_with_the_same_settings(make_rollouts, model, change):
    with make_rollouts() as before:
        before.next(model, version=1)
        position = before.get_state()
        position["pending"], _ = position["pending"](wait=True)
    with make_rollouts(**change) as resumed, make_rollouts(**change, max_lag=0) as fresh:
        resumed.set_state(json.loads(json.dumps(position)))
        fresh.next(model, version=1)
        ours, expected = (x.next(model, version=2) for x in (resumed, fresh))
    assert ours.metrics["rollout/lag"] == (0 if change else 1)
    for a, b in zip(ours.episodes, expected.episodes, strict=True):
        assert (a.prompt_ids, a.completion_ids, a.reward) == (b.prompt_ids, b.completion_ids, b.reward)


@pytest.mark.parametrize("was_ever_untied", [False, True])
def test_rewards_that_are_tied_from_the_start_get_one_warning(make_rollouts, model, caplog, was_ever_untied):
    def reward(completions, **_):
        return [float(n * (was_ever_untied and step == 1)) for n in range(len(completions))]

    with make_rollouts(rewards=[reward], max_lag=0) as rollouts:
        for step in range(1, 11):
            rollouts.next(model, version=step)
    assert caplog.text.count("In each of the first 16 groups") == (not was_ever_untied)


def test_an_evaluation_after_the_with_block_is_refused_and_does_not_hang(make_rollouts, model):
    with make_rollouts() as rollouts:
        evaluate = rollouts.evaluator(jrl.load_prompts(ROWS[:2], model.source.tokenizer))
    with pytest.raises(UserError, match="inside its with block"):
        evaluate(model, version=1)


class Position:
    def __init__(self, value):
        self.value = value

    def get_state(self):
        return self.value

    def set_state(self, state):
        self.value = state


def test_a_position_comes_back_as_it_was_at_the_last_whole_step(state, tmp_path):
    position = Position({"best": -np.inf, "mean": np.float32(0.5), "seen": np.arange(2), "step": 0})
    with pytest.raises(ZeroDivisionError), jrl.Run(tmp_path) as run:
        state = run.restore(state, position)
        for step in run.steps(3):
            position.value["step"] = step
            run.log(step, {"loss": None, "rate": 1 / (2 - step)})
            run.save(step, state, position)
    with jrl.Run(tmp_path) as run:
        run.restore(state, position)
    assert position.value == {"best": -np.inf, "mean": 0.5, "seen": [0, 1], "step": 1}


@pytest.mark.wide
def test_steps_and_versions_may_be_arrays(make_rollouts, state, tmp_path):
    with jrl.Run(tmp_path) as run, make_rollouts() as rollouts:
        state = run.restore(state, rollouts)
        run.log(state.step + 1, jrl.reward_metrics(rollouts.next(state.model, version=state.step)))
        run.save(state.step + 1, state, rollouts)
    assert tiny.checkpoints(tmp_path) == [1] and tiny.rollouts(tmp_path)[0]["policy_version"] == 0


def test_what_a_checkpoint_cannot_hold_is_refused_at_once(state, tmp_path):
    with jrl.Run(tmp_path / "a") as run, pytest.raises(UserError, match="a dict of plain data"):
        run.restore(state, Position({"seen": {1, 2}}))
    with jrl.Run(tmp_path / "b") as run, pytest.raises(UserError, match="A metric is one number, and loss is"):
        run.restore(state)
        run.log(1, {"loss": np.ones(2)})


def test_a_loop_that_would_not_resume_is_told_so(state, tmp_path, caplog):
    position = Position({})
    with jrl.Run(tmp_path) as run:
        state = run.restore(state, position)
        with pytest.raises(UserError, match="same states and positions as restore"):
            run.save(1, state)
        run.save(2, state, position)
        with pytest.raises(UserError, match="at step 2, and can't save step 1"):
            run.save(1, state, position)
        state.apply_gradients(jax.tree.map(jnp.ones_like, state.model.trainable))
    assert "The last update is in no checkpoint" in caplog.text
    with pytest.raises(UserError, match="one with block"), run:
        pass


@pytest.mark.wide
def test_the_groups_of_two_rollouts_stay_apart(make_rollouts, state, tmp_path):
    ones, zeros = (make_rollouts(rewards=[lambda completions, x=x: [x] * len(completions)]) for x in (1.0, 0.0))
    with jrl.Run(tmp_path) as run, ones, zeros:
        state = run.restore(state, ones, zeros)
        groups = ones.next(state.model, version=1) + zeros.next(state.model, version=1)
        run.save(1, state, ones, zeros)
    assert [(x["group"], x["reward"]) for x in tiny.rollouts(tmp_path)[::4]] == [(0, 1), (1, 1), (2, 0), (3, 0)]
    assert jrl.reward_metrics(groups)["reward/tied_groups"] == 1 and jrl.reward_metrics([]) == {}


def test_a_fork_may_add_a_state(state, model_folder, tmp_path):
    with jrl.Run(tmp_path / "parent") as run:
        run.save(1, run.restore(state).apply_gradients(jax.tree.map(jnp.ones_like, state.model.trainable)))
    states = {role: jrl.TrainState.create(tiny.load(model_folder), optax.sgd(1.0)) for role in ("policy", "critic")}
    with jrl.Run(tmp_path / "fork", fork=str(tmp_path / "parent" / "1")) as run:
        policy, critic = (x.model.params["norm.weight"] for x in run.restore(states).values())
    np.testing.assert_array_equal(policy, critic - 1)
