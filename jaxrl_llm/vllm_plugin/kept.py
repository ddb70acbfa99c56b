"""Has vLLM report how many tokens were left to draw each token from, after top-k, top-p and min-p.

vLLM can only list them, needs a top-k for that, and then refuses greedy requests. So the count travels from the worker
to the API server in place of the token's rank, which completions don't report. It is negated, unlike any rank.
"""

import math
import sys
from typing import Any

from jaxrl_llm.vllm_plugin import wire

_SAMPLERS = {"vllm.v1.worker.gpu.sample.sampler": "Sampler", "vllm.v1.worker.cpu.sampler": "CPUSampler"}


def count_in_worker() -> None:
    for name, sampler in _SAMPLERS.items():
        if module := sys.modules.get(name):
            _count(module, getattr(module, sampler))


def _count(module: Any, sampler: Any) -> None:
    add_request, compute_scores, asking = sampler.add_request, module.compute_topk_scores, {}

    def add_and_note(self: Any, slot: int, params: Any) -> None:
        asking[slot] = wire.KEPT in (params.extra_args or {})
        add_request(self, slot, params)

    def compute_and_count(logits: Any, *arguments: Any, **options: Any) -> Any:
        found = compute_scores(logits, *arguments, **options)
        return found._replace(selected_token_ranks=-(logits > -math.inf).sum(-1)) if any(asking.values()) else found

    sampler.add_request, module.compute_topk_scores = add_and_note, compute_and_count


def report_in(serving: Any) -> None:
    """`serving` is the class that answers /v1/completions."""
    create = serving._create_completion_logprobs

    def create_with_counts(self: Any, token_ids: Any, top_logprobs: Any, **options: Any) -> Any:
        result = create(self, token_ids, top_logprobs, **options)
        ranks = [(step and step[token].rank) or 0 for token, step in zip(token_ids, top_logprobs, strict=False)]
        if max(ranks, default=0) < 0:
            setattr(result, wire.KEPT, [-rank for rank in ranks])
        return result

    serving._create_completion_logprobs = create_with_counts
