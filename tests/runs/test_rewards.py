"""What a run makes of rewards that fail, hang or give nothing, and of answers that are cut off or only thought."""

import json
import logging
import time

import numpy as np
import pytest

from jaxrl_llm import UserError, cli, fit
from tests import tiny
from tests.rewards.server import serving

ROWS = [{"prompt": f"{n} and {n}", "answer": n} for n in range(4)]
SHORT = ["--max-new-tokens=8", "--max-prompt-tokens=64", "--config.batch.micro_tokens=128"]


@pytest.fixture
def config(config):
    return tiny.change(config, steps=1, data__shuffle=False)


def crashes_at_times(solution_str):
    return {"score": 1 / (len(solution_str) % 3 > 0), "right": 1}


def test_a_completion_that_crashes_its_reward_is_its_groups_worst_and_stays_in_every_mean(config):
    def bonus(completions):
        return [10 * (len(text) % 3 == 0) for text in completions]

    tiny.change(config, reward__max_failures=1.0, eval__samples=4, eval__temperature=1.0)
    result = fit(config, rewards=[crashes_at_times], train_data=ROWS, eval_data=ROWS)
    episodes, line = tiny.rollouts(result.workdir), result.metrics[1]
    is_graded = np.array([len(episode["completion"]) % 3 > 0 for episode in episodes])
    assert [episode["reward"] for episode in episodes] == list(is_graded) and 0 < is_graded.mean() < 1
    assert all(x["advantage"] <= 0 for x in episodes if x["failures"]) and min(x["advantage"] for x in episodes) < 0
    names = "mean", "crashes_at_times", "crashes_at_times/right"
    assert [line[f"reward/{name}"] for name in names] == [is_graded.mean()] * 3 and line["reward/missing"] == 0
    assert line["eval/errors"] > 0 and line["eval/reward"] == 1 - line["eval/errors"] / 16

    tiny.change(config, workdir=f"{config.workdir}-2")
    episodes = tiny.rollouts(fit(config, rewards=[crashes_at_times, bonus], train_data=ROWS).workdir)
    for failed in (x for x in episodes if x["failures"]):
        assert failed["reward"] == min(x["reward"] for x in episodes if x["group"] == failed["group"])


def test_a_batch_function_sees_only_whole_groups_and_a_passing_error_changes_nothing(config):
    calls = []

    def rank(completion_ids, answer):
        calls.append(len(answer))
        if len(calls) == 1 or (len(calls) > 2 and 3 in answer):
            raise RuntimeError
        return list(range(1, len(answer) + 1))

    result = fit(tiny.change(config, steps=2), rewards=[rank], train_data=ROWS)
    assert calls == [16, 16, 16, 16, 4, 4, 4, 4]
    assert [x["reward"] for x in tiny.rollouts(result.workdir, 1)] == list(range(1, 17))
    assert [x["reward"] for x in tiny.rollouts(result.workdir, 2)] == [1, 2, 3, 4] * 3 + [0] * 4
    assert [line["reward/errors"] for line in result.metrics] == [0, 4]


@pytest.mark.parametrize("form", ["batch", pytest.param("reply", marks=pytest.mark.wide)])
def test_a_reward_that_hangs_holds_a_step_up_for_a_few_deadlines(config, form):
    hangs = {"batch": lambda completions: time.sleep(60), "reply": lambda solution_str: time.sleep(60)}[form]
    tiny.change(config, batch__size=8, reward__timeout_seconds=1.0, reward__max_failures=1.0, reward__isolation="none")
    [line] = fit(config, rewards=[hangs], train_data=ROWS).metrics
    assert line["reward/timeouts"] == 32 and line["time/reward"] < 6


@pytest.mark.parametrize("steps", [1, 1000])
def test_a_run_whose_rewards_give_nothing_stops_and_exports_nothing(config, tmp_path, steps):
    def nothing(completions):
        return [None, float("nan")] * (len(completions) // 2)

    with pytest.raises(UserError, match=r"nothing returned only None or NaN, as for train_data\[0\]"):
        fit(tiny.change(config, steps=steps), rewards=[nothing], train_data=ROWS)
    assert not (tmp_path / "run" / "export").exists() and max(tiny.checkpoints(tmp_path / "run"), default=0) < 5


def test_unreadable_answers_are_named_before_training(config, tmp_path, capsys, caplog):
    golds = ["\\sqrt{2}", "x^2", "1 250", float("nan")]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": "a", "answer": gold}) for gold in golds))
    flags = [f"--config.model.name={config.model.name}", f"--config.data.train={tmp_path}/rows.jsonl"]
    assert cli.main(["check", "--config=grpo", *flags]) == 0
    assert "last_number can't read the answer of 3 of 4 rows" in caplog.text and "line 2: 'x^2'" in caplog.text
    with pytest.raises(UserError, match=r"gsm8k can't read the answer of 1 of 1 rows.*train_data\[0\]: '\(1, 2\)'"):
        fit(config, rewards="gsm8k", train_data=[{"prompt": "a", "answer": "(1, 2)"}])


@pytest.fixture(scope="module")
def says_seven(tmp_path_factory):
    """It writes sevens until it is cut off. Its template opens a thought for a chat."""

    def favour(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 3
        tensors["model.embed_tokens.weight"][tiny.VOCAB.index("7"), 0] = 30

    folder = tiny.write_model(tmp_path_factory.mktemp("sevens"), edit=favour)
    tokenizer = tiny.tokenizer(template=tiny.TEMPLATE + "<think> ")
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    return folder


def test_an_unfinished_thought_earns_nothing_and_cut_off_completions_are_told_of(says_seven, tmp_path, caplog):
    rows = [{"question": "a", "answer": "7" * 8}, {"prompt": "a", "answer": "7" * 8}]
    config = tiny.config(says_seven, tmp_path / "run", data__shuffle=False, reward__functions="gsm8k")
    episodes = tiny.rollouts(fit(config, train_data=rows).workdir)
    assert [(x["completion"], x["reward"]) for x in episodes[::4]] == [("7" * 8, 0), ("7" * 8, 1)] * 2
    assert caplog.text.count("16 of 16 completions were cut off at rollout.max_new_tokens=8") == 1


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(model, rows, *flags):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        capsys.readouterr()
        assert cli.main(["eval", str(model), f"--data={tmp_path}/rows.jsonl", *SHORT, *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.wide
def test_after_think_can_be_forced_either_way(says_seven, evaluate):
    rows = [{"question": "a", "answer": "7" * 8}, {"prompt": "a", "answer": "7" * 8}]
    for value, reward in (("auto", 0.5), ("True", 0), ("False", 1)):
        assert evaluate(says_seven, rows, "--reward=gsm8k", f"--config.reward.after_think={value}")["reward"] == reward


@pytest.mark.wide
def test_a_built_in_tasks_short_limit_is_no_cause_for_a_warning(says_seven, tmp_path, caplog):
    result = fit(tiny.config(says_seven, tmp_path, steps=1, rollout__max_new_tokens=12))
    assert result.metrics[0]["rollout/truncated"] == 1
    assert not [x for x in caplog.records if x.levelno >= logging.WARNING and x.name.startswith("jaxrl_llm")]


def test_eval_gives_pass_rates_only_where_a_pass_has_a_meaning(model_folder, tmp_path, evaluate):
    def add_head(tensors):
        tensors["score.weight"] = np.ones((1, 32), np.float32)

    classifier = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "a"}, "pad_token_id": tiny.UNK}
    scorer = f"--reward={tiny.write_model(tmp_path / 'scorer', edit=add_head, **classifier)}"
    assert "pass@1" not in evaluate(model_folder, ROWS, scorer)
    assert evaluate(model_folder, ROWS, scorer, "--pass-reward=-1000")["pass@1"] == 1
    assert "pass@1" not in evaluate(model_folder, ROWS, "--reward=tests.tiny:checksum")

    crashing = [f"--reward={__name__}:crashes_at_times", "--config.reward.max_failures=1", "--config.reward.workers=1"]
    for flags in ([], ["--pass-reward=0"]):
        result = evaluate(model_folder, ROWS, *crashing, "--samples=4", *flags)
        assert result["errors"] and result["pass@1"] == result["reward"] == 1 - result["errors"] / 16


def test_a_judge_that_is_a_reasoning_model_on_azure(config, monkeypatch):
    """By row: a verdict after a wait that it asks for, one that is cut off, an outage, and a refusal."""
    asked = []

    def answer(request, headers):
        if headers["Path"] != "/openai/deployments/m/chat/completions?api-version=1" or headers["api-key"] != "k":
            return 404, b""
        for name in request.keys() & {"max_tokens", "temperature"}:
            return 400, {"error": {"message": f"Unsupported parameter: '{name}'", "param": name}}
        row = json.loads(request["messages"][1]["content"])["reference"]
        asked.append((row, time.monotonic()))
        if row == 0 and sum(x == 0 for x, _ in asked) <= 4:
            return 429, b"", {"Retry-After": "1.5"}
        choice = {"message": {"content": '{"score": 7}'}, "finish_reason": "length" if row == 1 else "stop"}
        return {2: (403, b""), 3: (400, b"too long")}.get(row, {"choices": [choice]})

    monkeypatch.setenv("JUDGE_API_KEY", "k")
    with serving(answer) as url:
        tiny.change(config, judge__url=f"{url}/openai/deployments/m?api-version=1", judge__model="m")
        result = fit(tiny.change(config, reward__max_failures=0.8), rewards="judge", train_data=ROWS)
    assert [x["reward"] for x in tiny.rollouts(result.workdir)] == [0.7] * 4 + [0] * 4 + [None] * 4 + [0] * 4
    times = [when for row, when in asked if row == 0]
    assert times[4] - times[0] >= 1.5 and sum(row == 1 for row, _ in asked) == 4
