"""Whole GRPO steps for accelerator.py: `fit` with its own choice of sizes, and TRL with its own sampler.

Both keep float32 weights. TRL samples from those under autocast, and jaxrl_llm from a copy in the compute type.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers
from workloads import checksum

Result = tuple[str, str, float, int]  # the device, the compute type, the median step's seconds, and the peak bytes
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def make_tokenizer(size: int) -> Any:
    """Each token is a word, which is its id."""
    words = {str(n): n for n in range(size - 1)} | {"end": size - 1}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="end", pad_token="end", chat_template=_TEMPLATE, padding_side="left"
    )


def make_rows(args: argparse.Namespace, vocab: int) -> list[dict[str, Any]]:
    """Enough for a step that compiles, and for those that are timed."""
    prompts = np.random.default_rng(0).integers(vocab - 1, size=((args.repeats + 1) * args.prompts, args.prompt_tokens))
    return [{"prompt": [{"role": "user", "content": " ".join(map(str, prompt))}]} for prompt in prompts]


def random_model(fields: dict[str, Any]) -> Any:
    import torch

    config = transformers.AutoConfig.for_model(**fields, eos_token_id=fields["vocab_size"] - 1)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(config)


def ours(args: argparse.Namespace, fields: dict[str, Any], folder: Path) -> Result:
    import jax
    import torch

    import jaxrl_llm
    from jaxrl_llm.parallel.devices import compute_dtype

    random_model(fields).bfloat16().save_pretrained(folder / "model")
    make_tokenizer(fields["vocab_size"]).save_pretrained(folder / "model")
    torch.cuda.empty_cache()
    config = jaxrl_llm.get_config()
    config.workdir, config.model.name, config.steps = str(folder / "run"), str(folder / "model"), args.repeats + 1
    config.model.dtype, config.model.attention = args.dtype, args.attention
    config.batch.size, config.rollout.group_size = args.prompts, args.group_size
    config.rollout.max_new_tokens, config.rollout.ignore_eos = args.new_tokens, True
    config.rollout.cache_tokens = 2 * args.prompts * args.group_size * (args.prompt_tokens + args.new_tokens)
    metrics = jaxrl_llm.fit(config, rewards=[checksum], train_data=make_rows(args, fields["vocab_size"])).metrics
    for line in metrics:
        print({name: value for name, value in line.items() if name.startswith(("time/", "perf/"))}, file=sys.stderr)
    seconds, device = statistics.median(line["time/step"] for line in metrics[-args.repeats :]), jax.devices()[0]
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
    return device.device_kind, str(compute_dtype(args.dtype)), seconds, peak


def theirs(args: argparse.Namespace, fields: dict[str, Any], folder: Path) -> Result:
    import datasets
    import torch
    import trl

    ends, on_gpu = [], torch.cuda.is_available()

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    total, fitting = args.prompts * args.group_size, args.micro_tokens // (args.prompt_tokens + args.new_tokens)
    rows = max(n for n in range(1, max(fitting, 1) + 1) if total % n == 0)
    config = trl.GRPOConfig(
        output_dir=str(folder),
        max_steps=args.repeats + 1,
        num_generations=args.group_size,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=total // rows,
        max_completion_length=args.new_tokens,
        generation_kwargs={"min_new_tokens": args.new_tokens},
        bf16=args.dtype == "bfloat16",
        use_cpu=not on_gpu,
        gradient_checkpointing=args.remat != "none",
        save_strategy="no",
        report_to="none",
    )
    data, tokenizer = make_rows(args, fields["vocab_size"]), make_tokenizer(fields["vocab_size"])
    trainer = trl.GRPOTrainer(
        random_model(fields), checksum, config, datasets.Dataset.from_list(data), processing_class=tokenizer
    )
    trainer.add_callback(Clock())
    trainer.train()
    device, peak = (torch.cuda.get_device_name(), torch.cuda.max_memory_allocated()) if on_gpu else ("cpu", 0)
    return device, args.dtype, float(np.median(np.diff(ends))), peak
