import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_llm import losses

NAN = float("nan")
each_left_out = jax.jit(jax.vmap(losses.leave_one_out_advantages))


@pytest.mark.parametrize("estimator", [losses.group_advantages, losses.leave_one_out_advantages])
def test_a_tied_group_gives_exact_zeros_and_a_finite_gradient(estimator):
    tied = np.full(6, 0.7, np.float32)
    assert not np.asarray(jax.jit(estimator)(tied)).any()
    assert np.isfinite(jax.jit(jax.grad(lambda r: estimator(r)[0]))(tied)).all()


def computed(function, *arguments, **options):
    """As one program, since each of its operations would else be compiled by itself."""
    return jax.jit(lambda: function(*arguments, **options))()


def test_values_worked_by_hand():
    left_out = computed(losses.leave_one_out_advantages, [0.7, 0.7, 0.7, 0.1])
    np.testing.assert_allclose(left_out, [0.2, 0.2, 0.2, -0.6], rtol=1e-6)
    np.testing.assert_array_equal(computed(losses.group_advantages, [-1, NAN, -3], scale=False), [1, 0, -1])
    scaled = computed(losses.group_advantages, [1, 0, 0, 0])
    np.testing.assert_allclose(scaled, np.array([3, -1, -1, -1]) / 4 / 0.5001, rtol=1e-6)


@pytest.mark.parametrize("estimator", [losses.group_advantages, losses.leave_one_out_advantages])
def test_group_size_one_is_refused(estimator):
    with pytest.raises(ValueError, match="group size"):
        estimator([[1.0], [0.0]])


@given(st.lists(st.one_of(st.just(NAN), st.integers(-800, 800).map(lambda n: n / 8)), min_size=5, max_size=5))
def test_advantages_match_float64_over_scored_samples(rewards):
    rewards = np.array(rewards)
    scored = ~np.isnan(rewards)
    grouped, left_out = np.zeros(5), np.zeros(5)
    if len(r := rewards[scored]) > 1:
        grouped[scored] = (r - r.mean()) / (r.std(ddof=1) + 1e-4)
        left_out[scored] = [r[i] - np.delete(r, i).mean() for i in range(len(r))]
    np.testing.assert_allclose(jax.jit(losses.group_advantages)(rewards), grouped, atol=1e-5)
    np.testing.assert_allclose(each_left_out(rewards[None])[0], left_out, atol=1e-4)


def test_whitened_returns_worked_by_hand():
    rewards = [[-0.5, 1.0, NAN], [-0.25, -0.25, 0.0], [0.0, NAN, 0.0]]
    mask = [[1, 1, 0], [1, 1, 1], [1, 1, 0]]
    returns = np.array([0.5, 1.0, -0.5, -0.25, 0.0])  # the last row's reward is missing
    a, b, c, d, e = (returns - returns.mean()) / (returns.std(ddof=1) + 1e-4)
    got = jax.jit(losses.whitened_returns)(np.array(rewards), np.array(mask))
    np.testing.assert_allclose(got, [[a, b, 0], [c, d, e], [0, 0, 0]], atol=1e-6)


def test_maxrl_by_hand():
    found = computed(losses.maxrl_advantages, [[1, 0, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0], [1, None, 0, None]])
    np.testing.assert_allclose(found, [[3, -1, -1, -1], [1 / 3, 1 / 3, 1 / 3, -1], [0] * 4, [1, 0, -1, 0]], atol=2e-5)


def test_gdpo_by_hand():
    """Each reward's advantages are 1, 0, -1 in some order, whatever its scale. The last completion has no score."""
    scores = [[[2, 1, 0, None]], [[100, 300, 200, None]]]
    totals = np.array([1 - 2, 0 + 2, -1 + 0, 0])
    np.testing.assert_allclose(computed(losses.gdpo_advantages, scores, [1, 2]), [totals / np.sqrt(3)], atol=2e-4)
