"""What the agents' endpoint adds to a request, with many episodes at once.

    python benchmarks/endpoint.py

The tokenizer and the template are a real model's, and the sampler only waits. Each episode makes 8 requests, each
some 100 tokens longer than the last. What is added is the time that its client waits beyond the sampler's, so it
includes that client's own work: the episodes run in this process, as an agent's do.
"""

import argparse
import asyncio
import contextlib
import functools
import random
import time
from typing import Any

import aiohttp
import numpy as np
import transformers

from jaxrl_llm import Client
from jaxrl_llm.background import event_loop
from jaxrl_llm.data.chat.prompts import Prompt, PromptEncoder
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.rollouts.loading import open_harness
from jaxrl_llm.sampling.sampler import Completion, DrawKey, Request, SamplingParams, run_agents

TURNS, TOOLS = 8, [{"type": "function", "function": {"name": "look", "description": "Look around."}}]
REPLY, RESULT = 'I will look. <tool_call>{"name": "look", "arguments": {}}</tool_call>', "There is a door here. " * 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=4, help="the mean of the sampler's waits, uniform from 0")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = [*tokenizer.encode(REPLY, add_special_tokens=False), tokenizer.eos_token_id]
    waits, waited, added = random.Random(0), {}, []

    async def generate(request: Request) -> list[Completion]:
        start = time.perf_counter()
        await asyncio.sleep(seconds := waits.uniform(0, 2 * args.seconds))
        waited[request.key.cursor] = min(seconds, time.perf_counter() - start)  # so a busy loop counts as added
        return [Completion(ids, [0.0] * len(ids), [0] * len(ids), "stop")]

    async def agent(row: dict[str, Any], client: Client) -> None:
        body = {"messages": row["prompt"], "tools": TOOLS}
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {client.api_key}"}) as http:
            for _ in range(TURNS):
                start = time.perf_counter()
                async with http.post(f"{client.base_url}/chat/completions", json=body) as response:
                    reply = (await response.json())["choices"][0]["message"]
                added.append(time.perf_counter() - start - waited[row["number"]])
                body["messages"] += [reply, {"role": "tool", "content": RESULT}]

    harness = open_harness(PromptEncoder(tokenizer, len(tokenizer), ids[-1:]), [], agent=agent)
    rows = [
        Row(n, "", [{"role": "user", "content": f"Room {n}. {RESULT}"}], {"number": n}) for n in range(args.episodes)
    ]
    prompts, keys = [Prompt(x, ids, x.id) for x in rows], [DrawKey(0, 0, x.id) for x in rows]
    agents = harness.agents(prompts, keys, SamplingParams(samples=1, max_new_tokens=256, stop_ids=(ids[-1],)))
    harness.open()
    with contextlib.closing(harness):
        playing = run_agents([functools.partial(x, generate) for x in agents], 0)
        results = asyncio.run_coroutine_threadsafe(playing, event_loop("episodes")).result(3600)
    recorded = sum(len(x.transcript["turn_ends"]) for [x] in results)
    print("| Requests | Answered | Recorded | Added, median | 90th percentile | 99th |\n" + "|---" * 6 + "|")
    times = " | ".join(f"{1000 * x:.1f} ms" for x in np.percentile(added, [50, 90, 99]))
    print(f"| {args.episodes * TURNS} | {len(added)} | {recorded} | {times} |")


if __name__ == "__main__":
    main()
