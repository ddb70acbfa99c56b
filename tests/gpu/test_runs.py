"""Whole runs with default settings, on random models of real widths, against transformers."""

import jax
import numpy as np
import pytest
import torch
import transformers

from jaxrl_llm import fit
from tests import tiny

FIELDS = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim".split()  # noqa: SIM905
# Each test writes three checkpoints, so only the model whose checkpoints hold just an adapter has its whole vocabulary.
WIDTHS = {
    "qwen3": (8192, 1024, 3072, 16, 8, 128),
    "qwen2": (151936, 896, 4864, 14, 2, 64),
    "gemma3_text": (8192, 1152, 6912, 4, 1, 256),
    "qwen3_moe": (4096, 2048, 6144, 32, 4, 128),
}
MORE = {
    "qwen2": {"tie_word_embeddings": True},
    "gemma3_text": {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 768, "norm_topk_prob": True},
}
ON_CPU = jax.default_backend() == "cpu"
SETTINGS = {"rollout.max_new_tokens": 48, "batch.micro_tokens": 1024, "optimizer.learning_rate": 1e-5}
SETTINGS |= {"mesh.fsdp": -1, "export.dtype": "auto"}


def write_model(folder, family):
    sizes = dict(zip(FIELDS, (64, 32, 48, 4, 2, 8) if ON_CPU else WIDTHS[family], strict=True))
    ids = {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": tiny.EOS}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **sizes, **ids, **MORE.get(family, {}))
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def gap_to_transformers(folder, episodes):
    """The mean distance of the sampler's logprobs from those in float32 on the CPU."""
    model, gaps = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for episode in episodes[::4]:
        ids, count = torch.tensor(episode["prompt_ids"] + episode["completion_ids"]), len(episode["completion_ids"])
        log_p = model(ids[None, :-1], logits_to_keep=count).logits[0].log_softmax(-1)
        gaps += list(abs(log_p[torch.arange(count), ids[-count:]].numpy() - episode["sampler_logprobs"]))
    return np.mean(gaps)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"loss.beta": 0.04}),
        ("qwen2", {"lora.rank": 16, "model.remat": "full"}),
        ("gemma3_text", {"memory.offload": "optimizer"}),
        ("qwen3_moe", {}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_run_samples_as_transformers_does_resumes_exactly_and_exports(family, changes, tmp_path):
    model = write_model(tmp_path / "model", family)

    def run(name, steps):
        return fit(tiny.config(model, tmp_path / name, **SETTINGS | changes | {"steps": steps}))

    whole, halted = run("whole", 3), run("resumed", 2)
    gaps = [line["rollout/logprob_gap"] for line in whole.metrics]
    gaps += [gap_to_transformers(x, tiny.rollouts(whole.workdir, n)) for x, n in ((model, 1), (halted.export, 3))]
    print(family, "logprob gaps:", gaps)
    assert max(gaps) < 0.05 and all(line["grad_norm"] > 0 for line in whole.metrics)
    resumed = run("resumed", 3)
    assert resumed.steps_trained == 1 and tiny.untimed(resumed.metrics) == tiny.untimed(whole.metrics)
    assert tiny.same_weights(resumed.export, whole.export)
