"""`merge` against mergekit."""

import functools
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from jaxrl_llm import cli
from jaxrl_llm.models import average
from tests import tiny
from tests.peers import reference

pytestmark = pytest.mark.wide
WEIGHTS, DENSITY, SCALE = [0.2, 0.5, 0.3], 0.3, 1.5


def read(folder):
    return {k: x for file in sorted(folder.glob("*.safetensors")) for k, x in safetensors.torch.load_file(file).items()}


@pytest.fixture(params=[("llama3_rope", torch.float32), ("qwen3_moe", torch.bfloat16), ("gpt_oss", torch.float32)])
def models(request, tmp_path, monkeypatch):
    """A base, and three whose tensors have each moved by another amount. In bfloat16 many changes are equal."""
    family, dtype = request.param
    monkeypatch.setattr(average, "_PIECE_SIZE", 200)
    reference.write_model(start := tmp_path / "start", family)
    torch.manual_seed(0)
    folders = [shutil.copytree(start, tmp_path / str(n), ignore=shutil.ignore_patterns("model*")) for n in range(4)]
    for n, folder in enumerate(folders):
        moved = {k: x + bool(n) * 10 ** -(2.5 * torch.rand(())) * torch.randn(x.shape) for k, x in read(start).items()}
        tensors = {name: x.to(dtype) for name, x in moved.items()}
        safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folders


def ours(output, *models, **flags):
    arguments = [*map(str, models), f"--output={output}", *(f"--{name}={value}" for name, value in flags.items())]
    assert cli.main(["merge", *arguments]) == 0
    return read(output)


def assert_same(found, method, folders, before=lambda name: None, **parameters):
    from mergekit.merge_methods.api import merge_tensors

    models = list(map(read, folders))
    assert found.keys() == models[0].keys()
    for name in found:
        before(name)
        expected = merge_tensors([x[name].float() for x in models], method, parameters=parameters, base_index=0)
        torch.testing.assert_close(found[name], expected, rtol=1e-5, atol=1e-6, msg=name)


def test_slerp(models, tmp_path):
    assert_same(ours(tmp_path / "out", *models[1:3], method="slerp", weights="7,3"), "slerp", models[1:3], t=0.3)


@pytest.mark.parametrize("method", ["ties", "dare_linear", "dare_ties"])
def test_methods_with_a_base(models, method, tmp_path, monkeypatch):
    """DARE's masks show in a merge that weighs only one model, and mergekit is made to draw the same."""
    (base, *tuned), masks = models, []
    flags = {"base": base, "density": DENSITY}
    alone = [ours(tmp_path / x, *tuned, method="dare_linear", weights=x, **flags) for x in ("1,0,0", "0,1,0", "0,0,1")]
    start = read(base)

    def draw(name):
        masks[:] = [(x[name] != start[name]).float() for x in alone]

    monkeypatch.setattr(torch, "bernoulli", lambda _: masks.pop(0))
    # Of equal changes at TIES's threshold, mergekit keeps whichever its unstable sort puts first.
    monkeypatch.setattr(torch, "argsort", functools.partial(torch.argsort, stable=True))
    found = ours(tmp_path / "out", *tuned, method=method, weights="2,5,3", scale=SCALE, **flags)
    assert_same(found, method, models, draw, **{"weight": WEIGHTS, "density": DENSITY, "lambda": SCALE})


def test_mergekits_own_command_gives_the_same_model(model_folder, other_model, tmp_path):
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    tuned = [other_model, tiny.write_model(tmp_path / "third", seed=2)]
    entries = [{"model": str(folder), "parameters": {"weight": 1.0, "density": 0.5}} for folder in tuned]
    config = MergeConfiguration(merge_method="ties", base_model=str(model_folder), models=entries)
    run_merge(config, str(tmp_path / "theirs"), MergeOptions(copy_tokenizer=False, write_model_card=False))
    theirs = tiny.tensors(tmp_path / "theirs")
    for name, found in ours(tmp_path / "ours", *tuned, method="ties", base=model_folder).items():
        np.testing.assert_allclose(found, theirs[name], atol=1e-6)
