import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_llm import losses

MASK = np.array([[1, 1, 1], [1, 1, 0]], bool)
LOG_RATIOS = np.log([[3.0, 1.0, 0.25], [1.5, 2.0, np.nan]], dtype=np.float32)
ADVANTAGES = np.array([2.0, -1.0])
BY_HAND = {
    "none": [1, 1, 1, 1, 1],
    "token_truncate": [2.5, 1, 0.5, 1.5, 2],
    "token_mask": [0, 1, 0, 1.5, 2],
    "sequence_truncate": [0.75, 0.75, 0.75, 2.5, 2.5],
    "sequence_mask": [0.75, 0.75, 0.75, 0, 0],
}


def inputs(logprobs, log_ratios=LOG_RATIOS):
    sampler = jax.lax.stop_gradient(logprobs) - log_ratios
    return losses.LossInputs.from_padded(logprobs, ADVANTAGES, MASK, sampler_logprobs=sampler, ref_logprobs=sampler)


@jax.jit(static_argnums=0)
def loss_and_gradient(objective, log_ratios=LOG_RATIOS):
    def loss(logprobs):
        return losses.policy_loss(inputs(logprobs, log_ratios), objective)[0].sum()

    return jax.value_and_grad(loss)(-jnp.ones((2, 3)))


@pytest.mark.parametrize("mode", BY_HAND)
def test_weights_worked_by_hand(mode):
    weights, _ = jax.jit(lambda: losses.sampler_correction(inputs(-jnp.ones((2, 3))), mode, floor=0.5, cap=2.5))()
    np.testing.assert_allclose(np.asarray(weights)[MASK], BY_HAND[mode], rtol=1e-5)


@pytest.mark.parametrize("mode", BY_HAND)
@pytest.mark.parametrize("preset", ["grpo", "rloo", "gspo", "cispo"])
def test_a_weight_scales_its_own_tokens_gradient_and_not_the_kl(preset, mode):
    options = {
        "correction": mode,
        "correction_floor": 0.5,
        "correction_cap": 2.5,
        "kl_in": "loss",
        "kl_estimator": "k1",
        "kl_times_ratio": False,
    }
    _, gradient = jax.device_get(loss_and_gradient(dataclasses.replace(losses.PRESETS[preset], beta=0.1, **options)))
    np.testing.assert_allclose(gradient[MASK], np.multiply([-2, -2, -2, 1, 1], BY_HAND[mode]) + 0.1, rtol=1e-5)
    assert gradient[1, 2] == 0


def test_the_loss_is_weighted_too():
    loss, _ = loss_and_gradient(losses.Objective(correction="token_truncate"))
    assert loss == pytest.approx(-2 * (2 + 1 + 0.25) + (1.5 + 2))


@given(st.sampled_from(list(BY_HAND)), st.lists(st.floats(-80, 80), min_size=6, max_size=6))
def test_the_gradient_is_within_the_cap_of_the_uncorrected_one(mode, log_ratios):
    loss, gradient = loss_and_gradient(losses.Objective(correction=mode), np.reshape(log_ratios, (2, 3)))
    share = np.asarray(gradient) / -ADVANTAGES[:, None]
    assert np.isfinite(loss) and ((share >= 0) & (share <= 2)).all()
