"""A trainer whose model misbehaves in every episode. A tiny model writes no calls, so a parser supplies them."""

import dataclasses
import json
import os
import socket
import subprocess

import pytest

from jaxrl_llm import fit
from jaxrl_llm.envs import Call
from tests import tiny
from tests.sandbox import machine
from tests.sandbox.test_lifetime import STUBBORN, assert_gone, once_sleeping


def calls(reply):
    return [Call("execute_bash", {"command": command}) for command in json.loads(os.environ["COMMANDS"])]


def run_settings(settings, **changes):
    values = {f"sandbox__{name}": value for name, value in dataclasses.asdict(settings).items()}
    values |= {"env__tools": "execute_bash", "env__parser": f"{__file__}:calls", "env__max_turns": 1}
    values |= {"batch__size": 1, "rollout__group_size": 2, "data__max_prompt_tokens": 480, "batch__micro_tokens": 512}
    return values | changes


def test_each_misdeed_is_an_error_observation_and_the_run_goes_on(settings, config, tmp_path, monkeypatch):
    (private := tmp_path / "private").write_text("the answers")
    with socket.create_server(("127.0.0.1", 0)) as server:
        expected = {
            "while :; do :; done": "hit the time limit",
            "python3 -c 'bytearray(1 << 30)'": "hit the memory limit",
            "for i in {1..100}; do sleep 30 & done; wait": "hit the limit of 16 processes",
            "yes": "hit the output limit",
            f"cat {private}": "No such file",
            f"echo >/dev/tcp/127.0.0.1/{server.getsockname()[1]}": "Connection refused",
        }
        monkeypatch.setenv("COMMANDS", json.dumps([*expected, "echo alive"]))
        result = fit(tiny.change(config, **run_settings(settings, sandbox__seconds=2, env__error_reward=-0.5)))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    for episode in tiny.rollouts(result.workdir, 1) + tiny.rollouts(result.workdir, 2):
        *errors, last = (message["content"] for message in episode["unseen"])
        assert all(x.startswith("Error: ") and cause in x for x, cause in zip(errors, expected.values(), strict=True))
        assert (last, episode["turn_rewards"]) == ("alive", [-3.0])
    assert [(line["env/errors"], line["env/failures"]) for line in result.metrics[-2:]] == [(6, 0)] * 2
    assert result.metrics[-1]["grad_norm"] > 0 and machine.left_behind(settings) == []


def test_nothing_is_left_when_a_real_trainer_is_killed(settings, model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("COMMANDS", json.dumps([STUBBORN]))
    command = tiny.command(model_folder, tmp_path, **run_settings(settings))
    with subprocess.Popen(command, env=tiny.environment(), cwd=tiny.ROOT) as trainer:
        try:
            processes = once_sleeping(settings, 4, seconds=240)
        finally:
            trainer.kill()
    assert_gone(settings, processes)
