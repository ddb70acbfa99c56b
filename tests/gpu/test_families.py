"""Each kind of layer at a real model's widths, in the device's own compute type, against transformers in float32.

The bar is transformers itself in bfloat16: our errors may be at most twice as large as its own.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import jaxrl_llm
from jaxrl_llm import Example
from jaxrl_llm.sampling.sampler import DrawKey, Request, SamplingParams
from tests import tiny
from tests.gpu.test_runs import ON_CPU
from tests.gpu.test_sampler import sampler
from tests.peers import reference

DEVICE = "cpu" if ON_CPU else "cuda"
DELTA = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
DELTA |= {"linear_value_head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
DELTA["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
LATENT = {"q_lora_rank": 768, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
# What changes from the tiny model of each family. The vocabulary and the number of experts stay small.
WIDTHS = {
    "qwen3_5_moe": DELTA | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    "olmo_hybrid": {"num_attention_heads": 16, "num_key_value_heads": 16, "linear_key_head_dim": 96}
    | {"linear_value_head_dim": 192, "linear_num_key_heads": 15, "linear_num_value_heads": 15},
    "gpt_oss": {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8}
    | {"head_dim": 64, "sliding_window": 128, "swiglu_limit": 7.0},
    "glm4_moe": {"num_attention_heads": 24, "head_dim": 128, "moe_intermediate_size": 1408},
    "deepseek_v3": LATENT | {"num_attention_heads": 16, "num_key_value_heads": 16, "moe_intermediate_size": 1408},
    "gemma4": {"hidden_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256}
    | {"global_head_dim": 512, "sliding_window": 128, "final_logit_softcapping": 30.0}
    | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 4096},
}
SHARED = {"vocab_size": 4096, "hidden_size": 2048, "intermediate_size": 4096}


def fields(family):
    kind, options = reference.FAMILIES[family]
    sizes = {k: v for k, v in tiny.CONFIG.items() if k.endswith(("size", "layers", "heads", "_id"))}
    return kind, sizes | {"pad_token_id": None} | options | ({} if ON_CPU else SHARED | WIDTHS[family])


def write_model(folder, family):
    kind, options = fields(family)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **options))
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(weight, mean=3.0)  # so that they take a good share of the attention
        if family == "gemma4" and name.endswith("k_norm.weight"):
            weight.data /= len(weight) ** 0.5  # nothing else scales its scores
    model.bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def theirs(folder, dtype, sequences, prompt):
    """The completions' logprobs, and the gradient of their mean."""
    options = {"dtype": dtype, "experts_implementation": "eager"}  # its default kernel refuses tiny widths
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(DEVICE)
    model.get_input_embeddings().padding_idx = None
    ids = torch.tensor(sequences, device=DEVICE)
    log_p = model(ids[:, :-1], use_cache=False).logits[:, prompt - 1 :].float().log_softmax(-1)
    (logprobs := log_p.gather(-1, ids[:, prompt:, None])[..., 0]).mean().backward()
    grads = {name: x.grad for name, x in reference.parameters(model).items()}
    return logprobs.detach().cpu().numpy(), {name: x.float().cpu() for name, x in grads.items() if x is not None}


def mean_logprob(outputs, batch, counts):
    gap = jnp.abs(outputs.logprobs - batch.values["theirs"])
    return batch.reduce(outputs.logprobs, counts), batch.means({"gap": gap}, counts)


def error(grads, expected):
    squares = [((grads[name] - x).square().sum(), x.square().sum()) for name, x in expected.items()]
    return float(np.sqrt(np.divide(*np.sum(squares, axis=0))))


@pytest.mark.parametrize("family", WIDTHS)
def test_samples_logprobs_and_the_gradient(family, tmp_path):
    folder = write_model(tmp_path / "model", family)
    model, tokenizer = jaxrl_llm.load_model(folder, tiny.mesh())
    prompts = np.random.default_rng(0).integers(64, size=(2, length := 20 if ON_CPU else 200)).tolist()
    requests = [Request(prompt, DrawKey(0, 0, n)) for n, prompt in enumerate(prompts)]
    groups = sampler(model, 8192).generate(requests, SamplingParams(samples=4, max_new_tokens=length // 2))
    sequences = [prompt + x.ids for prompt, group in zip(prompts, groups, strict=True) for x in group]

    (logprobs, grads), rounded = (theirs(folder, dtype, sequences, length) for dtype in (torch.float32, torch.bfloat16))
    scored = np.arange(len(sequences[0])) >= length
    examples = [Example(ids, scored, n // 4, {"theirs": logprobs[n]}) for n, ids in enumerate(sequences)]
    ours, metrics = jaxrl_llm.make_grad_fn(mean_logprob, micro_tokens=1024)(model, examples)
    jaxrl_llm.export(model.with_params(jax.block_until_ready(ours)), tokenizer, tmp_path / "grads", dtype="float32")
    ours = {name: x.detach() for name, x in reference.parameters(reference.load(tmp_path / "grads")).items()}

    sampler_gap = abs(np.array([x.logprobs for group in groups for x in group]) - logprobs).mean()
    gaps = sampler_gap, metrics["gap"], abs(rounded[0] - logprobs).mean()
    errors = error(ours, grads), error(rounded[1], grads)
    print(f"{family}, {model.spec.attention}: gaps of sampler, trainer and torch {gaps}; gradients' errors {errors}")
    assert max(gaps[:2]) < 2 * gaps[2] and errors[0] < 2 * errors[1]
    for name, expected in grads.items():  # a small tensor, such as the sinks, is lost in the whole. It is noisier too
        assert error(ours, {name: expected}) < max(3 * error(rounded[1], {name: expected}), 0.05), name
