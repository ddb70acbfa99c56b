"""Completions as they stream in. One that is interrupted keeps its tokens, and goes on from them on any server."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np

from jaxrl_llm.array_text import array_from_text
from jaxrl_llm.errors import ServerError
from jaxrl_llm.sampling.sampler import Completion, Request, SamplingParams
from jaxrl_llm.sampling.vllm.server import Server, WrongWeights
from jaxrl_llm.vllm_plugin import wire

_TOKENS_PER_EVENT = 8


@dataclasses.dataclass(eq=False)
class PartialCompletion:
    request: Request  # for this one alone
    sampling: SamplingParams
    experts: list[np.ndarray] | None = None  # with router replay, of each token that has been read
    ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    versions: list[int] = dataclasses.field(default_factory=list)
    kept: list[int] = dataclasses.field(default_factory=list)
    top: list[list[float]] = dataclasses.field(default_factory=list)

    @property
    def finish_reason(self) -> str:
        """It is empty until the tokens show an end. So an abort, or a server's own limit, never counts as one."""
        if self.ids and self.sampling.stop_at(self.ids, len(self.ids) - 1):
            return "stop"
        return "length" if len(self.ids) >= self.sampling.max_new_tokens else ""

    @property
    def lacks_experts(self) -> bool:
        return self.experts is not None and len(self.experts) < self._tokens_read

    @property
    def _tokens_read(self) -> int:
        return len(self.request.prompt_ids) + len(self.ids) - 1

    def cut_to(self, length: int) -> None:
        del self.ids[length:], self.logprobs[length:], self.versions[length:], self.kept[length:], self.top[length:]
        if self.experts:
            del self.experts[self._tokens_read if length else 0 :]

    def result(self) -> Completion:
        experts = np.array(self.experts[: self._tokens_read]) if self.experts else None
        return Completion(self.ids, self.logprobs, self.versions, self.finish_reason, self.kept, experts, self.top)


def as_requests(completions: Sequence[PartialCompletion]) -> list[list[PartialCompletion]]:
    """A group that has not begun is one request. After an interruption, each completion needs its own."""
    is_whole = len(completions) == completions[0].sampling.samples and not any(x.ids for x in completions)
    return [list(completions)] if is_whole else [[completion] for completion in completions]


async def extend(
    server: Server, completions: Sequence[PartialCompletion], run: str, version: int, in_flight: bool
) -> AsyncIterator[PartialCompletion]:
    """Sends one request from `as_requests`, and yields a completion whenever it has grown.

    The server says which weights sampled what only when a completion ends. Until then its tokens count as `version`'s,
    which is the oldest that they can be.
    """
    start, has_grown = len(completions[0].ids), False
    for completion in completions:
        completion.cut_to(start)  # a failed request's experts may have come, and not its last ids
    async with contextlib.aclosing(server.complete(_body(completions))) as choices:  # type: ignore[type-var]
        async for choice in choices:
            completion = completions[choice["index"]]
            if completion.experts is not None and wire.EXPERTS in choice:
                completion.experts.extend(array_from_text(choice[wire.EXPERTS]))
                continue
            ids, logprobs = choice["token_ids"] or [], (choice["logprobs"] or {}).get("token_logprobs") or []
            if len(logprobs) != len(ids) or not all(x is not None and math.isfinite(x) for x in logprobs):
                raise ServerError("it sent tokens without finite logprobs")
            count = completion.sampling.top_logprobs
            top = [_top(each, count) for each in choice["logprobs"]["top_logprobs"] or []] if ids and count else []
            if count and len(top) != len(ids):
                raise ServerError("it sent tokens without their top logprobs")
            if choice["finish_reason"]:
                tokens = len(completion.ids) + len(ids) - start
                completion.versions[start:] = _versions(choice["weight_versions"], tokens, run, version, in_flight)
            else:
                completion.versions += [version] * len(ids)
            completion.ids += ids
            completion.logprobs += logprobs
            completion.kept += choice["logprobs"].get(wire.KEPT, []) if ids and completion.sampling.truncates else []
            completion.top += top
            if ids:
                has_grown = True
                yield completion
    if not has_grown:
        raise ServerError("it ended a request without a token")


def _body(completions: Sequence[PartialCompletion]) -> dict[str, Any]:
    """Every setting is given, so that none comes from the server's model."""
    first, sampling = completions[0], completions[0].sampling
    # vLLM adds each sample's index to the seed, so seeds are far apart. A continuation must not reuse its own noise.
    digest = hashlib.sha256(str([*map(int, first.request.key), len(first.ids)]).encode()).digest()
    return {
        "prompt": [*first.request.prompt_ids, *first.ids],
        "n": len(completions),
        "seed": int.from_bytes(digest[:7]),
        "max_tokens": sampling.max_new_tokens - len(first.ids),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "vllm_xargs": dict.fromkeys([wire.KEPT] * sampling.truncates + [wire.EXPERTS] * (first.experts is not None), 1),
        "routed_experts_prompt_start": len(first.experts or ()),
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
        "ignore_eos": True,  # leaves exactly stop_token_ids
        "stop_token_ids": list(sampling.stop_ids),
        "stop": list(sampling.stop.strings[: wire.STOP_STRINGS]) if sampling.stop else [],
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": sampling.top_logprobs,
        "return_tokens_as_token_ids": bool(sampling.top_logprobs),
        "return_token_ids": True,
        "return_weight_versions": True,
        "stream_interval": _TOKENS_PER_EVENT,
    }


def _top(reported: dict[str, float], count: int) -> list[float]:
    """vLLM adds the sampled token to the likeliest, and names each as token_id:ID."""
    if len(names := sorted(reported, key=lambda name: -reported[name])[:count]) < count:
        raise ServerError(f"it sent fewer than the {count} likeliest tokens")
    return [*(int(name.removeprefix("token_id:")) for name in names), *(reported[name] for name in names)]


def _versions(spans: list[dict[str, Any]] | None, tokens: int, run: str, expected: int, in_flight: bool) -> list[int]:
    versions: list[int] = []
    for span in spans or ():
        version = wire.parse_label(span["version"], run)
        if version is None or version < expected or (version > expected and not in_flight):
            raise WrongWeights(f"it sampled from the weights {span['version']!a}, not {wire.label(run, expected)!r}")
        versions += [version] * (span["end"] - span["start"])
    if len(versions) != tokens:
        raise WrongWeights("it didn't say which weights sampled a completion")
    return versions
