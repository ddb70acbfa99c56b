"""The delta rule's time and memory by a row's length, and a small Qwen3.5's training step beside transformers'."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers

import jaxrl_llm
from jaxrl_llm.models.kernels import delta_rule

MODEL = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8, "head_dim": 64}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
MODEL |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
TOKENIZER, PROMPT, COMPLETION = "HuggingFaceTB/SmolLM2-135M-Instruct", 96, 64


def median_seconds(repeats: int, *functions: Callable[[], object]) -> list[float]:
    """They take turns, and the first turn, which compiles, is left out."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(repeats + 1):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(function())
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def rule(tokens: int, repeats: int) -> str:
    """Its value and gradient, for four heads of 128."""
    heads = jax.random.normal(jax.random.key(0), (3, tokens, 4, 128)) / 12
    arguments = (*heads, jnp.full((tokens, 4), -0.1), jnp.full((tokens, 4), 0.5)), jnp.arange(tokens) - 1
    gradient = jax.grad(lambda x, parents: jnp.square(delta_rule.chunked(*x, parents, jnp.full(tokens, tokens))).sum())
    program = jax.jit(gradient).lower(*arguments).compile()
    [seconds] = median_seconds(repeats, lambda: program(*arguments))
    mebibytes = program.memory_analysis().temp_size_in_bytes >> 20
    return f"| The rule, on {tokens:,} tokens | {seconds:.3f} s, {mebibytes} MiB | |"


def step(tokenizer: str, group: int, sequences: int, repeats: int) -> str:
    """The gradient of the completions' logprobs, 8 sequences at a time, and AdamW's update."""
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("qwen3_5_text", **MODEL))
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
        states = [
            jaxrl_llm.TrainState.create(jaxrl_llm.load_model(folder, jaxrl_llm.make_mesh())[0], optax.adamw(1e-6))
        ]
    ids = np.random.default_rng(0).integers(MODEL["vocab_size"], size=(sequences, PROMPT + COMPLETION))
    ids[:, :PROMPT] = ids[::group, :PROMPT].repeat(group, axis=0)
    examples = [jaxrl_llm.Example(row, np.arange(len(row)) >= PROMPT) for row in ids]
    grad_fn = jaxrl_llm.make_grad_fn(
        lambda outputs, batch, counts: (batch.reduce(-outputs.logprobs, counts), {}), micro_tokens=8 * ids.shape[1]
    )
    adamw = torch.optim.AdamW(theirs.parameters(), 1e-6, fused=True)

    def our_step() -> object:
        states[0] = states[0].apply_gradients(grad_fn(states[0].model, examples)[0])
        return states[0].model.params

    def their_step() -> None:
        adamw.zero_grad()
        for rows in torch.tensor(ids).split(8):
            logits = theirs(rows, use_cache=False, logits_to_keep=COMPLETION + 1).logits[:, :-1]
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, PROMPT:].flatten()).backward()
        adamw.step()

    ours, torchs = median_seconds(repeats, our_step, their_step)
    return f"| A step, in groups of {group} | {ours:.2f} s | {torchs:.2f} s ({torchs / ours:.2f}x) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TOKENIZER, help="whose tokenizer is saved with the random model")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 4096, 16384])
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print("| Work | jaxrl_llm | transformers |\n|---|---|---|")
    for tokens in args.tokens:
        print(rule(tokens, args.repeats), flush=True)
    for group in 8, 1:
        print(step(args.model, group, args.sequences, args.repeats), flush=True)


if __name__ == "__main__":
    main()
