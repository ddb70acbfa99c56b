"""Episodes on a server of the `openenv` package. Run these with only loopback, as under `unshare -n`."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
from websockets.sync.client import connect

from jaxrl_llm import fit
from jaxrl_llm.envs import EnvConfig
from jaxrl_llm.envs.registry import EnvRegistry
from jaxrl_llm.envs.session import Session
from jaxrl_llm.errors import EpisodeError, ServerError, UserError
from tests import episodes, tiny
from tests.envs.scripted import Scripted, call, observations
from tests.peers import reference

NO_TELEMETRY = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GRADIO_ANALYTICS_ENABLED": "False"}
NO_TELEMETRY |= {"FASTMCP_CHECK_FOR_UPDATES": "off", "OTEL_SDK_DISABLED": "true", "ENABLE_WEB_INTERFACE": "false"}


@contextlib.contextmanager
def serving(port=0):
    with socket.create_server(("127.0.0.1", port), backlog=256) as listener:
        command = [sys.executable, Path(__file__).with_name("openenv_server.py"), str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], env=os.environ | NO_TELEMETRY)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        counts(url)
        yield url
    finally:
        process.kill()
        process.wait(30)


def counts(url):
    with urllib.request.urlopen(f"{url}/counts", timeout=180) as response:
        return json.load(response)


@pytest.fixture(scope="module")
def url():
    with serving() as url:
        yield url


def test_the_recorded_logprobs_and_the_update_equal_torchs(url, tmp_path):
    folder, before = reference.write_model(tmp_path / "model", "qwen3"), counts(url)
    changes = reference.ONE_SGD_STEP | {"rollout__temperature": 0.7}
    result = fit(episodes.config(folder, tmp_path / "run", env__name=f"{url}/walk", **changes))
    saved, model = tiny.rollouts(result.workdir), reference.load(folder)
    episodes.assert_several_turns(saved)
    for episode in saved:
        with torch.no_grad():
            expected = reference.logprobs_and_entropy(model, episode, 0.7)[0].numpy() * episode["loss_mask"]
        np.testing.assert_allclose(episode["sampler_logprobs"], expected, atol=1e-4)
    reference.assert_grpo_step(folder, result, temperature=0.7, logprob_tolerance=1e-4)
    assert {name: count - before[name] for name, count in counts(url).items()} == {"made": 16, "closed": 16}

    local = tiny.rollouts(fit(episodes.config(folder, tmp_path / "local", **changes)).workdir)
    for key in ("prompt_ids", "completion_ids", "turn_rewards", "ending"):
        assert [episode[key] for episode in saved] == [episode[key] for episode in local]


def test_reset_gets_the_rows_fields_and_metadata_is_logged(url):
    table = Scripted(f"{url}/walk/ws".replace("http", "ws"), arguments={"greeting": "run"}, max_turns=1)
    first, second = table.run_all(["four"], [{}, {"greeting": "hop", "unknown": b"\xff"}])
    assert [x.transcript["opening"].split()[0] for x in (first, second)] == ["run", "hop"]
    assert first.transcript["metadata"] == {"size": 4}


def test_a_structured_action_is_a_tool(url):
    table = Scripted(f"{url}/line")
    table.envs.max_prompt_tokens = 2000
    moves = [("up", 1), ("right", "x"), ("right", 10), ("left", 1), ("right", 3)]
    episode = table.run(*(call("act", json.dumps({"way": x, "stride": {"cells": n}})) for x, n in moves), goal=2)
    [tool] = episode.row.columns["tools"]
    assert tool["function"]["description"] == "Move along the line."
    assert list(tool["function"]["parameters"]["properties"]) == ["way", "stride"]
    assert episode.transcript["opening"] == '{"at": 0, "goal": 2}'
    assert observations(episode) == [
        "Error: bad arguments for act: way: 'up' is not one of ['left', 'right'].",
        "Error: bad arguments for act: stride: cells: 'x' is not of type 'integer'.",
        "Error: bad action: too far.",
        '{"at": -1, "goal": 2}',
        '{"at": 2, "goal": 2}',
    ]
    assert episode.transcript["turn_rewards"] == [0, 0, 0, 0, 1] and episode.transcript["ending"] == "done"
    assert episode.transcript["counts"] == {"tool_calls": 5, "errors": 3, "failures": 0, "timeouts": 0}


def test_an_action_that_ends_its_session_is_no_outage(url):
    """The server can't send the error of a validator that raises a ValueError, and hangs up."""
    table = Scripted(f"{url}/line", max_failures=1)
    table.envs.max_prompt_tokens = 2000
    still = call("act", '{"way": "left", "stride": {"cells": 0}}')
    found = table.run(still, still, "Done.").transcript["counts"]
    assert found["crashes"] == 2 and "outages" not in found


def test_mcp_tools_are_the_tools(url):
    table = Scripted(f"{url}/purse")
    table.envs.max_prompt_tokens = 2000
    spend = call("spend", '{"coins": 3}')
    rich, poor = table.run_all([spend, spend, "Done."], [{"coins": 7}, {"coins": 4}])
    assert [(x["function"]["name"], x["function"]["description"]) for x in rich.row.columns["tools"]] == [
        ("spend", "Spend coins.")
    ]
    assert observations(rich) == ["4 left", "1 left"] and rich.transcript["opening"] == ""
    assert observations(poor)[0] == "1 left" and "too few coins" in observations(poor)[1]
    assert (poor.transcript["counts"]["errors"], poor.transcript["counts"]["failures"]) == (1, 0)


def test_a_step_that_raises_or_is_late_fails_and_the_next_gets_its_own_answer(url):
    table = Scripted(f"{url}/walk", timeout_seconds=2, max_turns=3, max_failures=1)
    episode = table.run("crash", "hang", "seven!!")
    crashed, late, _ = observations(episode)
    assert "step failed on the OpenEnv server" in crashed and "lost" in crashed and late == "Error: it took too long."
    assert episode.transcript["metadata"] == {"size": 7} and episode.transcript["counts"]["crashes"] == 2


def test_episodes_take_turns_on_a_small_server(url):
    played = Scripted(f"{url}/narrow", max_failures=0, max_turns=2).run_all(["a", "b"], [{}] * 10, samples=4)
    assert len(played) == 40 and all(episode.transcript["turn_rewards"] for episode in played)


def test_a_server_that_others_fill_is_waited_for_until_the_deadline(url):
    table = Scripted(f"{url}/line", timeout_seconds=1)
    table.envs.max_prompt_tokens = 2000
    with connect(f"{url}/line/ws".replace("http", "ws")) as other:
        other.send(json.dumps({"type": "state"}))
        other.recv(30)
        with pytest.raises(EpisodeError, match=r"/line is full, even after env\.timeout_seconds=1"):
            table.run("a")

        async def start_once_it_is_free():
            session = Session(EnvRegistry([f"{url}/line"]).for_row("a row", "", {"goal": 5}), EnvConfig())
            starting = asyncio.create_task(session.start(0))
            await asyncio.sleep(1)
            assert not starting.done()
            other.close()
            opening = await starting
            await session.close()
            return opening

        assert asyncio.run(start_once_it_is_free()) == '{"at": 0, "goal": 5}'


def test_a_session_outlasts_a_long_turn_and_a_server_that_goes_away_is_an_outage():
    async def play():
        with serving() as url:
            spec = EnvRegistry([f"{url}/walk"]).for_row("a row", "", {})
            await (session := Session(spec, EnvConfig())).start(1)
            await asyncio.sleep(4)  # over the server's patience for an answer to its ping
            assert (await session.answer("a", [])).reward > 0 and not session.failure
        start = time.monotonic()
        assert (await session.answer("b", [])).observation.endswith("/walk hung up")
        assert session.counts["outages"] == 1 and not session.counts["crashes"] and time.monotonic() - start < 10
        await session.close()
        session = Session(spec, EnvConfig())
        assert await session.start(1) is None
        assert "can't connect to the OpenEnv server" in str(session.failure)
        await session.close()
        with pytest.raises(ServerError, match=r"env\.name: can't read the actions of an OpenEnv server") as caught:
            EnvRegistry([f"{url}/walk?key=hidden"])
        assert "hidden" not in str(caught.value)

    asyncio.run(play())


def test_another_kind_of_server_is_refused(url):
    with pytest.raises(UserError, match=r"can't read the actions of an OpenEnv server at .*404"):
        Scripted(url)


def test_a_row_chooses_a_server_only_by_the_name_that_the_config_gave_it(url):
    table, before = Scripted(["counter", f"far={url}/walk"], max_turns=1), counts(url)
    with pytest.raises(UserError, match="a row may only name one of counter, far"):
        table.run("a", env_config={"env_name": f"{url}/narrow"})
    assert counts(url) == before
    assert table.run("a", env_config={"env_name": "far"}).transcript["opening"].startswith("go ")


def test_reused_sessions_serve_many_episodes_and_outlive_a_restart():
    with serving() as url:
        table, before = Scripted(f"{url}/narrow", reuse=True, max_failures=0, max_turns=1), counts(url)
        for _ in range(2):
            table.run_all(["a"], [{}] * 3, samples=4)
        assert {name: count - before[name] for name, count in counts(url).items()} == {"made": 2, "closed": 0}
    with serving(int(url.rpartition(":")[2])):
        assert all(episode.transcript["turn_rewards"] for episode in table.run_all(["a"], [{}] * 3, samples=4))
        table.envs.registry.close()
        assert {name: count - before[name] for name, count in counts(url).items()} == {"made": 2, "closed": 2}
