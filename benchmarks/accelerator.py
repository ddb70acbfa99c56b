"""Trainer and decode throughput of jaxrl_llm beside plain transformers + torch, with random weights and no network.

    python benchmarks/accelerator.py --size qwen3-0.6b

Both sides train on the same groups of replies, with float32 weights, AdamW and recomputed layers, and
compute in bfloat16 where the device has it. Tokens count each reply with its prompt, however often a side computes
that prompt. MFU counts only the FLOPs that a side needs: no padding, no recomputation, and a shared prompt once.
Decoding's time includes the prefill. Its floor is the time that the device takes to read, for each new token, the
weights and the filled cache once. Each side runs in a process of its own, on the first device.
"""

import argparse
import dataclasses
import functools
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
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
# Two of its 48 layers, which is what one device holds with AdamW.
SIZES["qwen3-30b-a3b"] = dict(
    zip(_FIELDS.split(), ("qwen3_moe", 151936, 2048, 6144, 2, 32, 4, 128, False), strict=True),
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=True,
)
SIZES["tiny-moe"] = SIZES["qwen3-30b-a3b"] | SIZES["tiny"]
SIZES["tiny-moe"] |= {"model_type": "qwen3_moe", "num_experts": 16, "moe_intermediate_size": 32}
COLUMNS = "Trainer tokens/s", "MFU", "Peak memory in training", "Decode tokens/s", "Decode time over its floor"
_DEADLINE_SECONDS = 3600


@dataclasses.dataclass
class Figures:
    device: str
    dtype: str
    train_seconds: float = 0.0
    train_bytes: int = 0
    decode_seconds: float = 0.0
    flops: float = 0.0  # of a step, if that isn't every token of every reply and its prompt
    peak_flops: float = 0.0
    grad_norm: float = 0.0  # of the first step

    def report(self) -> None:
        print(json.dumps(dataclasses.asdict(self)), flush=True)

    @classmethod
    def last_in(cls, printed: str) -> "Figures | None":
        reports = [line for line in printed.splitlines() if line.startswith('{"device": ')]
        return cls(**json.loads(reports[-1])) if reports else None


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
    """[prompts * group size, prompt + reply]"""
    random, vocab = np.random.default_rng(0), SIZES[args.size]["vocab_size"]
    prompts = random.integers(vocab, size=(args.prompts, args.prompt_tokens)).repeat(args.group_size, axis=0)
    return np.concatenate([prompts, random.integers(vocab, size=(len(prompts), args.new_tokens))], axis=1)


def random_model(size: str, dtype: str = "auto", remat: str = "none", attention: str = "auto") -> Any:
    """On the first device."""
    import jax

    from jaxrl_llm.models.hf.config import read_architecture
    from jaxrl_llm.models.model import Model, make_spec
    from jaxrl_llm.parallel.devices import compute_dtype
    from jaxrl_llm.parallel.mesh import make_mesh

    mesh = make_mesh(devices=jax.devices()[:1])
    spec = make_spec(read_architecture(SIZES[size]), mesh, compute_dtype(dtype), remat, attention=attention)
    return Model(spec, spec.fill(lambda name, x: ("norm" in name) + 0.02 * jax.random.normal(jax.random.key(0), x)))


def run_jax(args: argparse.Namespace) -> Figures:
    import jax
    from kernel_times import kernel_times

    from jaxrl_llm import TrainState, losses, make_grad_fn
    from jaxrl_llm.data.batch import Example
    from jaxrl_llm.parallel.devices import peak_flops
    from jaxrl_llm.sampling.jax.sampler import JaxSampler
    from jaxrl_llm.sampling.sampler import DrawKey, Request, SamplingParams
    from jaxrl_llm.training import microbatches
    from jaxrl_llm.training.optimizer import make_optimizer, make_schedule

    device, tokens = jax.devices()[0], make_tokens(args)
    model = random_model(args.size, args.dtype, args.remat, args.attention)
    figures = Figures(device.device_kind, str(model.spec.dtype), peak_flops=peak_flops(model.spec.dtype))

    def profile(part: str, work: Callable[[], Any]) -> None:
        if not args.profile:
            return
        figures.report()  # which then outlive a profiler that fails
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # it slows the host, and swells the trace
        with jax.profiler.trace(args.profile / part, profiler_options=options):
            work()
        (args.profile / part / "kernels.md").write_text(table := kernel_times(args.profile / part))
        print(f"\n{part}:\n{table}\n", file=sys.stderr)

    if "train" in args.parts:
        state = TrainState.create(model, make_optimizer("adamw", make_schedule("constant", 1e-6, 1), clip_norm=1.0))
        scored, values = np.arange(tokens.shape[1]) >= args.prompt_tokens, {"advantages": np.ones(args.new_tokens)}
        examples = [Example(row, scored, n // args.group_size, values) for n, row in enumerate(tokens)]

        def loss_fn(outputs: Any, batch: Any, counts: Any) -> Any:
            values, metrics = losses.grpo_loss(batch.loss_inputs(outputs))
            return batch.reduce(values, counts), batch.means(metrics | {"entropy": outputs.entropy}, counts)

        grad_fn = make_grad_fn(loss_fn, micro_tokens=args.micro_tokens)

        def train() -> None:
            nonlocal state
            microbatches.flops = 0
            grads, metrics = grad_fn(state.model, examples)
            if not math.isfinite(metrics["grad_norm"]):
                sys.exit("The gradient was not finite.")
            state, figures.grad_norm = state.apply_gradients(grads), figures.grad_norm or metrics["grad_norm"]
            jax.block_until_ready(state.model)

        figures.train_seconds, figures.flops = median_seconds(train, args.repeats), microbatches.flops
        figures.train_bytes = (device.memory_stats() or {}).get("peak_bytes_in_use") or peak_host_bytes()
        profile("train", train)
        model = state.model

    if "decode" in args.parts:
        sampler = JaxSampler(model, cache_tokens=2 * tokens.size)
        sampler.update_weights(model, 0)
        prompts = tokens[:: args.group_size, : args.prompt_tokens]
        requests = [Request(row, DrawKey(0, 0, n)) for n, row in enumerate(prompts)]
        sampling = SamplingParams(samples=args.group_size, max_new_tokens=args.new_tokens)
        decode = functools.partial(sampler.generate, requests, sampling)
        figures.decode_seconds = median_seconds(decode, args.repeats)
        profile("decode", decode)
    return figures


def run_torch(args: argparse.Namespace) -> Figures:
    import torch
    import transformers

    on_gpu = torch.cuda.is_available()
    device, dtype = "cuda" if on_gpu else "cpu", getattr(torch, args.dtype)
    figures = Figures(torch.cuda.get_device_name() if on_gpu else "cpu", args.dtype)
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

    if "train" in args.parts:
        model.train()
        figures.train_seconds = median_seconds(train, args.repeats)
        figures.train_bytes = torch.cuda.max_memory_allocated() if on_gpu else peak_host_bytes()

    if "decode" in args.parts:
        model.to(dtype).eval()
        prompts = tokens[:, : args.prompt_tokens]
        options = {"do_sample": True, "top_k": 0, "min_new_tokens": args.new_tokens, "max_new_tokens": args.new_tokens}
        options |= {"attention_mask": torch.ones_like(prompts), "pad_token_id": 0}
        figures.decode_seconds = median_seconds(lambda: model.generate(prompts, **options).tolist(), args.repeats)
    return figures


def run_grpo(args: argparse.Namespace) -> Figures:
    import grpo_step

    with tempfile.TemporaryDirectory() as folder:
        run = grpo_step.ours if args.side == "jax" else grpo_step.theirs
        device, dtype, seconds, peak = run(args, SIZES[args.size], Path(folder))
    return Figures(device, dtype, seconds, peak or peak_host_bytes())


def in_own_process(side: str, python: str, *flags: str) -> Figures:
    command = [python, __file__, *sys.argv[1:], *flags, f"--side={side}"]
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=env, timeout=_DEADLINE_SECONDS)
    if finished.returncode or not (figures := Figures.last_in(finished.stdout)):
        sys.exit(f"The {side} side failed with status {finished.returncode}.")
    return figures


def cells(run: Figures, args: argparse.Namespace) -> list[str]:
    """Under `COLUMNS`."""
    from jaxrl_llm.models.hf.config import read_architecture
    from jaxrl_llm.parallel.devices import find_chip

    arch, chip, found = read_architecture(SIZES[args.size]), find_chip(run.device), [""] * len(COLUMNS)
    replies, length = args.prompts * args.group_size, args.prompt_tokens + args.new_tokens
    if run.train_seconds:
        flops = run.flops or 3 * replies * arch.forward_flops(length - 1, length * (length - 1) // 2, args.new_tokens)
        found[0] = f"{replies * length / run.train_seconds:.0f}"
        if not args.grpo:
            found[1] = f"{flops / run.train_seconds / run.peak_flops:.1%}" if run.peak_flops else "unknown"
        found[2] = f"{run.train_bytes / 2**30:.2f} GiB"
    if run.decode_seconds:
        weights = arch.forward_flops(1, 0, 1) / 2
        cached_tokens = args.prompts * args.prompt_tokens + replies * args.new_tokens / 2  # on average
        numbers = weights + cached_tokens * 2 * arch.num_layers * arch.num_kv_heads * arch.head_dim
        gigabytes = args.new_tokens * numbers * {"float32": 4, "bfloat16": 2}[run.dtype] / 1e9
        found[3] = f"{replies * args.new_tokens / run.decode_seconds:.0f}"
        found[4] = f"{run.decode_seconds * chip.bandwidth / gigabytes:.2f}x" if chip and chip.bandwidth else "unknown"
    return found


def table_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def parse_arguments(flags: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="qwen3-0.6b")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--group-size", type=int, default=8, help="replies to each prompt")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--micro-tokens", type=int, default=8192)
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    remats = "none", "matmuls", "attention", "full"
    parser.add_argument("--remat", choices=remats, default="attention", help="torch takes any but none as full")
    parser.add_argument("--attention", default="auto", help="as model.attention")
    parts, about = ["train", "decode"], "or grpo alone, which times whole steps of `fit` and of TRL, with sampling. "
    about += "Then --remat and --micro-tokens are for TRL, since `fit` chooses its own"
    parser.add_argument("--parts", nargs="+", choices=[*parts, "grpo"], default=parts, help=about)
    parser.add_argument(
        "--profile", type=Path, help="a folder for traces of our side, whose longest kernels are listed"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has torch; empty for no baseline")
    parser.add_argument("--side", choices=["jax", "torch"], help=argparse.SUPPRESS)
    args = parser.parse_args(flags)
    args.grpo = "grpo" in args.parts
    if args.grpo and len(args.parts) > 1:
        parser.error("--parts takes grpo alone.")
    if args.grpo and args.profile:
        parser.error("--profile is for the parts train and decode.")
    return args


def main() -> None:
    args = parse_arguments()
    if args.side:
        (run_grpo if args.grpo else {"jax": run_jax, "torch": run_torch}[args.side])(args).report()
        return
    print(table_row("Trainer", "Device", *COLUMNS), "|---" * (2 + len(COLUMNS)) + "|", sep="\n", flush=True)
    ours = in_own_process("jax", sys.executable)
    print(table_row("jaxrl_llm", f"{ours.device}, {ours.dtype}", *cells(ours, args)), flush=True)
    if args.torch_python:
        theirs = in_own_process("torch", args.torch_python, f"--dtype={ours.dtype}")
        theirs.peak_flops = ours.peak_flops if theirs.device == ours.device else 0.0
        peer = "TRL" if args.grpo else "transformers + torch"
        print(table_row(peer, f"{theirs.device}, {theirs.dtype}", *cells(theirs, args)))


if __name__ == "__main__":
    main()
