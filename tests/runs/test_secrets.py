"""Whole runs whose URLs hold secrets, and whose rows hold escape codes."""

import pytest

from jaxrl_llm import UserError, cli, fit, storage
from tests import offline, tiny
from tests.data.web import serving_rows
from tests.rewards.server import serving

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def signed():
    """Settings, given a signature. One row is dropped, with a warning that says where it is."""
    with (
        serving_rows([{"prompt": "long " * 99}, *offline.rows("grpo", 30)]) as site,
        serving(lambda request, _: {"rewards": [len(text) % 3 for text in request["query"]]}) as scorer,
    ):
        yield lambda signature: {
            "data__train": f"{site.url}?sig={signature}",
            "data__shuffle": False,
            "reward__functions": f"{scorer}/score?key={signature},tests.tiny:checksum",
            "judge__url": f"{scorer}/v1?key={signature}",
        }


def holding(folder, secret):
    return [file for file in folder.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]


def test_no_secret_is_written_or_printed_and_a_renewed_one_resumes(signed, model_folder, tmp_path, capsys, caplog):
    for steps in (1, 2):
        flags = tiny.command(model_folder, tmp_path / "run", steps=steps, **signed(f"s3cret{steps}"))[3:]
        assert [cli.main([command, *flags]) for command in ("train", "check")] == [0, 0]
    assert cli.main(["train", *flags, "--help"]) == 0
    said = "".join(capsys.readouterr()) + caplog.text
    assert "Resuming from" in said and "Dropped http://" in said and "s3cret" not in said
    assert "The hash for the reward servers' queries" in said  # the record can't tell a new key from a new task
    assert not holding(tmp_path, "s3cret") and len(holding(tmp_path / "run" / "checkpoints", "/score?***")) == 2


def test_a_run_that_stored_its_secrets_resumes_and_stores_them_no_more(signed, config, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxrl_llm.safe_text._SECRETS", [])
        fit(tiny.change(config, steps=1, checkpoint__keep=1, **signed("s3cret1")))
    assert holding(tmp_path / "run" / "checkpoints", "s3cret1")
    other = signed("s3cret2") | {"data__train": signed("s3cret2")["data__train"].replace("rows", "others")}
    with pytest.raises(UserError, match="seed") as refused:
        fit(tiny.change(config, steps=2, seed=1, **other))
    assert fit(tiny.change(config, seed=0, **signed("s3cret2"))).steps_trained == 1
    assert "s3cret" not in str(refused.value) and not holding(tmp_path, "s3cret")


def test_a_models_password_is_in_no_adapter_and_no_score(tmp_path, capsys):
    url = f"memory://me:s3cret@{tmp_path.name}/model"
    storage.upload(tiny.write_model(tmp_path / "model"), storage.locate(url))
    fit(tiny.config(url, tmp_path / "run", steps=0, **offline.LORA))
    flags = "--data=largest --reward=last_number --max-rows=2 --max-new-tokens=4 --max-prompt-tokens=64"
    assert cli.main(["eval", url, *flags.split()]) == 0
    assert "s3cret" not in "".join(capsys.readouterr()) and not holding(tmp_path / "run", "s3cret")


def quoting(prompts, **_):
    raise ValueError(f"can't grade {prompts[0]}, at https://h/a?sig=s3cret")


def test_a_rewards_exception_reaches_the_terminal_as_text(model_folder, tmp_path):
    (rows := tmp_path / "rows.csv").write_text(f"prompt\nup {ESCAPES}\n", encoding="utf-8")
    settings = {"data__train": rows, "reward__functions": f"{__file__}:quoting"}
    failed = tiny.run(tiny.command(model_folder, tmp_path / f"run{ESCAPES}".replace("[", ""), **settings))
    said = failed.stdout + failed.stderr
    assert failed.returncode == 1 and r"can't grade up \x1b]0;title\x07\x1b[2J\x9b, at https://h/a?***" in said
    assert not set("\x1b\x07\x9b") & set(said) and "s3cret" not in said
