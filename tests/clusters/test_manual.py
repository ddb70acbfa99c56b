"""Runs the launchers' commands in the docs, on a tiny model."""

import importlib.util

import pytest

from tests import manual, tiny
from tests.clusters.cluster import require


@pytest.mark.parametrize("command", manual.commands("clusters"))
def test_a_launch(command, machine, model_folder, tmp_path):
    require("xm_launch" not in command or importlib.util.find_spec("xmanager"), "the xmanager extra")
    small = manual.SMALL | {"model.name": model_folder, "steps": 1, "data.eval": ""}
    words = manual.as_typed(command, [f"--config.{key}={value}" for key, value in small.items()], tmp_path)
    result = machine.run(*words, env=tiny.environment() | {"HOME": str(tmp_path)}, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    exports = list(tmp_path.glob("runs/**/export/model.safetensors"))
    if "--dry-run" in command:
        assert "jaxrl_llm.train" in result.stdout and not exports
    else:
        assert len(exports) == 1 + command.count(",")  # a sweep's points
