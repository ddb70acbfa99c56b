import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxrl_llm import fit
from jaxrl_llm.models import head
from jaxrl_llm.models.export import export
from jaxrl_llm.models.hf.pretrained import open_pretrained
from jaxrl_llm.sampling.jax import scheduler, sizes
from jaxrl_llm.sampling.jax.sampler import JaxSampler
from jaxrl_llm.sampling.sampler import DrawKey, Request, SamplingParams
from tests import matrix, tiny
from tests.peers import reference

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Between them they have every kind of layer and of cache.
SAMPLED = "qwen2_sliding", "qwen3_5_moe", "deepseek_v3", "gemma4"


def our_logits(model, ids):
    def run(model):
        decoder, span_end = model.bind(), jnp.full((1, len(ids)), len(ids))
        hidden = decoder(jnp.array([ids]), jnp.arange(len(ids))[None], span_end).hidden
        return head.capped(head.logits(hidden, decoder.head()), decoder.arch.logit_cap)[0]

    with jax.set_mesh(model.spec.mesh):
        return np.asarray(jax.jit(run)(model.for_jit()))


def their_logits(folder, ids):
    return reference.load(folder)(torch.tensor([ids])).logits[0].detach().numpy()


@pytest.mark.parametrize("family", reference.FAMILIES)
def test_logits_match_and_the_export_loads_whole(family, tmp_path):
    folder = reference.write_model(tmp_path / "model", family)
    assert (folder / "model.safetensors.index.json").exists()
    ids = np.random.default_rng(0).integers(0, 64, 300).tolist()
    model = tiny.load(folder, tensor=2)
    expected = their_logits(folder, ids)
    assert abs(our_logits(model, ids) - expected).max() < 1e-4
    export(model, model.source.tokenizer, tmp_path / "export", dtype="float32", max_file_bytes=40_000)
    np.testing.assert_array_equal(their_logits(tmp_path / "export", ids), expected)


@pytest.mark.parametrize("family", matrix.cases(reference.FAMILIES, narrow=SAMPLED))
def test_greedy_output_is_the_same(family, tmp_path, monkeypatch):
    """From prompts that share a start, in a cache so small that a sequence has to give way."""
    folder, start = reference.write_model(tmp_path, family), np.random.default_rng(0).integers(0, 64, 150).tolist()
    prompts, model = [start[:5], [*start[:20], 1], start[:33], start], tiny.load(folder, tensor=2)
    monkeypatch.setattr(scheduler, "_HEADROOM", 0)
    monkeypatch.setattr(sizes, "_TOKENS_FOR_A_STATE", 1)  # so that pages run out first
    sampler = JaxSampler(model, cache_tokens=16)
    sampler.update_weights(model, 0)
    requests = [Request(prompt, DrawKey(0, 0, 0)) for prompt in prompts]
    groups = sampler.generate(requests, SamplingParams(samples=2, max_new_tokens=42, temperature=0.0))
    assert sampler.counts["preemptions"]
    theirs = reference.load(folder)
    theirs.generation_config.eos_token_id = None
    for prompt, group in zip(prompts, groups, strict=True):
        ids = torch.tensor([prompt])
        expected = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=42, do_sample=False)
        assert [completion.ids for completion in group] == [expected[0, len(prompt) :].tolist()] * 2


def test_the_older_spelling_of_rope_scaling(tmp_path):
    folder = reference.write_model(tmp_path, "llama3_rope")
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (folder / "config.json").write_text(json.dumps(config))
    ids = list(range(64)) * 3
    assert abs(our_logits(tiny.load(folder), ids) - their_logits(folder, ids)).max() < 1e-4


@pytest.mark.wide
def test_the_real_smollm2_gives_the_same_logits_and_greedy_reply():
    source, chat = open_pretrained(SMOL), [{"role": "user", "content": "What is the capital of France?"}]
    ids = source.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    model = tiny.load(SMOL)
    assert abs(our_logits(model, ids) - their_logits(SMOL, ids)).max() < 1e-3
    sampler = JaxSampler(model, cache_tokens=1024)
    sampler.update_weights(model, 0)
    greedy = SamplingParams(samples=1, max_new_tokens=16, temperature=0.0, stop_ids=source.stop_ids)
    expected = reference.load(SMOL).generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False)[0, len(ids) :]
    assert sampler.generate([Request(ids, DrawKey(0, 0, 0))], greedy)[0][0].ids == expected.tolist()


def torch_loss(config, episodes, policy, start):
    """The step's loss, written out from the papers with one reply at a time."""
    options, temperature = config.loss, config.rollout.temperature
    logprobs, entropy = zip(*(reference.logprobs_and_entropy(policy, e, temperature) for e in episodes), strict=True)
    with torch.no_grad():
        initial = [reference.logprobs_and_entropy(start, episode, temperature)[0] for episode in episodes]
    rewards = torch.tensor([episode["reward"] for episode in episodes])
    drift = [ours.detach() - theirs for ours, theirs in zip(logprobs, initial, strict=True)]
    if options.type == "reinforce_pp":
        returns = [r - options.beta * d.flip(0).cumsum(0).flip(0) for r, d in zip(rewards, drift, strict=True)]
        advantages = [(x - torch.cat(returns).mean()) / (torch.cat(returns).std() + 1e-4) for x in returns]
    elif options.type == "rloo":
        groups = (rewards - options.beta * torch.stack([d.sum() for d in drift])).view(4, 4)
        advantages = (groups - (groups.sum(1, keepdim=True) - groups) / 3).flatten()
    else:
        centred = rewards.view(4, 4) - rewards.view(4, 4).mean(1, keepdim=True)
        advantages = (
            centred if options.type == "dr_grpo" else centred / (centred.std(1, keepdim=True) + 1e-4)
        ).flatten()

    terms = []
    for ours, theirs, spread, advantage in zip(logprobs, initial, entropy, advantages, strict=True):
        ratio = (ours - ours.detach()).exp()
        term = -advantage * ratio - options.entropy_bonus * spread
        if options.type not in ("rloo", "reinforce_pp"):
            term = term + options.beta * ratio * ((theirs - ours).exp() - (theirs - ours) - 1)
        terms.append(term)
    loss = {"gspo": torch.stack([term.mean() for term in terms]).mean(), "dr_grpo": torch.cat(terms).sum() / (16 * 8)}
    return loss.get(options.type, torch.cat(terms).mean()), torch.cat(logprobs), torch.cat(entropy)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param("llama_tied", {}, marks=pytest.mark.wide),
        pytest.param(
            "llama3_rope",
            {"mesh__data": 2, "mesh__fsdp": 2, "batch__micro_tokens": 56, "loss__type": "gspo"},
            marks=pytest.mark.wide,
        ),
        ("qwen3", {"mesh__fsdp": 2, "mesh__tensor": 2, "batch__micro_tokens": 56, "loss__beta": 0.5}),
        pytest.param(
            "gemma3_multimodal",
            {"mesh__fsdp": 2, "mesh__context": 2, "model__remat": "matmuls"},
            marks=pytest.mark.wide,
        ),
        ("qwen3_moe", {"mesh__expert": 2, "mesh__tensor": 2, "loss__beta": 0.5}),
        pytest.param("qwen3_5_moe", {"mesh__expert": 2, "mesh__tensor": 2}, marks=pytest.mark.wide),
        pytest.param(
            "qwen3_5_moe", {"mesh__fsdp": 2, "mesh__expert": 2, "model__remat": "none"}, marks=pytest.mark.wide
        ),
        pytest.param(
            "qwen3_5",
            {"mesh__fsdp": 2, "mesh__context": 2, "loss__beta": 0.5, "memory__offload": "reference"},
            marks=pytest.mark.wide,
        ),
        pytest.param("qwen3_5_multimodal", {"mesh__tensor": 2, "mesh__context": 2}, marks=pytest.mark.wide),
        pytest.param("deepseek_v3", {"mesh__expert": 2, "mesh__tensor": 2, "loss__beta": 0.5}, marks=pytest.mark.wide),
        *(
            pytest.param(family, {"mesh__context": 2, f"mesh__{axis}": 2} | changes, marks=pytest.mark.wide)
            for family, axis, changes in [
                ("olmo_hybrid", "data", {}),
                ("gpt_oss", "tensor", {"loss__beta": 0.5, "memory__offload": "reference"}),
                ("glm4_moe", "expert", {"model__remat": "matmuls"}),
                ("glm4_moe_lite", "fsdp", {"rollout__gather_weights": False}),
                ("gemma4", "data", {"loss__beta": 0.5, "memory__offload": "reference", "rollout__temperature": 0.7}),
                ("gemma4_moe_multimodal", "tensor", {"model__remat": "none", "rollout__gather_weights": False}),
            ]
        ),
        pytest.param("qwen3_moe", {"mesh__fsdp": 2, "mesh__expert": 2, "model__remat": "none"}, marks=pytest.mark.wide),
        pytest.param("qwen3_moe_sliding", {"mesh__context": 2, "mesh__expert": 2}, marks=pytest.mark.wide),
        pytest.param("gemma3", {"mesh__tensor": 2, "model__remat": "none"}, marks=pytest.mark.wide),
        pytest.param(
            "olmo3", {"mesh__tensor": 2, "loss__beta": 0.5, "memory__offload": "reference"}, marks=pytest.mark.wide
        ),
        pytest.param("olmo2", {"mesh__expert": 2}, marks=pytest.mark.wide),
        pytest.param("mistral", {"mesh__tensor": 2}, marks=pytest.mark.wide),
        pytest.param("qwen2_sliding", {}, marks=pytest.mark.wide),
        ("qwen2", {"mesh__data": 2, "mesh__tensor": 2, "loss__type": "rloo", "loss__beta": 0.5}),
        pytest.param(
            "llama_biases",
            {"mesh__tensor": 2, "loss__type": "dr_grpo", "loss__entropy_bonus": 0.1},
            marks=pytest.mark.wide,
        ),
        pytest.param(
            "llama_tied",
            {"loss__type": "reinforce_pp", "loss__beta": 0.5, "rollout__temperature": 0.7},
            marks=pytest.mark.wide,
        ),
    ],
    ids=str,
)
def test_sgd_steps_equal_torchs_from_the_saved_rollouts(family, changes, tmp_path):
    """Two steps, so that the second has a KL from the start model."""
    folder = reference.write_model(tmp_path / "model", family)
    config = tiny.config(folder, tmp_path / "run", data__max_prompt_tokens=48, optimizer__name="sgd", **changes)
    tiny.change(config, optimizer__learning_rate=0.5, optimizer__clip_norm=0.0)
    start, policy = reference.load(folder), reference.load(folder)
    for step in (1, 2):
        result = fit(tiny.change(config, steps=step))
        episodes, line = tiny.rollouts(result.workdir, step), result.metrics[-1]
        loss, logprobs, entropy = torch_loss(config, episodes, policy, start)
        loss.backward()
        trained = reference.load(result.export)
        after, before = reference.parameters(trained), reference.parameters(policy)
        expected = {name: -0.5 * weight.grad.numpy() for name, weight in before.items()}
        ours = {name: (after[name] - weight).detach().numpy() for name, weight in before.items()}
        assert tiny.relative_error(ours, expected) < 1e-3
        sampled = np.concatenate([episode["sampler_logprobs"] for episode in episodes])
        np.testing.assert_allclose(sampled, logprobs.detach(), atol=1e-4)
        assert line["entropy"] == pytest.approx(entropy.mean().item(), rel=1e-4)
        assert line["grad_norm"] == pytest.approx(
            2 * np.sqrt(sum(np.square(x).sum() for x in expected.values())), rel=1e-3
        )
        if config.loss.type != "rloo":  # whose value counts a reply once, as TRL's does
            assert line["loss"] == pytest.approx(loss.item(), abs=1e-5)
        policy = trained


def test_adamw_with_clipping_and_decay_equals_torchs(tmp_path):
    folder = reference.write_model(tmp_path / "model", "qwen3")
    options = {"b1": 0.8, "b2": 0.9, "eps": 1e-5, "weight_decay": 0.3, "clip_norm": 0.1}
    config = tiny.config(folder, tmp_path / "run", steps=3, **{f"optimizer__{k}": v for k, v in options.items()})
    result, start, policy = fit(config), reference.load(folder), reference.load(folder)
    groups = [
        {"params": [w for w in policy.parameters() if w.ndim == n], "weight_decay": 0.3 * (n - 1)} for n in (1, 2)
    ]
    adamw = torch.optim.AdamW(groups, lr=1e-3, betas=(0.8, 0.9), eps=1e-5)
    for step in (1, 2, 3):
        adamw.zero_grad()
        torch_loss(config, tiny.rollouts(result.workdir, step), policy, start)[0].backward()
        assert torch.nn.utils.clip_grad_norm_(policy.parameters(), 0.1) > 0.1
        adamw.step()
    ours, expected = (
        {name: (weight - start.get_parameter(name)).detach().numpy() for name, weight in model.named_parameters()}
        for model in (reference.load(result.export), policy)
    )
    assert tiny.relative_error(ours, expected) < 1e-3
