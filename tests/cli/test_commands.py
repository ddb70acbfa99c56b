"""export, merge, generate and eval."""

import json
import shutil
import statistics
import types
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from jaxrl_llm import cli, fit
from jaxrl_llm.rollouts.metrics import pass_at_k
from tests import offline, tiny

ROWS = [{"prompt": f"{n} and {n}", "answer": str(n)} for n in range(4)]
SHORT = ["--max-new-tokens", "8", "--max-prompt-tokens", "64", "--config.batch.micro_tokens=128"]
REWARD = ["--reward", "tests.tiny:checksum"]


@pytest.fixture
def command(capsys):
    def run(*flags, status=0):
        capsys.readouterr()
        assert cli.main([str(flag) for flag in flags]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


@pytest.fixture
def data(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*ROWS, {"prompt": "x" * 99}]))
    return ["--data", tmp_path / "rows.jsonl", *SHORT]


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    config = offline.config("sft", model_folder, tmp_path_factory.mktemp("run"), checkpoint__every=1, **offline.LORA)
    # Whole weights on each device, as in `export`: some CPUs round a shard's narrower matmul differently.
    return fit(tiny.change(config, optimizer__learning_rate=0.05, mesh__data=-1), train_data=offline.rows("sft"))


def test_export_writes_what_the_run_would_have(command, run, tmp_path):
    command("export", run.workdir, tmp_path / "last")
    assert all(tiny.same_weights(tmp_path / "last" / part, run.export / part) for part in ("", "adapter"))
    command("export", f"{run.workdir}/1", tmp_path / "first", "--dtype", "bfloat16")
    first = tiny.tensors(tmp_path / "first")
    assert {x.dtype.name for x in first.values()} == {"bfloat16"}
    assert not tiny.same_weights(tmp_path / "first" / "adapter", run.export / "adapter")
    assert "already exists" in command("export", run.workdir, tmp_path / "first", status=2)
    assert "saved steps there are: 1, 2" in command("export", f"{run.workdir}/7", tmp_path / "none", status=2)


def test_export_refuses_another_base(command, run, other_model, tmp_path):
    assert "other weights" in command("export", run.workdir, tmp_path / "out", "--base", other_model, status=2)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_is_exported_from_any_directory_even_if_its_start_model_was_retrained(
    command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    result = fit(offline.config("sft", tiny.write_model(Path("start")), "run", steps=0), train_data=offline.rows("sft"))
    tiny.write_model(Path("start"), seed=1)
    monkeypatch.chdir("run")
    command("export", "./0", "out")
    assert tiny.same_weights("out", tmp_path / result.export)


def test_merge_takes_an_adapters_own_tokenizer_and_warns_of_another_base(command, run, other_model, tmp_path, caplog):
    adapter = shutil.copytree(run.export / "adapter", tmp_path / "adapter")
    tiny.tokenizer(template="mine").save_pretrained(adapter)
    command("merge", adapter, "--base", other_model, "--output", tmp_path / "out")
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == "mine" and "on other weights" in caplog.text
    assert "jaxrl-llm export" in command("merge", f"{run.workdir}/1", "--output", tmp_path / "b", status=2)


def test_merge_adds_an_adapter_to_its_base(command, run, tmp_path):
    command("merge", run.export / "adapter", "--output", tmp_path / "out")
    assert tiny.relative_error(tiny.tensors(tmp_path / "out"), tiny.tensors(run.export)) < 1e-6


def test_ties_takes_models_and_adapters_of_one_base(command, run, model_folder, tmp_path):
    flags = "--method=ties", "--density=1", "--base", model_folder, "--output", tmp_path / "out"
    command("merge", run.export / "adapter", run.export, *flags)
    assert tiny.relative_error(tiny.tensors(tmp_path / "out"), tiny.tensors(run.export)) < 1e-6


def test_merge_averages_by_the_weights(command, model_folder, other_model, tmp_path):
    command("merge", model_folder, other_model, "--weights", "3,1", "--output", tmp_path / "out")
    a, b = tiny.tensors(model_folder), tiny.tensors(other_model)
    assert tiny.relative_error(tiny.tensors(tmp_path / "out"), {k: 0.75 * a[k] + 0.25 * b[k] for k in a}) < 1e-6
    assert tiny.load(tmp_path / "out")


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"num_hidden_layers": 3}, [], "num_layers is 3, not 2"),
        ({"edit": lambda x: x.update({"model.norm.weight": np.ones(31, np.float32)})}, [], "has shape (31,)"),
        ({"edit": lambda x: x["model.norm.weight"].fill(np.nan)}, [], "holds NaN"),
        ({}, ["--weights", "1"], "should be 2 numbers"),
        ({}, ["--weights", "1,nan"], "should be 2 numbers"),
        ({}, ["--method", "ties"], "Name it with --base"),
        ({}, ["--method", "slerp", "--density", "0.5"], "has no use for --density"),
        ({}, ["--method", "dare_ties", "--base", "any", "--density", "0"], "--density is above 0"),
    ],
)
def test_a_merge_that_fails_leaves_nothing(command, model_folder, tmp_path, changes, flags, message):
    other = tiny.write_model(tmp_path / "other", **changes)
    assert message in command("merge", model_folder, other, *flags, "--output", tmp_path / "out", status=2)
    assert list(tmp_path.iterdir()) == [other]


def test_an_adapter_that_does_not_fit_is_refused(command, run, model_folder, tmp_path):
    tensors = tiny.tensors(run.export / "adapter")
    tensors.popitem()
    (tmp_path / "adapter_config.json").write_text((run.export / "adapter" / "adapter_config.json").read_text())
    safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert "is missing" in command("merge", tmp_path, "--base", model_folder, "--output", tmp_path / "out", status=2)


def test_generate_best_of_n_and_eval_agree(command, model_folder, data, tmp_path):
    flags = [model_folder, *data, *REWARD, "--samples", 4]
    replies = [json.loads(line) for line in command("generate", *flags).splitlines()]
    assert [(x["row_id"], x["answer"], x["sample"]) for x in replies] == [
        (n // 4, str(n // 4), n % 4) for n in range(16)
    ]
    groups = [replies[start : start + 4] for start in range(0, 16, 4)]

    command("generate", *flags, "--best", "--output", tmp_path / "best.jsonl")
    assert tiny.read_lines(tmp_path / "best.jsonl") == [max(group, key=lambda x: x["reward"]) for group in groups]

    result = json.loads(command("eval", *flags, "--pass-reward", 0.8))
    means = [statistics.fmean(x["reward"] for x in group) for group in groups]
    assert (result["prompts"], result["samples"], result["dropped_rows"]) == (4, 4, 1)
    assert (result["reward"], result["reward_stderr"]) == pytest.approx((np.mean(means), np.std(means, ddof=1) / 2))
    assert result["pass@1"] == pytest.approx(np.mean([x["reward"] >= 0.8 for x in replies]))
    assert result["pass@4"] == np.mean([any(x["reward"] >= 0.8 for x in group) for group in groups])


@pytest.mark.wide
def test_a_checkpoint_its_export_and_its_adapter_give_the_same_replies(command, run, model_folder, data):
    models = f"{run.workdir}/2", run.export, run.export / "adapter", model_folder
    *same, start = (command("generate", model, *data, "--samples", 4) for model in models)
    assert len(set(same)) == 1 and start not in same and "reward" not in json.loads(start.splitlines()[0])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["eval"], "needs --reward"),
        (["generate", "--best"], "needs --reward and --samples"),
        (["generate", "--samples", "two"], "eval.samples should be a whole number"),
        (["generate", "--samples", 2, "--temperature", 0], "would all be equal"),
        (["eval", *REWARD, "--data", "empty.jsonl"], "empty.jsonl is empty"),
        (["generate", "--output", "rows.jsonl"], "already exists"),
        (["generate", "--output", "cut"], "cut.partial already exists"),
    ],
)
def test_mistakes_in_generate_and_eval(command, model_folder, data, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "cut.partial").touch()
    assert message in command(flags[0], model_folder, *data, *flags[1:], status=2)


def test_pass_at_k_by_hand():
    groups = [[1, 0, 0, 0, 0], [1, 1, 0, None, None]]
    episodes = [types.SimpleNamespace(group=n, reward=x, scores={}) for n, group in enumerate(groups) for x in group]
    expected = {"pass@1": (1 / 5 + 2 / 3) / 2, "pass@2": (2 / 5 + 1) / 2, "pass@4": 4 / 5, "pass@5": 1}
    assert pass_at_k(episodes, 1.0) == pytest.approx(expected)


def test_after_an_error_the_replies_so_far_are_kept(command, model_folder, data, tmp_path, monkeypatch):
    def record(episode, number):
        if episode.row.id == 2:
            raise OSError("No space left on device")
        return {"row_id": episode.row.id}

    monkeypatch.setattr("jaxrl_llm.rollouts.records.completion_record", record)
    assert "No space left" in command("generate", model_folder, *data, "--output", tmp_path / "out", status=1)
    assert tiny.read_lines(tmp_path / "out.partial") == [{"row_id": 0}, {"row_id": 1}]
    assert not (tmp_path / "out").exists()
