import json
import os
import types

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxrl_llm import fit, storage
from jaxrl_llm.report import loggers
from tests import offline, tiny


def test_tensorboard_and_wandb_see_one_run_across_restarts(model_folder, tmp_path):
    env = tiny.environment() | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    settings = {"log__loggers": "tensorboard,wandb", "judge__url": "http://127.0.0.1/unused?key=s3cret"}
    for steps in (2, 3):
        finished = tiny.run(tiny.command(model_folder, tmp_path, steps=steps, **settings), env=env)
        assert finished.returncode == 0, finished.stderr
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("reward/mean")
    expected = [line["reward/mean"] for line in tiny.read_lines(tmp_path / "metrics.jsonl")]
    assert [event.step for event in events] == [1, 2, 3] and [e.value for e in events] == pytest.approx(expected)

    run_id = json.loads((tmp_path / "config.json").read_text())["run_id"]
    logs = list((tmp_path / "wandb").glob("offline-run-*/*.wandb"))
    assert [log.name for log in logs] == [f"run-{run_id}.wandb"] * 2
    assert all(b"reward/mean" in log.read_bytes() and b"/unused?" in log.read_bytes() for log in logs)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]
    assert not any(b"Exported step" in log.read_bytes() for log in logs)  # nor anything else that was printed


def test_a_bucket_gets_events_as_the_run_goes_in_small_files(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(loggers, "_UPLOAD_SECONDS", 0, raising=False)
    monkeypatch.setattr(loggers, "_EVENT_FILE_BYTES", 4000, raising=False)
    folder, seen = storage.locate(f"memory://{tmp_path.name}/run/tensorboard"), []
    watch = types.SimpleNamespace(log=lambda *_: seen.append(len(storage.children(folder))), close=lambda: None)
    config = offline.config("sft", model_folder, folder.parent, steps=40, log__loggers="tensorboard")
    result = fit(config, train_data=offline.rows("sft"), loggers=[watch])
    for name, file in storage.files_under(folder).items():
        storage.download(file, tmp_path / name)
    assert seen[1] == 1 and max(map(os.path.getsize, tmp_path.iterdir())) < 8000
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(1, 41))
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in result.metrics])
