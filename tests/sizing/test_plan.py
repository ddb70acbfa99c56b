"""`plan` by its estimate. tests/tpu and tests/cuda hold that against the compilers."""

import json
import types

import jax
import jax.numpy as jnp
import pytest

from jaxrl_llm import cli
from jaxrl_llm.config.loading import bundled_configs
from jaxrl_llm.models.hf.config import read_architecture
from jaxrl_llm.models.model import make_spec
from jaxrl_llm.parallel.devices import CHIPS, find_chip
from jaxrl_llm.run.sizing import compiler
from jaxrl_llm.run.sizing.estimate import cache_bytes_per_token
from tests import tiny

MODELS = tiny.ROOT / "tests" / "sizing" / "models"  # only the config.json of real models
WEIGHTS = 8_190_735_360  # of Qwen3-8B, as published
GIB = 2**30


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)

    def run(config, topology, *flags, **changes):
        changes = {"model.name": MODELS / "8b"} | changes
        flags += tuple(f"--config.{key.replace('__', '.')}={value}" for key, value in changes.items())
        status = cli.main(["plan", f"--config={config}", f"--topology={topology}", "--compile-seconds=0", *flags])
        out, err = capsys.readouterr()
        return types.SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def report(plan):
    return lambda *arguments, **changes: json.loads(plan(*arguments, "--json", **changes).out)


def test_every_recipe_fits(report):
    three_hosts = "h100:24", "--vllm-nodes=1"
    recipes = {
        "grpo_8b_h100": ("8b", "h100:8"),
        "dpo_8b_h100": ("8b", "h100:8"),
        "grpo_8b_v5e": ("8b", "v5e:16x16"),
        "grpo_30b_a3b_h100": ("30b_a3b", *three_hosts),
        "dpo_7b_hybrid_h100": ("7b_hybrid", "h100:8"),
        "grpo_9b_hybrid_h100": ("9b_hybrid", "h100:8"),
        "grpo_35b_a3b_hybrid_h100": ("35b_a3b_hybrid", *three_hosts),
    }
    assert recipes.keys() == {name for name in bundled_configs() if name.endswith(("_h100", "_v5e"))}
    found = {name: report(name, *hardware, model__name=MODELS / model) for name, (model, *hardware) in recipes.items()}
    assert all(each["fits"] for each in found.values())
    assert found["grpo_30b_a3b_h100"]["parameters"] == 30_532_122_624  # as published


def test_a_cache_holds_latents_and_nothing_for_layers_that_borrow():
    def per_token(**config):
        return cache_bytes_per_token(make_spec(read_architecture(config), tiny.mesh(), jnp.dtype("bfloat16")))

    sizes = {"vocab_size": 64, "hidden_size": 7168, "intermediate_size": 8, "num_attention_heads": 128}
    assert per_token(model_type="deepseek_v3", num_hidden_layers=61, **sizes) == 61 * (512 + 64) * 2
    shared = {"num_hidden_layers": 18, "num_kv_shared_layers": 12, "num_key_value_heads": 1}
    assert per_token(model_type="gemma4_text", **shared) == (5 * 256 + 512) * 2 * 2


@pytest.mark.parametrize(
    ("topology", "flags", "trainers", "servers"),
    [
        ("h100:16", [], 8, 2),
        ("h100:24", ["--vllm-nodes=1"], 16, 2),
        ("h100:2x12", ["--vllm-gpus=8"], 8, 4),
        ("h100:3x4", ["--vllm-nodes=2"], 4, 2),
        ("h100:16", ["--config.rollout.urls=gpu-1:8000"], 16, 0),
        ("h100:4", ["--config.rollout.server_memory=0.3"], 4, 1),
    ],
)
def test_servers_take_the_gpus_that_the_launcher_gives_them(report, topology, flags, trainers, servers):
    found = report("grpo_8b_h100", topology, *flags)
    assert (found["mesh"]["fsdp"], found["vllm"]["servers"]) == (trainers, servers)


@pytest.mark.parametrize(
    ("name", "topology", "flag", "message"),
    [
        ("grpo_8b_h100", "h100:16", "--vllm-nodes=2", "leaves none to train on"),
        ("grpo_8b_h100", "h100:16", "--vllm-gpus=6", "don't divide into servers"),
        ("grpo_8b_h100", "h100:16", "--vllm-gpus=-4", "at least 0"),
        ("grpo_8b_h100", "h100:16", "--config.rollout.server_memory=0.3", "is for one host"),
        ("dpo_8b_h100", "h100:16", "--vllm-nodes=1", "need rollout.backend=vllm"),
        ("grpo_8b_v5e", "v5e:16x16", "--vllm-nodes=1", "are for GPUs"),
    ],
)
def test_a_split_that_could_not_be_launched_is_refused(plan, name, topology, flag, message):
    result = plan(name, topology, flag)
    assert result.status == 2 and message in result.err


def test_the_default_sizes_follow_the_device_and_fit_it(report):
    sizes = {"data__train": "mine.jsonl", "data__max_tokens": 2500, "batch__size": 256, "lora__rank": 16}
    sizes |= {"lora__base_bits": 4}
    found = [report("sft", f"{gpu}:1", **sizes) for gpu in ("l4", "a100-40gb", "h100", "b200")]
    activations = [each["parts"]["activations"] for each in found]
    assert activations == sorted(set(activations))
    assert all(each["fits"] and each["micro_tokens"] >= 2500 for each in found)
    assert all(each["peak"] <= 0.9 * each["limit"] for each in found)
    assert not report("sft", "l4:1", model__remat="matmuls", batch__micro_tokens=4096, **sizes)["fits"]


def test_the_default_micro_batch_is_no_larger_than_a_step_or_its_longest_row_needs(report):
    few = {"data__train": "mine.jsonl", "batch__size": 8}
    assert report("sft", "b200:8", data__max_tokens=500, **few)["micro_tokens"] == 1024
    assert report("sft", "h100:8", data__max_tokens=17000, **few)["micro_tokens"] == 17 * 1024


def test_sizes_worked_by_hand(report):
    found = report("grpo_8b_h100", "h100:8", loss__beta=0.1)
    assert found["parameters"] == WEIGHTS and found["mesh"]["fsdp"] == 4  # vLLM has the other four
    each = {"weights": 4, "gradients": 4, "optimizer": 8, "other models": 2}
    assert {k: found["parts"][k] for k in each} == pytest.approx({k: n * WEIGHTS / 4 for k, n in each.items()}, 1e-3)
    assert found["limit"] == pytest.approx(0.75 * 79.6 * GIB)
    # A token's cache is 2 x 36 layers x 8 heads x 128 x 2 bytes. A server has (4 x 0.9 x 79.6 - 15.3) GiB for it.
    expected = {"sync_bytes": 2 * WEIGHTS, "cache_bytes": 32 * (512 + 8 * 4096) * 147_456, "gpus": 4}
    assert expected.items() <= found["vllm"].items()
    assert report("grpo_8b_v5e", "v5e:16x16")["vllm"]["gpus"] == 42  # 2,340 GiB of cache, and 56.4 on each

    memory = {"memory__offload": "optimizer,reference", "memory__accumulate_dtype": "bfloat16"}
    lean = report("grpo_8b_h100", "h100:8", loss__beta=0.1, **memory)
    assert (
        lean["parts"]["optimizer"] == 2 * 4 and lean["parts"]["other models"] == 0
    )  # Adam's and the schedule's counts
    assert lean["parts"]["gradients"] == found["parts"]["gradients"] / 2
    assert lean["host"]["offloaded"] == pytest.approx(10 * WEIGHTS, 1e-3)


@pytest.mark.parametrize(
    ("changes", "pages"),
    [
        # A prompt gets 16 pages. A completion has 7, and one for the prompt's end.
        ({}, 4 * (16 + 8 * 8)),
        ({"data__held_out": 0.1, "eval__max_rows": 30}, 32 * (16 + 8)),
        ({"data__eval": "a.jsonl,b.jsonl", "eval__max_rows": 30}, 64 * (16 + 8)),
        ({"env__tools": "python", "env__turn_tokens": 50}, 32 * (16 + 5)),
        ({"data__held_out": 20, "eval__max_rows": 0}, 24 * (16 + 8)),
        ({"env__tools": "python", "env__turn_tokens": 256, "rollout__max_new_tokens": 16384}, 65536 // 16),
        ({"data__max_prompt_tokens": 16000, "rollout__cache_tokens": 1}, 1024 + 7),
    ],
)
def test_the_samplers_cache_is_that_of_its_largest_batch(report, changes, pages):
    sizes = {"batch__size": 4, "rollout__group_size": 8, "rollout__max_new_tokens": 100, "data__max_prompt_tokens": 200}
    sizes |= {"batch__micro_tokens": 32768, "rollout__cache_tokens": 65536}
    found = report("grpo", "h100:1", data__train="mine.jsonl", **sizes | changes)
    assert found["parts"]["KV cache"] == pages * 16 * 147_456


def test_the_sizes_are_those_of_the_rows_or_are_said_to_be_assumed(plan, report, tmp_path):
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=8192)
    for length in (30, 5000):
        (tmp_path / f"{length}.jsonl").write_text(json.dumps({"prompt": "a" * (length - 1), "completion": "b"}))
    for name, reply in (("grpo", 256), ("sft", 1)):
        fixed = {"model__name": model, "batch__micro_tokens": 4096, "batch__grow": True}
        short, long = (report(name, "t4:1", data__train=tmp_path / f"{n}.jsonl", **fixed) for n in (30, 5000))
        assert (short["longest_row"], short["micro_tokens"], short["lengths_assumed"]) == (30 + reply, 4096, "")
        assert (long["longest_row"], long["micro_tokens"]) == (5000 + reply, 8192)
        assert long["parts"]["activations"] == 2 * short["parts"]["activations"]
    text = plan("grpo", "t4:1", model__name=model, data__train="someone/rows").out
    assert "Assumed: prompts of up to 512 tokens" in text and "not all on this machine" in text
    assert "has no tokenizer" in plan("grpo", "t4:1").out


def test_qlora_on_a_t4_holds_four_bits_a_weight_and_no_reference(report):
    found = report("dpo", "t4:1", lora__rank=16, lora__base_bits=4)
    embeddings = 2 * 151_936 * 4096
    adapter = 36 * 16 * (2 * 8192 + 2 * 5120 + 3 * 16384)
    expected = 2 * embeddings + (WEIGHTS - embeddings) * (1 / 2 + 4 / 64) + 4 * adapter
    assert found["dtype"] == "float32" and found["parts"]["weights"] == pytest.approx(expected, 1e-3)
    assert (found["parts"]["gradients"], found["parts"]["other models"]) == (4 * adapter, 0)


def test_a_critic_holds_its_weights_and_moments_unless_it_is_offloaded(report):
    kept, offloaded = (report("ppo", "v5p:2x2x2", memory__offload=name) for name in ("", "critic"))
    expected = 12 * (WEIGHTS - 151_935 * 4096) / 8
    assert kept["parts"]["critic"] == pytest.approx(expected, 1e-3) and offloaded["parts"]["critic"] < 16
    assert kept["estimated"]["critic"] - offloaded["estimated"]["critic"] == pytest.approx(expected * 2 / 3, 1e-3)


def test_a_teacher_and_a_reward_model_are_counted(report):
    large = {"teacher__name": MODELS / "70b"}, {"reward__functions": MODELS / "70b"}
    for name, other in zip(("distill", "grpo"), large, strict=True):
        assert report(name, "v5p:2x2x2", **other)["parts"]["other models"] == pytest.approx(2 * 70.55e9 / 8, 1e-3)
    assert report("reward_model", "v5p:2x2x2")["parameters"] == WEIGHTS - (151_936 - 1) * 4096


@pytest.mark.parametrize(("name", "topology"), [("sft", "a100:1"), ("grpo_8b_v5e", "v5e:2x4")])
def test_each_suggestion_fits_when_it_is_followed(report, name, topology):
    found = report(name, topology)
    assert not found["fits"] and found["suggestions"]
    for suggestion in found["suggestions"]:
        followed = report(name, topology, **suggestion["set"])
        assert followed["fits"] and followed["peak"] == suggestion["peak"]


def test_the_text_says_that_it_only_estimates(plan):
    text = plan("grpo_8b_v5e", "v5e:16x16").out
    assert "only an estimate" in text and "It fits" in text and "need 42 h100" in text
    assert "does not fit the weights" in plan("grpo_8b_h100", "h100:8", rollout__server_memory=0.04).out


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        ("h101:8", "Did you mean 'h100'"),
        ("v5p:4x4", "like v5p:2x2x4"),
        ("t4:0", "like t4:8"),
        ("v5e:9999x9999", "more than"),
        ("h100:4", "leave none to train on"),
        ("h100:12", "not whole hosts of 8"),
        ("h100:7", "must divide"),
    ],
)
def test_a_bad_topology_is_refused(plan, topology, message):
    result = plan("grpo_8b_h100", topology)
    assert result.status == 2 and message in result.err


def test_chips_are_told_apart_by_the_names_that_jax_reports():
    kinds = {"TPU v5 lite": "v5e", "TPU v5": "v5p", "TPU v6 lite": "v6e", "TPU7x": "tpu7x", "Tesla T4": "t4"}
    kinds |= {"NVIDIA L4": "l4", "NVIDIA L40S": "l40s", "NVIDIA H100 80GB HBM3": "h100", "NVIDIA GB200": "gb200"}
    kinds |= {"NVIDIA A100-SXM4-40GB": "a100-40gb", "NVIDIA A100 80GB PCIe": "a100", "NVIDIA H100 PCIe": "h100-pcie"}
    assert {kind: find_chip(kind) for kind in kinds} == {kind: CHIPS[name] for kind, name in kinds.items()}
    assert find_chip("NVIDIA RTX A1000") is find_chip("NVIDIA L40") is find_chip("cpu") is None


def test_what_the_compiler_finds_decides(report, model_folder, monkeypatch):
    """With this machine's CPU devices in place of the GPUs."""

    def on_cpus(config, target, longest, seconds):
        return compiler.compile_for(config, target, longest, jax.devices())

    monkeypatch.setattr("jaxrl_llm.run.sizing.report.compile_step", on_cpus)
    small = {"model__name": model_folder, "batch__micro_tokens": 512, "model__remat": "auto"}
    free = report("dpo", "t4:4", **small)
    assert free["compiled"].keys() == {"scoring", "gradient", "update"} and not free["not_compiled"]
    assert (free["remat"], free["peak"], free["fits"]) == ("none", free["compiled"]["gradient"], True)
    tight = report("dpo", "t4:4", memory__budget_gb=(free["peak"] - 1) / GIB, **small)
    assert tight["fits"] and tight["parts"]["activations"] < free["parts"]["activations"]


def test_a_compiler_that_fails_leaves_the_estimate(plan, monkeypatch):
    monkeypatch.setitem(compiler._COMPILERS, "gpu", ("not_installed", "cuda"))
    assert "the cuda extra has it" in plan("sft", "h100:1", "--compile-seconds=300").out
    monkeypatch.setitem(compiler._COMPILERS, "gpu", ("jax", "cuda"))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "many")  # which the child can't start with
    assert "only an estimate: compiling failed: ValueError" in plan("sft", "h100:1", "--compile-seconds=300").out


def test_a_critic_on_its_own_devices_is_counted_there_and_not_beside_the_policy(report, plan):
    sizes = {"model__remat": "full", "batch__micro_tokens": 2048}
    alone, apart = report("grpo", "h100:4", **sizes), report("ppo", "h100:2x4", critic__devices=4, **sizes)
    assert apart["mesh"] == alone["mesh"] and apart["critic_devices"] == 4
    assert {name: apart["estimated"][name] for name in alone["estimated"]} == alone["estimated"]
    body = WEIGHTS - 151_936 * 4096  # a critic has no LM head. With Adam and a gradient, a weight is 16 bytes
    assert 16 * body / 4 < apart["estimated"]["critic"] < alone["estimated"]["gradient"]
    assert "The critic has 2 other" in plan("ppo", "h100:8", critic__devices=2, mesh__data=3, mesh__fsdp=2).out
