"""The JAX sampler alone, with random weights, on work that is uneven.

    python benchmarks/sampler.py --size smollm2-135m

`lengths`: groups of 4 completions to prompts of 64 tokens. Each group has its own length, log-uniform from 16 to
`--longest`. `turns`: episodes of 30 turns, each of 25 sampled tokens and then 25 observed ones. `tools`: episodes of 4
such turns, where one tool call in 16 takes `--tool-seconds` and the others no time. Each is timed once compiled.
"""

import argparse
import asyncio
import functools
import time
from collections.abc import Callable

import jax
import numpy as np
from accelerator import SIZES, random_model

from jaxrl_llm import JaxSampler
from jaxrl_llm.sampling.sampler import DrawKey, Generate, Request, SamplingParams

PROMPT, TURN = 64, 25  # tokens
_FLOOR = 16  # of `lengths`


def uneven_requests(count: int, longest: int, vocab: int) -> list[Request]:
    random = np.random.default_rng(0)
    lengths = random.permutation(np.geomspace(_FLOOR, longest, count).round().astype(int)).tolist()
    return [Request(random.integers(vocab, size=PROMPT).tolist(), DrawKey(0, 0, n), x) for n, x in enumerate(lengths)]


async def episode(number: int, waits: np.ndarray, vocab: int, generate: Generate) -> int:
    """Returns its length. Groups of 8 have one prompt."""
    random, context = (
        np.random.default_rng(number),
        np.random.default_rng(number // 8).integers(vocab, size=PROMPT).tolist(),
    )
    for turn, seconds in enumerate(waits):
        [completion] = await generate(Request(context, DrawKey(0, 0, number // 8, turn, number % 8)))
        await asyncio.sleep(seconds)
        context = context + completion.ids + random.integers(vocab, size=TURN).tolist()
    return len(context) - TURN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="qwen3-0.6b")
    parser.add_argument("--layers", type=int, help="fewer than the size has")
    parser.add_argument("--only", nargs="+", choices=(names := ["lengths", "turns", "tools"]), default=names)
    parser.add_argument("--sequences", type=int, default=256, help="completions or episodes")
    parser.add_argument("--longest", type=int, default=2048)
    parser.add_argument("--cache-tokens", type=int, default=65536)
    parser.add_argument("--tool-seconds", type=float, default=10)
    args = parser.parse_args()
    if args.layers:
        SIZES[args.size]["num_hidden_layers"] = args.layers
    model, vocab = random_model(args.size), SIZES[args.size]["vocab_size"]
    sampler = JaxSampler(model, cache_tokens=args.cache_tokens)
    sampler.update_weights(jax.block_until_ready(model), 0)

    def report(name: str, work: Callable[[], int], sampled: int, waited: float = 0.0) -> None:
        sampler.counts.clear()
        start, tokens = time.perf_counter(), work()
        seconds, computed = time.perf_counter() - start, sampler.counts["computed"]
        print(
            f"| `{name}` | {seconds:.2f} | {sampled / seconds:.0f} | {tokens} | {computed} | {waited:.1f} |", flush=True
        )

    def episodes(waits: np.ndarray) -> int:
        agents = [functools.partial(episode, number, own, vocab) for number, own in enumerate(waits)]
        return sum(sampler.run(agents, SamplingParams(samples=1, max_new_tokens=TURN, is_turn=True)).result())

    print("| Work | Seconds | Sampled tokens/s | Tokens | Computed | The longest that one episode's tools took |")
    print("|---" * 6 + "|")
    if "lengths" in args.only:
        requests = uneven_requests(args.sequences // 4, args.longest, vocab)
        sampled = 4 * sum(request.max_tokens for request in requests)

        def generate() -> int:
            sampler.generate(requests, SamplingParams(samples=4, max_new_tokens=args.longest))
            return sampled + PROMPT * len(requests)

        generate()
        report("lengths", generate, sampled)
    for name, turns, seconds in ("turns", 30, 0.0), ("tools", 4, args.tool_seconds):
        if name in args.only:
            sampler.open(PROMPT + 2 * TURN * turns)
            episodes(np.zeros((args.sequences, 2)))
            is_slow = np.random.default_rng(0).permutation(args.sequences * turns).reshape(-1, turns) % 16 == 0
            waits = is_slow * seconds
            report(name, functools.partial(episodes, waits), waits.size * TURN, waits.sum(1).max())


if __name__ == "__main__":
    main()
