"""Tiny models made by transformers itself, and what torch computes with them."""

import copy
import re

import numpy as np
import torch
import transformers

from tests import tiny

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 256}
WINDOW = {"sliding_window": 6}  # under a prompt's length, and under a reply's
MIXED = WINDOW | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 16}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}


def by_layer_type(full, sliding_theta):
    return {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": sliding_theta}}


GEMMA = MIXED | {"head_dim": 16, "query_pre_attn_scalar": 24}
GEMMA["rope_parameters"] = by_layer_type({"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3}, 50.0)
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
DELTA |= {"head_dim": 16, "num_hidden_layers": 6, "full_attention_interval": 3}
DELTA["rope_parameters"] = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [2, 1, 1],
}
UNEVEN = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 32,
    "patch_size": 2,
}
OLMO_HYBRID = {k: v for k, v in DELTA.items() if k.startswith("linear")} | {"num_hidden_layers": 4}
OLMO_HYBRID["layer_types"] = ["linear_attention", "full_attention"] * 2
# 32 wide, which is a block of MXFP4. A limit of 1 clamps a third of what it sees.
GPT_OSS = WINDOW | {"head_dim": 16, "intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
GPT_OSS |= {"swiglu_limit": 1.0, "rope_parameters": YARN | {"truncate": False}}
SIGMOID = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "routed_scaling_factor": 2.5}
SIGMOID |= {"num_hidden_layers": 3, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
}
DEEPSEEK = SIGMOID | LATENT | {"v_head_dim": 12, "rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 1.0}}
GLM_LITE = SIGMOID | LATENT | {"q_lora_rank": None, "v_head_dim": 32, "rope_interleave": False, "attention_bias": True}
GLM_LITE |= {"mlp_layer_types": ["sparse", "dense", "sparse"], "n_group": 1, "topk_group": 1, "norm_topk_prob": False}
GEMMA4 = WINDOW | {
    "head_dim": 8,
    "global_head_dim": 16,
    "final_logit_softcapping": 2.0,
    "vocab_size_per_layer_input": 64,
}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4_SHARING = GEMMA4 | {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SHARING |= {"num_hidden_layers": 6, "layer_types": GEMMA4["layer_types"] * 3}
GEMMA4_EXPERTS = GEMMA4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 2}
FAMILIES = {
    "llama_tied": ("llama", {"tie_word_embeddings": True}),
    "llama3_rope": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "llama_biases": ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 67, "rms_norm_eps": 1e-2}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen2_sliding": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "rope_parameters": YARN}),
    "mistral": ("mistral", WINDOW | {"head_dim": 16}),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3_multimodal": ("gemma3", GEMMA),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", MIXED | {"rope_parameters": by_layer_type(YARN | {"attention_factor": 1.2}, 5e5)}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe_sliding": ("qwen3_moe", EXPERTS | WINDOW | {"use_sliding_window": True}),
    "qwen3_5": ("qwen3_5_text", DELTA | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | UNEVEN | EXPERTS | {"shared_expert_intermediate_size": 20}),
    "qwen3_5_multimodal": ("qwen3_5", DELTA | {"num_hidden_layers": 3, "attention_bias": True}),
    "olmo_hybrid": ("olmo_hybrid", OLMO_HYBRID | {"rope_parameters": {"rope_theta": None}}),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "glm4_moe": ("glm4_moe", SIGMOID | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": ("glm4_moe_lite", GLM_LITE),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "gemma4": ("gemma4_text", GEMMA4_SHARING),
    "gemma4_moe_multimodal": ("gemma4", GEMMA4_EXPERTS | {"use_bidirectional_attention": "vision"}),
}
UNLIKE_LAYERS = list(FAMILIES)[list(FAMILIES).index("qwen3_5") :]
ONE_SGD_STEP = {"steps": 1, "optimizer__name": "sgd", "optimizer__learning_rate": 0.5, "optimizer__clip_norm": 0.0}


def write_model(folder, family, **changes):
    kind, options = FAMILIES[family]
    sizes = {
        k: v for k, v in tiny.CONFIG.items() if k.endswith(("size", "layers", "heads", "_id", "position_embeddings"))
    }
    torch.manual_seed(0)
    fields = sizes | {"pad_token_id": None} | copy.deepcopy(options | changes)
    if kind == "gemma3":
        fields = {"text_config": fields, "vision_config": VISION, "mm_tokens_per_image": 4}
    if kind == "qwen3_5":
        fields = {"text_config": fields, "vision_config": QWEN_VISION | {"num_position_embeddings": 4}}
    if kind == "gemma4":
        tower = VISION | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
        fields = {"text_config": fields | {"pad_token_id": 0}, "vision_config": tower | {"use_clipped_linears": True}}
    auto = transformers.AutoModelForImageTextToText if kind == "qwen3_5" else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **fields))
    for name, weight in model.named_parameters():  # biases and norms too, which start at 0 and 1
        is_centred = "gemma3" in kind or ("qwen3_5" in kind and "linear_attn" not in name)
        torch.nn.init.normal_(
            weight, mean=float(bool(re.search(r"(norm(_.)?.weight|scale)$", name)) and not is_centred), std=0.15
        )
        if "gemma4" in kind and name.endswith("k_norm.weight"):
            weight.data /= len(weight) ** 0.5  # nothing else scales its scores, and sharp ones magnify rounding
        if name.endswith("A_log"):  # some heads remember for hundreds of tokens
            weight.data += torch.linspace(-5, 0, len(weight))
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            torch.nn.init.normal_(
                buffer, mean=7.0 if "bias" in name else 0.8, std=0.1
            )  # bfloat16 has steps of 0.03 at 7
    model.generation_config.eos_token_id = tiny.STOPS
    model.save_pretrained(folder, max_shard_size="30KB")
    tiny.tokenizer().save_pretrained(folder)
    return folder


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    model.get_input_embeddings().padding_idx = None  # whose row would get no gradient
    return model.eval()


def parameters(model):
    """Of the language model, by the names that it has alone."""
    named = ((name.replace("language_model.", ""), weight) for name, weight in model.named_parameters())
    return {name: weight for name, weight in named if "vision" not in name and "projector" not in name}


def logprobs_and_entropy(model, episode, temperature=1.0):
    prompt, reply = episode["prompt_ids"], episode["completion_ids"]
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(torch.tensor(reply)), distribution.entropy()


def their_logprobs(model, ids):
    return logprobs_and_entropy(model, {"prompt_ids": ids[:1], "completion_ids": ids[1:]})[0]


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
    assert_sgd_step(policy, trained, 0.5)


def assert_sgd_step(before, after, rate):
    """`before` has its gradients."""
    before, after = parameters(before), parameters(after)
    expected = {name: -rate * weight.grad.numpy() for name, weight in before.items()}
    ours = {name: (after[name] - weight).detach().numpy() for name, weight in before.items()}
    assert tiny.relative_error(ours, expected) < 1e-3
