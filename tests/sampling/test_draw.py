import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_llm import UserError
from jaxrl_llm.models.head import Draws, logprobs_and_entropy
from jaxrl_llm.sampling.jax.draw import draw
from jaxrl_llm.sampling.sampler import SamplingParams

DRAWS = 20_000
wide = functools.partial(pytest.param, marks=pytest.mark.wide)


def draws(logits, **options):
    sampling, keys = SamplingParams(samples=1, max_new_tokens=1, **options), jax.random.split(jax.random.key(0), DRAWS)
    return jax.device_get(jax.jit(jax.vmap(lambda key: draw(key, jnp.asarray(logits), 0, 0, sampling)))(keys))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [40, 30, 15, 10, 5]),
        wide({"temperature": 0.5}, [1600, 900, 225, 100, 25]),
        ({"temperature": 0.0}, [1, 0, 0, 0, 0]),
        wide({"top_k": 3}, [40, 30, 15, 0, 0]),
        wide({"top_k": 5000}, [40, 30, 15, 10, 5]),
        wide({"top_p": 0.9}, [40, 30, 15, 10, 0]),
        wide({"top_p": 0.01}, [1, 0, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [40, 30, 0, 0, 0]),  # 70 of the 85 that top-k leaves is enough
        wide({"min_p": 0.3}, [40, 30, 15, 0, 0]),
        ({"min_p": 0.3, "temperature": 0.5}, [1600, 900, 0, 0, 0]),
        ({"min_p": 0.3, "top_p": 0.8}, [40, 30, 0, 0, 0]),  # min-p comes first
    ],
)
def test_tokens_follow_the_distribution(options, weights):
    ids = [599, 3, 255, 256, 4]  # within and across blocks of the vocabulary
    logits = np.full(600, -1e9, np.float32)
    logits[ids] = np.log([40, 30, 15, 10, 5])
    tokens, logprobs, kept, _ = draws(logits, **options)
    counts, p = np.bincount(tokens, minlength=600)[ids], np.array(weights) / sum(weights)
    assert counts.sum() == DRAWS
    assert (abs(counts - DRAWS * p) <= 4 * np.sqrt(DRAWS * p * (1 - p))).all()
    if options.get("temperature") != 0:
        assert np.exp(logprobs) == pytest.approx(p[[ids.index(token) for token in tokens]], rel=1e-5)
    if options.keys() <= {"temperature"}:
        assert kept is None
    else:
        assert set(kept) == {600 if all(weights) else np.count_nonzero(weights)}


def test_sampler_and_trainer_temper_a_logprob_alike():
    tokens, logprobs, *_ = draws([2.0, 0.0], temperature=0.5)
    weight, target = jnp.array([[2.0], [0.0]]), jnp.zeros((1, 1), int)
    trainer, _ = logprobs_and_entropy(jnp.ones((1, 1, 1)), weight, Draws(target, 0.5), jnp.int32(1))
    assert [logprobs[tokens == 0][0], trainer[0, 0]] == pytest.approx([-0.01815] * 2, abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"top_k": -1}, {"top_p": 0.0}, {"top_p": 90}, {"min_p": 1.5}, {"temperature": float("nan")}, {"samples": 0}],
    ids=str,
)
def test_settings_that_describe_no_distribution_are_refused(options):
    with pytest.raises(UserError, match="Can't sample"):
        SamplingParams(**{"samples": 1, "max_new_tokens": 1} | options)
