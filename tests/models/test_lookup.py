"""The gradient that a GPU gets for a lookup of rows or of a layer, run on the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_llm.models import decoder, lookup
from tests import tiny
from tests.training.test_grad_fn import make_examples, one_update

wide = functools.partial(pytest.param, marks=pytest.mark.wide)
RANDOM = np.random.default_rng(0)
INDICES = {
    "skewed": RANDOM.zipf(1.3, 1000) % 50,
    "runs of whole tiles": RANDOM.permutation(np.repeat([0, 3, 4, 49], [256, 767, 1, 256])),
    "some outside": RANDOM.integers(45, 55, 1000),
    "one": np.array([7]),
}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    for module in (lookup, decoder):
        monkeypatch.setattr(module, "platform", lambda: "gpu")


@pytest.mark.parametrize("name", INDICES)
def test_rows_that_share_an_index_are_summed_in_float32(name):
    indices, expected = INDICES[name], np.zeros((55, 3))
    d_rows = RANDOM.integers(100, size=(len(indices), 3))  # exact in bfloat16, unlike their sums
    np.add.at(expected, indices, d_rows)

    @jax.jit
    def gradient(table, indices, d_rows):
        return jax.vjp(lambda x: lookup.take_rows(x, indices, d_rows.dtype), table)[1](d_rows)[0]

    np.testing.assert_array_equal(gradient(np.ones((50, 3)), indices, d_rows.astype(jnp.bfloat16)), expected[:50])


@pytest.mark.parametrize(
    "options",
    [
        {"data": 2, "tensor": 2, "remat": "matmuls"},
        wide({"fsdp": 2, "context": 2, "remat": "attention"}),
        wide({"data": 2, "fsdp": 2, "remat": "none"}),
        wide({"accumulate_dtype": "bfloat16", "remat": "full"}),
    ],
    ids=str,
)
def test_the_update_is_that_of_jaxs_own_gradient(model_folder, options, monkeypatch):
    change, _ = one_update(model_folder, make_examples(), 512, **options)
    monkeypatch.undo()
    same_rounding = options if "accumulate_dtype" in options else {}  # a mesh changes nothing, and is slow to compile
    assert tiny.relative_error(change, one_update(model_folder, make_examples(), 512, **same_rounding)[0]) < 1e-4
