"""Whole runs from each trainer's files and rewards. Every reward is a code for its row and its reply."""

import json
import time

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from jaxrl_llm import cli, fit
from tests import tiny
from tests.offline import turn
from tests.rewards.server import serving

REWARDS = """
def trl(prompts, completions, answer, **_):
    assert [prompt[0]["content"] for prompt in prompts] == [f"{gold}?" for gold in answer]
    return [int(gold) + len(reply[0]["content"]) / 100 for reply, gold in zip(completions, answer)]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, extra_info["index"]) == ("verl", int(ground_truth))
    return {"score": int(ground_truth) + len(solution_str) / 100, "pred": solution_str[:1], "acc": 1}

async def instruct(completions, ground_truth):
    return [int(gold) + len(reply[0]["content"]) / 100 for reply, gold in zip(completions, ground_truth)]
"""


def question(n):
    return [turn("user", f"{n}?" + " far too long" * 9 * (n % 5 == 0))]


def openrlhf(request, _):
    """Only it sees special tokens."""
    replies = [query.removeprefix(prompt) for query, prompt in zip(request["query"], request["prompts"], strict=True)]
    assert request["prompts"] == [f"<s>u:{label}?</s>a:" for label in request["labels"]]
    lengths = (len(x.replace("</s>", "").replace("<s>", "").replace("<unk>", "")) for x in replies)
    return {"rewards": [int(label) + length / 100 for label, length in zip(request["labels"], lengths, strict=True)]}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(REWARDS)
    trl = [{"prompt": question(n), "answer": str(n), "data_source": "trl"} for n in range(100, 110)]
    (tmp_path / "trl.json").write_text(json.dumps(trl))
    verl = [
        {
            "prompt": question(n),
            "data_source": "verl",
            "reward_model": {"ground_truth": str(n)},
            "extra_info": {"index": n},
        }
        for n in range(200, 210)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(verl), tmp_path / "verl.parquet", row_group_size=3)
    instruct = [
        {"messages": [*question(n), turn("assistant", "x")], "ground_truth": str(n), "dataset": "Instruct"}
        for n in range(300, 310)
    ]
    (tmp_path / "instruct.jsonl").write_text("\n".join(map(json.dumps, instruct)))
    rows = "".join(f"{question(n)[0]['content']};0{n};openrlhf\n" for n in range(400, 410))
    (tmp_path / "openrlhf.csv").write_text(
        "Question;Answer;Data source\n" + rows.replace("\n4", "\n04").replace("400?", "0400?")
    )
    with serving(openrlhf) as url:
        routes = f"trl=mine.py:trl,verl=mine.py:compute_score,instruct=mine.py:instruct,openrlhf={url}/get_reward"
        yield {"data__train": "trl.json,verl.parquet,instruct.jsonl,openrlhf.csv", "reward__functions": routes}


@pytest.mark.parametrize("lag", [1, pytest.param(0, marks=pytest.mark.wide)])
def test_every_reward_meets_its_own_row_through_shuffling_mixing_dropping_and_a_resume(config, files, lag):
    tiny.change(config, **files, data__amounts="0.5,1.5,8,1.0", data__eval="trl.json,v=verl.parquet", eval__max_rows=3)
    fit(tiny.change(config, steps=4, rollout__max_lag=lag))
    result = fit(tiny.change(config, steps=10))
    episodes = [episode for step in range(1, 11) for episode in tiny.rollouts(result.workdir, step)]
    for episode in episodes:
        n = int(episode["answer"])
        assert (
            episode["prompt"][0]["content"] == f"{episode['answer']}?"
            and episode["row_id"] == n // 100 * 10 - 10 + n % 10
        )
        assert episode["reward"] == pytest.approx(n + len(episode["completion"]) / 100)
        assert sum(score is not None for score in episode["rewards"].values()) == 1
        assert episode["extracted"] == ({"compute_score": episode["completion"][:1]} if n // 100 == 2 else {})
    assert {episode["answer"][:2] for episode in episodes} == {"10", "20", "30", "04"}
    last = result.metrics[-1]
    assert (
        last["data/dropped_rows"] > 0 and last["eval/dropped_rows"] == 2 and last["eval/reward/compute_score/acc"] == 1
    )
    assert [int(last[f"eval/{name}reward"]) for name in ("trl/", "v/", "")] == [101, 201, 151]


def test_check_shows_rows_masks_drops_and_gold_scores_without_weights(tmp_path, files, capsys):
    (model := tiny.write_model(tmp_path / "model")).joinpath("model.safetensors").unlink()
    flags = [f"--config.model.name={model}", "--config.data.max_prompt_tokens=64"]
    rewards = f"--config.reward.functions=gsm8k_strict,{files['reward__functions']}"
    assert cli.main(["check", "--config=grpo", *flags, f"--config.data.train={files['data__train']}", rewards]) == 0
    shown = capsys.readouterr().out
    assert "data.train: 40 rows" in shown and "0  '<s>u:101?</s>a:'" in shown
    assert "8 because its prompt is longer than data.max_prompt_tokens=64, as trl.json, line 1" in shown
    assert "gsm8k_strict on 32 gold answers: 0.000 as ANSWER; 1.000 as #### ANSWER\n" in shown
    assert "compute_score on 8 gold answers: 205.030 as ANSWER\n" in shown

    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}{{ mark }}{% endfor %}")
    flags += ["--config.data.chat_template=chat.jinja", '--config.data.chat_template_kwargs={"mark": "</s>"}']
    assert cli.main(["check", "--config=sft", *flags, "--config.data.train=instruct.jsonl"]) == 0
    assert "0  '<s>301?</s>'\n    1  'x</s>'\n" in capsys.readouterr().out
    assert cli.main(["check", "--config=dpo", *flags, "--config.data.train=instruct.jsonl"]) == 2


def test_failures_are_counted_and_get_their_groups_lowest_reward(config):
    def flaky(solution_str, ground_truth):
        if len(solution_str) % 4 == 0 and ground_truth < 2:
            time.sleep(60) if ground_truth else 1 / 0
        return len(solution_str)

    tiny.change(config, steps=1, reward__timeout_seconds=1.0, data__shuffle=False)
    result = fit(config, rewards=[flaky, "length"], train_data=[{"prompt": f"{n} a", "answer": n} for n in range(4)])
    episodes = tiny.rollouts(result.workdir)
    kinds = [episode["failures"].get("flaky") for episode in episodes]
    assert (result.metrics[-1]["reward/errors"], result.metrics[-1]["reward/timeouts"]) == (
        kinds.count("error"),
        kinds.count("timeout"),
    )
    assert {"error", "timeout"} <= set(kinds)
    for group in range(4):
        members = [x for x in episodes if x["group"] == group]
        sums = np.array([len(x["completion"]) * (not x["failures"]) - len(x["completion_ids"]) / 8 for x in members])
        rewards = np.where([bool(x["failures"]) for x in members], sums.min(), sums)
        expected = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
        np.testing.assert_allclose([x["advantage"] for x in members], expected, atol=1e-4)


@pytest.mark.wide
def test_an_offline_run_evaluates_each_named_set(model_folder, tmp_path):
    rows = [{"prompt": f"{n} a", "completion": "b" * (1 + n % 3)} for n in range(8)]
    config = tiny.config(model_folder, tmp_path, "sft", steps=0)
    [line] = fit(config, train_data=rows, eval_data={"a": rows[:2], "b": rows[2:]}).metrics
    [alone] = fit(tiny.change(config, workdir=str(tmp_path / "b")), train_data=rows, eval_data=rows[2:]).metrics
    assert line["eval/b/loss"] == alone["eval/loss"]
    assert line["eval/loss"] == pytest.approx((5 * line["eval/a/loss"] + 18 * line["eval/b/loss"]) / 23)  # by tokens
