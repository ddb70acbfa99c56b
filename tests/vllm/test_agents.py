"""An agent on the `openai` client, whose completions come from a real server."""

import asyncio
import itertools
import threading
import zlib

import numpy as np
import openai
import pytest
import torch

from jaxrl_llm import fit
from tests import tiny
from tests.endpoint.scripted import said
from tests.peers import reference
from tests.vllm.servers import assert_on_policy, through

STOPS, STEPS, EPISODES = ["a", "e", "1", "un"], 3, 4


@pytest.mark.parametrize("idles", [False, pytest.param(True, marks=pytest.mark.wide)])
def test_stops_choices_and_a_client_that_hangs_up_in_each_step(idles, proxy, tmp_path, caplog):
    """If it `idles`, a server that still seemed to owe the unwanted completions would count as stalled."""
    has_begun, finished, numbers, shown = threading.Event(), [], itertools.count(), []

    def on_choice(choice):
        if choice["finish_reason"]:
            finished.append(choice)
        elif choice["token_ids"]:
            has_begun.set()

    async def agent(row, client):
        async def ask(*messages, **options):
            request = {"model": client.model, "messages": messages, "extra_body": {"return_token_ids": True}}
            choices = (await api.chat.completions.create(**request, **options)).choices
            shown.extend(choices)
            return [x.message for x in choices]

        async with openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key, max_retries=0) as api:
            if (number := next(numbers)) % EPISODES == 0:
                has_begun.clear()
                unwanted = asyncio.create_task(ask(said("long"), n=8))
                assert await asyncio.to_thread(has_begun.wait, 120) and unwanted.cancel()
                await asyncio.sleep(14 if idles and number == EPISODES else 0)
            chat = [said(f"go {client.seed % 100}")]
            _, kept = await ask(*chat, n=2, stop=STOPS, max_tokens=12)
            [last] = await ask(*chat, kept, said("on"), stop=STOPS, max_tokens=12)
        return zlib.crc32(f"{kept.content} {last.content}".encode()) / 2**32

    proxy.on_choice = on_choice
    folder = tiny.write_model(tmp_path / "model", generation={"eos_token_id": tiny.EOS})  # so that replies are long
    sizes = {"batch__size": 1, "batch__micro_tokens": 512, "rollout__max_new_tokens": 300, "env__concurrency": 1}
    config = tiny.config(folder, tmp_path / "run", steps=STEPS, reward__functions="", **sizes)
    tiny.change(config, optimizer__learning_rate=0.005, rollout__temperature=0.7)
    tiny.change(config, rollout__stall_seconds=10.0 if idles else 120.0)
    result = fit(through(config, proxy.url), agent=agent)

    assert_on_policy(result, STEPS)
    assert "left out" not in caplog.text and {x["rollout/servers"] for x in result.metrics} == {1}
    assert len(finished) <= sum(x["n"] for x in proxy.completions) - STEPS  # the server was hung up on too

    lines = [line for step in range(1, STEPS + 1) for line in tiny.rollouts(result.workdir, step)]
    assert [x["ending"] for x in lines] == ["answer"] * 2 * EPISODES * STEPS
    turns = [ids for line in lines for ids in sampled_turns(line)]
    assert sorted(turns) == sorted(x.token_ids for x in shown)  # and none that it hung up on

    decode, by_string = tiny.tokenizer().decode, 0
    for choice in shown:
        before, whole = decode(choice.token_ids[:-1]), decode(choice.token_ids)
        assert not any(stop in text for stop in STOPS for text in (before, choice.message.content))
        by_string += (has_string := any(stop in whole for stop in STOPS))
        assert (choice.finish_reason == "stop") == (has_string or choice.token_ids[-1] == tiny.EOS)
    assert by_string > len(shown) / 4

    model = reference.load(folder)
    for line in tiny.rollouts(result.workdir):
        with torch.no_grad():
            expected = reference.logprobs_and_entropy(model, line, 0.7)[0].numpy() * line["loss_mask"]
        np.testing.assert_allclose(line["sampler_logprobs"], expected, atol=1e-3)


def sampled_turns(line):
    runs = itertools.groupby(zip(line["loss_mask"], line["completion_ids"], strict=True), key=lambda x: x[0])
    return [[token for _, token in run] for is_sampled, run in runs if is_sampled]
