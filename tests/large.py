"""Random models with large weights, written from the format alone."""

import json
import shutil

import ml_dtypes
import numpy as np
import safetensors.numpy

from jaxrl_llm import cli
from tests import offline, tiny


def write_model(folder, config, tokenizer):
    """A Llama or Qwen2 with a tied head, in bfloat16."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    layer |= {"mlp.down_proj.weight": (width, inner), "self_attn.o_proj.weight": (width, width)}
    layer |= {f"mlp.{x}_proj.weight": (inner, width) for x in ("gate", "up")}
    for x, rows in zip("qkv", (width, keys, keys), strict=True):
        layer[f"self_attn.{x}_proj.weight"] = (rows, width)
        if config["model_type"] == "qwen2":
            layer[f"self_attn.{x}_proj.bias"] = (rows,)
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    shapes |= {f"model.layers.{n}.{k}": x for n in range(config["num_hidden_layers"]) for k, x in layer.items()}
    random, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = random.random(shape, np.float32)
        values *= 0.06
        values += ("norm" in name) - 0.03
        tensors[name] = values.astype(ml_dtypes.bfloat16)
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    tokenizer.save_pretrained(folder)
    return folder


def check_saves_resumes_and_exports(folder, more_than_bytes):
    """With a float32 embedding of just over that size, whole on one device."""
    width = 512
    shape = {"hidden_size": width, "vocab_size": more_than_bytes // (4 * width) + 256, "num_hidden_layers": 1}
    try:
        model = write_model(folder / "model", tiny.CONFIG | shape, tiny.tokenizer())
        (folder / "rows.jsonl").write_text(json.dumps(offline.rows("sft")[0]))
        settings = {"data__train": folder / "rows.jsonl", "batch__size": 1, "export__dtype": "float32"}
        settings |= {"optimizer__name": "sgd", "optimizer__learning_rate": 0.01}

        def run(command):
            finished = tiny.run(command, env=tiny.environment() | {"XLA_FLAGS": ""})
            assert finished.returncode == 0, finished.stderr
            return finished.stdout

        run(tiny.command(model, folder / "run", "sft", steps=1, **settings))
        first = (folder / "run" / "export").rename(folder / "first")
        assert tiny.tensors(first)["model.embed_tokens.weight"].nbytes > more_than_bytes
        assert "Resuming" in run(tiny.command(model, folder / "run", "sft", steps=2, **settings))
        before, after = (line["loss"] for line in tiny.read_lines(folder / "run" / "metrics.jsonl"))
        assert after < before and not tiny.same_weights(folder / "run" / "export", first)
        assert cli.main(["export", str(folder / "run" / "1"), str(folder / "again")]) == 0
        assert tiny.same_weights(folder / "again", first)
    finally:
        shutil.rmtree(folder)  # pytest would keep it
