"""A step on an agent that rewrites its history, against torch over the requests as the agent itself saw them."""

import collections
import zlib

import openai
import pytest
import torch

from jaxrl_llm import fit
from tests import tiny
from tests.endpoint.scripted import said
from tests.peers import reference


@pytest.mark.parametrize("reduction", ["sequence", pytest.param("token", marks=pytest.mark.wide)])
def test_one_sgd_step_equals_torchs_over_the_separate_requests(reduction, tmp_path):
    groups = collections.defaultdict(list)

    async def agent(row, client):
        seen = []

        async def ask(*messages, **options):
            request = {"model": client.model, "messages": messages, "extra_body": {"return_token_ids": True}}
            response = await api.chat.completions.create(**request, **options)
            seen.extend(
                {"prompt_ids": response.prompt_token_ids, "completion_ids": x.token_ids} for x in response.choices
            )
            return [x.message for x in response.choices]

        async with openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key) as api:
            chat = [said(f"go {client.seed % 100}")]
            chat += [*await ask(*chat), said("on")]
            _, kept = await ask(*chat, n=2, stop="a")  # a branch
            [summary] = await ask(*chat, kept, said("sum"))
            await ask(chat[0], said(f"{chat[1].content}?", "assistant"), said("on"))  # an edited reply
            chat = [said(f"was {summary.content}")]  # a summary in the history's place
            for _ in range(1 + len(summary.content) % 3):
                chat += [*await ask(*chat), said("so")]
        groups[client.seed].append((reward := zlib.crc32(str(seen).encode()) / 2**32, seen))
        return reward

    folder = reference.write_model(tmp_path / "model", "qwen3")
    changes = {"loss__reduction": reduction, "rollout__temperature": 0.7, "reward__functions": "", "batch__size": 3}
    result = fit(tiny.config(folder, tmp_path / "run", **reference.ONE_SGD_STEP | changes), agent=agent)
    assert [len(group) for group in groups.values()] == [4] * 3 and result.metrics[0]["env/sequences"] == 4

    policy, terms = reference.load(folder), []
    for group in groups.values():
        rewards = torch.tensor([reward for reward, _ in group])
        for advantage, (_, seen) in zip((rewards - rewards.mean()) / (rewards.std() + 1e-4), group, strict=True):
            terms.append(-advantage * torch.cat([reference.logprobs_and_entropy(policy, x, 0.7)[0] for x in seen]))
    assert max(map(len, terms)) > 1.3 * min(map(len, terms))  # else the reductions would be alike
    (torch.cat(terms) if reduction == "token" else torch.stack([x.mean() for x in terms])).mean().backward()
    reference.assert_sgd_step(policy, reference.load(result.export), 0.5)
