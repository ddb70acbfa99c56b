"""`plan` with the real GPU compiler: each recipe compiles and fits, and the estimate is near the compiler's count."""

import json

import pytest

from jaxrl_llm.config.loading import bundled_configs
from tests import tiny

MODELS = tiny.ROOT / "tests" / "sizing" / "models"
RECIPES = {  # the model, the GPUs that train, and the hardware
    "dpo_8b_h100": ("8b", 8, "--topology=h100:8"),
    "grpo_8b_h100": ("8b", 4, "--topology=h100:8"),
    "grpo_30b_a3b_h100": ("30b_a3b", 16, "--topology=h100:24", "--vllm-nodes=1"),
    "dpo_7b_hybrid_h100": ("7b_hybrid", 8, "--topology=h100:8"),
    "grpo_9b_hybrid_h100": ("9b_hybrid", 4, "--topology=h100:8"),
    "grpo_35b_a3b_hybrid_h100": ("35b_a3b_hybrid", 16, "--topology=h100:24", "--vllm-nodes=1"),
    "grpo_gsm8k": ("0.5b", 1, "--topology=h100:1"),
}
pytestmark = pytest.mark.timeout(600)


def test_no_recipe_is_left_out():
    assert {name for name in bundled_configs() if name.endswith("_h100")} <= RECIPES.keys()


@pytest.mark.parametrize(
    "name", [x if x == "grpo_8b_h100" else pytest.param(x, marks=pytest.mark.wide) for x in RECIPES]
)
def test_a_recipe_compiles_for_its_gpus_and_fits(python_with_cuda, name):
    model, trainers, *hardware = RECIPES[name]
    flags = [f"--config={name}", f"--config.model.name={MODELS / model}", *hardware, "--compile-seconds=500", "--json"]
    report = json.loads(python_with_cuda("-m", "jaxrl_llm.cli", "plan", *flags))
    assert report["compiled"].keys() == {"scoring", "gradient", "update"}, report["not_compiled"]
    gib = {phase: (report["estimated"][phase] / 2**30, size / 2**30) for phase, size in report["compiled"].items()}
    print(name, report["remat"], report["micro_tokens"], gib)
    assert report["fits"] and report["mesh"]["fsdp"] == trainers
    assert report["attention"] == ("triton" if model in ("9b_hybrid", "35b_a3b_hybrid") else "mosaic")  # heads of 256
    assert report["estimated"]["gradient"] == pytest.approx(report["compiled"]["gradient"], rel=0.15)
