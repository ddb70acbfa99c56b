"""The scheduler with no model. In place of keys and values, each cell of a page holds all the tokens up to its own."""

import zlib

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from jaxrl_llm.models.kernels.paged import PAGE_TOKENS
from jaxrl_llm.sampling.jax.pages import pages_for
from jaxrl_llm.sampling.jax.scheduler import Sample, Scheduler, Shape
from jaxrl_llm.sampling.sampler import DrawKey, SamplingParams

COLUMNS = 12
STOP, UNSEEN_STOP = 0, 1  # only the host knows the second, as it does a stop string
PREFILL, DECODE, TURN = Shape(24, 8, 4), Shape(8, 8, 1, 3, steps=5), Shape(16, 16, 4, steps=20)


def next_token(ids, key):
    """Mostly the same for all samples, so that they go on alike for a while."""
    noise = zlib.crc32(str((ids, list(key))).encode()) % 60
    return noise if noise < 5 else 5 + zlib.crc32(str(ids).encode()) % 2


class Machine:
    def __init__(self, pages, states=0):
        self.stop_at = SamplingParams(samples=1, max_new_tokens=1, stop_ids=(STOP, UNSEEN_STOP)).stop_at
        self.scheduler, self.cells = Scheduler(pages, states), [[None] * PAGE_TOKENS for _ in range(pages)]
        self.states = [None] * states  # the tokens that led to each
        self.computed, self.batches, self.count = 0, [], 0

    def add(self, prompt, max_tokens, samples=1):
        self.count += 1
        own = {"request": self.count, "prompt_tokens": len(prompt), "max_tokens": max_tokens, "stop_at": self.stop_at}
        added = [Sample(list(prompt), key=DrawKey(0, 0, self.count, 0, n), **own) for n in range(samples)]
        self.scheduler.queue += added
        return added

    def step(self, *shapes, steps=100):
        scheduler = self.scheduler
        shape = next(x for x in shapes if scheduler.plan(x, first=0 if x.steps else DECODE.slots))
        batch, copies = scheduler.batch(shape, COLUMNS), scheduler.pool.end_batch()
        assert len(copies) <= shape.segments
        for to, cells in [(to, list(self.cells[source])) for source, to in copies]:
            self.cells[to] = cells
        for to, state in [(to, self.states[source]) for source, to in scheduler.states.end_batch()]:
            self.states[to] = state
        self.batches.append(batch)
        self.check_ref_counts()
        drawn, counts = np.zeros((shape.slots, shape.steps + 1), int), np.zeros(shape.slots, int)
        live, tokens = np.flatnonzero(batch.layout.positions >= 0).tolist(), batch.tokens.tolist()
        for n in range(max(1, min(steps, shape.steps))):
            written = [self.place(batch, batch.layout.rows[slot], batch.layout.positions[slot] + n) for slot in live]
            assert len(set(written)) == len(written)
            for slot, (page, offset) in zip(live, written, strict=True):
                position = batch.layout.positions[slot] + n
                before = self.read(batch, batch.layout.rows[slot], position - 1) if position else []
                self.cells[page][offset] = [*before, tokens[slot]]
                if self.states:
                    own = batch.layout.states[batch.layout.rows[slot]]
                    assert not position or self.states[own] == before
                    self.states[own] = [*before, tokens[slot]]
            for slot in live:
                ids = self.attended(batch, slot, batch.layout.positions[slot] + n)
                drawn[slot, n] = tokens[slot] = next_token(ids, batch.keys[slot].tolist())
            counts[live], self.computed = n + 1, self.computed + len(live)
            live = [slot for slot in live if n + 1 < batch.budgets[slot] and tokens[slot] != STOP]
        ended = [sample for sample, *_, has_ended in scheduler.commit(drawn, counts) if has_ended]
        self.check_ref_counts()
        return ended

    def run(self, *shapes):
        while self.scheduler.queue:
            self.step(*shapes)

    def place(self, batch, row, position):
        return batch.layout.table[row, position // PAGE_TOKENS], position % PAGE_TOKENS

    def read(self, batch, row, position):
        page, offset = self.place(batch, row, position)
        return self.cells[page][offset]

    def attended(self, batch, slot, position):
        """Its segments give a query each of its keys once, and each was computed from the same tokens."""
        seen = []
        for slots, rows, starts, ends in reversed(batch.layout.segments):
            for n in np.flatnonzero((slots == slot).any(1)):
                seen += (self.read(batch, rows[n], x) for x in range(starts[n], ends[n] or position + 1))
        assert seen == [seen[-1][: n + 1] for n in range(position + 1)]
        return seen[-1]

    def check_ref_counts(self):
        pool, held = self.scheduler.pool, [page for sample in self.scheduler.queue for page in sample.pages]
        assert pool.ref_counts == np.bincount(held, minlength=len(self.cells)).tolist()
        assert pool.free == pool.ref_counts.count(0)


def alone(sample):
    ids = sample.ids[: sample.prompt_tokens]
    for _ in range(sample.max_tokens):
        ids.append(next_token(ids, sample.key))
        if ids[-1] in (STOP, UNSEEN_STOP):
            break
    return ids


_ARRIVALS = st.tuples(
    st.integers(0, 30),  # the earlier sequence that it begins with
    st.sampled_from([0, 7, 15, 16, 17, 33, 200]),  # how much of that
    st.lists(st.integers(5, 6), min_size=1, max_size=20),
    st.sampled_from([1, 2, 17, 60]),  # tokens to draw
    st.integers(1, 4),  # samples
    st.lists(st.integers(1, 20), max_size=3),  # the batches until the next comes, and when each ends
)


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    st.lists(_ARRIVALS, min_size=3, max_size=10),
    st.sampled_from([COLUMNS, 16, 30, 200]),
    st.sampled_from([(PREFILL, DECODE), (DECODE,), (TURN,)]),
    st.sampled_from([0, 0, 4, 9, 60]),
)
def test_no_page_or_state_leaks_or_is_shared_wrongly(arrivals, pages, shapes, states):
    machine, samples = Machine(pages, states), []
    for earlier, length, rest, max_tokens, count, batches in arrivals:
        start = samples[earlier % len(samples)].ids[:length] if samples else [5] * length
        samples += machine.add((start + rest)[: COLUMNS * PAGE_TOKENS - max_tokens], max_tokens, count)
        for steps in batches:
            if machine.scheduler.queue:
                machine.step(*shapes, steps=steps)
    machine.run(*shapes)
    assert [sample.ids for sample in samples] == list(map(alone, samples))
    assert machine.scheduler.pool.free == pages and not machine.scheduler.states.slots


@pytest.fixture
def endless(monkeypatch):
    monkeypatch.setitem(globals(), "next_token", lambda ids, key: 5 + key[4])


@pytest.mark.parametrize("shapes", [(PREFILL, DECODE), (TURN,)], ids=["groups", "turns"])
@pytest.mark.parametrize("length", [1, 16, 17, 40])
def test_a_groups_prompt_is_computed_and_stored_once(endless, shapes, length):
    """But for its last token, whose logits each sample needs."""
    machine = Machine(100)
    machine.add(range(100, 100 + length), 10, samples=8)
    machine.run(*shapes)
    assert machine.computed == length - 1 + 8 * 10
    shared = (length - 1) // PAGE_TOKENS
    assert sum(map(any, machine.cells)) <= shared + 8 * (pages_for(length + 9) - shared)


def test_a_group_reads_its_prompt_together(endless):
    machine = Machine(100)
    machine.add(range(100, 140), 3, samples=7)
    machine.run(PREFILL, DECODE)
    own, shared = machine.batches[-1].layout.segments
    assert shared.slots[:3].tolist() == [[0, 1, 2], [3, 4, 5], [-1] * 3] and shared.ends[:2].tolist() == [32, 32]
    assert own.starts[:7].tolist() == [32] * 6 + [0]


def test_a_long_prompt_goes_in_chunks_beside_those_that_draw(endless):
    machine = Machine(100)
    [short] = machine.add([9], 100)
    machine.add(range(100, 190), 1)
    for _ in range(6):
        machine.step(TURN, steps=1)
    assert len(short.completion) == 6 and machine.scheduler.queue == [short]


def test_later_turns_compute_only_what_is_new(endless):
    machine, ids = Machine(100), [9] * 5
    for _ in range(12):
        [turn] = machine.add([*ids, 7, 8, 9], 7)
        machine.run(TURN)
        ids = turn.ids
    assert machine.computed == len(ids) - 1


def test_when_pages_run_out_the_last_gives_way(endless):
    machine = Machine(COLUMNS)
    samples = [sample for n in range(3) for sample in machine.add([100 + n], 150)]
    ended = []
    while machine.scheduler.queue:
        ended += machine.step(PREFILL, DECODE)
    assert ended == samples and machine.scheduler.preemptions >= 2
    assert [len(sample.completion) for sample in samples] == [150] * 3


@pytest.mark.parametrize("shapes", [(PREFILL, DECODE), (TURN,)], ids=["groups", "turns"])
def test_a_state_is_shared_from_a_prompt_and_kept_between_turns(endless, shapes):
    machine = Machine(100, states=24)
    samples = machine.add(range(100, 140), 10, samples=8)
    machine.run(*shapes)
    assert machine.computed == 39 + 8 * 10
    for sample in samples:
        machine.add([*sample.ids, 7, 7, 7], 10)
    machine.run(*shapes)
    assert machine.computed == 39 + 8 * (10 + 3 + 10)
