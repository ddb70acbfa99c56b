"""Each estimator's expected gradient, summed over every reply of a small vocabulary, against the KL's own."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_llm import get_config, losses
from jaxrl_llm.methods.advantages import ESTIMATORS
from jaxrl_llm.methods.method import Context, Reduction
from jaxrl_llm.methods.policy_gradient import policy_gradient
from jaxrl_llm.rollouts.episodes import Episode
from tests import tiny

VOCAB = 3
# Logits: of the first token, and of the second after each first one.
POLICY, REFERENCE, OLDER = np.random.default_rng(0).normal(size=(3, 1 + VOCAB, VOCAB)).astype(np.float32)


@jax.jit(static_argnums=1)
def every_reply(logits, length=1):
    """The logprob of each of its tokens."""
    table = jax.nn.log_softmax(logits)
    if length == 1:
        return table[0][:, None]
    return jnp.stack([jnp.repeat(table[0], VOCAB), table[1:].ravel()], -1)


@jax.jit(static_argnames="length")
def kl(p, q, length=1):
    p, q = (every_reply(x, length).sum(-1) for x in (p, q))
    return jnp.exp(p) @ (p - q)


def objective_of(name="grpo", **changes):
    loss = tiny.change(get_config(name), loss__beta=1.0, **{f"loss__{key}": x for key, x in changes.items()}).loss
    return losses.Objective(**{field.name: loss[field.name] for field in dataclasses.fields(losses.Objective)})


def assert_gradient(got, of):
    np.testing.assert_allclose(got, jax.jit(jax.grad(of))(POLICY), atol=2e-6)


def in_the_loss(loss, old):
    def expected(logits):
        given = {"old_logprobs": every_reply(old), "ref_logprobs": every_reply(REFERENCE)}
        inputs = losses.LossInputs.from_padded(every_reply(logits), np.zeros(VOCAB), np.ones((VOCAB, 1)), **given)
        return (jnp.exp(every_reply(old)) * loss(inputs)[0]).sum()

    return jax.jit(jax.value_and_grad(expected))(POLICY)


def in_the_reward(objective, length=1, old=POLICY, sampler=POLICY):
    """Over every group of two replies, whose only reward is the penalty."""
    given = {name: np.asarray(every_reply(x, length)) for name, x in {"policy": old, "reference": REFERENCE}.items()}
    drawn = np.asarray(every_reply(sampler, length))
    groups = np.array(list(itertools.product(range(len(drawn)), repeat=2)))
    replies, ones = groups.ravel(), [1] * length
    alike = {"row": None, "reward": 0.0, "prompt_ids": [0], "finish_reason": "stop", "text": ""}
    alike |= dict.fromkeys(("completion_ids", "loss_mask", "sampler_logprobs", "policy_versions"), ones)
    episodes = [[Episode(group=n, **alike) for _ in range(2)] for n in range(len(groups))]
    method = policy_gradient(objective=objective, estimator=ESTIMATORS[objective.advantage], reduce=Reduction())
    examples = method.prepare(episodes, Context(lambda role, _: given[role][replies]))
    advantages = np.stack([example.values["advantages"] for example in examples])

    def expected(logits):
        inputs = losses.LossInputs.from_padded(
            every_reply(logits, length)[replies],
            advantages,
            np.ones(advantages.shape),
            old_logprobs=given["policy"][replies],
            sampler_logprobs=drawn[replies],
        )
        per_group = losses.policy_loss(inputs, objective)[0].reshape(len(groups), -1).sum(-1) / 2
        return np.exp(drawn.sum(-1)[groups].sum(-1)) @ per_group

    return jax.jit(jax.grad(expected))(POLICY)


@pytest.mark.parametrize("old", [POLICY, OLDER], ids=["on policy", "off policy"])
@pytest.mark.parametrize("options", [{}, *({"kl_estimator": name} for name in ("k1", "k2", "k3"))], ids=str)
def test_in_the_loss_each_estimator_follows_the_kl_from_the_policy_to_the_reference(options, old):
    value, gradient = in_the_loss(lambda inputs: losses.grpo_loss(inputs, beta=1.0, **options), old)
    assert_gradient(gradient, lambda p: kl(p, REFERENCE))
    assert options.get("kl_estimator") == "k2" or value == pytest.approx(float(kl(POLICY, REFERENCE)), abs=1e-6)


@pytest.mark.parametrize("preset", losses.PRESETS)
def test_every_presets_kl_in_the_loss_does(preset):
    objective = objective_of(type=preset, kl_in="loss")
    assert_gradient(in_the_loss(lambda x: losses.policy_loss(x, objective), OLDER)[1], lambda p: kl(p, REFERENCE))


@pytest.mark.parametrize(
    ("estimator", "follows"),
    [("k1", lambda p: 0 * p.sum()), ("k2", lambda p: kl(p, REFERENCE)), ("k3", lambda p: kl(REFERENCE, p))],
)
def test_without_the_ratio_only_k2_does(estimator, follows):
    options = {"beta": 1.0, "kl_estimator": estimator, "kl_times_ratio": False}
    assert_gradient(in_the_loss(lambda inputs: losses.grpo_loss(inputs, **options), POLICY)[1], follows)


@pytest.mark.parametrize("sampler", [POLICY, OLDER], ids=["on policy", "an older sampler"])
@pytest.mark.parametrize("name", ["rloo", "grpo"])
def test_in_the_reward_the_default_follows_the_kl_of_whole_replies(name, sampler):
    unbiased = {"advantage": "leave_one_out", "correction": "sequence_truncate", "correction_cap": 1e3}
    gradient = in_the_reward(objective_of(name, kl_in="reward", **unbiased), length=2, sampler=sampler)
    assert_gradient(gradient, lambda p: kl(p, REFERENCE, length=2))


def half_square(p):
    return jnp.exp(every_reply(p)).ravel() @ jnp.square(every_reply(p) - every_reply(REFERENCE)).ravel() / 2


@pytest.mark.parametrize("sampler", [POLICY, OLDER], ids=["on policy", "an older sampler"])
@pytest.mark.parametrize(
    ("estimator", "follows"),
    [("k2", lambda p: half_square(p) - kl(p, REFERENCE)), ("k3", lambda p: kl(p, REFERENCE) - kl(REFERENCE, p))],
)
def test_in_the_reward_k2_and_k3_follow_the_difference_of_two_divergences(estimator, follows, sampler):
    objective = objective_of("rloo", kl_estimator=estimator, correction="sequence_truncate", correction_cap=1e3)
    assert_gradient(in_the_reward(objective, sampler=sampler), follows)


def test_in_a_steps_later_updates_the_reward_keeps_the_penalty_of_its_start():
    gradient = in_the_reward(objective_of("rloo", clip_low=1.0, clip_high=1e3), length=2, old=OLDER, sampler=OLDER)
    assert_gradient(gradient, lambda p: kl(p, REFERENCE, length=2) - kl(p, OLDER, length=2))


def slopes(log_ratios, loss, advantage=0.0, **others):
    """Of tokens whose logprob is -200 + `log_ratios`."""

    def total(logprobs):
        given = {name: jnp.full(logprobs.shape, value) for name, value in others.items()}
        return loss(losses.LossInputs.from_padded(logprobs, [advantage], np.ones(logprobs.shape), **given))[0].sum()

    return np.asarray(jax.jit(jax.grad(total))(np.float32([log_ratios]) - 200))[0]


FAR = [-150.0, -25, -20, -19.5, -15, -1, 1, 15, 25, 150]


def test_far_from_the_reference_the_default_gradient_is_the_log_ratio():
    got = slopes(FAR, lambda inputs: losses.grpo_loss(inputs, beta=1.0), ref_logprobs=-200.0)
    np.testing.assert_allclose(got, FAR, rtol=1e-6)


def test_far_from_the_reference_k3_alone_is_bounded_and_pulls_towards_it():
    got = slopes(FAR, lambda x: losses.grpo_loss(x, beta=1.0, kl_times_ratio=False), ref_logprobs=-200.0)
    np.testing.assert_allclose(got, 1 - np.exp(-np.maximum(FAR, -20)), rtol=1e-5)


@pytest.mark.parametrize("loss", [losses.grpo_loss, losses.rloo_loss])
def test_a_bad_reply_that_became_far_likelier_is_still_pushed_down(loss):
    assert slopes([25.0], loss, advantage=-1.0, old_logprobs=-200.0) == pytest.approx([np.exp(20)], rel=1e-5)
