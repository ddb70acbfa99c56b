"""The check, as a run starts, that vLLM's samples are the trainer's."""

import dataclasses
import logging
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_llm.data.chat.prompts import Prompt
from jaxrl_llm.models.model import Model
from jaxrl_llm.parallel import hosts
from jaxrl_llm.rollouts.examples import as_example
from jaxrl_llm.rollouts.harness import Harness
from jaxrl_llm.rollouts.runner import EpisodeRunner
from jaxrl_llm.sampling.sampler import Sampler
from jaxrl_llm.sampling.vllm import checks
from jaxrl_llm.sampling.vllm.sampler import VllmSampler
from jaxrl_llm.sampling.vllm.server import ServerInfo
from jaxrl_llm.training.logprobs import logprobs

_PROBE_STREAM, _PROBE_PROMPTS, _PROBE_TOKENS, _MICRO_TOKENS = 2, 4, 32, 512
_log = logging.getLogger(__name__)


def verify(sampler: Sampler, runner: EpisodeRunner, batch: Sequence[Prompt], policy: Model, version: int) -> None:
    """Sends the policy to each server, and has the trainer score a few of that server's completions."""
    if not isinstance(sampler, VllmSampler):
        return
    wanted, dtype, asked = runner.sampling, str(policy.spec.dtype), batch[:_PROBE_PROMPTS]
    sampler.update_weights(policy, version)
    tokens = min(wanted.max_new_tokens, _PROBE_TOKENS)
    sampling = dataclasses.replace(wanted, samples=2, max_new_tokens=tokens, stop_ids=(), stop=None)
    probe = dataclasses.replace(runner, sampling=sampling, stream=_PROBE_STREAM, harness=Harness())

    def ask_each_server() -> list[Any]:
        return [(url, vars(info), results) for url, info, results in sampler.run_on_each(probe.agents(asked), sampling)]

    servers = []
    for url, fields, results in hosts.on_leader(ask_each_server):
        servers.append(info := ServerInfo(**fields))
        examples = [as_example(episode) for episode in probe.episodes(asked, results)]
        gaps = np.concatenate(logprobs(policy, examples, micro_tokens=_MICRO_TOKENS))
        gaps = np.abs(gaps - np.concatenate([example.values["sampler_logprobs"] for example in examples]))
        checks.check_gaps(url, info, gaps.tolist(), sampler.logprob_tolerance, dtype)
    if policy.spec.lora and (served := servers[0].dtype) != dtype:
        _log.warning(
            "The servers round the merged weights to %s and the trainer to %s, so they see different parts of a small "
            "adapter. Give both the same type: model.dtype, and the server's --dtype.",
            served,
            dtype,
        )

    group = statistics.fmean(len(prompt.ids) for prompt in batch) + wanted.samples * wanted.max_new_tokens
    needed, held = round(len(batch) * group), sum(info.kv_cache_tokens for info in servers)
    if needed > held:
        _log.warning(
            "The servers' KV caches hold %d tokens, and a batch of full-length completions needs %d. vLLM will then "
            "evict and recompute some, which is slow. Add servers, or lower batch.size or rollout.max_new_tokens.",
            held,
            needed,
        )
