"""Against values worked by hand. tests/peers/test_merges.py compares whole models with mergekit's."""

import tracemalloc

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from jaxrl_llm.models import merges
from jaxrl_llm.models.average import Recipe


def tensor(values, size=2):
    values = np.array(values, np.float32)
    return lambda: (values[start : start + size] for start in range(0, len(values), size))


def whole(pieces):
    return np.concatenate(list(pieces))


def test_slerp_follows_the_arc_and_else_the_line():
    assert whole(merges.slerp(tensor([2, 0, 0]), tensor([0, 0, 2]), 1 / 3)) == pytest.approx([3**0.5, 0, 1])
    assert whole(merges.slerp(tensor([1, 2, 3]), tensor([3, 6, 9]), 0.5)) == pytest.approx([2, 4, 6])


@hypothesis.given(
    st.lists(st.sampled_from([0, 1, -1, 1.0001]) | st.floats(-9, 9, width=32), min_size=1, max_size=30),
    st.floats(0.01, 1),
    st.integers(1, 9),
)
def test_trimming_keeps_what_a_stable_sort_would(values, density, size):
    values, expected = np.array(values, np.float32), np.zeros(len(values))
    kept = np.argsort(-abs(values), kind="stable")[: max(int(density * len(values)), 1)]
    expected[kept] = values[kept]
    assert whole(merges.trimmed(tensor(values, size), density)).tolist() == expected.tolist()


def test_ties_by_hand():
    """Trimmed, the changes are [4, -2, 0, 0] and [-1, -6, 0, 0]. With weights of 1 and 3, the signs are + and -."""
    tensors = tensor([14, 8, 11, 10]), tensor([9, 4, 10, 10.5]), tensor([10] * 4)
    assert whole(Recipe("ties", [0.25, 0.75], 0.5, 2.0, 0).merge("x", tensors)).tolist() == [18, 0, 10, 10]


def test_dare_keeps_its_share_and_the_norm_and_depends_on_seed_model_and_tensor_alone():
    def merged(seed=0, name="x", shares=(1, 0), size=999):
        tensors = [tensor(np.full(10_000, value), size) for value in (1, 1, 0)]
        return whole(Recipe("dare_linear", shares, 0.2, 1.0, seed).merge(name, tensors))

    first = merged()
    assert (first > 0).mean() == pytest.approx(0.2, abs=0.015) and first.sum() == pytest.approx(10_000)
    assert (first == merged(size=64)).all()
    for other in (merged(seed=1), merged(name="y"), merged(shares=(0, 1))):
        assert (first * other > 0).mean() == pytest.approx(0.04, abs=0.01)


@pytest.mark.parametrize("method", ["linear", "slerp", "ties", "dare_ties"])
def test_memory_does_not_grow_with_a_tensor(method):
    def peak(count):
        pieces = np.random.default_rng(0).normal(size=(3, 2**14)).astype(np.float32)
        tensors = [lambda x=x: (x.copy() for _ in range(count)) for x in pieces[: 2 + ("ties" in method)]]
        tracemalloc.start()
        assert sum(map(len, Recipe(method, [0.5, 0.5], 0.5, 1.0, 0).merge("x", tensors))) == count * 2**14
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(40) < 1.2 * peak(4)
