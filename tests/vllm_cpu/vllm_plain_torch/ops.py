"""The ops that a decoder calls. vLLM passes their arguments by position and reads most results in place.

`requests` gives each row of the batch its index in the per-request state. Row i owns tokens `starts[i]:starts[i + 1]`.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F

OPS = []


def op(function):
    OPS.append(function)
    return function


def refuse(**features):
    if used := [name for name, is_used in features.items() if is_used]:
        raise NotImplementedError(f"vllm-plain-torch does not implement: {', '.join(used)}")


def per_token(requests, starts):
    """Each token's request, and its offset among that request's tokens in this batch."""
    rows = torch.repeat_interleave(starts[: len(requests) + 1].diff().long())
    return requests[rows], torch.arange(len(rows)) - starts[rows]


@op
def init_cpu_memory_env(nodes):
    """NUMA placement changes no result."""


@op
def gather_block_table_cpu(table, out, requests, num_blocks, padded_rows):
    out[: len(requests)] = table[requests] * (torch.arange(table.shape[1]) < num_blocks[requests, None])
    out[len(requests) : padded_rows] = 0


@op
def compute_slot_mapping_cpu(table, out, requests, starts, positions, block_size, enabled, pad):
    out.fill_(pad)
    if enabled:
        owners, _ = per_token(requests, starts)
        positions = positions[: len(owners)]
        out[: len(owners)] = table[owners, positions // block_size].long() * block_size + positions % block_size


@op
def prepare_prefill_inputs_cpu(input_ids, next_tokens, requests, starts, tokens, prefill_len, computed):
    # Only a draft model would read `next_tokens`. Rows past their prefill get their latest token, which is right too.
    owners, offsets = per_token(requests, starts)
    input_ids[: len(owners)] = tokens[owners, computed[owners] + offsets]


@op
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, seq_lens):
    owners, offsets = per_token(requests, starts)
    positions[: len(owners)] = computed[owners] + offsets
    seq_lens.zero_()
    seq_lens[: len(requests)] = computed[requests] + starts.diff()


@op
def combine_sampled_and_draft_tokens_cpu(
    input_ids, requests, last_sampled, starts, seq_lens, prefill_len, drafts, logit_starts, num_logits, num_new
):
    refuse(speculative_decoding=drafts.numel() or num_logits != len(requests) or num_new != 1)
    last = starts[1:].long() - 1
    decoding = seq_lens > prefill_len[requests]
    input_ids[last[decoding]] = last_sampled[requests[decoding], 0].to(input_ids.dtype)
    return last


@op
def post_update_cpu(requests, computed, last_sampled, counts, sampled, num_sampled, rejected, starts, tokens, lengths):
    refuse(
        token_counts=counts is not None,
        speculative_decoding=sampled.shape[1] != 1 or rejected.any(),
        pipeline_parallelism=starts is None or (requests < 0).any(),
    )
    computed[requests] += starts.diff()
    grown, new = requests[num_sampled > 0], sampled[num_sampled > 0, 0]
    last_sampled[grown, 0] = new
    fits = lengths[grown] < tokens.shape[1]
    tokens[grown[fits], lengths[grown[fits]]] = new[fits].to(tokens.dtype)
    lengths[grown] += 1


@op
def get_prompt_logprobs_token_ids_cpu(num_tokens, starts, requests, computed, tokens):
    owners, offsets = per_token(requests, starts)
    refuse(padding=num_tokens != len(owners))
    # vLLM drops the target of a prompt's last token, which may lie past the table.
    return tokens[owners, (computed[owners] + offsets + 1).clamp(max=tokens.shape[1] - 1)].long()


@op
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, apply_temperature, drafting, use_fp64):
    """Always in float64, which satisfies either value of `use_fp64`."""
    refuse(apply_temperature=apply_temperature, speculative_decoding=drafting)
    rows = zip(temperatures[requests].tolist(), seeds[requests].tolist(), positions.tolist(), strict=True)
    sampled = []
    for scores, (temperature, seed, position) in zip(logits.detach().float().numpy(), rows, strict=True):
        if temperature:
            # A stream per (position, seed), so that the rest of the batch cannot change a draw.
            waits = np.random.default_rng([position, seed % 2**64]).standard_exponential(len(scores))
            scores = scores - np.log(waits)
        sampled.append(int(scores.argmax()))
    return torch.tensor(sampled)


@op
def apply_logit_bias_cpu(
    logits, requests, positions, n_allowed, allowed, n_biased, biased, biases, min_lens, n_stops, _, stops, restore
):
    refuse(min_tokens_with_structured_output=restore)
    for scores, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=True):
        if n_allowed[request]:
            banned = torch.ones_like(scores, dtype=torch.bool)
            banned[allowed[request, : n_allowed[request]]] = False
            scores[banned] = -torch.inf
        scores[biased[request, : n_biased[request]]] += biases[request, : n_biased[request]]
        if position + 1 < min_lens[request]:
            scores[stops[request, : n_stops[request]]] = -torch.inf


@op
def rotary_embedding(positions, query, key, head_size, cos_sin, neox):
    cos, sin = cos_sin[positions.flatten(), None].float().chunk(2, -1)
    for tensor in (query,) if key is None else (query, key):
        rotated = tensor.view(len(cos), -1, head_size)[..., : cos_sin.shape[-1]]
        x, y = rotated.chunk(2, -1) if neox else (rotated[..., ::2], rotated[..., 1::2])
        x[:], y[:] = x * cos - y * sin, y * cos + x * sin


@op
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, isa, k_scale, v_scale, cache_dtype):
    refuse(quantized_cache=cache_dtype != "auto" or k_scale != 1 or v_scale != 1, padding=slots.min() < 0)
    blocks, offsets = slots // key_cache.shape[2], slots % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key
    value_cache[blocks, :, offsets] = value


@op
def get_scheduler_metadata(num_reqs, heads, kv_heads, head_size, seq_lens, dtype, starts, *_):
    """vLLM hands the result to every layer's attention, which is given the remaining arguments again."""

    @functools.cache
    def plan(window, block_size):
        """Rows with equally many new tokens attend as one batch, so that a decoding step is a single call."""
        groups, counts = [], starts.diff()
        for count in counts.unique().tolist():
            rows = (counts == count).nonzero()
            ends = seq_lens[rows].long()
            queries = (ends - count + torch.arange(count))[:, :, None]
            first = (ends - count - window + 1).clamp(min=0) if window > 0 else torch.zeros_like(ends)
            keys = (first + torch.arange(int((ends - first).max())))[:, None]
            visible = keys <= queries
            if window > 0:
                visible &= keys > queries - window
            # Padding repeats a row's own last key: an unused slot may hold a NaN, which a mask does not hide.
            keys = keys.minimum(queries[:, -1:])
            tokens = starts[rows].long() + torch.arange(count)
            groups.append((rows[:, None], tokens, keys // block_size, keys % block_size, visible[:, None]))
        return groups

    return plan


@op
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, out, starts, seq_lens, scale, causal, alibi, window, table, softcap, plan, *rest
):
    sinks, dynamic_causal, k_scale, v_scale, cache_dtype = rest
    refuse(
        non_causal_attention=not causal or dynamic_causal is not None,
        alibi=alibi is not None,
        softcap=softcap,
        quantized_cache=cache_dtype != "auto" or k_scale != 1 or v_scale != 1,
    )
    heads = torch.arange(key_cache.shape[1])[:, None]
    for rows, tokens, blocks, offsets, visible in plan(window, key_cache.shape[2]):
        where = table[rows, blocks].long(), heads, offsets
        q, k, v = query[tokens].transpose(1, 2).float(), key_cache[where].float(), value_cache[where].float()
        mixed = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        if sinks is not None:  # a sink takes its share of the softmax, and has no value
            scores = scale * q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
            mixed *= (scores.where(visible, -torch.inf).logsumexp(-1) - sinks[:, None]).sigmoid()[..., None]
        out[tokens] = mixed.transpose(1, 2).to(out.dtype)


@op
def mla_decode_kvcache(out, query, cache, scale, table, seq_lens):
    """All heads share a token's one key, whose first part is its value too."""
    for row, length in enumerate(seq_lens.tolist()):
        positions = torch.arange(length)
        keys = cache[table[row, positions // cache.shape[1]].long(), positions % cache.shape[1]].float()
        out[row] = (scale * query[row].float() @ keys.T).softmax(-1) @ keys[:, : out.shape[-1]]


@op
def prepack_moe_weight(weight, out, isa):
    out.copy_(weight)


@op
def cpu_fused_moe(out, x, gate_up, down, gate_up_bias, down_bias, weights, chosen, weighted_already, activation, isa):
    refuse(weighted_input=weighted_already, **{activation: activation not in ("silu", "gelu_tanh", "swigluoai")})

    def project(weight, bias, inputs):
        return (weight[chosen] @ inputs[..., None])[..., 0] + (0 if bias is None else bias[chosen])

    both = project(gate_up, gate_up_bias, x[:, None])
    if activation == "swigluoai":
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        hidden = gate * (1.702 * gate).sigmoid() * (up + 1)
    else:
        gate, up = both.chunk(2, -1)
        hidden = (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up
    out.copy_((project(down, down_bias, hidden) * weights[..., None]).sum(1))
