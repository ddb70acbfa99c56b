"""Reward servers and judges on loopback, working and not."""

import collections
import json
import time

import pytest

from jaxrl_llm.errors import RewardError
from jaxrl_llm.rewards import remote
from tests.rewards.batches import scores, values
from tests.rewards.server import serving

TEXTS = list("abcdef")
FAULTS = {
    "429": lambda labels: (429, b"later"),
    "500": lambda labels: (500, b"oops"),
    "503": lambda labels: (503, b"away"),
    "too many": lambda labels: {"rewards": [9, *labels]},
    "too few": lambda labels: {"rewards": []},
    "nan": lambda labels: {"rewards": [float("nan")] * len(labels)},
    "text": lambda labels: {"rewards": ["1"] * len(labels)},
    "html": lambda labels: b"<html>",
    "list": lambda labels: labels,
    "slow": lambda labels: time.sleep(4) or {"rewards": [9] * len(labels)},
}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_WAIT_SECONDS", 0.02)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_passes_is_retried_and_one_that_lasts_fails_its_group(fault):
    tries = collections.Counter()

    def answer(request, _):
        labels = request["labels"]
        assert request["query"] == [f"<s>p{n}{TEXTS[n]}</s>" for n in labels] and len(request["prompts"]) == len(labels)
        tries[labels[0]] += 1
        is_passing = labels[0] == 0 and tries[0] == 1 and fault != "slow"
        return FAULTS[fault](labels) if 3 in labels or is_passing else {"rewards": labels}

    with serving(answer) as url:
        found = scores(url, TEXTS, timeout_seconds=2)
    stand_in = None if fault in ("429", "503", "slow") else 0  # else its replies broke a server that is well
    assert [score.value for score in found] == [0, 1, stand_in, stand_in, 4, 5]
    assert found[2].failure == found[3].failure == ("timeout" if fault == "slow" else "error")


@pytest.mark.parametrize("failures", [remote._TRIES - 1, remote._TRIES, 1000])
def test_a_server_that_answers_500_to_everything_for_a_while_gets_no_reply_blamed(failures):
    sizes = []

    def answer(request, _):
        sizes.append(len(request["labels"]))
        return (500, b"") if 1 < len(sizes) <= 1 + failures else {"rewards": [1, 1]}

    with serving(answer) as url:
        found = [score.value for score in scores(url, TEXTS[:4], concurrency=1)]
    assert found == [1, 1] + [None if failures == 1000 else 1] * 2 and set(sizes) == {2}


def test_servers_share_the_load_and_may_answer_with_scalars():
    seen = collections.Counter()

    def scalars(name):
        return lambda request, _: seen.update([name]) or {"rewards": request["labels"][0], "extra_logs": {"x": 2}}

    with serving(scalars("a")) as a, serving(scalars("b")) as b, serving(lambda *_: (503, b"")) as down:
        found = scores(f"{a}|{b}|{down}", TEXTS)
    assert [(score.value, score.extras) for score in found] == [(n, {"x": 2}) for n in range(6)] and len(seen) == 2


def test_a_server_that_never_works_stops_the_run_with_its_answer():
    with serving(lambda *_: (404, b"no route")) as url, pytest.raises(RewardError, match="HTTP 404: b'no route'"):
        values(url, TEXTS)


def judging(verdict, takes_schemas=True):
    def answer(request, headers):
        if request["model"] != "m" or headers["Authorization"] != "Bearer k":
            return 401, b"who?"
        if "response_format" in request and not takes_schemas:
            return 400, b"unknown field"
        return {"choices": [{"message": {"content": verdict(json.loads(request["messages"][1]["content"]))}}]}

    return serving(answer)


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "k")


@pytest.mark.parametrize("takes_schemas", [True, False])
def test_the_judges_own_verdict_counts_and_an_unreadable_one_is_a_failure(takes_schemas):
    def verdict(material):
        assert material["request"] == f"p{material['reference']}"
        own = {2: "no idea", 3: '{"score": 11}'}.get(n := material["reference"], f'```json\n{{"score": {n}}}\n```')
        return f"It says {material['response']}. {own}"

    with judging(verdict, takes_schemas) as url:
        found = scores("judge", ['{"score": 10}', *TEXTS[1:]], judge_url=url, judge_model="m")
    assert [x.value for x in found] == [0, 0.1, 0, 0, 0.4, 0.5] and found[2].failure == found[3].failure == "error"


def test_rubrics_are_weighted_and_new_ones_come_from_each_groups_replies():
    def verdict(material):
        if "responses" in material:
            new = [{"description": text[-1], "weight": -7} for text in material["responses"]]
            return json.dumps({"rubrics": new})
        assert material["request"] == "q"
        return json.dumps({"score": min(material["response"].count(material["criterion"]), 2)})

    label = {"query": "q", "rubrics": [{"description": "a", "weight": 3}, {"description": "b", "weight": -1}]}
    replies, columns = ["aab", "bb", "ac", "aa"], {"answer": [label, label, json.dumps(label), json.dumps(label)]}
    with judging(verdict) as url:
        options = {"judge_url": f"{url}/v1/", "judge_model": "m"}
        assert values("rubrics", replies, columns, **options) == [2.5 / 4, -1 / 4, 1.5 / 4, 3 / 4]
        assert values("rubrics", replies, columns, judge_new_rubrics=1, **options) == [2 / 5, -2 / 5, 1 / 5, 3 / 5]
        assert values("rubrics", ["a</think>bb", "aa"], columns, after_think=True, **options) == [-1 / 4, -1 / 4]


def test_a_field_that_the_server_refuses_is_left_out_from_then_on():
    sent = []

    def answer(request, _):
        sent.append(request.keys() - {"model", "messages"})
        if "max_completion_tokens" in request:
            return 400, b"Unrecognized request argument supplied: max_completion_tokens"
        return {"choices": [{"message": {"content": '{"score": 1}'}}]}

    with serving(answer) as url:
        assert values("judge", judge_url=url, judge_model="m", concurrency=1) == [0.1, 0.1]
    assert sent[1:] == [{"temperature", "max_tokens", "response_format"}] * 2
