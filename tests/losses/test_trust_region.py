import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_llm import get_config, losses
from tests import tiny

# A rare token that has grown a hundredfold, a common one that has fallen by a quarter, and one that has risen.
SAMPLED, NOW = np.log([1e-4, 0.99, 0.3]), np.log([1e-2, 0.74, 0.45])


@pytest.mark.parametrize(
    ("divergence", "delta", "if_good", "if_bad"),
    [
        ("tv", 0.2, [1, 1, 1], [1, 0, 1]),  # they have moved by 0.0099, 0.25 and 0.15
        ("tv", 0.1, [1, 1, 0], [1, 0, 1]),
        ("kl", 0.05, [1, 1, 1], [1, 0, 1]),  # and by 0.00949, 0.2556 and 0.0472
        ("kl", 0.047, [1, 1, 0], [1, 0, 1]),
        ("kl", 0.009, [0, 1, 0], [1, 0, 1]),
        ("kl", 0.256, [1, 1, 1], [1, 1, 1]),
    ],
)
def test_only_a_push_further_out_is_masked(divergence, delta, if_good, if_bad):
    for sign, expected in ((1, if_good), (-1, if_bad)):
        assert losses.dppo_mask(NOW, SAMPLED, np.full(3, sign), divergence, delta=delta).tolist() == expected


def test_a_certain_token_has_a_finite_divergence():
    found = losses.dppo_mask(jnp.array([0.0, -1.0, 0.0]), jnp.array([0.0, 0.0, -1.0]), jnp.array([1.0, -1, 1]), "kl")
    assert found.tolist() == [True, False, False]


@pytest.mark.parametrize("moved_in", ["the step's updates", "the sampler's lag"])
def test_the_preset_follows_the_ratio_to_the_sampler_up_to_20(moved_in):
    is_lag = "lag" in moved_in
    keys = tiny.change(get_config(), loss__type="dppo", rollout__max_lag=int(is_lag)).loss
    objective = losses.Objective(**{name: keys[name] for name in vars(losses.Objective())})

    def loss(logprobs):
        older = {"sampler_logprobs" if is_lag else "old_logprobs": np.stack([SAMPLED] * 2)}
        inputs = losses.LossInputs.from_padded(logprobs, [2.0, -1.0], np.ones((2, 3)), **older)
        values, metrics = losses.policy_loss(inputs, objective)
        return values.sum(), metrics["dppo/masked"]

    gradient, masked = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(np.stack([NOW] * 2)))
    np.testing.assert_allclose(gradient, [[-40, -2 * 0.74 / 0.99, -3], [20, 0, 1.5]], rtol=1e-5)
    assert masked.sum() == 1 and tiny.change(get_config(), loss__dppo_mask="kl").loss.dppo_delta == 0.05
