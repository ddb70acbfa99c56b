"""The judge and OpenAI's own client, against the same server."""

import email.utils
import time

import openai
import pytest

from jaxrl_llm import rewards
from tests.rewards.server import serving


def verdict(finish_reason="stop"):
    return {"choices": [{"index": 0, "finish_reason": finish_reason, "message": {"content": '{"score": 7}'}}]}


def theirs(client):
    with client:
        return client.chat.completions.parse(model="m", messages=[], max_completion_tokens=1024)


def ours(url):
    return rewards.get("judge", judge_url=url, judge_model="m")(["a"])


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "k")


@pytest.mark.parametrize("is_azure", [False, True])
def test_requests_go_to_the_same_place_with_the_same_key_and_limit(is_azure):
    seen = []

    def answer(request, headers):
        key = headers["api-key" if is_azure else "Authorization"]
        seen.append((headers["Path"], key, request.get("max_completion_tokens"), request.get("max_tokens")))
        return verdict()

    with serving(answer) as url:
        if is_azure:
            theirs(openai.AzureOpenAI(azure_endpoint=url, api_version="2025-04-01-preview", api_key="k"))
        else:
            theirs(openai.OpenAI(base_url=f"{url}/v1", api_key="k"))
        assert ours(f"{url}/openai/deployments/m?api-version=2025-04-01-preview" if is_azure else url) == [0.7]
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    "header",
    [
        lambda: {"Retry-After": "1.5"},
        lambda: {"retry-after-ms": "1500", "Retry-After": "60"},
        lambda: {"Retry-After": email.utils.formatdate(time.time() + 2.5, usegmt=True)},
    ],
    ids=["fraction", "milliseconds", "date"],
)
def test_both_wait_as_long_as_they_are_asked_to(header):
    times = []

    def answer(*_):
        times.append(time.monotonic())
        return (429, {}, header()) if len(times) % 2 else verdict()

    with serving(answer) as url:
        theirs(openai.OpenAI(base_url=url, api_key="k"))
        assert ours(url) == [0.7]
    assert 1.4 < times[1] - times[0] < 10 and 1.4 < times[3] - times[2] < 10


@pytest.mark.parametrize(
    ("reason", "error", "score"),
    [("length", openai.LengthFinishReasonError, 0), ("content_filter", openai.ContentFilterFinishReasonError, 0)],
)
def test_neither_reads_an_unfinished_verdict_or_asks_again(reason, error, score):
    requests = []
    with serving(lambda request, _: requests.append(request) or verdict(reason)) as url:
        with pytest.raises(error):
            theirs(openai.OpenAI(base_url=url, api_key="k"))
        assert ours(url) == [score] and len(requests) == 2
