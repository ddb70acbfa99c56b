import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_llm import losses
from jaxrl_llm.choices import WITH_REFERENCE, WITHOUT_REFERENCE

TYPES = WITH_REFERENCE + WITHOUT_REFERENCE
LENGTHS = {"chosen_length": 2.0, "rejected_length": 4.0}
logprob = st.floats(-5000, 0, width=32, allow_subnormal=False)


# Logprobs -2 and -6, against the reference's -4 and -4, at beta 0.5: the rewards are 1 and -1.
@pytest.mark.parametrize(
    ("loss_type", "options", "expected"),
    [
        ("sigmoid", {}, 0.126928),  # log(1 + e^-2)
        ("sigmoid", {"label_smoothing": 0.1}, 0.326928),  # 0.9 x 0.126928 + 0.1 x 2.126928
        ("robust", {"label_smoothing": 0.1}, -0.123072),  # (0.9 x 0.126928 - 0.1 x 2.126928) / 0.8
        ("ipo", {}, 0.25),  # (2/2 + 2/4 - 1)^2
        ("hinge", {}, 0.0),
        ("hinge", {"beta": 0.1}, 0.6),
        ("bco_pair", {}, 0.626523),  # 2 log(1 + e^-1)
        ("apo_zero", {}, 0.537883),  # 2 / (1 + e)
        ("apo_down", {}, 0.850262),  # 0.731059 + 0.119203
        ("sigmoid_norm", {}, 0.386871),  # log(1 + e^-0.75)
        ("cpo", {"beta": 0.25}, 0.313262),  # log(1 + e^-1)
        ("simpo", {"simpo_gamma": 1.25}, 1.313262),  # the margin is 0.5 x (-1 + 1.5); log(1 + e)
        ("orpo", {}, 0.200570),  # the odds are 0.581977 and 0.287217; 0.5 log(1 + 0.493520)
    ],
    ids=str,
)
def test_each_pair_loss_by_hand(loss_type, options, expected):
    loss, metrics = losses.dpo_loss(
        *jnp.array([-2.0, -6, -4, -4]), loss_type=loss_type, **{"beta": 0.5} | options, **LENGTHS
    )
    assert loss == pytest.approx(expected, abs=1e-5)
    assert metrics["accuracy"] == 1 and metrics["margin"] == metrics["chosen_reward"] - metrics["rejected_reward"]


@given(logprob, logprob)
def test_a_policy_that_is_its_reference_gives_ln_2(chosen, rejected):
    loss, metrics = losses.dpo_loss(*jnp.array([chosen, rejected] * 2))
    assert loss == pytest.approx(math.log(2)) and metrics["margin"] == 0 == metrics["accuracy"]


@jax.jit
def every_gradient(logprobs, lengths):
    def loss(logprobs, kind):
        return losses.dpo_loss(*logprobs, loss_type=kind, chosen_length=lengths[0], rejected_length=lengths[1])[0]

    return {kind: jax.value_and_grad(loss)(logprobs, kind) for kind in TYPES}


@given(st.tuples(logprob, logprob, logprob, logprob), st.tuples(st.integers(0, 500), st.integers(0, 500)))
def test_gradients_are_finite_spare_the_reference_and_never_raise_the_rejected(logprobs, lengths):
    for kind, (loss, gradient) in jax.device_get(every_gradient(np.array(logprobs), np.array(lengths, float))).items():
        assert np.isfinite([loss, *gradient]).all() and not gradient[2:].any(), kind
        assert gradient[1] >= 0 or kind == "ipo", kind  # which pulls back a margin that is over its target
        assert gradient[0] <= 0 or kind in ("ipo", "apo_down"), kind


def test_orpo_lowers_a_rejected_reply_that_is_certain():
    assert every_gradient(np.array([-2.0, 0, 0, 0]), np.ones(2))["orpo"][1][1] > 0


def test_pairs_are_independent_under_vmap():
    values = -(jnp.arange(24.0).reshape(4, 2, 3) ** 1.5)
    np.testing.assert_allclose(jax.vmap(losses.dpo_loss)(*values)[0], losses.dpo_loss(*values)[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: losses.dpo_loss(x, x), "needs ref_chosen"),
        (lambda x: losses.dpo_loss(x, x, loss_type="simpo"), "needs chosen_length"),
        (lambda x: losses.dpo_loss(x, x, x, x[:, None]), "one shape"),
        (lambda x: losses.dpo_loss(x, x, x, x, loss_type="dpo"), "Unknown loss_type"),
        (lambda x: losses.dpo_loss(x, x, x, x, label_smoothing=0.5), "below 0.5"),
        (lambda x: losses.dpo_loss(x, x, x, x, loss_type="hinge", label_smoothing=0.1), "no label_smoothing"),
        (lambda x: losses.dpo_loss(x, x, x, x, simpo_gamma=1.0), "is for simpo"),
        (lambda x: losses.kto_loss(x, x, x[:, None] > 0), "one shape"),
        (lambda x: losses.bradley_terry_loss(x, x, margin=x[:, None]), "one shape"),
        (lambda x: losses.distillation_loss(x, x[:1]), "one shape"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(jnp.zeros(3))


@pytest.mark.parametrize(("kind", "expected"), [("kto", [2 * 0.268941, 3 * 0.731059]), ("bco", [0.626523, 3.939785])])
def test_unpaired_losses_by_hand(kind, expected):
    """The log-ratio is 3 and the baseline 1, so z is 1 for the good reply and -1 for the bad."""

    def loss(logprobs, ref_logprobs, baseline):
        options = {"beta": 0.5, "desirable_weight": 2.0, "undesirable_weight": 3.0, "loss_type": kind}
        return losses.kto_loss(logprobs, ref_logprobs, jnp.array([True, False]), baseline=baseline, **options)

    arguments = jnp.full(2, -1.0), jnp.full(2, -4.0), 1.0
    values, metrics = jax.jit(loss)(*arguments)
    assert values.tolist() == pytest.approx(expected, abs=1e-5) and metrics["accuracy"].tolist() == [1, 0]
    own, reference, baseline = jax.device_get(jax.jit(jax.grad(lambda *x: loss(*x)[0].sum(), (0, 1, 2)))(*arguments))
    assert own[0] < 0 < own[1] and not reference.any() and baseline == 0


def test_bradley_terry_by_hand():
    loss, metrics = losses.bradley_terry_loss(jnp.array(2.5), jnp.array(0.5), margin=1.0, center_weight=0.1)
    assert loss == pytest.approx(0.313262 + 0.9, abs=1e-5) and metrics["margin"] == 2


@pytest.mark.parametrize(("kind", "expected"), [("forward_kl", 0.130812), ("reverse_kl", 0.143841)])
def test_distillation_by_hand(kind, expected):
    """The student has 1/2 and 1/2. At temperature 2 the teacher has 3/4 and 1/4. Neither allows the third token."""
    student, teacher = jnp.array([7.0, 7.0, -jnp.inf]), jnp.array([2 * math.log(3), 0.0, -jnp.inf])
    loss, (own, other) = jax.value_and_grad(losses.distillation_loss, (0, 1))(
        student, teacher, loss_type=kind, temperature=2.0
    )
    assert loss == pytest.approx(expected, abs=1e-5) and own[0] < 0 < own[1] and own[2] == 0 and not other.any()


@given(st.lists(st.floats(-200, 200, width=32), min_size=8, max_size=8), st.sampled_from(["forward_kl", "reverse_kl"]))
def test_a_kl_is_finite_never_negative_and_zero_from_itself(values, kind):
    student, teacher = np.array(values, np.float32).reshape(2, 4)
    assert -1e-5 < losses.distillation_loss(student, teacher, loss_type=kind) < 500
    assert losses.distillation_loss(student, student, loss_type=kind) == 0
