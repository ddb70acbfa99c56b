"""The built-in sampler: runs on the trainer's own devices, a bounded wave of prompts at a time."""

import asyncio
import concurrent.futures
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import jax
import numpy as np

from jaxrl_llm.background import event_loop
from jaxrl_llm.data.packing import PrefixTree, power_of_two, sort_key
from jaxrl_llm.models.model import Model, Params
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.arrays import to_devices, to_host
from jaxrl_llm.parallel.mesh import data_shards, sharding, without_context, without_fsdp
from jaxrl_llm.rollout.decode import Context, Prompts, Replies, decode, prefill
from jaxrl_llm.rollout.game import Game
from jaxrl_llm.rollout.sampler import Completion, DrawKey, OnGroup, Request, Sampling, finished, wait_for

_TOKENS_BETWEEN_POLLS = 128
_FEWEST_TURNS = 8  # in a wave


class JaxSampler:
    """`cache_tokens` bounds each data shard's KV cache. `poll` is called often, and may raise to abandon the work."""

    is_stranded = False

    def __init__(
        self, model: Model, cache_tokens: int, gather_weights: bool = True, poll: Callable[[], None] = lambda: None
    ) -> None:
        model = model.replace(mesh=without_context(model.mesh))  # decoding has no long rows to split, but many prompts
        self._mesh, self._cache_tokens, self._poll = model.mesh, cache_tokens, poll
        self._params: Params = {}
        self._version, plain = 0, model.plain

        @functools.partial(jax.jit, static_argnames="sampling")
        def prefill_prompts(params: Params, prompts: Prompts, sampling: Sampling) -> tuple[Context, Replies]:
            params = jax.lax.with_sharding_constraint(params, model.shardings)  # onto this mesh: nothing moves
            return prefill(model.bind(params), prompts, sampling)

        @functools.partial(jax.jit, static_argnames="sampling", donate_argnames="replies")
        def decode_replies(
            params: Params, context: Context, replies: Replies, until: int, sampling: Sampling
        ) -> Replies:
            params = jax.lax.with_sharding_constraint(params, model.shardings)
            # Merged, cast and gathered here, once, rather than for every token.
            params = {name: model.merged(model.parts(params, name), model.dtype) for name in plain.abstract}
            if gather_weights:
                params = jax.lax.with_sharding_constraint(params, jax.tree.map(without_fsdp, plain.shardings))
            return decode(plain.bind(params), context, replies, jax.numpy.asarray(until), sampling)

        self._prefill, self._decode = prefill_prompts, decode_replies

    def sync(self, params: Params, version: int) -> None:
        self._params, self._version = params, version  # the trainer's own arrays: nothing is copied

    def submit(
        self, requests: Sequence[Request], sampling: Sampling, on_group: OnGroup | None = None
    ) -> Future[list[list[Completion]]]:
        """Samples at once, even with lag. The devices are the trainer's, so there is no work to overlap with."""
        return finished(self.generate(requests, sampling, on_group))

    def play(self, game: Game) -> Future[list[list[Completion]]]:
        """In rounds: all hosts sample a turn of every episode, and then the leader's environments answer."""
        loop, is_leader = event_loop("episodes"), hosts.is_leader()
        replies: list[Completion] = []
        try:
            while True:
                asked = asyncio.run_coroutine_threadsafe(game.next_round(replies), loop) if is_leader else Future()
                turns = [Request(ids, DrawKey(*key), *rest) for ids, key, *rest in wait_for(asked, self._poll)]
                if not turns:
                    return finished(game.results()) if is_leader else Future()
                replies = [reply for [reply] in self.generate(turns, game.sampling)]
        finally:
            concurrent.futures.wait([asyncio.run_coroutine_threadsafe(game.close(), loop)], game.close_seconds)

    def take_metrics(self) -> dict[str, float]:
        return {"sync/bytes": 0, "sync/seconds": 0.0}

    def close(self) -> None:
        self._params = {}

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_group: OnGroup | None = None
    ) -> list[list[Completion]]:
        shards = data_shards(self._mesh)
        # Decoding is slow to compile, and padding its prompts is cheap: chat prompts, around 128, share one length.
        longest = max(len(request.prompt_ids) for request in requests)
        length = 64 if longest <= 64 else power_of_two(longest, at_least=256)
        fit = max(1, self._cache_tokens // (length + sampling.samples * sampling.max_new_tokens))
        waves = math.ceil(len(requests) / (shards * fit))
        per_shard = math.ceil(len(requests) / (shards * waves))  # equal waves: one shape, and the least padding
        if requests[0].max_tokens:  # every round has another number of turns
            per_shard = min(fit, power_of_two(per_shard, _FEWEST_TURNS))

        order = sorted(range(len(requests)), key=lambda index: sort_key(np.asarray(requests[index].prompt_ids)))
        groups: dict[int, list[Completion]] = {}
        for start in range(0, len(order), shards * per_shard):
            wave = order[start : start + shards * per_shard]
            prompts = _pack_prompts([requests[index] for index in wave], shards, per_shard, length)
            most = max(requests[index].max_tokens for index in wave) or sampling.max_new_tokens
            groups.update(zip(wave, self._sample(prompts, sampling, most), strict=False))  # padding comes last
            if on_group and hosts.is_leader():
                for index in wave:
                    on_group(index, groups[index])
        return [groups[index] for index in range(len(requests))]

    def _sample(self, prompts: Prompts, sampling: Sampling, most: int) -> list[list[Completion]]:
        with jax.set_mesh(self._mesh):
            self._poll()
            prompts = to_devices(prompts, sharding(self._mesh, "batch"))
            context, replies = self._prefill(self._params, prompts, sampling)
            while (drawn := int(replies.drawn)) < most and not to_host(replies.stopped).all():
                self._poll()
                until = min(drawn + _TOKENS_BETWEEN_POLLS, most)
                replies = self._decode(self._params, context, replies, until, sampling)
        tokens, logprobs, lengths, stopped = to_host(replies[1:5])

        def completion(at: tuple[int, ...]) -> Completion:
            n, reason = lengths[at], "stop" if stopped[at] else "length"
            return Completion(tokens[at][:n].tolist(), logprobs[at][:n].tolist(), [self._version] * n, reason)

        return [[completion((*at, n)) for n in range(sampling.samples)] for at in np.ndindex(lengths.shape[:2])]


def _pack_prompts(requests: Sequence[Request], shards: int, per_shard: int, length: int) -> Prompts:
    trees = [PrefixTree() for _ in range(shards)]
    slots = np.zeros((shards, per_shard, length), np.int32)
    lengths = np.zeros((shards, per_shard), np.int32)
    keys = np.zeros((shards, per_shard, 5), np.uint32)
    for index, request in enumerate(requests):
        at = shard, _ = divmod(index, per_shard)
        lengths[at], keys[at] = len(request.prompt_ids), (*request.key, request.sample)
        slots[at][: lengths[at]] = trees[shard].add(np.asarray(request.prompt_ids))
    size = min(power_of_two(max(tree.size for tree in trees)), per_shard * length)
    tokens, positions, span_end = np.stack([tree.arrays(size) for tree in trees], axis=1)
    return Prompts(tokens, positions, span_end, slots, lengths, keys)
