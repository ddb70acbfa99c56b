"""The memory options in whole runs, and the abstract step that `model.remat=auto` and `plan` compile."""

import json

import jax
import numpy as np
import pytest

import jaxrl_llm
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.data.batch import Example
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.decoder import REMAT_POLICIES
from jaxrl_llm.run.checkpoints.checkpointer import Progress
from jaxrl_llm.run.parts.build import Given, Parts, Sizes
from jaxrl_llm.run.parts.models import load_models
from jaxrl_llm.run.sizing import choice
from jaxrl_llm.run.sizing.choice import with_fitting_sizes
from jaxrl_llm.run.sizing.memory import GIB, StepMemory
from tests import tiny


def parts_of(config, **changes):
    return Parts(resolve(tiny.change(config, **changes)))


def gradient_bytes(parts, remat, tokens):
    return StepMemory(parts.with_sizes(Sizes(remat, tokens))).compiled_gradients(tokens)["gradient"]


def chosen(config, size, **changes):
    return with_fitting_sizes(parts_of(config, memory__budget_gb=size / GIB, **changes)).sizes


def recorded_sizes(workdir):
    config = json.loads((workdir / "config.json").read_text())["config"]
    return config["model"]["remat"], config["batch"]["micro_tokens"]


@pytest.fixture
def compiled(monkeypatch):
    """The sizes that are compiled, in order."""
    found, compile_gradients = [], StepMemory.compiled_gradients

    def record(memory, tokens):
        found.append((memory.parts.policy.spec.remat, tokens))
        return compile_gradients(memory, tokens)

    monkeypatch.setattr(StepMemory, "compiled_gradients", record)
    return found


def test_nothing_is_compiled_without_a_limit_or_far_below_it(config, compiled):
    tiny.change(config, batch__micro_tokens=0, batch__size=256)
    assert chosen(config, 0) == ("matmuls", 4096)
    remat, tokens = chosen(config, 100 * GIB)
    assert remat == "none" and tokens > 4096
    assert chosen(config, 100 * GIB, model__remat="full") == ("full", tokens)
    assert chosen(config, 100 * GIB, batch__grow=False) == ("full", 4096)
    assert chosen(config, 100 * GIB, model__remat="auto", batch__micro_tokens=200) == ("none", 200)
    assert chosen(config, 0, lora__rank=2) == ("attention", 200)
    assert not compiled


@pytest.mark.wide
def test_the_choice_fits_by_the_compilers_count(config, compiled):
    parts = parts_of(config, loss__beta=0.1, batch__micro_tokens=512)
    needs = {remat: gradient_bytes(parts, remat, 512) for remat in REMAT_POLICIES}
    assert needs["none"] > needs["matmuls"] > needs["full"] > sum(StepMemory(parts).held().values())
    assert chosen(config, GIB).remat == "none"
    for size in (needs["none"] - 1, needs["matmuls"] - 1, needs["full"]):
        compiled.clear()
        assert needs[chosen(config, size).remat] <= size and 1 <= len(compiled) <= 2
    with pytest.raises(UserError, match=r"doesn't fit in .* model.remat=full and batch.micro_tokens=512 it needs"):
        chosen(config, needs["full"] - 1)


@pytest.mark.wide
def test_the_compiler_overrules_an_estimate_that_is_too_low(config, compiled, monkeypatch):
    size = gradient_bytes(parts_of(config, batch__micro_tokens=512), "none", 512) - 1
    monkeypatch.setattr(choice.SizeChooser, "_estimated", lambda _, sizes: size * {"none": 0.9}.get(sizes.remat, 0.6))
    compiled.clear()
    assert chosen(config, size) == ("matmuls", 512) and compiled == [("none", 512), ("matmuls", 512)]


@pytest.mark.wide
def test_the_choice_makes_room_for_the_longest_row(model_folder, tmp_path):
    def for_row(length, size):
        (path := tmp_path / "rows.jsonl").write_text(f'{{"text": "{"a" * length}"}}')
        return chosen(config, size, data__train=str(path))

    config = tiny.config(model_folder, tmp_path, "sft", batch__grow=True)
    size = gradient_bytes(parts_of(config), "none", 128)
    assert for_row(100, size).micro_tokens == 128
    with pytest.raises(UserError, match=r"doesn't fit .* the longest row has 1001 tokens"):
        for_row(1000, size)


@pytest.mark.wide
def test_a_row_that_the_start_did_not_measure_recomputes_whole_layers(model_folder, tmp_path):
    config = tiny.config(model_folder, tmp_path, "sft", batch__grow=True, memory__budget_gb=100.0)
    parts = with_fitting_sizes(parts_of(config))
    model = load_models(parts, Progress()).model("policy")
    assert parts.sizes == ("none", 128)

    def gradient(parts, *lengths):
        examples = [Example(np.arange(n) % 50 + 3, np.arange(n) > 0) for n in lengths]
        grad_fn = parts.grad_fns["policy"]
        return grad_fn(model, examples)[0], {spec.remat for spec in grad_fn._programs}

    assert gradient(parts, 100)[1] == {"none"}
    found, remats = gradient(parts, 100, 200)
    expected, named = gradient(with_fitting_sizes(parts_of(config, model__remat="none")), 100, 200)
    assert remats == {"none", "full"} and named == {"none"}
    assert tiny.relative_error(found, expected) < 1e-5


def test_the_choice_makes_room_for_what_an_environment_adds_to_a_prompt(model_folder, tmp_path):
    config = tiny.config(model_folder, tmp_path, "guess_number", batch__micro_tokens=0, rollout__group_size=2)
    tiny.change(config, batch__size=1, data__max_prompt_tokens=3000, reward__functions="length")
    assert chosen(config, 100 * GIB).micro_tokens >= 3008


@pytest.mark.wide
def test_the_choice_leaves_what_the_program_already_holds(config, monkeypatch):
    def beside(held):
        stats = {"bytes_limit": 100 * GIB, "bytes_in_use": held}
        monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: stats)
        return chosen(config, 0, batch__micro_tokens=0, batch__size=256)

    assert beside(0) == ("none", 16384) != beside(100 * GIB - 2**25)


@pytest.mark.parametrize("read", [lambda values: values.get("weight"), lambda values: dict(values)["weight"]])
def test_a_loss_that_needs_its_own_values_is_sized_by_the_estimate(model_folder, tmp_path, read):
    def loss(outputs, batch, counts):
        return batch.reduce(outputs.logprobs * read(batch.values), counts), {}

    config = tiny.config(model_folder, tmp_path, "sft", method="fit:argument", memory__budget_gb=100.0)
    parts = Parts(resolve(config), Given(method=jaxrl_llm.Method(rows="demonstrations", loss=loss)))
    assert with_fitting_sizes(parts).sizes == ("none", 128)


def test_a_resume_keeps_the_sizes_while_they_fit_and_are_not_set(model_folder, tmp_path):
    config = tiny.config(model_folder, tmp_path, "sft", steps=1, batch__micro_tokens=0, memory__budget_gb=100.0)
    jaxrl_llm.fit(config)
    assert recorded_sizes(tmp_path) == ("none", 1024)
    assert chosen(config, 0) == ("none", 1024)  # and not a CPU's usual sizes
    assert chosen(config, 0, model__remat="full") == ("full", 1024)
    assert chosen(config, 0, model__remat="auto", batch__micro_tokens=256) == ("none", 256)


@pytest.mark.wide
def test_a_resume_under_another_limit_is_bit_for_bit_the_same(model_folder, tmp_path):
    def fit(name, steps, budget):
        changes = {"steps": steps, "batch__micro_tokens": 0, "memory__budget_gb": budget}
        return jaxrl_llm.fit(tiny.config(model_folder, tmp_path / name, "grpo", **changes)).export / "model.safetensors"

    fit("resumed", 1, 100.0)
    assert fit("resumed", 2, 0.0).read_bytes() == fit("whole", 2, 100.0).read_bytes()
    assert recorded_sizes(tmp_path / "resumed") == ("none", 1024)


@pytest.mark.wide
def test_a_resume_on_smaller_devices_chooses_again(model_folder, tmp_path):
    config = tiny.config(model_folder, tmp_path, "sft", steps=1, batch__micro_tokens=4096, model__remat="none")
    jaxrl_llm.fit(config)
    size = gradient_bytes(parts_of(config), "none", 4096)
    assert chosen(config, size, batch__micro_tokens=0, model__remat="auto") == ("none", 4096)
    assert chosen(config, size - 1).micro_tokens == 1024


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("grpo", {"loss.beta": 0.1, "batch.epochs": 2, "memory.offload": "reference"}),
        pytest.param("dpo", {"lora.rank": 2, "lora.base_bits": 4}, marks=pytest.mark.wide),
        pytest.param("distill", {"memory.offload": "teacher"}, marks=pytest.mark.wide),
        pytest.param("ppo", {"memory.offload": "critic,optimizer"}, marks=pytest.mark.wide),
        *(
            pytest.param(name, {}, marks=pytest.mark.wide)
            for name in ("sft", "kto", "reward_model", "classifier", "process_reward")
        ),
    ],
)
def test_the_abstract_models_are_what_a_run_loads_and_its_loss_can_read(model_folder, tmp_path, name, changes):
    config = tiny.config(model_folder, tmp_path, name, **changes)
    parts = parts_of(config, teacher__name=str(model_folder) * (name == "distill"))
    memory, loaded = StepMemory(parts), load_models(parts, Progress())

    def described(models):
        return {
            path: (x.shape, x.dtype, x.sharding.shard_shape(x.shape), x.sharding.memory_kind)
            for path, x in jax.tree.leaves_with_path((models.states, models.frozen))
        }

    assert described(memory.models) == described(loaded)
    assert memory.lowered(128).out_info[1][0]["loss"].shape == ()
    assert jax.tree.leaves(memory.lowered(128, is_scoring=True).out_info)


@pytest.mark.wide
@pytest.mark.parametrize("offload", ["", "critic"])
def test_auto_remat_counts_a_critics_turn(model_folder, tmp_path, offload):
    config = tiny.config(model_folder, tmp_path, "ppo", model__remat="auto", memory__budget_gb=1.0)
    memory = StepMemory(parts := with_fitting_sizes(parts_of(config, memory__offload=offload)))
    assert parts.policy.spec.remat == parts.critic.spec.remat == "none"
    assert memory.compiled_gradients(128)["critic"] > sum(memory.held().values())


@pytest.mark.wide
def test_a_run_resumes_with_the_optimizer_offloaded_or_not(model_folder, tmp_path):
    def train(name, *offloads):
        config = tiny.config(model_folder, tmp_path / name, "sft", **{"checkpoint.every": 1})
        for steps, offload in offloads:
            result = jaxrl_llm.fit(tiny.change(config, steps=steps, memory__offload=offload))
        return tiny.tensors(result.export)

    switched = train("switched", (2, "optimizer"), (3, ""), (4, "optimizer"))
    assert tiny.relative_error(switched, train("plain", (4, ""))) < 1e-6
