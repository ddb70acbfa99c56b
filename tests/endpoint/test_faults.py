"""Bad requests, and agents that go wrong."""

import asyncio
import contextlib
import decimal
import json
import shlex
import socket
import sys
import threading
import time
import urllib.parse

import aiohttp
import numpy as np
import openai
import psutil
import pytest

from jaxrl_llm.envs import EnvConfig
from jaxrl_llm.errors import EpisodeError, ServerError, UserError
from jaxrl_llm.rollouts.command import Command
from jaxrl_llm.rollouts.endpoint.server import MOST_BYTES
from tests import tiny
from tests.endpoint.scripted import TOOLS, Scripted, ask, chat, post, said

HELLO = {"messages": [said("a")]}
BAD_CALL = {"id": "x", "type": "function", "function": {"name": "add", "arguments": "{"}}
REFUSED = [
    (b"{", 400, "invalid_json"),
    (b"\xff", 400, "invalid_json"),
    (b"[]", 400, "invalid_json"),
    (b"[" * 100_000, 400, "invalid_json"),
    (b" " * (MOST_BYTES + 1), 413, "request_too_large"),
    ({}, 400, "invalid_value"),
    ({"messages": "a"}, 400, "invalid_value"),
    ({"messages": [5]}, 400, "invalid_value"),
    ({"messages": [said("a", "king")]}, 400, "invalid_value"),
    ({"messages": [said("a", ["user"])]}, 400, "invalid_value"),
    ({"messages": [said("a") | {"name": 5}]}, 400, "invalid_value"),
    ({"messages": [said([{"type": "image_url", "image_url": {"url": "x"}}])]}, 400, "invalid_value"),
    ({"messages": [said("", "assistant") | {"tool_calls": [BAD_CALL]}]}, 400, "invalid_value"),
    ({"messages": [said("a" * 2001)]}, 400, "context_length_exceeded"),
    ({"messages": [said("a" * 10**6)]}, 400, "context_length_exceeded"),
    *((HELLO | {"n": x}, 400, "invalid_value") for x in (0, True, "2", 10**9)),
    (HELLO | {"n": 33}, 400, "max_turns_exceeded"),
    (HELLO | {"max_tokens": -1}, 400, "invalid_value"),
    (HELLO | {"stop": [5]}, 400, "invalid_value"),
    (HELLO | {"tools": [{"type": "web_search"}]}, 400, "invalid_value"),
    (HELLO | {"chat_template_kwargs": {"chat_template": "x"}}, 400, "invalid_value"),
    (HELLO | {"tools": TOOLS, "tool_choice": "required"}, 400, "unsupported_parameter"),
    (HELLO | {"response_format": {"type": "json_object"}}, 400, "unsupported_parameter"),
    (HELLO | {"logit_bias": {"5": 1}}, 400, "unsupported_parameter"),
    (HELLO | {"logprobs": True, "top_logprobs": 2}, 400, "unsupported_parameter"),
    (HELLO | {"add_generation_prompt": False}, 400, "unsupported_parameter"),
    (HELLO | {"guided_regex": "a"}, 400, "unsupported_parameter"),
]


def refusal(*arguments, **options):
    status, text = post(*arguments, **options)
    error = json.loads(text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return status, error["code"]


def test_a_bad_request_gets_openais_error_and_the_episode_goes_on():
    found = []

    def agent(row, client):
        found.extend(refusal(client, body) for body, *_ in REFUSED)
        for prompt in ("", [], [10**6], [-1], [["a"]], [1.5]):
            assert refusal(client, {"prompt": prompt}, "/completions") == (400, "invalid_value"), prompt
        assert refusal(client, HELLO, "/responses") == (404, "unknown_url")
        assert (
            refusal(client, HELLO, key="sk-wrong") == refusal(client, None, "/models", "x") == (401, "invalid_api_key")
        )
        assert json.loads(post(client, None, "/models")[1])["data"][0]["id"] == client.model
        ignored = {"temperature": 0, "model": "gpt-4o", "logit_bias": {}, "response_format": {"type": "text"}}
        chat(client, said("\ud800"), max_tokens=10**30, **ignored)

    episode = (script := Scripted()).run(agent)
    assert found == [tuple(x[1:]) for x in REFUSED]
    assert (len(episode.turns), episode.transcript["ending"], script.requests[0].max_tokens) == (1, "answer", 200)


def test_a_key_ends_with_its_episode_even_for_a_request_under_way():
    late, has_begun, seen = [], threading.Event(), []

    async def policy(text):
        if "slow" in text:
            has_begun.set()
            await asyncio.sleep(60)
        return "sun"

    def agent(row, client):
        chat(client, said("a"))
        if row["first"]:
            late.extend(
                [client, threading.Thread(target=lambda: seen.append(refusal(client, {"messages": [said("slow")]})))]
            )
            late[1].start()
            return has_begun.wait(60)
        has_begun.wait(60)
        late[1].join(60)
        return seen == [refusal(late[0], HELLO)] == [(401, "invalid_api_key")] and client.api_key != late[0].api_key

    episodes = Scripted(policy).run_all(agent, [{"first": True}, {"first": False}])
    assert [(x.reward, len(x.turns)) for x in episodes] == [(1, 1), (1, 1)]


def test_what_a_client_hangs_up_on_is_cancelled_and_not_trained_on():
    has_begun, was_cancelled = threading.Event(), threading.Event()

    async def policy(text):
        if not has_begun.is_set():
            has_begun.set()
            try:
                await asyncio.sleep(60)
            finally:
                was_cancelled.set()
        return "sun"

    def agent(row, client):
        address, body = urllib.parse.urlsplit(client.base_url), json.dumps(HELLO)
        assert address.hostname == "127.0.0.1"
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {client.api_key}\r\n"
        for sent in (body[:5], body):
            with socket.create_connection((address.hostname, address.port)) as connection:
                connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{sent}".encode())
                assert sent != body or has_begun.wait(30)
        assert was_cancelled.wait(30)
        chat(client, said("a"))

    episode = (script := Scripted(policy)).run(agent)
    assert len(episode.turns) == 1 and script.requests[0] == script.requests[1]


def test_512_episodes_at_once_lose_no_request():
    arrived, everyone = [], asyncio.Event()

    async def policy(text):
        arrived.append(text)
        if len(arrived) == 512:
            everyone.set()
        await everyone.wait()
        return text.split("\n")[1].partition("<")[0]

    async def agent(row, client):
        messages = [said(row["word"])]
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {client.api_key}"}) as http:
            for _ in range(2):
                async with http.post(f"{client.base_url}/chat/completions", json={"messages": messages}) as response:
                    messages += [(await response.json())["choices"][0]["message"], said("again")]
        return messages[1]["content"] == messages[3]["content"] == row["word"]

    episodes = Scripted(policy).run_all(agent, [{"word": str(n)} for n in range(512)])
    assert [(x.reward, x.text, len(x.turns), x.branches) for x in episodes] == [(1, str(n), 2, []) for n in range(512)]


def crashes(client):
    raise KeyError(client.api_key)


def fills_the_context(client):
    messages = [said("a")]
    while True:
        messages += [chat(client, *messages), said("a" * 500)]


async def exits_in_a_task(client):
    async def tool():
        sys.exit(4)

    await asyncio.gather(tool())


def never_ends(client):
    while True:
        chat(client, said("a"))


@pytest.mark.parametrize(
    ("fault", "ending", "error", "failure"),
    [
        (crashes, "crash", "KeyError: '***'", "error"),
        (lambda client: sys.exit(3), "crash", "SystemExit(3)", "error"),
        (lambda client: time.sleep(3), "time", "env.episode_seconds=1", "timeout"),
        (lambda client: asyncio.sleep(60), "time", "env.episode_seconds=1", "timeout"),
        (exits_in_a_task, "crash", "SystemExit(4)", "error"),
        (fills_the_context, "tokens", "context_length_exceeded", "error"),
        (never_ends, "turns", "env.max_turns=32", "error"),
    ],
)
def test_an_agent_that_goes_wrong_ends_its_own_episode_with_its_groups_lowest_reward(fault, ending, error, failure):
    rewards = [None, -2.0, 1.0]

    def agent(row, client):
        chat(client, said("a"))
        return rewards.pop() or fault(client)

    worst, bad, good = sorted(
        Scripted(episode_seconds=1).run_all(agent, samples=3), key=lambda x: (x.reward, "error" in x.transcript)
    )
    assert [(x.reward, x.transcript["ending"]) for x in (worst, bad, good)] == [
        (-2, "answer"),
        (-2, ending),
        (1, "answer"),
    ]
    assert error in bad.transcript["error"] and bad.scores["agent"].failure == failure
    assert (bad.finish_reason == "length") == (ending == "tokens")


def test_an_agent_may_shorten_a_history_that_is_refused():
    def agent(row, client):
        with pytest.raises(ValueError, match="maximum context length"):
            fills_the_context(client)
        chat(client, said("summary"))
        return 1

    assert Scripted().run(agent).reward == 1


def test_the_wait_for_completions_is_not_the_agents_time():
    async def policy(text):
        await asyncio.sleep(1.5)
        return "sun"

    assert (
        Scripted(policy, episode_seconds=1).run(lambda row, client: chat(client, said("a"))).transcript["seconds"] < 1
    )


def test_the_policy_is_not_blamed_for_an_outage_or_for_an_agent_that_never_asked_it():
    def agent(row, client):
        if row["asks"]:
            chat(client, said("a"))
            raise ConnectionError("the database is down")
        return 1.0

    episodes = Scripted().run_all(agent, [{"asks": True}, {"asks": False}])
    assert [(x.reward, x.transcript["ending"]) for x in episodes] == [(None, "crash"), (None, "failure")]
    with pytest.raises(EpisodeError, match=r"The agent failed in 2 of a batch's 2 .* client.base_url"):
        Scripted(max_failures=0.5).run_all(agent, [{"asks": False}], samples=2)


def test_an_agent_that_exits_over_an_outage_is_not_blamed_either():
    def agent(row, client):
        chat(client, said("a"))
        try:
            raise row["error"]("the database is down")
        except Exception:
            sys.exit(503)  # which is not an HTTP status

    episodes = Scripted().run_all(agent, [{"error": ConnectionError}, {"error": KeyError}])
    assert [(x.reward, x.transcript["ending"]) for x in episodes] == [(None, "crash"), (0, "crash")]


def test_a_samplers_failure_ends_the_run_though_the_agent_catches_it():
    def policy(text):
        raise ServerError("no server")

    with pytest.raises(ServerError, match="no server"):
        Scripted(policy).run_all(lambda row, client: post(client, HELLO))


@pytest.mark.parametrize(
    ("returned", "reward"),
    [
        (True, 1),
        (np.float32(0.5), 0.5),
        (np.array([2]), 2),
        (decimal.Decimal(2), 2),
        ({"score": 1, "x": 3}, 1),
        ({"reward": 1, "x": 3}, 1),
        ("5", None),
        (np.nan, None),
    ],
)
def test_only_a_number_is_a_reward(returned, reward):
    episode = Scripted().run(lambda row, client: (chat(client, said("a")), returned)[1])
    assert episode.reward == reward and episode.scores["agent"].extras == ({"x": 3} if type(returned) is dict else None)


@pytest.mark.parametrize("returned", [np.inf, {"reward": "good"}])
def test_a_reward_that_is_no_finite_number_is_refused(returned):
    with pytest.raises(UserError, match="The agent returned the reward"):
        Scripted().run(lambda row, client: (chat(client, said("a")), returned)[1])


def test_a_proxy_in_the_environment_is_not_used(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "example.org")

        async def agent(row, client):
            async with aiohttp.ClientSession(
                trust_env=True, headers={"Authorization": f"Bearer {client.api_key}"}
            ) as http:
                (await http.post(f"{client.base_url}/chat/completions", json=HELLO)).raise_for_status()

        assert Scripted(episode_seconds=5).run(agent).text == "sun"


PROGRAM = """
import json, os, subprocess, sys, time, urllib.request
row, variables = json.load(sys.stdin), os.environ
body = json.dumps({"model": variables["OPENAI_MODEL"], "messages": [{"role": "user", "content": row["word"]}]})
headers = {"Authorization": "Bearer " + variables["OPENAI_API_KEY"]}
url = variables["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(url, body.encode(), headers))
print(9)
if row["word"] == "hang":
    open(row["file"], "w").write(str(subprocess.Popen(["sleep", "60"]).pid))
    time.sleep(60)
if row["word"] == "fail":
    sys.exit("no luck")
if "reward" in row:
    open(variables["JAXRL_LLM_REWARD"], "w").write(row["reward"])
"""


def test_a_program_is_an_agent(tmp_path):
    command, word = Command(shlex.join([sys.executable, "-S", "-c", PROGRAM])), "é $(false) 'x"
    rows = [
        {"word": word, "reward": "0.5\n"},
        {"word": "a"},
        {"word": "fail"},
        {"word": "hang", "file": str(tmp_path / "pid")},
    ]
    good, silent, failed, hung = Scripted(episode_seconds=4).run_all(command, rows)
    assert (good.reward, good.row.prompt, silent.reward) == (0.5, [said(word)], None)
    assert "status 1" in failed.transcript["error"] and "no luck" in failed.transcript["error"]
    assert hung.transcript["ending"] == "time"
    pid, deadline = int((tmp_path / "pid").read_text()), time.monotonic() + 10
    while any(tiny.is_alive(x) for x in psutil.process_iter() if x.pid == pid):
        assert time.monotonic() < deadline
    [unread] = Scripted().run_all(command, [{"word": "a", "reward": ""}])
    assert "wrote b'' to $JAXRL_LLM_REWARD" in unread.transcript["error"]
    with pytest.raises(UserError, match="there is no program 'no-such-program'"):
        Command("no-such-program x")


def test_a_stream_has_what_the_whole_answer_has():
    def agent(row, client):
        options = {"logprobs": True, "max_tokens": 2}
        whole = ask(client, **HELLO | options)
        *events, last = post(client, HELLO | options | {"stream": True, "stream_options": {"include_usage": True}})[
            1
        ].split("\n\n")[:-1]
        first, ending, usage = (json.loads(x.removeprefix("data: ")) for x in events)
        [choice] = whole["choices"]
        assert last == "data: [DONE]" and usage["usage"] == whole["usage"] and usage["usage"]["completion_tokens"] == 2
        assert first["choices"][0]["delta"] == choice["message"] == said("su", "assistant")
        assert ending["choices"][0]["finish_reason"] == choice["finish_reason"] == "length"
        assert [x["token"] for x in first["choices"][0]["logprobs"]["content"]] == ["s", "u"]

    Scripted().run(agent)


@pytest.mark.parametrize(("tries", "ending"), [(1, "crash"), (10**6, "turns")])
def test_a_completion_that_outlasts_its_client_is_no_outage_and_no_endless_episode(tries, ending):
    async def policy(text):
        await asyncio.sleep(60 * ("long" in text))
        return "sun"

    def agent(row, client):
        with openai.OpenAI(base_url=client.base_url, api_key=client.api_key, max_retries=0) as api:
            api.chat.completions.create(model="", messages=[said("a")])
            for left in reversed(range(tries)):
                with contextlib.suppress(*[openai.APITimeoutError] * bool(left)):
                    api.chat.completions.create(model="", messages=[said("long")], timeout=0.3)

    [episode] = Scripted(policy, max_turns=3).run_all(agent)
    assert (episode.reward, episode.transcript["ending"]) == (0, ending)


def test_an_agent_keeps_its_own_default_of_turns_beside_other_limits():
    episode = Scripted(max_turns=EnvConfig().max_turns).run(lambda row, client: ask(client, **HELLO, n=128))
    assert len(episode.turns) == 128
