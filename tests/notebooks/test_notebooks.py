"""Executes each notebook in a real kernel, on a tiny model and without a network."""

import base64
import io
import re

import matplotlib.image
import nbclient
import nbformat
import numpy as np
import pytest

from tests import matrix, tiny
from tests.report.runs import embedded

NOTEBOOKS = sorted((tiny.ROOT / "notebooks").glob("*.ipynb"))
# An eighth of this micro-batch holds a step, so that only one shape compiles.
SMALL = {"batch.micro_tokens": 4096, "data.max_prompt_tokens": 64, "rollout.max_new_tokens": 8, "eval.max_rows": 4}
# A random model never earns the built-in task's reward. Rewards that a notebook passes to fit stay as they are.
SMALL |= {"optimizer.learning_rate": 1e-2, "reward.functions": "tests.tiny:checksum", "batch.size": 4}
# For each run that a notebook makes, a metric that only its own reward, method or loss gives.
OWN_METRICS = {"grpo": ["reward/one_number"], "dpo_lora": ["sft_loss"], "new_loss": ["clip/high", "gate/slope"]}
OWN_METRICS |= {"own_loop": ["kl"]}


def tagged(notebook, tag):
    (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", ()))
    return cell


class Client(nbclient.NotebookClient):
    """A notebook keeps only the last state of a display, so this counts the redraws."""

    redraws = 0

    def process_message(self, message, *arguments):
        self.redraws += message["msg_type"] == "update_display_data" and "image/png" in message["content"]["data"]
        return super().process_message(message, *arguments)


def has_a_curve(output):
    """More pixels of the first line's colour than four legends hold."""
    pixels = matplotlib.image.imread(io.BytesIO(base64.b64decode(output.data["image/png"])))[..., :3]
    return (np.abs(pixels - matplotlib.colors.to_rgb("tab:blue")).max(-1) < 0.1).sum() > 150 * 4


@pytest.mark.parametrize("path", matrix.cases(NOTEBOOKS, narrow=NOTEBOOKS[1::2]), ids=lambda path: path.stem)
@pytest.mark.parametrize("times", [1, pytest.param(2, marks=pytest.mark.wide)])
def test_a_notebook_trains_and_plots(path, times, model_folder, tmp_path):
    notebook = nbformat.read(path, 4)
    tagged(notebook, "parameters").source += f"\nMODEL, STEPS, SETTINGS = {str(model_folder)!r}, 3, {SMALL}"
    tagged(notebook, "parameters").source += "\nLEARNING_RATE, REWARD = 1e-2, 'tests.tiny:checksum'"  # for own_loop
    again = [nbformat.v4.new_code_cell(cell.source) for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells += again * (times - 1)
    client, offline = Client(notebook, timeout=300), {"HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1"}
    client.execute(cwd=tmp_path, env=tiny.environment() | offline | {"IPYTHONDIR": str(tmp_path / "ipython")})
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]

    runs = sorted((tmp_path / "runs").iterdir())
    for run, metric in zip(runs, sorted(OWN_METRICS[path.stem] * times), strict=True):
        steps = tiny.read_lines(run / "metrics.jsonl")
        assert path.stem == "own_loop" or "time/eval" in steps.pop(0)  # fit evaluates first
        assert [line["step"] for line in steps] == [1, 2, 3]
        assert all(line[metric] is not None and line["grad_norm"] > 0 for line in steps)
        assert tiny.relative_error(tiny.tensors(run / "export"), tiny.tensors(model_folder)) > 1e-3
        assert embedded(run / "report.html")[0]["step"] == 3
    plots = [output for output in outputs if "image/png" in output.get("data", ())]
    assert len(plots) >= times and all(map(has_a_curve, plots))
    if path.stem == "grpo":
        assert client.redraws == 4 * times
    printed = "".join(output.get("text", "") for output in outputs)
    if path.stem == "dpo_lora":
        assert len(re.findall(r"Which is the largest: .*\? -> ", printed)) == 5 * times


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_valid_has_no_outputs_and_installs_as_the_others_do(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    assert tagged(notebook, "install").source == tagged(nbformat.read(NOTEBOOKS[0], 4), "install").source
