"""A sampler's record of each token's experts, and training through those."""

import dataclasses

import jax
import numpy as np
import pytest
import torch

import jaxrl_llm
from jaxrl_llm import Example, UserError, cli, fit
from jaxrl_llm.array_text import array_from_text
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.data.packing import pack
from jaxrl_llm.models import experts
from jaxrl_llm.run.parts.build import Parts
from jaxrl_llm.run.parts.models import abstract_models
from jaxrl_llm.sampling.jax import scheduler
from jaxrl_llm.sampling.sampler import DrawKey, Request, SamplingParams
from jaxrl_llm.training.outputs import Forward
from tests import tiny
from tests.episodes import SETTINGS
from tests.peers import reference

MANY = {"n_routed_experts": 32, "n_group": 1, "topk_group": 1}  # so that bfloat16 often changes a choice


def load(folder, dtype="float32", **axes):
    return jaxrl_llm.load_model(folder, tiny.mesh(**axes), dtype=dtype, router_replay=True)[0]


def sampled(model, **options):
    """From prompts that share a start, in a cache so small that a sequence has to give way."""
    start = np.random.default_rng(0).integers(0, 64, 150).tolist()
    prompts, sampler = [start[:5], [*start[:20], 1], start[:33], start], jaxrl_llm.JaxSampler(model, cache_tokens=16)
    sampler.update_weights(model, 0)
    requests = [Request(prompt, DrawKey(0, 0, n)) for n, prompt in enumerate(prompts)]
    groups = sampler.generate(requests, SamplingParams(samples=3, max_new_tokens=40, stop_ids=(7,), **options))
    assert sampler.counts["preemptions"]
    return [(prompt + x.ids, x.experts) for prompt, group in zip(prompts, groups, strict=True) for x in group]


def routers(model):
    return [(n, layer.mlp.gate) for n, layer in enumerate(model.model.layers) if hasattr(layer.mlp, "gate")]


def assert_transformers_chooses(model, ids, recorded):
    expected = np.zeros_like(recorded)
    for n, router in routers(model):
        router.register_forward_hook(lambda _, __, out, n=n: np.copyto(expected[:, n], out[2].numpy(), "unsafe"))
    model(torch.tensor([ids[:-1]]))
    for _, router in routers(model):
        router._forward_hooks.clear()
    np.testing.assert_array_equal(np.sort(recorded), np.sort(expected))


@pytest.fixture(autouse=True)
def no_headroom(monkeypatch):
    monkeypatch.setattr(scheduler, "_HEADROOM", 0)


@pytest.mark.wide
def test_the_record_is_transformers_choice_for_every_token(tmp_path):
    folder = reference.write_model(tmp_path, "glm4_moe")
    theirs = reference.load(folder)
    for ids, recorded in sampled(load(folder, fsdp=2, tensor=2)):
        assert_transformers_chooses(theirs, ids, recorded)


def test_in_bfloat16_the_trainers_experts_are_the_samplers_for_every_token(tmp_path, monkeypatch):
    model, used, apply = load(reference.write_model(tmp_path, "deepseek_v3", **MANY), "bfloat16"), [], experts.apply
    examples = [
        Example(ids, np.arange(len(ids)) > 0, experts=np.pad(recorded, [(0, 1), (0, 0), (0, 0)]))
        for ids, recorded in sampled(model, temperature=0.5)
    ]
    [(batch, places)] = pack(examples, 1, 2048)

    def watched(kernel, glu, x, routing, stacks):
        jax.debug.callback(lambda chosen: used.append(np.sort(chosen[0])), routing.chosen, ordered=True)
        return apply(kernel, glu, x, routing, stacks)

    def differences(model):
        used.clear()
        with jax.set_mesh(model.spec.mesh):
            jax.block_until_ready(jax.jit(lambda *x: Forward(*x).hidden)(model.for_jit(), batch))
        jax.effects_barrier()
        by_token = (np.stack(used, axis=1)[batch.sources[places[n]]] for n in range(len(examples)))
        return sum(
            (x != np.sort(own.experts[:-1, 1:])).any(-1).sum() for x, own in zip(by_token, examples, strict=True)
        )

    monkeypatch.setattr(experts, "apply", watched)
    assert (
        differences(model) == 0 < differences(dataclasses.replace(model, spec=model.spec.replace(router_replay=False)))
    )
    assert batch.uses.max() >= 9  # prompts are still shared


@pytest.mark.wide
def test_the_gradient_is_transformers_with_those_experts_forced(tmp_path):
    """Two sequences have the same tokens, and part where their experts do."""
    folder, random = reference.write_model(tmp_path / "model", "qwen3_moe"), np.random.default_rng(0)
    model, theirs, ids = load(folder), reference.load(folder), random.integers(64, size=30).tolist()
    choices = random.permuted(np.tile(np.arange(4, dtype=np.uint8), (2, 30, 2, 1)), axis=3)[..., :2]
    choices[1, :10] = choices[0, :10]
    examples = [Example(ids, np.arange(30) > 0, experts=own) for own in choices]
    grads, metrics = jaxrl_llm.make_grad_fn(lambda x, batch, counts: (batch.reduce(x.logprobs, counts), {}))(
        model, examples
    )

    def forced(logits, chosen):
        overruled.append((chosen[..., None] != logits.topk(2).indices[:, None]).all(-1)[:-1])
        return logits, logits.gather(1, chosen).softmax(-1), chosen

    overruled = []
    for own in torch.tensor(choices).long():
        for n, router in routers(theirs):
            router.forward = lambda x, router=router, chosen=own[:, n]: forced(x @ router.weight.T, chosen)
        (reference.their_logprobs(theirs, ids).mean() / 2).backward()
    jaxrl_llm.export(model.with_params(grads), model.source.tokenizer, tmp_path / "grads")
    ours = {name: x.detach().numpy() for name, x in reference.load(tmp_path / "grads").named_parameters()}
    assert tiny.relative_error(ours, {name: x.grad.numpy() for name, x in theirs.named_parameters()}) < 1e-4
    assert metrics["experts/overruled"] == pytest.approx(torch.stack(overruled).float().mean().item())


@pytest.mark.wide
def test_episodes_replay_their_turns_and_resume_with_lag(tmp_path):
    folder = reference.write_model(tmp_path / "model", "glm4_moe")
    changes = {"model__router_replay": True, "rollout__max_lag": 1, "loss__beta": 0.1}
    config = tiny.config(folder, tmp_path / "whole", steps=3, **SETTINGS | changes)
    whole, theirs = fit(config), reference.load(folder)
    episodes = tiny.rollouts(whole.workdir, 1)
    assert any(0 in episode["loss_mask"] for episode in episodes)
    for episode in episodes:
        ids = episode["prompt_ids"] + episode["completion_ids"]
        assert_transformers_chooses(theirs, ids, array_from_text(episode["experts"]))
    assert whole.metrics[-3]["experts/overruled"] == 0 < whole.metrics[-1]["experts/overruled"]  # by older weights
    fit(tiny.change(config, workdir=str(tmp_path / "parts"), steps=2))
    assert tiny.same_weights(fit(tiny.change(config, steps=3)).export, whole.export)


@pytest.mark.wide
@pytest.mark.parametrize("rank", [0, 2])
def test_only_the_policy_replays(rank, tmp_path):
    changes = {"model__router_replay": True, "loss__beta": 0.1, "lora__rank": rank}
    config = tiny.config(reference.write_model(tmp_path, "qwen3_moe"), tmp_path / "run", "ppo", **changes)
    models = abstract_models(Parts(resolve(config)))
    found = {role: x.model for role, x in models.states.items()} | models.frozen
    assert {role: x.spec.router_replay for role, x in found.items()} == {
        "policy": True,
        "critic": False,
        "reference": False,
    }


def test_a_model_with_no_experts_is_refused(model_folder):
    with pytest.raises(UserError, match="router_replay is for a mixture of experts"):
        load(model_folder)


@pytest.mark.wide
def test_the_replay_command_uses_the_saved_experts(tmp_path, capsys):
    folder = reference.write_model(tmp_path / "model", "qwen3_moe")
    jaxrl_llm.fit(tiny.config(folder, tmp_path / "run", model__router_replay=True, model__dtype="bfloat16", **SETTINGS))
    assert cli.main(["replay", str(tmp_path / "run/2")]) == 0
    assert "The metrics are the logged ones.\nThe weights are those of checkpoint 2" in capsys.readouterr().out
