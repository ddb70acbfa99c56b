"""Takes requests at any time, and samples them a batch at a time. Every host runs the same steps."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrl_llm.data.packing import power_of_two
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.kernels.paged import PAGE_TOKENS
from jaxrl_llm.parallel.arrays import delete
from jaxrl_llm.sampling.jax.decode import Caches
from jaxrl_llm.sampling.jax.draw import Drawn, as_completion
from jaxrl_llm.sampling.jax.pages import pages_for
from jaxrl_llm.sampling.jax.programs import Programs
from jaxrl_llm.sampling.jax.scheduler import Sample, Scheduler, Shape
from jaxrl_llm.sampling.jax.sizes import Sizes
from jaxrl_llm.sampling.jax.weights import Weights
from jaxrl_llm.sampling.sampler import Completion, Request, SamplingParams

_REFILL_SHARE = 0.75  # a batch ends early, to take in waiting sequences, once less than this share of it is running
_TOKENS_WORTH_A_PROGRAM = 64  # a smaller batch is compiled only if some sequence may still draw this many


class Engine:
    """It lives for one version of the weights, so everything in its cache can be reused."""

    def __init__(
        self,
        programs: Programs,
        weights: Weights,
        version: int,
        sampling: SamplingParams,
        sizes_for: Callable[[int], Sizes],
    ) -> None:
        """`sizes_for` gets the length of the longest prompt."""
        self._programs, self._weights, self._version, self._sampling = programs, weights, version, sampling
        self._sizes_for, self._sizes, self._longest_prompt = sizes_for, sizes_for(0), 0
        self._schedulers = [Scheduler(self._sizes.pages, self._sizes.states) for _ in range(programs.shards)]
        self._caches: Caches = {}
        self._homes: dict[tuple[int, ...], Scheduler] = {}  # an episode stays on the shard that has its earlier turns
        self._ended: dict[int, dict[int, Completion]] = collections.defaultdict(dict)  # by request, then by sample
        self._smallest_used = self._sizes.decode[0].slots
        self.longest = 0  # the length of sequence that it has had to grow for, if any
        self.counts: collections.Counter[str] = collections.Counter()

    @property
    def is_busy(self) -> bool:
        return any(scheduler.queue for scheduler in self._schedulers)

    def add(self, number: int, request: Request) -> None:
        prompt, key = list(map(int, request.prompt_ids)), request.key
        max_tokens = (sampling := self._sampling.of(request)).max_new_tokens
        if not prompt:
            raise UserError("Can't sample from a prompt with no tokens.")
        extra = max(0, max_tokens - self._sampling.max_new_tokens)
        self._longest_prompt = max(self._longest_prompt, len(prompt) + extra)
        if pages_for(len(prompt) + max_tokens) > min(self._sizes.columns, self._sizes.pages):
            self._resize(self._sizes_for(self._longest_prompt))
        home = self._homes.setdefault(key._replace(turn=0), min(self._schedulers, key=lambda x: len(x.queue)))
        keys = (key._replace(sample=key.sample + n) for n in range(self._sampling.samples))
        home.queue += (
            Sample(list(prompt), len(prompt), request=number, key=own, max_tokens=max_tokens, stop_at=sampling.stop_at)
            for own in keys
        )

    def drop(self, number: int) -> None:
        """Cancels a request, if it is still here."""
        self._ended.pop(number, None)
        for scheduler in self._schedulers:
            scheduler.drop(number)

    def step(self) -> Iterator[tuple[int, list[Completion]]]:
        """Runs one batch, and yields each request whose samples have now all ended."""
        self._caches = self._caches or self._programs.empty(self._sizes.pages, self._sizes.states)
        prefill, largest = self._sizes.prefill, self._sizes.decode[0]
        if prefill and self._plan(prefill, first=largest.slots):
            self._caches = self._programs.prefill(self._weights, self._caches_after_copies(), self._batch(prefill))
            return
        shape = self._decode_shape(self._plan(largest))
        batch = self._batch(shape)
        live, drawing = int((batch.layout.positions >= 0).sum()), int((batch.budgets > 0).sum())
        if live > drawing:  # it has a prompt's tokens, whose slots would be idle after one step
            min_live = live
        elif self._sampling.is_turn or any(len(x.queue) > shape.slots for x in self._schedulers):
            min_live = max(1, int(_REFILL_SHARE * live))
        else:
            min_live = 1
        arguments = self._sampling, shape.steps, self._weights, self._caches_after_copies(), min_live, batch
        self._caches, (drawn, counts) = self._programs.decode(*arguments)
        self.counts["computed"] += int(counts.sum() - live)
        ended: list[dict[Sample, np.ndarray]] = [{} for _ in self._schedulers]  # with the pages that each had
        for shard, scheduler in enumerate(self._schedulers):
            for sample, slot, count, has_ended in scheduler.commit(drawn.tokens[shard], counts[shard]):
                sample.records.append([x if x is None else x[shard, slot, :count] for x in drawn])
                if has_ended:
                    ended[shard][sample] = batch.layout.table[shard, batch.layout.rows[shard, slot]]
        experts = self._experts(ended) if self._programs.spec.router_replay else {}
        for sample in itertools.chain(*ended):
            yield from self._finish(sample, experts.get(sample))

    def close(self) -> None:
        self.counts["preemptions"] = sum(scheduler.preemptions for scheduler in self._schedulers)
        delete([self._caches, self._weights.layers])  # the other weights may be the trainer's own arrays

    def _plan(self, shape: Shape, first: int = 0) -> int:
        tokens = [scheduler.plan(shape, first) for scheduler in self._schedulers]
        self.counts["computed"] += sum(tokens)
        return max(tokens)

    def _decode_shape(self, tokens: int) -> Shape:
        """The smallest shape for so many tokens. Near the end, no shape is compiled that hasn't been used yet."""
        to_go = (x.max_tokens - len(x.completion) for scheduler in self._schedulers for x in scheduler.queue)
        least = 0 if any(count >= _TOKENS_WORTH_A_PROGRAM for count in to_go) else self._smallest_used
        shape = min(shape for shape in self._sizes.decode if shape.slots >= max(tokens, least))
        self._smallest_used = min(self._smallest_used, shape.slots)
        return shape

    def _batch(self, shape: Shape) -> Any:
        return jax.tree.map(lambda *x: np.stack(x), *(x.batch(shape, self._sizes.columns) for x in self._schedulers))

    def _caches_after_copies(self) -> Caches:
        """Copies the pages and states that the planned batch needs, and returns the caches."""
        most = max(shape.segments for shape in (self._sizes.prefill, *self._sizes.decode) if shape)
        pages, states = [x.pool.end_batch() for x in self._schedulers], [x.states.end_batch() for x in self._schedulers]
        if any(pages):
            self._caches = self._programs.copy(self._caches, _padded(pages, most), of_states=False)
        if any(states):  # a state is large, so these copies are padded less
            size = power_of_two(max(map(len, states)), 4)
            self._caches = self._programs.copy(self._caches, _padded(states, size), of_states=True)
        return self._caches

    def _experts(self, ended: list[dict[Sample, np.ndarray]]) -> dict[Sample, np.ndarray]:
        """Reads the experts of sequences that just ended. Their pages are free, but not overwritten yet."""
        found: dict[Sample, np.ndarray] = {}
        idle = None, np.zeros(self._sizes.columns, np.int32)
        for some in itertools.zip_longest(*(own.items() for own in ended), fillvalue=idle):
            samples, pages = zip(*some, strict=True)
            experts = zip(samples, self._programs.experts(self._caches, np.stack(pages)), strict=True)
            found |= {sample: own[: len(sample.ids) - 1].copy() for sample, own in experts if sample}
        return found

    def _finish(self, sample: Sample, experts: np.ndarray | None) -> Iterator[tuple[int, list[Completion]]]:
        fields: list[Any] = [x[0] if x[0] is None else np.concatenate(x) for x in zip(*sample.records, strict=True)]
        group = self._ended[sample.request]
        completion = as_completion(Drawn(*fields), self._version, self._sampling, sample.has_stopped)
        group[sample.key.sample] = completion._replace(experts=experts)
        if len(group) == self._sampling.samples:
            yield sample.request, [completion for _, completion in sorted(self._ended.pop(sample.request).items())]

    def _resize(self, sizes: Sizes) -> None:
        """Grows for a request that is longer than expected. A larger cache starts empty."""
        if sizes.pages != self._sizes.pages:
            delete(self._caches)
            self._caches = {}
            for scheduler in self._schedulers:
                scheduler.restart(sizes.pages)
        self._sizes, self._smallest_used, self.longest = sizes, sizes.decode[0].slots, sizes.columns * PAGE_TOKENS


def _padded(copies: list[list[tuple[int, int]]], size: int) -> np.ndarray:
    return np.array([shard + [(-1, -1)] * (size - len(shard)) for shard in copies], np.int32)
