"""`eval` gives an offline method's held-out loss, as its run logged it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxrl_llm import cli, fit, load_model, logprobs
from jaxrl_llm.data.batch import Example
from tests import matrix, offline, tiny
from tests.hosts.processes import write_rows

FILES = {"optimizer__learning_rate": 0.02, "data__eval": "held.jsonl", "data__train": "rows.jsonl"}
VARIANTS = {
    "qlora": ("dpo", offline.LORA | {"lora__base_bits": 4}),
    "split": ("kto", {"data__eval": "", "data__held_out": 4, "eval__max_rows": 3}),
    "two_sets": ("sft", {"data__eval": "a=held.jsonl,rows.jsonl", "data__chat_template": "mine.jinja"}),
}


@pytest.fixture
def evaluate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*flags, status=0):
        capsys.readouterr()
        assert cli.main(["eval", *map(str, flags)]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run


def write_data(method):
    write_rows(Path("rows.jsonl"), offline.rows(method))
    write_rows(Path("held.jsonl"), offline.rows(method, 6, seed=1))


def assert_as_logged(found, line):
    logged = {name.removeprefix("eval/"): value for name, value in line.items() if name.startswith("eval/")}
    results = {name: value for name, value in found.items() if name not in ("model", "reference", "teacher", "rows")}
    assert "loss" in logged and results == pytest.approx(logged, abs=2e-5)


@pytest.mark.parametrize("case", matrix.cases([*offline.METHODS, *VARIANTS], narrow=["dpo"]))
def test_a_config_a_checkpoint_and_an_export_give_what_the_run_logged(
    evaluate, model_folder, other_model, monkeypatch, case
):
    method, changes = VARIANTS.get(case, (case, {}))
    write_data(method)
    Path("mine.jinja").write_text(tiny.TEMPLATE.replace("m.role[0]", "m.role[1]"))
    changes = FILES | offline.needed(method, other_model) | changes
    first, *_, last = fit(tiny.config(model_folder, "run", method, **changes)).metrics
    assert abs(first["eval/loss"] - last["eval/loss"]) > 1e-3

    keys = tiny.command(model_folder, "run", method, **changes)[3:]
    assert_as_logged(evaluate(*keys, "--reward="), first)
    assert_as_logged(evaluate("run/export", *keys, "--reward="), last)
    monkeypatch.chdir("run")  # the run's paths are relative to where it was started
    for model in ("./2", "export"):
        assert_as_logged(found := evaluate(model), last)
    assert found["rows"] == {"split": 3, "two_sets": 18}.get(case, 6)
    assert ("accuracy" in found) == (method not in ("sft", "distill"))


def test_the_loss_of_any_model_on_any_rows_is_their_mean_logprob(evaluate, other_model):
    write_rows(Path("rows.jsonl"), [{"prompt": "a?", "completion": "bc"}, {"prompt": "d", "completion": "e"}])
    found = evaluate(other_model, "--config=sft", "--data", "rows.jsonl")

    texts = [(np.array(tiny.tokenizer().encode(text)), start) for text, start in (("a?bc</s>", 3), ("de</s>", 2))]
    model, _ = load_model(other_model, tiny.mesh(), trainable=False)
    scores = logprobs(model, [Example(ids, np.arange(len(ids)) >= start) for ids, start in texts])
    assert found["loss"] == pytest.approx(-np.concatenate(scores).mean(), abs=1e-5)


@pytest.mark.wide
def test_what_a_run_did_not_record_is_asked_for(evaluate, model_folder):
    write_data("dpo")
    start, rows = shutil.copytree(model_folder, Path("start")), tiny.read_lines("held.jsonl")
    line = fit(tiny.config(start, "run", "dpo", data__eval="auto"), eval_data=rows).metrics[-1]
    assert "the rows of data.eval are not those of its run" in evaluate("run/export", status=2)
    assert_as_logged(evaluate("run/export", "--data", "held.jsonl"), line)
    assert "is a language model" in evaluate("run/2", "--config=reward_model", status=2)
    assert "needs --reward" in evaluate("run/2", "--data", "held.jsonl", "--samples", 2, status=2)

    fit(tiny.config(start, "named", "dpo", steps=0, **FILES))
    tiny.write_model(start, seed=1)
    assert "the weights of model.name are not those" in evaluate("named/export", "--data=rows.jsonl", status=2)
    assert evaluate("named/export", f"--config.reference.name={model_folder}")["loss"] == pytest.approx(np.log(2), 1e-4)


def test_a_run_with_code_of_its_own_needs_its_config(evaluate, model_folder):
    write_data("sft")
    Path("mine.py").write_text("def loss(inputs): return -inputs.logprobs, {}")
    line = fit(tiny.config(model_folder, "run", "sft", steps=0, loss__type="mine.py:loss", **FILES)).metrics[-1]
    assert "Give its --config" in evaluate("run/0", status=2)
    assert_as_logged(evaluate("run/0", "--config=sft", "--config.loss.type=mine.py:loss", "--data=held.jsonl"), line)


@pytest.mark.wide
def test_a_users_offline_method_and_a_runs_adapter(evaluate, model_folder):
    write_data("sft")
    Path("mine.py").write_text(
        "import jaxrl_llm\n"
        "def loss(outputs, batch, counts): return batch.reduce(outputs.logprobs**2, counts), {}\n"
        "method = jaxrl_llm.Method(rows='demonstrations', loss=loss)"
    )
    line = fit(tiny.config(model_folder, "own", "sft", method="mine.py:method", **FILES)).metrics[-1]
    assert_as_logged(evaluate("own/2", "--config.method=mine.py:method", "--data=held.jsonl"), line)
    line = fit(tiny.config(model_folder, "lora", "sft", **FILES, **offline.LORA)).metrics[-1]
    assert_as_logged(evaluate("lora/export/adapter"), line)


def test_a_path_that_is_no_runs_checkpoint_is_named(evaluate):
    assert "evaluate runs/typo/10 on. Only the RUN/STEP" in evaluate("runs/typo/10", status=2)
