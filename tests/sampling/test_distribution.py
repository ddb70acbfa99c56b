"""The sampler and the trainer use one distribution, after a logits processor, top-k, top-p and min-p."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_llm as jrl
from jaxrl_llm import UserError
from jaxrl_llm.models.distribution import cutoff
from jaxrl_llm.models.head import Draws, logprobs_and_entropy
from tests import episodes, matrix, tiny

ROWS = [{"prompt": f"{n} and {n}"} for n in range(4)]
TOP_P = {"rollout__top_p": 0.8, "rollout__temperature": 0.7}


def processor(logits, previous_token, position):
    """Not linear, and it reads both: no token follows itself, and a turn's even places have even ids."""
    ids = jnp.arange(len(logits))
    is_allowed = (ids != previous_token) & ((position % 2 == 1) | (ids % 2 == 0))
    return jnp.where(is_allowed, 3 * jnp.tanh(logits / 2), -jnp.inf)


def nucleus(scores, top_p):
    """By sorting, as transformers does."""
    order = jnp.argsort(-scores)
    p = jax.nn.softmax(jnp.take_along_axis(scores, order, -1))
    is_kept = jnp.take_along_axis(p.cumsum(-1) - p < top_p, jnp.argsort(order), -1)
    return jax.nn.log_softmax(jnp.where(is_kept, scores, -jnp.inf))


def rollouts_of(model, rows=ROWS, **options):
    options = {"rewards": [tiny.checksum], "batch_size": len(rows), "group_size": 4, "max_new_tokens": 8} | options
    sampler = jrl.JaxSampler(model, cache_tokens=2048)  # few pages, among which a large group looks for its prompt
    return jrl.Rollouts(sampler, jrl.load_prompts(rows, model.source.tokenizer), **options)


@pytest.fixture(scope="module")
def model(model_folder):
    return tiny.load(model_folder)


def test_the_cutoff_is_that_of_a_sort():
    random, counts = np.random.default_rng(0), np.array([1, 2, 7, 500, 900, 1000])
    flat, ties = random.normal(size=1000), random.integers(-3, 3, 1000)
    neighbours = 1 + np.arange(1000) * 2.0**-23
    for scores in (flat, ties, neighbours, flat * 1e30, np.where(np.arange(1000) < 600, flat, -np.inf)):
        finite = np.sort(scores[np.isfinite(scores)].astype(np.float32))[::-1]
        found = jax.vmap(cutoff, (None, 0))(jnp.asarray(scores, jnp.float32), counts)
        assert found.tolist() == finite[np.minimum(counts, len(finite)) - 1].tolist()


@pytest.mark.parametrize("function", matrix.cases([None, processor], narrow=[processor]))
def test_the_head_scores_a_token_among_itself_and_the_likeliest_others(function):
    """Most targets are not among the likeliest, as after an update. The vocabulary is split over two devices."""
    random = np.random.default_rng(0)
    hidden, weight = (jnp.asarray(random.normal(size=size), jnp.float32) for size in ((2, 7, 8), (40, 8)))
    targets, kept = 2 * random.integers(20, size=(2, 7)), np.tile([1, 2, 3, 5, 17, 40, 99], (2, 1))
    context = targets + 1, random.integers(4, size=(2, 7))
    is_target, mix = targets[..., None] == np.arange(40), random.normal(size=(2, 2, 7))

    def dense(hidden, weight):
        scores = hidden @ weight.T
        scores = (jax.vmap(jax.vmap(function))(scores, *context) if function else scores) / 0.7
        rank = jnp.argsort(jnp.argsort(-jnp.where(is_target, jnp.inf, scores)))
        log_p = jax.nn.log_softmax(jnp.where((rank < kept[..., None]) & (scores > -jnp.inf), scores, -1e4))
        return (log_p * is_target).sum(-1), -(jnp.exp(log_p) * log_p).sum(-1)

    def ours(hidden, weight):
        return logprobs_and_entropy(hidden, weight, Draws(targets, 0.7, kept, function, context), jnp.int32(7), 3)

    def with_gradients(scorer):
        found, backward = jax.vjp(scorer, hidden, weight)
        return *found, *backward(tuple(jnp.asarray(mix, jnp.float32)))

    with jax.set_mesh(tiny.mesh(data=2, tensor=2)):
        compiled = jax.jit(with_gradients, static_argnums=0).lower(ours).compile()
        found = compiled()
    assert "f32[1,3,20]" in compiled.as_text() and ",3,40]" not in compiled.as_text()  # a chunk's logits on a device
    for a, b in zip(found, jax.jit(with_gradients, static_argnums=0)(dense), strict=True):
        np.testing.assert_allclose(a, b, atol=5e-5, equal_nan=False)


@pytest.mark.parametrize("function", matrix.cases([None, processor], narrow=[None]))
def test_the_gradient_is_that_of_the_expected_reward_by_enumeration(model, function):
    """Every completion of two tokens that top-p allows is weighed by the sampler's own probability of it."""
    options = {"temperature": 0.25, "top_p": 0.8, "logits_processor": function, "ignore_eos": True}
    with rollouts_of(model, ROWS[:1], group_size=4096, max_new_tokens=2, **options) as rollouts:
        [group] = rollouts.next(model, version=0)
    distinct = list({tuple(x.completion_ids): x for x in group}.values())
    chances, rewards = np.exp([sum(x.sampler_logprobs) for x in distinct]), [x.reward for x in distinct]
    assert len(distinct) > 4 and chances.sum() == pytest.approx(1, abs=1e-5)  # so none is missing
    examples = jrl.with_values(jrl.to_examples([distinct]), chance=chances, reward=rewards)

    def reinforce(outputs, batch, counts):
        return jnp.sum(batch.values["chance"] * batch.values["reward"] * outputs.logprobs), {}

    def expected_reward(logits, batch, counts):
        if function:
            logits = jax.vmap(function)(logits, batch.tokens[batch.sources], jnp.arange(len(logits)) % 2)
        logprobs = jnp.take_along_axis(nucleus(logits / 0.25, 0.8), batch.targets[:, None], -1)[:, 0]
        chance = jnp.exp(jnp.where(batch.mask, logprobs, 0).reshape(-1, 2).sum(-1))
        return jnp.sum(chance * batch.values["reward"][::2]), {}

    exact = jrl.make_grad_fn(expected_reward, micro_tokens=512, outputs=lambda x: x.hidden @ x.decoder.head().T)
    (expected, metrics), grad_fn = exact(model, examples), jrl.make_grad_fn(reinforce, micro_tokens=512)
    assert metrics["loss"] == pytest.approx(chances @ rewards, rel=1e-4)
    assert tiny.relative_error(grad_fn(model, examples)[0], expected) < 1e-4
    forgetful = [dataclasses.replace(x, kept=None) for x in examples]
    assert tiny.relative_error(grad_fn(model, forgetful)[0], expected) > 0.05


RUNS = {
    "episodes": episodes.SETTINGS | {"rollout__logits_processor": f"{__file__}:processor", "loss__entropy_bonus": 0.1},
    "grpo": {},
    "all": {"rollout__top_k": 20, "rollout__min_p": 0.1, "mesh__fsdp": 2, "mesh__tensor": 2},
    "min_p": {"rollout__top_p": 1.0, "rollout__min_p": 0.05, "batch__minibatches": 2, "batch__epochs": 2},
    "processor": {"rollout__logits_processor": f"{__file__}:processor", "mesh__context": 2, "mesh__tensor": 2},
    "ppo": {"loss__type": "ppo"},
    "online_dpo": {"loss__type": "online_dpo"},
}


@pytest.mark.parametrize("name", matrix.cases(list(RUNS), narrow=["episodes"]))
def test_a_run_trains_the_distribution_that_it_samples(config, name):
    result = jrl.fit(tiny.change(config, **TOP_P | {"loss__beta": 0.1} | RUNS[name]))
    assert all(x["rollout/logprob_gap"] < 1e-5 and x["grad_norm"] > 0 for x in result.metrics)
    assert name == "min_p" or abs(result.metrics[0]["kl"]) < 1e-6 < abs(result.metrics[1]["kl"])
    for episode in tiny.rollouts(result.workdir, 2):
        assert [int(0 < x < 64) for x in episode["kept"]] == episode["loss_mask"]
        position, previous = 0, episode["prompt_ids"][-1]
        for token, is_sampled in zip(episode["completion_ids"], episode["loss_mask"], strict=True):
            if is_sampled and "rollout__logits_processor" in RUNS[name]:
                assert token != previous and (position % 2 or token % 2 == 0)
            position, previous = (position + 1) * is_sampled, token


@pytest.mark.wide
def test_in_bfloat16_top_p_leaves_the_gap_as_small(model_folder):
    model, gaps = tiny.load(model_folder, "bfloat16"), []
    for top_p in (1.0, 0.8):
        with rollouts_of(model, group_size=32, top_p=top_p, ignore_eos=True) as rollouts:
            examples = jrl.to_examples(rollouts.next(model, version=0))
        pairs = zip(examples, jrl.logprobs(model, examples), strict=True)
        gaps.append(np.mean([abs(x.values["sampler_logprobs"] - own) for x, own in pairs]))
        assert all((x.kept is None) == (top_p == 1) for x in examples)
    assert 0 < gaps[1] < 1.1 * gaps[0]


@pytest.mark.wide
def test_what_was_sampled_ahead_resumes_exactly(config, tmp_path):
    tiny.change(config, steps=4, rollout__max_lag=2, **TOP_P)
    whole = jrl.fit(config, logits_processor=processor)
    jrl.fit(tiny.change(config, steps=2, workdir=str(tmp_path / "parts")), logits_processor=processor)
    with pytest.raises(UserError, match="logits_processor"):
        jrl.fit(tiny.change(config, steps=4))
    parts = jrl.fit(config, logits_processor=processor)
    assert tiny.same_weights(whole.export, parts.export) and whole.metrics[-1]["rollout/lag"] == 2
    assert 1e-3 < whole.metrics[-1]["rollout/logprob_gap"] < 1


@pytest.mark.wide
def test_what_format_1_sampled_ahead_without_counts_is_sampled_again(model):
    with rollouts_of(model, top_p=0.8, max_lag=1) as rollouts:
        rollouts.next(model, version=0)
        [record], _ = (state := rollouts.get_state())["pending"](True)
        del record["asked"]
        for trajectory in (x for group in record["groups"] for x in group):
            del trajectory["kept"]
        rollouts.set_state(state | {"pending": [record]})
        assert all(x.kept and x.policy_versions[0] == 1 for x in rollouts.next(model, version=1).episodes)


@pytest.mark.wide
def test_a_processor_that_goes_by_the_logits_never_rules_out_a_drawn_token(model, other_model):
    with rollouts_of(model, logits_processor=lambda x, *_: jnp.where(x > x.max() - 0.5, x, -jnp.inf)) as rollouts:
        examples = jrl.to_examples(rollouts.next(model, version=0))
    assert np.concatenate(jrl.logprobs(tiny.load(other_model), examples)).min() > -20


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda logits: logits, "pure JAX function"),
        (lambda logits, token, position: logits if position else -logits, "TracerBoolConversionError"),
        (lambda logits, *_: logits[:3], "returns 64 new logits"),
        (lambda logits, *_: logits > 0, "returns 64 new logits"),
        (lambda *_: None, "returns 64 new logits"),
        pytest.param(lambda logits, *_: logits - jnp.inf, "No token could be drawn", marks=pytest.mark.wide),
    ],
)
def test_a_faulty_processor_is_named(model, function, message):
    with pytest.raises(UserError, match=message), rollouts_of(model, logits_processor=function) as rollouts:
        rollouts.next(model, version=0)
