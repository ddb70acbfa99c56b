"""A reward that asks a judge through a real client, whose errors are its own."""

import openai
import pytest
import requests

from tests.rewards.batches import scores
from tests.rewards.server import failing


def by_openai(solution_str, ground_truth):
    url, model, seconds = ground_truth
    with openai.OpenAI(base_url=url, api_key="k", max_retries=0, timeout=seconds) as client:
        client.chat.completions.create(model=model, messages=[])


def by_requests(solution_str, ground_truth):
    url, model, seconds = ground_truth
    requests.post(url, json={"model": model}, timeout=seconds).raise_for_status()


@pytest.mark.parametrize("isolation", ["none", "process"])
@pytest.mark.parametrize("function", [by_openai, by_requests])
def test_a_reply_is_blamed_for_a_refusal_and_never_for_an_outage(function, isolation):
    with failing() as cases:
        found = scores(function, "a" * 8, {"answer": cases}, isolation=isolation, max_failures=1, workers=1)
    assert [(x.failure, x.value) for x in found] == [("error", 0)] + [("error", None)] * 7
