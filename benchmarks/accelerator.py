"""Trainer and decode throughput of jaxrl_llm beside plain transformers + torch, with random weights and no network.

    python benchmarks/accelerator.py --size qwen3-0.6b

Both sides train on the same groups of replies, with float32 weights, AdamW and whole-layer recomputation, and
compute in bfloat16 where the device has it. Tokens count each reply with its prompt, however often a side computes
that prompt. MFU counts only the FLOPs that a side needs: no padding, no recomputation, and a shared prompt once.
Each side runs in a process of its own, on the first device.
"""

import argparse
import dataclasses
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

_FIELDS = "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
_FIELDS += " num_key_value_heads head_dim tie_word_embeddings"
SIZES = {
    name: dict(zip(_FIELDS.split(), values, strict=True))
    for name, values in {
        "tiny": ("qwen3", 512, 64, 128, 2, 4, 2, 16, True),
        "smollm2-135m": ("llama", 49152, 576, 1536, 30, 9, 3, 64, True),
        "qwen2.5-0.5b": ("qwen2", 151936, 896, 4864, 24, 14, 2, 64, True),
        "qwen3-0.6b": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True),
        "llama-3.2-1b": ("llama", 128256, 2048, 8192, 16, 32, 8, 64, True),
        "qwen3-1.7b": ("qwen3", 151936, 2048, 6144, 28, 16, 8, 128, True),
    }.items()
}
GROUP_SIZE = 8
_DEADLINE_SECONDS = 3600


@dataclasses.dataclass
class Figures:
    device: str
    dtype: str
    train_seconds: float
    train_bytes: int
    decode_seconds: float
    flops: float = 0.0
    peak_flops: float = 0.0


def median_seconds(work: Callable[[], Any], repeats: int) -> float:
    """After one run that compiles. `work` returns only when the device is idle."""
    work()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def make_tokens(args: argparse.Namespace) -> np.ndarray:
    """[prompts * GROUP_SIZE, prompt + reply]"""
    random, vocab = np.random.default_rng(0), SIZES[args.size]["vocab_size"]
    prompts = random.integers(vocab, size=(args.prompts, args.prompt_tokens)).repeat(GROUP_SIZE, axis=0)
    return np.concatenate([prompts, random.integers(vocab, size=(len(prompts), args.new_tokens))], axis=1)


def run_jax(args: argparse.Namespace) -> Figures:
    import jax

    import jaxrl_llm
    from jaxrl_llm.algorithms.policy_gradient import PolicyGradient
    from jaxrl_llm.data.packing import Example
    from jaxrl_llm.learner.optimizer import make_optimizer
    from jaxrl_llm.learner.step import Learner
    from jaxrl_llm.models.hf_config import read_architecture
    from jaxrl_llm.models.model import build_model
    from jaxrl_llm.parallel.devices import compute_dtype, peak_flops
    from jaxrl_llm.parallel.mesh import make_mesh
    from jaxrl_llm.rollout.jax_sampler import JaxSampler
    from jaxrl_llm.rollout.sampler import DrawKey, Request, Sampling

    device, tokens = jax.devices()[0], make_tokens(args)
    mesh = make_mesh(devices=[device])
    model = build_model(read_architecture(SIZES[args.size]), mesh, compute_dtype(args.dtype), args.remat)
    optimizer = make_optimizer(jaxrl_llm.get_config().optimizer, steps=1)
    algorithm = PolicyGradient(objective=jaxrl_llm.losses.Objective(), group_size=GROUP_SIZE).algorithm()
    learner = Learner(model, algorithm, optimizer, args.micro_tokens)
    state = optimizer.init(model, model.fill(lambda _, shape: 0.02 * jax.random.normal(jax.random.key(0), shape)))
    scored = np.arange(tokens.shape[1]) >= args.prompt_tokens
    values = {"advantages": np.ones(args.new_tokens), "sampler": np.zeros(args.new_tokens)}
    examples = [Example(row, scored, n // GROUP_SIZE, values) for n, row in enumerate(tokens)]

    def train() -> None:
        nonlocal state
        state, metrics = learner.update(state, examples)
        if metrics["skipped"]:
            sys.exit("The gradient was not finite.")

    train_seconds = median_seconds(train, args.repeats)
    train_bytes = (device.memory_stats() or {}).get("peak_bytes_in_use") or peak_host_bytes()

    sampler = JaxSampler(model, cache_tokens=2 * tokens.size)
    sampler.sync(state.params["policy"], 0)
    requests = [Request(row, DrawKey(0, 0, n)) for n, row in enumerate(tokens[::GROUP_SIZE, : args.prompt_tokens])]
    sampling = Sampling(samples=GROUP_SIZE, max_new_tokens=args.new_tokens)
    decode_seconds = median_seconds(lambda: sampler.generate(requests, sampling), args.repeats)
    flops = learner.passes.flops / (args.repeats + 1)
    return Figures(
        device.device_kind, str(model.dtype), train_seconds, train_bytes, decode_seconds, flops, peak_flops(model.dtype)
    )


def run_torch(args: argparse.Namespace) -> Figures:
    import torch
    import transformers

    on_gpu = torch.cuda.is_available()
    device, dtype = "cuda" if on_gpu else "cpu", getattr(torch, args.dtype)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**SIZES[args.size]))
    if args.remat != "none":
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    tokens = torch.tensor(make_tokens(args), device=device)

    def train() -> float:
        for rows in tokens.split(max(1, args.micro_tokens // tokens.shape[1])):
            with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                logits = model(rows[:, :-1], logits_to_keep=args.new_tokens, use_cache=False).logits
            targets = rows[:, args.prompt_tokens :].flatten()
            loss = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), targets, reduction="sum")
            (loss / len(tokens) / args.new_tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return model.lm_head.weight[0, 0].item()

    model.train()
    train_seconds = median_seconds(train, args.repeats)
    train_bytes = torch.cuda.max_memory_allocated() if on_gpu else peak_host_bytes()

    model.to(dtype).eval()
    prompts = tokens[:, : args.prompt_tokens]
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": args.new_tokens, "max_new_tokens": args.new_tokens}
    options |= {"attention_mask": torch.ones_like(prompts), "pad_token_id": 0}
    decode_seconds = median_seconds(lambda: model.generate(prompts, **options).tolist(), args.repeats)
    name = torch.cuda.get_device_name() if on_gpu else "cpu"
    return Figures(name, args.dtype, train_seconds, train_bytes, decode_seconds)


def in_own_process(side: str, python: str, *flags: str) -> Figures:
    command = [python, __file__, *sys.argv[1:], *flags, f"--side={side}"]
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=env, timeout=_DEADLINE_SECONDS)
    if finished.returncode:
        sys.exit(f"The {side} side failed with status {finished.returncode}.")
    return Figures(**json.loads(finished.stdout.splitlines()[-1]))


def print_row(name: str, run: Figures, args: argparse.Namespace) -> None:
    replies = args.prompts * GROUP_SIZE
    train = replies * (args.prompt_tokens + args.new_tokens) / run.train_seconds
    mfu = f"{run.flops / run.train_seconds / run.peak_flops:.1%}" if run.peak_flops else "unknown"
    decode = replies * args.new_tokens / run.decode_seconds
    cells = (
        name,
        f"{run.device}, {run.dtype}",
        f"{train:.0f}",
        mfu,
        f"{run.train_bytes / 2**30:.2f} GiB",
        f"{decode:.0f}",
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="qwen3-0.6b")
    parser.add_argument("--prompts", type=int, default=16, help=f"each has {GROUP_SIZE} replies")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--micro-tokens", type=int, default=8192)
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--remat", choices=["none", "matmuls", "full"], default="full", help="torch has none and full")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has torch; empty for no baseline")
    parser.add_argument("--side", choices=["jax", "torch"], help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if args.side:
        print(json.dumps(dataclasses.asdict({"jax": run_jax, "torch": run_torch}[args.side](args))))
        return
    print("| Trainer | Device | Trainer tokens/s | MFU | Peak memory in training | Decode tokens/s |")
    print("|---|---|---|---|---|---|", flush=True)
    ours = in_own_process("jax", sys.executable)
    print_row("jaxrl_llm", ours, args)
    if args.torch_python:
        from jaxrl_llm.models.hf_config import read_architecture

        theirs = in_own_process("torch", args.torch_python, f"--dtype={ours.dtype}")
        length = args.prompt_tokens + args.new_tokens - 1
        each = read_architecture(SIZES[args.size]).forward_flops(length, length * (length + 1) // 2, args.new_tokens)
        theirs.flops = 3 * args.prompts * GROUP_SIZE * each
        theirs.peak_flops = ours.peak_flops if theirs.device == ours.device else 0.0
        print_row("transformers + torch", theirs, args)


if __name__ == "__main__":
    main()
