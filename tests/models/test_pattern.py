import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl_llm.models.pattern import scan_layers


def scanned(kinds):
    """A layer appends its kind's digit, and those of kind 1 give no output. With how many were traced."""
    traced = []

    def step(kind, carry, number):
        traced.append(kind)
        return (carry * 10 + int(kind) + number) % 9973, None if kind == "1" else number

    return *scan_layers(step, list(kinds), jnp.int32(0), jnp.arange(len(kinds))), len(traced)


@settings(max_examples=8, deadline=None)
@given(st.lists(st.tuples(st.text("123", min_size=1, max_size=3), st.integers(1, 3)), min_size=1, max_size=3))
def test_layers_run_in_their_order(stretches):
    kinds, expected = "".join(pattern * count for pattern, count in stretches), 0
    for number, kind in enumerate(kinds):
        expected = (expected * 10 + int(kind) + number) % 9973
    carry, outputs, _ = scanned(kinds)
    assert carry == expected
    np.testing.assert_array_equal([] if outputs is None else outputs, [n for n, x in enumerate(kinds) if x != "1"])


@pytest.mark.parametrize(
    ("kinds", "traced"), [("2" * 80, 1), ("1112" * 8, 2), ("111" + "2" * 58, 2), ("11112" * 3 + "33334" * 4, 4)]
)
def test_depth_adds_nothing_to_compile(kinds, traced):
    assert scanned(kinds)[2] == traced
