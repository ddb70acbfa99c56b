import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_llm import losses

NAN = float("nan")
gae = jax.jit(losses.gae)


def arrays(*rows):
    return map(np.array, rows)


def test_gae_worked_by_hand():
    """The errors are 0.9 x 0.4 - 0.5, 0.1 + 0.9 x 0.8 - 0.4 and 1 - 0.8, each with 0.45 of the next advantage."""
    advantages, returns = gae(*arrays([[0, 0.1, 1]], [[0.5, 0.4, 0.8]], [[1, 1, 1]]), gamma=0.9, gae_lambda=0.5)
    np.testing.assert_allclose(advantages, [[0.0895, 0.51, 0.2]], atol=1e-6)
    np.testing.assert_allclose(returns, [[0.5895, 0.91, 1.0]], atol=1e-6)


def test_gae_steps_over_observations_and_padding():
    rewards, values = [[0, NAN, 7, 0.1, 1, 7]], [[0.5, 9, NAN, 0.4, 0.8, 9]]
    advantages, returns = gae(*arrays(rewards, values, [[1, 0, 0, 1, 1, 0]]), gamma=0.9, gae_lambda=0.5)
    np.testing.assert_allclose(advantages, [[0.0895, 0, 0, 0.51, 0.2, 0]], atol=1e-6)
    np.testing.assert_allclose(returns, [[0.5895, 0, 0, 0.91, 1.0, 0]], atol=1e-6)


def test_a_missing_reward_leaves_its_sequence_out():
    advantages, _ = gae(*arrays([[0, NAN], [0, 1]], [[1, 1], [0, 0]], [[1, 1], [1, 1]]), gae_lambda=1.0)
    np.testing.assert_array_equal(advantages, [[0, 0], [1, 1]])


@given(st.integers(0, 1000), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_errors(seed, gamma, gae_lambda):
    random = np.random.default_rng(seed)
    rewards, values, mask = *random.normal(size=(2, 3, 9)), random.random((3, 9)) < 0.7
    advantages = np.asarray(gae(rewards, values, mask, gamma=gamma, gae_lambda=gae_lambda)[0])
    for ours, r, v, scored in zip(advantages, rewards, values, mask, strict=True):
        errors = r[scored] + gamma * np.r_[v[scored], 0][1:] - v[scored]
        expected = [errors[t:] @ (gamma * gae_lambda) ** np.arange(len(errors) - t) for t in range(len(errors))]
        np.testing.assert_allclose(ours[scored], expected, atol=1e-5)
        assert not ours[~scored].any()


def test_whitening_is_over_the_scored_tokens():
    np.testing.assert_allclose(
        losses.whiten(*arrays([[1, 2], [3, NAN]], [[1, 1], [1, 0]])), [[-1, 0], [1, 0]], atol=2e-4
    )


@pytest.mark.parametrize(
    ("value", "clip", "loss", "gradient"),
    [
        (0.1, 0.2, 0.405, -0.9),  # within the range
        (0.5, 0.2, 0.32, 0.0),  # past it, towards the return: held at 0.2
        (-0.5, 0.2, 1.125, -1.5),  # past it, the wrong way
        (3.0, 0.2, 2.0, 2.0),  # so far past the return that it is the worse again
        (0.5, 0.0, 0.125, -0.5),
    ],
)
def test_the_value_loss_worked_by_hand(value, clip, loss, gradient):
    """From an old value of 0, towards a return of 1."""
    (found, metrics), slope = jax.value_and_grad(losses.value_loss, has_aux=True)(value, 0.0, jnp.ones(()), clip=clip)
    assert (found, slope, metrics["clipped"]) == pytest.approx((loss, gradient, float(not gradient)))
