"""Whole runs of an agent with the JAX sampler, and the commands."""

import asyncio
import json
import socket
import subprocess
import sys
import types
import zlib

import jax
import numpy as np
import pytest

import jaxrl_llm
from jaxrl_llm import Example, UserError, cli, fit
from jaxrl_llm.sampling.sampler import DrawKey, Request, SamplingParams
from tests import tiny
from tests.endpoint import tiny_agent
from tests.endpoint.scripted import ask, chat, post, said


@pytest.fixture
def config(config):
    return tiny.change(config, **tiny_agent.SETTINGS, batch__size=2)


def test_a_run_is_on_policy_and_resumes_bit_for_bit_with_episodes_sampled_ahead(config, tmp_path):
    whole = fit(tiny.change(config, steps=3, rollout__max_lag=1, rollout__top_k=20, log__rollout_groups=-1))
    lines = tiny.rollouts(whole.workdir)
    assert {x["episode"] for x in lines} == {*range(8)} and len(lines) == 8 * whole.metrics[0]["env/sequences"] > 16
    assert whole.metrics[0]["rollout/logprob_gap"] < 1e-4
    assert any(
        x["completion_ids"][-1] == tiny.VOCAB.index("a") and x["finish_reason"] == "stop"
        for n in (1, 2, 3)
        for x in tiny.rollouts(whole.workdir, n)
    )
    fit(tiny.change(config, steps=1, workdir=str(tmp_path / "other")))
    resumed = fit(tiny.change(config, steps=3))
    assert resumed.steps_trained == 2 and tiny.same_weights(whole.export, resumed.export)
    assert all(tiny.rollouts(whole.workdir, n) == tiny.rollouts(resumed.workdir, n) for n in (1, 2, 3))


@pytest.mark.parametrize("reduction", ["token", "sequence", "constant"])
def test_an_episodes_sequences_count_as_one_however_they_are_packed(model_folder, reduction):
    model, random = tiny.load(model_folder), np.random.default_rng(0)
    episodes = [[random.integers(3, 50, size) for size in sizes] for sizes in ([100, 70, 9], [20], [60, 90])]
    apart = [[Example(x, np.arange(len(x)) >= 5) for x in episode] for episode in episodes]
    joined = [
        Example(
            *map(np.concatenate, zip(*((x.tokens, x.loss_mask) for x in own), strict=True)),
            starts=(*np.cumsum([len(x.tokens) for x in own[:-1]]),),
        )
        for own in apart
    ]
    expected = [np.concatenate(jaxrl_llm.logprobs(model, own, micro_tokens=128)) for own in apart]
    np.testing.assert_allclose(
        np.concatenate(jaxrl_llm.logprobs(model, joined, micro_tokens=128)), np.concatenate(expected), atol=1e-5
    )
    by_hand = {"token": np.concatenate(expected).mean(), "sequence": np.mean([x.mean() for x in expected])}
    by_hand["constant"] = np.concatenate(expected).sum() / 3 / 7

    def loss(outputs, batch, counts):
        return batch.reduce(outputs.logprobs, counts, reduction, 7), {}

    found = jaxrl_llm.make_grad_fn(loss, micro_tokens=128).evaluate(model, joined)["loss"]
    assert found == pytest.approx(by_hand[reduction], rel=1e-5)


@pytest.mark.wide
@pytest.mark.parametrize("loss", ["ppo", "online_dpo", "gspo", "rloo", "reinforce_pp"])
def test_other_methods_take_a_step_that_the_micro_batch_does_not_change(loss, model_folder, tmp_path):
    def run(tokens):
        options = {
            "steps": 1,
            "loss__type": loss,
            "batch__micro_tokens": tokens,
            "batch__grow": True,
            "optimizer__name": "sgd",
        }
        config = tiny.config(
            model_folder, tmp_path / str(tokens), optimizer__learning_rate=0.1, **tiny_agent.SETTINGS | options
        )
        return jax.tree.map(np.subtract, tiny.tensors(fit(config).export), tiny.tensors(model_folder))

    assert tiny.relative_error(run(32), large := run(512)) < 1e-3 and any(x.any() for x in large.values())


def test_the_default_grader_scores_only_where_the_agent_returns_nothing_and_a_named_reward_is_added(
    model_folder, tmp_path
):
    def agent(row, client):
        chat(client, said("system", "system"), *row["prompt"])
        return row["own"]

    def turns(prompts, completions, **_):
        return [len(x + y) for x, y in zip(prompts, completions, strict=True)]

    rows = [{"question": "so", "answer": "123456789", "own": x} for x in (0.25, None)]
    config = tiny.config(model_folder, tmp_path / "a", steps=1, batch__size=2, reward__functions="last_number")
    lines = tiny.rollouts(fit(config, agent=agent, train_data=rows).workdir)
    assert {(x["reward"], *x["rewards"].values()) for x in lines} == {(0.25, None, 0.25), (0, 0, None)}
    result = fit(tiny.change(config, workdir=str(tmp_path / "b")), agent=agent, train_data=rows, rewards=turns)
    assert {x["reward"] for x in tiny.rollouts(result.workdir)} == {3.25, 3}
    assert (
        config.agent.function == ""
        and json.loads((result.workdir / "config.json").read_text())["config"]["env"]["max_turns"] == 128
    )


def test_mistakes_are_named_before_any_step(config):
    for given, changes, message in [
        ({"agent": lambda row: 1}, {}, "two arguments, row and client"),
        ({"tools": ["calculator"]}, {}, "brings its own tools"),
        ({}, {"agent__command": "true"}, "only one of"),
        ({}, {"agent__function": "", "agent__command": "a 'b"}, "quoted as in a shell"),
    ]:
        with pytest.raises(UserError, match=message):
            fit(tiny.change(config.copy_and_resolve_references(), **changes), **given)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="Can't listen"):
        fit(tiny.change(config, agent__port=taken.getsockname()[1]))


def test_eval_and_check_take_an_agent(model_folder, capsys):
    flags = [
        "--data=largest",
        f"--agent={tiny_agent.SETTINGS['agent__function']}",
        "--max-rows=3",
        "--max-new-tokens=5",
    ]
    assert cli.main(["eval", str(model_folder), *flags]) == 0
    results = json.loads(capsys.readouterr().out)
    assert (
        results["prompts"] == 3 and 0 < results["reward"] == results["reward/agent"] < 1 and results["env/turns"] >= 4
    )
    flags = tiny.command(model_folder, "unused", **tiny_agent.SETTINGS)[3:]
    assert cli.main(["check", *flags, *(f"--completion={x}" for x in ("1", "2", "3", "45"))]) == 0
    assert (
        f"Reward agent: {round(zlib.crc32(b'45') / 2**32, 6)}" in (shown := capsys.readouterr().out)
        and "assistant: '45'" in shown
    )


@pytest.mark.wide
def test_serve_answers_as_generate_does(model_folder, tmp_path, capsys):
    (data := tmp_path / "rows.jsonl").write_text('{"question": "so 12"}\n')
    assert cli.main(["generate", str(model_folder), f"--data={data}", "--max-new-tokens=9"]) == 0
    expected = json.loads(capsys.readouterr().out)["completion"][0]["content"]
    assert cli.main(["serve", str(model_folder), "--backend=jax", "--host=0.0.0.0"]) == 2
    flags = ["--backend", "jax", "--port=0", "--temperature=0", "--max-new-tokens=9", "--api-key", "secret"]
    # A shell's background job ignores Ctrl-C, and so would its children.
    program = "import signal, jaxrl_llm.cli; signal.signal(2, signal.default_int_handler); jaxrl_llm.cli.run()"
    command = [sys.executable, "-c", program, "serve", str(model_folder), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=tiny.environment()) as server:
        try:
            line = next(x for x in server.stderr if x.startswith("Serving at"))
            client = types.SimpleNamespace(base_url=line.split()[2].rstrip("."), api_key="secret")
            assert chat(client, said("so 12"))["content"] == expected != ""
            assert len(ask(client, "/completions", prompt="s" * 600, n=20)["choices"]) == 20
            assert post(client, {}, key="other")[0] == 401
            server.send_signal(2)
            assert server.wait(60) == 130
        finally:
            server.kill()


def test_the_sampler_drops_a_cancelled_turn_and_answers_an_agents_others_at_once(model_folder):
    sampler = jaxrl_llm.JaxSampler(model := tiny.load(model_folder))
    sampler.update_weights(model, 0)
    sampling = SamplingParams(samples=1, max_new_tokens=900, is_turn=True)
    short = [Request([1, 5 + n], DrawKey(0, 0, 0, n), 20) for n in range(3)]

    async def agent(generate):
        unwanted = asyncio.create_task(generate(Request([1, 9], DrawKey(0, 0, 1))))
        found = await asyncio.gather(*map(generate, short))
        unwanted.cancel()
        await generate(Request([1, 4], DrawKey(0, 0, 2), 800))
        return found

    [found] = sampler.run([agent], sampling).result()
    assert 800 + 4 * 20 < sampler.counts["computed"] < 1300
    assert found == sampler.generate(short, sampling)
