"""Score centering by hand, and its expected gradient over every token of a small vocabulary."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_llm import losses

SAMPLER = np.array([0.5, 0.3, 0.1, 0.06, 0.04], np.float32)
POLICY = np.array([0.1, 0.65, 0.125, 0.075, 0.05], np.float32)  # in proportion to it after the first two


def gradients(top, advantages, sampler=SAMPLER, **options):
    """Of the logits, for each token that may be sampled."""

    def loss(logits):
        own, theirs, size = jax.nn.log_softmax(logits), jnp.log(sampler), len(sampler)
        older = {"sampler_logprobs": theirs[:, None], "old_logprobs": jnp.full((size, 1), -1.0)} if top else {}
        inputs = losses.LossInputs.from_padded(own[:, None], advantages, np.ones((size, 1)), **older)
        heads = (jnp.broadcast_to(x[: top or 1], (size, 1, top or 1)) for x in (own, theirs))
        inputs = dataclasses.replace(inputs, top_logprobs=next(heads), sampler_top_logprobs=next(heads))
        return losses.grpo_loss(inputs, score_centering=top, **options)[0][:, 0]

    return np.asarray(jax.jit(jax.jacobian(loss))(np.log(POLICY)))


def test_the_score_is_measured_from_the_samplers_mean():
    """A token's score is its one-hot less the policy, so centred it is its one-hot less the sampler."""
    np.testing.assert_allclose(gradients(2, np.full(5, 2.0)), -2 * (np.eye(5) - SAMPLER), atol=1e-6)
    np.testing.assert_allclose(SAMPLER @ gradients(0, np.ones(5)), POLICY - SAMPLER, atol=1e-6)  # the pull, without


def test_with_truncated_weights_by_hand():
    weights = np.array([0.2, 2, 1.25, 1.25, 1.25])
    scores = weights[:, None] * (np.eye(5) - POLICY)
    found = gradients(2, np.ones(5), correction="token_truncate")
    np.testing.assert_allclose(found, -(scores - SAMPLER @ scores), atol=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "options",
    [
        {"correction": "token_truncate", "correction_cap": 1.2, "correction_floor": 0.5},
        {"correction": "token_mask", "correction_floor": 0.5},
        {"correction": "token_mask", "correction_cap": 1.2},
        {"correction": "token_truncate", "dppo_mask": "tv", "surrogate": "cispo"},
    ],
)
def test_a_constant_advantage_pulls_nowhere_under_any_weights_or_mask(options, sign):
    found = gradients(2, np.full(5, sign, np.float32), **options)
    assert np.abs(found).max() > 0.05
    np.testing.assert_allclose(SAMPLER @ found, 0, atol=1e-6)


def test_tokens_that_the_sampler_could_not_draw_leave_it_finite_and_centred():
    sampler = np.array([0.7, 0.3, 0, 0, 0], np.float32)
    found = gradients(4, np.ones(5), sampler)[:2]
    np.testing.assert_allclose(found, sampler - np.eye(5)[:2], atol=1e-5)


def test_a_sequences_ratio_is_refused():
    with pytest.raises(ValueError, match="token by token"):
        gradients(2, np.ones(5), ratio="sequence_mean")
