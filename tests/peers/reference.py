"""Tiny models made by transformers itself, and what torch computes with them."""

import numpy as np
import torch
import transformers

from tests import tiny

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama_tied": ("llama", {"tie_word_embeddings": True}),
    "llama3_rope": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "llama_biases": ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 67, "rms_norm_eps": 1e-2}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
}
ONE_SGD_STEP = {"steps": 1, "optimizer__name": "sgd", "optimizer__learning_rate": 0.5, "optimizer__clip_norm": 0.0}


def write_model(folder, family):
    kind, options = FAMILIES[family]
    sizes = {
        k: v for k, v in tiny.CONFIG.items() if k.endswith(("size", "layers", "heads", "_id", "position_embeddings"))
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | options))
    for name, weight in model.named_parameters():  # biases and norms too, which start at 0 and 1
        torch.nn.init.normal_(weight, mean=float(name.endswith("norm.weight")), std=0.15)
    model.generation_config.eos_token_id = tiny.STOPS
    model.save_pretrained(folder, max_shard_size="30KB")
    tiny.tokenizer().save_pretrained(folder)
    return folder


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def logprobs_and_entropy(model, episode, temperature=1.0):
    prompt, reply = episode["prompt_ids"], episode["completion_ids"]
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(torch.tensor(reply)), distribution.entropy()


def assert_grpo_step(folder, result, temperature, logprob_tolerance):
    """ONE_SGD_STEP, from the saved ids and masks of 4 groups of 4 episodes."""
    policy, trained, episodes = load(folder), load(result.export), tiny.rollouts(result.workdir)
    rewards = torch.tensor([sum(episode["turn_rewards"]) for episode in episodes]).view(4, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    terms = []
    for episode, advantage in zip(episodes, advantages.flatten(), strict=True):
        is_sampled = torch.tensor(episode["loss_mask"]).bool()
        logprobs = logprobs_and_entropy(policy, episode, temperature)[0][is_sampled]
        sampled = torch.tensor(episode["sampler_logprobs"])[is_sampled]
        np.testing.assert_allclose(sampled, logprobs.detach(), atol=logprob_tolerance)
        terms.append(-advantage * logprobs)
    torch.cat(terms).mean().backward()
    expected = {name: -0.5 * weight.grad.numpy() for name, weight in policy.named_parameters()}
    ours = {name: (trained.get_parameter(name) - x).detach().numpy() for name, x in policy.named_parameters()}
    assert tiny.relative_error(ours, expected) < 1e-3
