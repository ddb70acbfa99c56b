"""Score centering and the DPPO mask in whole runs, where lag sets the sampler apart from the trainer."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_llm
from jaxrl_llm import UserError, fit
from tests import episodes, tiny
from tests.endpoint import tiny_agent

LAGGED = {"rollout__max_lag": 1, "optimizer__name": "sgd", "optimizer__learning_rate": 0.5, "steps": 3}


def top_gap(model, rollouts):
    """The largest between the sampler's and the trainer's probabilities of the likeliest tokens."""

    def loss(outputs, batch, counts):
        gap = abs(jnp.exp(outputs.top_logprobs) - jnp.exp(batch.values["sampler_top_logprobs"]))
        gap = (gap * (batch.values["sampler_top_logprobs"] > -9999)).max(-1)
        return batch.reduce(gap, counts), batch.means({"gap/max": gap}, counts)

    examples = jaxrl_llm.to_examples(rollouts.next(model, version=0))
    for example in examples:
        ids, logprobs = example.values["top_ids"], example.values["sampler_top_logprobs"]
        assert ids.shape == (len(example.targets_at), 5) and (np.diff(logprobs) <= 0).all()
        is_drawn = ids == example.tokens[example.targets_at, None]
        drawn, reported = example.values["sampler_logprobs"], is_drawn.any(1)
        np.testing.assert_allclose(logprobs[is_drawn], drawn[reported], atol=1e-6)
        assert (drawn[~reported] <= logprobs[~reported, -1]).all()
    return jaxrl_llm.make_grad_fn(loss, micro_tokens=128).evaluate(model, examples)["gap/max"]


PLAYED = {"plain": {}, "top_k": {"top_k": 3}, "agent": {"agent": tiny_agent.agent}, "env": {"env": episodes.Walk}}


@pytest.mark.wide
@pytest.mark.parametrize("case", PLAYED)
def test_the_sampler_reports_its_likeliest_tokens_and_the_trainer_agrees(model_folder, case):
    model, tokenizer = jaxrl_llm.load_model(model_folder, tiny.mesh(fsdp=2, tensor=2))
    prompts = jaxrl_llm.load_prompts([{"question": "a"}, {"question": "b c"}], tokenizer, max_prompt_tokens=64)
    options = {"batch_size": 2, "group_size": 2, "max_new_tokens": 24, "temperature": 0.7, "top_logprobs": 5}
    with jaxrl_llm.Rollouts(jaxrl_llm.JaxSampler(model), prompts, rewards=None, **options | PLAYED[case]) as rollouts:
        assert top_gap(model, rollouts) < 1e-5


@pytest.mark.wide
def test_each_changes_a_lagged_run_but_not_its_first_step_and_a_resume_is_exact(model_folder, tmp_path):
    def run(name, **changes):
        return fit(tiny.config(model_folder, tmp_path / name, **LAGGED | changes))

    plain, both = run("plain"), {"loss__score_centering": 8, "loss__dppo_mask": "tv", "loss__dppo_delta": 0.005}
    centred, masked = run("centred", loss__score_centering=8, loss__correction="none"), run("both", **both)
    for result in (centred, masked):
        assert result.metrics[0]["grad_norm"] == pytest.approx(plain.metrics[0]["grad_norm"], rel=1e-4)
        assert result.metrics[1]["grad_norm"] != pytest.approx(plain.metrics[1]["grad_norm"], rel=1e-3)
        assert 8 / 64 < result.metrics[1]["centering/mass"] < 1
    assert masked.metrics[0]["dppo/masked"] == 0 < masked.metrics[1]["dppo/masked"]
    run("resumed", **both, steps=1)
    assert tiny.same_weights(run("resumed", **both).export, masked.export)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss__type": "gspo"}, "loss.ratio=token"),
        ({"loss__correction": "sequence_mask"}, "no sequence's correction"),
        ({"loss__score_centering": 65}, "vocabulary's 64"),
        ({"loss__type": "jaxrl_llm.losses:grpo_loss"}, "your own loss"),
    ],
)
def test_a_mistake_is_named(config, changes, message):
    with pytest.raises(UserError, match=message):
        fit(tiny.change(config, **{"loss__score_centering": 8} | changes))
