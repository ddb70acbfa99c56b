"""Models of the size that users bring. The memory is the trainer's resident set, on one CPU device, under Linux."""

import collections
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import transformers

from tests import large, tiny

pytestmark = pytest.mark.timeout(3600)

QWEN_2_5_HALF_BILLION = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
OLMO = "allenai/OLMo-2-0425-1B-Instruct"
SHORT = {
    "steps": 4,
    "checkpoint.every": 2,
    "batch.size": 1,
    "batch.micro_tokens": 256,
    "data.max_prompt_tokens": 248,
    "rollout.group_size": 2,
    "rollout.max_new_tokens": 4,
    "rollout.cache_tokens": 1024,
    "eval.max_rows": 1,
    # Four tokens solve nothing, and a tied group would skip the gradient pass.
    "reward.functions": "gsm8k,tests.tiny:checksum",
    "rollout.temperature": 2.0,
}
if tiny.GSM8K.exists():
    SHORT |= {"data.train": tiny.GSM8K / "gsm8k_train.jsonl", "data.eval": tiny.GSM8K / "gsm8k_test.jsonl"}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def watch(command, peaks, *phases):
    """Each phase is a name, and a test of whether it has ended. After the last, the process is killed."""
    process = subprocess.Popen(command, env=tiny.environment() | {"XLA_FLAGS": ""}, cwd=tiny.ROOT)
    try:
        for name, has_ended in phases:
            while process.poll() is None and not has_ended():
                time.sleep(0.02)
                if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    peaks[name] = max(peaks[name], int(peak[1]) / 2**20)
            if process.poll() is None:
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # the kernel's peak starts again
    finally:
        process.kill()
    return process.wait(60)


def check_survives_a_kill(folder, model, **changes):
    run, peaks = folder / "run", collections.defaultdict(float)
    flags = SHORT | {"workdir": run, "model.name": model} | changes
    train = [sys.executable, "-m", "jaxrl_llm.train", "--config=configs/grpo_gsm8k.py"]
    train += [f"--config.{key}={value}" for key, value in flags.items()]

    def logged(step):
        return lambda: f'{{"step": {step},' in (run / "metrics.jsonl").read_text()

    def saved(step):
        return (run / "checkpoints" / str(step)).exists

    # Training is measured before any save. Saving includes the next step, which it overlaps.
    start = ("loading", (run / "metrics.jsonl").exists)
    assert watch(train, peaks, start, ("training", logged(2)), ("saving", logged(3)), ("saving", saved(2))) == -9
    lost, began = tiny.read_lines(run / "metrics.jsonl"), (run / "config.json").stat().st_mtime_ns
    assert tiny.checkpoints(run) == [2] and not (run / "export").exists()

    restored = ("resuming", lambda: (run / "config.json").stat().st_mtime_ns != began)
    rest = ("training after the resume", logged(4)), ("saving", saved(4)), ("exporting", lambda: False)
    assert watch(train, peaks, restored, *rest) == 0
    export = [sys.executable, "-c", "import sys, jaxrl_llm.cli as cli; sys.exit(cli.main(sys.argv[1:]))", "export"]
    assert watch([*export, run, folder / "again"], peaks, ("the export command", lambda: False)) == 0
    shutil.rmtree(folder / "again")
    for name, peak in peaks.items():
        print(f"{name}: {peak:.2f} GiB, {peak / peaks['training']:.2f} times training's")

    lines = tiny.read_lines(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == [0, 1, 2, 3, 4]
    assert 0 not in [line["grad_norm"] for line in lines[1:]]
    assert tiny.untimed(lines[:4]) == tiny.untimed(lost[:4])

    trained, report = transformers.AutoModelForCausalLM.from_pretrained(run / "export", output_loading_info=True)
    assert not any(report.values())
    prompt = transformers.AutoTokenizer.from_pretrained(run / "export")("2 + 2 =", return_tensors="pt")
    assert trained(prompt["input_ids"]).logits.isfinite().all()
    source = transformers.AutoModelForCausalLM.from_pretrained(model)
    ours, theirs = (x.model.layers[0].mlp.up_proj.weight.float() for x in (trained, source))
    assert 0 < (ours - theirs).abs().max() < 1e-3
    assert max(peaks.values()) <= 1.25 * peaks["training"]


def test_grpo_gsm8k_survives_a_kill_in_little_more_memory_than_training(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = QWEN_2_5_HALF_BILLION | {"eos_token_id": tokenizer.eos_token_id}
    check_survives_a_kill(folder, large.write_model(folder / "model", config, tokenizer))


def test_lora_on_a_real_model_survives_a_kill_in_little_more_memory_than_training(folder):
    check_survives_a_kill(folder, OLMO, **{"lora.rank": 8})


def test_a_weight_of_over_2_gib_is_saved_resumed_and_exported(tmp_path):
    large.check_saves_resumes_and_exports(tmp_path, 2**31)
