import asyncio
import copy
import dataclasses
import functools
import random

import jax
import numpy as np
import pytest

from jaxrl_llm import Example, UserError, interrupts, load_model, logprobs
from jaxrl_llm.sampling.jax import scheduler
from jaxrl_llm.sampling.jax.programs import Programs
from jaxrl_llm.sampling.jax.sampler import JaxSampler
from jaxrl_llm.sampling.sampler import DrawKey, Request, SamplingParams
from tests import matrix, tiny

SAMPLING = SamplingParams(samples=4, max_new_tokens=8, stop_ids=tuple(tiny.STOPS))
PROMPTS = [[1, 5, 2, 6], [1, 5], [1, *range(3, 50)], [1, 5, 2, 6], [9]]
REQUESTS = [Request(prompt, DrawKey(0, 0, cursor)) for cursor, prompt in enumerate(PROMPTS)]


def sampler(folder, cache_tokens=16384, gather_weights=True, **axes):
    model = tiny.load(folder, **axes)
    made = JaxSampler(model, cache_tokens=cache_tokens, gather_weights=gather_weights)
    made.update_weights(model, version=3)
    return made


def ids(groups):
    return [[completion.ids for completion in group] for group in groups]


@pytest.fixture(scope="module")
def plain(model_folder):
    """Its cache is at its limit in most tests, so they share the programs for that size."""
    return sampler(model_folder, cache_tokens=2048)


LAYOUTS = [
    {"cache_tokens": 1},
    {"cache_tokens": 200, "data": 2, "tensor": 2},
    {"cache_tokens": 200, "data": 2},
    {"fsdp": 2, "tensor": 2},
    {"fsdp": 2, "context": 2},
    {"fsdp": 4, "gather_weights": False},
]


@pytest.mark.parametrize("options", matrix.cases(LAYOUTS, narrow=LAYOUTS[:2]), ids=str)
def test_completions_do_not_depend_on_the_batch_or_the_mesh(model_folder, plain, options):
    assert ids(sampler(model_folder, **options).generate(REQUESTS, SAMPLING)) == ids(plain.generate(REQUESTS, SAMPLING))


def test_greedy_is_the_same_alone_and_in_a_batch(plain):
    greedy = SamplingParams(samples=1, max_new_tokens=8, temperature=0.0)
    assert ids(plain.generate(REQUESTS, greedy)) == [ids(plain.generate([r], greedy))[0] for r in REQUESTS]


def test_streams_differ_by_every_part_of_the_key_and_repeat(plain, tmp_path):
    uniform = copy.copy(plain)
    uniform.update_weights(tiny.load(tiny.write_model(tmp_path, edit=lambda t: t["model.norm.weight"].fill(0))), 0)
    keys = [DrawKey(0, 0, 0, 0), DrawKey(1, 0, 0, 0), DrawKey(0, 1, 0, 0), DrawKey(0, 0, 1, 0), DrawKey(0, 0, 0, 1)]
    requests, sampling = [Request([1], key) for key in keys], SamplingParams(samples=8, max_new_tokens=16)
    completions = [tuple(completion) for group in ids(uniform.generate(requests, sampling)) for completion in group]
    assert len(set(completions)) == 40 and min(len(set(completion)) for completion in completions) > 8
    assert completions == [
        tuple(completion) for group in ids(uniform.generate(requests, sampling)) for completion in group
    ]


def test_a_completion_ends_at_its_first_stop_and_is_truncated_only_without_one(plain):
    endless = plain.generate(REQUESTS, dataclasses.replace(SAMPLING, samples=32, max_new_tokens=3, stop_ids=()))
    stopping = plain.generate(REQUESTS, dataclasses.replace(SAMPLING, samples=32, max_new_tokens=3))
    kinds = set()
    for whole, completion in zip(np.concatenate(ids(endless)).tolist(), (c for g in stopping for c in g), strict=True):
        stops = [n + 1 for n, token in enumerate(whole) if token in tiny.STOPS]
        assert (completion.ids, completion.finish_reason) == (
            (whole[: stops[0]], "stop") if stops else (whole, "length")
        )
        assert len(completion.logprobs) == len(completion.ids) and completion.policy_versions == [3] * len(
            completion.ids
        )
        kinds.add((len(completion.ids), completion.finish_reason))
    assert kinds == {(1, "stop"), (2, "stop"), (3, "stop"), (3, "length")}


def test_decoding_exits_early_and_can_be_interrupted(plain):
    checks = []
    with interrupts.checked_by(lambda: checks.append(1)):
        groups = ids(plain.generate(REQUESTS, dataclasses.replace(SAMPLING, max_new_tokens=400)))
    longest = max(len(completion) for group in groups for completion in group)
    assert longest / 16 <= len(checks) <= 2 + longest / 16 and 16 < longest < 200


def assert_trainer_agrees(model, requests, groups):
    pairs = [(list(request.prompt_ids), x) for request, group in zip(requests, groups, strict=True) for x in group]
    examples = [Example(prompt + x.ids, np.arange(len(prompt + x.ids)) >= len(prompt)) for prompt, x in pairs]
    expected = np.concatenate(logprobs(model, examples))
    np.testing.assert_allclose(np.concatenate([x.logprobs for _, x in pairs]), expected, atol=2e-5)


SYSTEM = np.random.default_rng(0).integers(3, 50, 300).tolist()
# They part before, at and after the ends of pages. The last takes several batches.
BRANCHES = [[*SYSTEM[:n], 50, n % 50] for n in (13, 14, 15, 16, 30, 40, 40)] + [SYSTEM[:16], SYSTEM[:17], SYSTEM]
SLIDING = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 21}


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {}),
        pytest.param(SLIDING, {"cache_tokens": 1}, marks=pytest.mark.wide),
        pytest.param({}, {"cache_tokens": 1}, marks=pytest.mark.wide),
        pytest.param(SLIDING, {"cache_tokens": 1, "fsdp": 2, "tensor": 2}, marks=pytest.mark.wide),
        pytest.param(SLIDING, {"attention": "triton", "cache_tokens": 1}, marks=pytest.mark.wide),
    ],
    ids=["plain", "sliding and preempted", "preempted", "sharded", "triton"],
)
def test_logprobs_are_the_trainers(tmp_path, changes, options):
    """Across the ends of pages, shared prefixes, preemption and a change of the weights."""
    axes = {name: size for name, size in options.items() if name in ("fsdp", "tensor")}
    model = tiny.load(tiny.write_model(tmp_path, **changes), **axes)
    shape = dataclasses.replace(model, spec=model.spec.replace(attention=options.get("attention", "xla")))
    made = JaxSampler(shape, cache_tokens=options.get("cache_tokens", 16384))
    requests = [Request(prompt, DrawKey(0, 0, n)) for n, prompt in enumerate(BRANCHES)]
    for version, weights in enumerate([model, jax.tree.map(lambda x: 1.3 * x, model)]):
        made.update_weights(weights, version)
        groups = made.generate(requests, SamplingParams(samples=3, max_new_tokens=70))
        assert_trainer_agrees(weights, requests, groups)
        assert {x.policy_versions[-1] for group in groups for x in group} == {version}
    assert bool(made.counts["preemptions"]) == ("cache_tokens" in options)


TURN = SamplingParams(samples=1, max_new_tokens=80, stop_ids=(tiny.EOS,), is_turn=True)


async def episode(number, turns, tool, generate):
    context, asked, completions = SYSTEM[: 20 + number // 4], [], []
    for turn in range(turns):
        asked.append(Request(context, DrawKey(0, 0, number // 4, turn, number % 4)))
        completions.append(await generate(asked[-1]))
        await tool(number, turn)
        context = context + completions[-1][0].ids + SYSTEM[turn : turn + 1 + 7 * (turn % 3)]
    return asked, completions


def episodes(made, count, turns, tool, **changes):
    sampling = dataclasses.replace(TURN, **changes)
    return made.run([functools.partial(episode, number, turns, tool) for number in range(count)], sampling).result()


async def at_once(number, turn):
    pass


async def at_random(number, turn):
    await asyncio.sleep(random.random() / 20)


@pytest.mark.parametrize("axes", [{}, pytest.param({"data": 2, "tensor": 2}, marks=pytest.mark.wide)], ids=str)
def test_neither_timing_nor_preemption_changes_a_bit_of_an_episode(model_folder, monkeypatch, axes):
    """The first has room for all. The second has room for one, and has to grow as the episodes do."""
    roomy, tight = sampler(model_folder, **axes), sampler(model_folder, cache_tokens=1, **axes)
    tight.open(320)
    monkeypatch.setattr(scheduler, "_HEADROOM", 0)  # so that more begin than can go on
    run = functools.partial(episodes, count=8, turns=3, max_new_tokens=40, stop_ids=())  # so some are sure to meet
    expected = run(roomy, tool=at_once)
    assert run(roomy, tool=at_random) == expected == run(tight, tool=at_random)
    assert tight.counts["preemptions"]
    requests, groups = ([x for found in expected for x in found[side]] for side in (0, 1))
    assert_trainer_agrees(tiny.load(model_folder), requests, groups)


def test_episodes_of_30_turns_compute_each_token_once(model_folder):
    made = sampler(model_folder)
    made.open(900)
    found = episodes(made, 8, 30, at_once, max_new_tokens=20)
    tokens = sum(len(asked[-1].prompt_ids) + len(completions[-1][0].ids) for asked, completions in found)
    assert tokens > 8 * 500 and 0.9 * tokens < made.counts["computed"] <= tokens


def test_a_slow_tool_holds_up_only_its_own_episode(model_folder):
    """The first episode's first call lasts until all the others have made their last."""
    done, released = set(), asyncio.Event()

    async def tool(number, turn):
        if (number, turn) == (0, 0):
            await asyncio.wait_for(released.wait(), 60)
        if turn == 5:
            done.add(number)
        if len(done) == 7:
            released.set()

    found = episodes(sampler(model_folder), 8, 6, tool, max_new_tokens=40)  # the programs of the test of timing
    assert [len(asked) for asked, _ in found] == [6] * 8


def test_a_stop_string_saves_the_decoding_after_it(plain):
    before = plain.counts["computed"]
    rule = type("AfterThree", (), {"__call__": lambda self, ids, checked: 3 * (len(ids) >= 3)})()
    groups = plain.generate(REQUESTS, SamplingParams(samples=4, max_new_tokens=400, stop=rule))
    assert {(len(x.ids), x.finish_reason) for group in groups for x in group} == {(3, "stop")}
    assert plain.counts["computed"] - before <= sum(map(len, PROMPTS)) + 20 * 16


@pytest.mark.parametrize(
    ("sampling", "pages"), [(SAMPLING, 8 * (16 + 4 * 2)), (TURN, 4096 // 16)], ids=["once", "turn"]
)
def test_a_generous_limit_on_lengths_takes_no_more_cache_than_is_needed_or_allowed(
    model_folder, monkeypatch, sampling, pages
):
    made, asked = sampler(model_folder, cache_tokens=4096), []
    monkeypatch.setattr(Programs, "empty", lambda _, pages, states: asked.append(pages) or 1 / 0)
    made.open(100_000)
    with pytest.raises(ZeroDivisionError):
        made.generate(REQUESTS, sampling)
    assert asked == [pages]


@pytest.mark.parametrize("sampling", [SAMPLING, TURN], ids=["once", "turn"])
def test_an_empty_prompt_is_refused(plain, sampling):
    with pytest.raises(UserError, match="prompt with no tokens"):
        plain.generate([Request([], DrawKey(0, 0, 0))], sampling)


def test_each_request_stops_at_its_own_limit(plain):
    requests = [request._replace(max_tokens=n + 1) for n, request in enumerate(REQUESTS)]
    groups = plain.generate(requests, SamplingParams(samples=1, max_new_tokens=8))
    assert [(len(completion.ids), completion.finish_reason) for [completion] in groups] == [
        (n, "length") for n in range(1, 6)
    ]


def test_the_weights_of_another_adapter_are_refused(model_folder):
    """They have the same shapes, and would be merged in at the wrong scale."""
    first, other = (load_model(model_folder, tiny.mesh(), lora_rank=2, lora_alpha=alpha)[0] for alpha in (2, 4))
    with pytest.raises(UserError, match="made for another model"):
        JaxSampler(first).update_weights(other, version=0)
