"""A tiny Llama that calls tools, under Qwen2.5's chat template. Each of its replies is one token."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
import trl

from jaxrl_llm import fit
from tests import tiny
from tests.envs.scripted import tokenizer
from tests.peers import reference

TEMPLATE = (Path(trl.__file__).with_name("chat_templates") / "qwen2_5.jinja").read_text()
# The first dimensions of its hidden states are set by hand: a constant, whether the token is a reply, which cue the
# token is, and which cue has won. The others are random, so a reply's probability depends on all of its context.
ONE, IS_REPLY, IS_CUE, HAS_WON, RANDOM = 0, 1, 2, 8, 14
SPREADS = {"embed_tokens": 0.3, "q_proj": 0.8, "k_proj": 0.8, "v_proj": 0.2, "lm_head": 0.05}
TEMPERATURE = 0.7


def call(name, **arguments):
    """Without the spaces that the template would write."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, separators=(',', ':'))}</tool_call>"


def write_model(folder, replies):
    """Of the keys of `replies` that its context holds, the last one wins. It says one of that one's texts."""
    tokens = tokenizer.__wrapped__(TEMPLATE)
    wanted = [*replies, *(text for texts in replies.values() for text in texts)]
    tokens.add_tokens([x for x in wanted if len(x) > 1])  # a cue in a tool's result has to be a byte
    index, end = tokens.convert_tokens_to_ids, tokens.eos_token_id
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"vocab_size": len(tokens), "bos_token_id": None, "eos_token_id": end, "max_position_embeddings": 8192}
    rope = {"rope_type": "default", "rope_theta": 1e12}  # which leaves a head's eighth dimension unturned
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **ids, rope_parameters=rope))
    model.requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.normal_(std=SPREADS.get(name.split(".")[-2], 0.1))
            (weight if name.endswith(("o_proj.weight", "down_proj.weight")) else weight.T)[:RANDOM] = 0
    embed, head, first = model.model.embed_tokens.weight, model.lm_head.weight, model.model.layers[0].self_attn
    query, key, value, out = (getattr(first, f"{x}_proj").weight for x in "qkvo")
    query[:16] = key[:16] = value[:16] = 0  # the first head looks for cues
    embed[:, ONE], query[7, ONE], head[end, IS_REPLY] = 8, 1, 80
    for n, (cue, texts) in enumerate(replies.items()):
        embed[index(cue), IS_CUE + n], key[7, IS_CUE + n] = 1, 20 * (n + 1)
        value[n, IS_CUE + n] = out[HAS_WON + n, n] = 1
        embed[index(texts), IS_REPLY], head[index(texts), HAS_WON + n] = 1, 40
    model.save_pretrained(folder)
    tokens.save_pretrained(folder)
    return folder


def play(tmp_path, replies, row, agent=None, **changes):
    """One step on two such rows. Returns each episode's lines, once their logprobs have matched transformers'."""
    folder = write_model(tmp_path / "model", replies)
    settings = {"steps": 1, "batch__size": 2, "batch__micro_tokens": 2048, "data__max_prompt_tokens": 2000}
    settings |= {"rollout__temperature": TEMPERATURE, "reward__functions": "", "log__rollout_groups": -1}
    result = fit(tiny.config(folder, tmp_path / "run", **settings | changes), agent=agent, train_data=[row] * 2)
    model, tokens, episodes = reference.load(folder), transformers.AutoTokenizer.from_pretrained(folder), {}
    for line in tiny.rollouts(result.workdir):
        mask, ids = np.array(line["loss_mask"], bool), np.array(line["completion_ids"])
        with torch.no_grad():
            expected = reference.logprobs_and_entropy(model, line, TEMPERATURE)[0].numpy()
            shorter = line | {"prompt_ids": line["prompt_ids"][:-2] + line["prompt_ids"][-1:]}
            other = reference.logprobs_and_entropy(model, shorter, TEMPERATURE)[0].numpy()
        np.testing.assert_allclose(line["sampler_logprobs"], expected * mask, atol=1e-4)
        line["replies"] = tokens.convert_ids_to_tokens([x for x in ids[mask].tolist() if x != tokens.eos_token_id])
        line["text"] = tokens.decode(line["prompt_ids"] + line["completion_ids"])
        line["shift"] = np.abs(other - expected)[mask].max()
        episodes.setdefault(line["episode"], []).append(line)
    assert np.median([x["shift"] for own in episodes.values() for x in own]) > 1e-3  # one lost token would show
    assert result.metrics[0]["rollout/logprob_gap"] < 1e-4
    return list(episodes.values())


def assert_answered(episodes):
    assert [own[-1].get("error", own[-1]["ending"]) for own in episodes] == ["answer"] * len(episodes)
