"""Takes requests at any time, and samples them a batch at a time. Every host does the same."""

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

_REFILL_SHARE = 0.75  # of a batch's sequences go on, or else it ends early to take others
_TOKENS_WORTH_A_PROGRAM = 64  # still to be drawn, before a smaller batch is compiled


class Engine:
    """For one version of the weights, so whatever is in its cache can be used again."""

    def __init__(
        self,
        programs: Programs,
        weights: Weights,
        version: int,
        sampling: SamplingParams,
        sizes: Callable[[int], Sizes],
    ) -> None:
        """`sizes` gets the length of the longest prompt."""
        self._programs, self._weights, self._version, self._sampling = programs, weights, version, sampling
        self._sizes_for, self._sizes, self._prompt = sizes, sizes(0), 0
        self._schedulers = [Scheduler(self._sizes.pages, self._sizes.states) for _ in range(programs.shards)]
        self._caches: Caches = {}
        self._homes: dict[tuple[int, ...], Scheduler] = {}  # of each episode, whose earlier turns are there
        self._ended: dict[int, dict[int, Completion]] = collections.defaultdict(dict)
        self._smallest, self.longest = self._sizes.decode[0].slots, 0  # the tokens that it has had to grow for
        self.counts: collections.Counter[str] = collections.Counter()

    @property
    def is_busy(self) -> bool:
        return any(scheduler.queue for scheduler in self._schedulers)

    def add(self, number: int, request: Request) -> None:
        prompt, key = list(map(int, request.prompt_ids)), request.key
        max_tokens = (sampling := self._sampling.of(request)).max_new_tokens
        if not prompt:
            raise UserError("Can't sample from a prompt with no tokens.")
        self._prompt = max(self._prompt, len(prompt) + max(0, max_tokens - self._sampling.max_new_tokens))
        if pages_for(len(prompt) + max_tokens) > min(self._sizes.columns, self._sizes.pages):
            self._resize(self._sizes_for(self._prompt))
            self.longest = self._sizes.columns * PAGE_TOKENS
        home = self._homes.setdefault(key._replace(turn=0), min(self._schedulers, key=lambda x: len(x.queue)))
        own: dict[str, Any] = {"request": number, "prompt_tokens": len(prompt), "max_tokens": max_tokens}
        keys = (key._replace(sample=key.sample + n) for n in range(self._sampling.samples))
        home.queue += (Sample(list(prompt), key=key, stop_at=sampling.stop_at, **own) for key in keys)

    def drop(self, number: int) -> None:
        """A request that is no longer wanted, if it is still here."""
        self._ended.pop(number, None)
        for scheduler in self._schedulers:
            scheduler.drop(number)

    def step(self) -> Iterator[tuple[int, list[Completion]]]:
        """Runs a batch, and yields the requests that it has made whole."""
        self._caches = self._caches or self._programs.empty(self._sizes.pages, self._sizes.states)
        prefill, largest = self._sizes.prefill, self._sizes.decode[0]
        if prefill and self._plan(prefill, first=largest.slots):
            self._caches = self._programs.prefill(self._weights, self._copied(), self._batch(prefill))
            return
        shape = self._smaller(self._plan(largest))
        batch, has_others = self._batch(shape), any(len(x.queue) > shape.slots for x in self._schedulers)
        live, drawing = (batch.layout.positions >= 0).sum(), (batch.budgets > 0).sum()
        # Only one step if it has a prompt's tokens, since their slots would then stand idle.
        fewest = live if live > drawing else max(1, _REFILL_SHARE * live * (has_others or self._sampling.is_turn))
        arguments = self._sampling, shape.steps, self._weights, self._copied(), int(fewest), batch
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
        delete([self._caches, self._weights.layers])  # the ends may be the trainer's own arrays

    def _plan(self, shape: Shape, first: int = 0) -> int:
        tokens = [scheduler.plan(shape, first) for scheduler in self._schedulers]
        self.counts["computed"] += sum(tokens)
        return max(tokens)

    def _smaller(self, tokens: int) -> Shape:
        to_go = (x.max_tokens - len(x.completion) for scheduler in self._schedulers for x in scheduler.queue)
        least = 0 if any(count >= _TOKENS_WORTH_A_PROGRAM for count in to_go) else self._smallest
        shape = min(shape for shape in self._sizes.decode if shape.slots >= max(tokens, least))
        self._smallest = min(self._smallest, shape.slots)
        return shape

    def _batch(self, shape: Shape) -> Any:
        return jax.tree.map(lambda *x: np.stack(x), *(x.batch(shape, self._sizes.columns) for x in self._schedulers))

    def _copied(self) -> Caches:
        """The caches, with the pages and states copied that the planned batch needs."""
        most = max(shape.segments for shape in (self._sizes.prefill, *self._sizes.decode) if shape)
        pages, states = [x.pool.end_batch() for x in self._schedulers], [x.states.end_batch() for x in self._schedulers]
        for by_shard in pages, states:
            if count := max(map(len, by_shard)):  # a state is large, so their copies are padded less
                copies = np.full(
                    (len(by_shard), most if by_shard is pages else power_of_two(count, 4), 2), -1, np.int32
                )
                for row, own in zip(copies, by_shard, strict=True):
                    row[: len(own)] = np.reshape(own, (-1, 2))
                self._caches = self._programs.copy(self._caches, by_shard is states, copies)
        return self._caches

    def _experts(self, ended: list[dict[Sample, np.ndarray]]) -> dict[Sample, np.ndarray]:
        """Their pages are free, but no batch has written to those yet."""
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
        """For a request that is longer than was foreseen. A larger cache begins empty."""
        if sizes.pages != self._sizes.pages:
            delete(self._caches)
            self._caches = {}
            for scheduler in self._schedulers:
                scheduler.restart(sizes.pages)
        self._sizes, self._smallest = sizes, sizes.decode[0].slots
