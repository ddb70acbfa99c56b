"""The CPU workloads, defined once for every trainer. Imports neither JAX nor torch."""

import argparse
import dataclasses
import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

GROUP_SIZE = 8
PAIRS_PER_STEP, DPO_STEPS, DPO_LEARNING_RATE = 8, 4, 1e-6
OBSERVATION = "Check that, and go on."  # the user's answer to each completion of an episode
Messages = list[dict[str, str]]


def checksum(completions: list[Messages], **_: Any) -> list[float]:
    """Differs within every group, so that no trainer can skip a reply."""
    return [zlib.crc32(reply[0]["content"].encode()) / 2**32 for reply in completions]


def ends_with_answer(completions: list[Messages], answer: list[str], **_: Any) -> list[float]:
    numbers = [re.findall(r"-?\d+", reply[0]["content"]) for reply in completions]
    return [float(found[-1:] == [gold]) for found, gold in zip(numbers, answer, strict=True)]


@dataclasses.dataclass(frozen=True)
class Workload:
    steps: int
    new_tokens: int
    ignore_eos: bool
    shuffle: bool
    learning_rate: float
    reward: Callable[..., list[float]]
    prompts: int = 4  # in a step
    turns: int = 1  # of an episode, each of `new_tokens`


WORKLOADS = {
    "step": Workload(steps=4, new_tokens=64, ignore_eos=True, shuffle=False, learning_rate=1e-6, reward=checksum),
    "long": Workload(
        steps=4, new_tokens=256, ignore_eos=False, shuffle=False, learning_rate=1e-6, reward=checksum, prompts=2
    ),
    "learn": Workload(
        steps=30, new_tokens=12, ignore_eos=False, shuffle=True, learning_rate=2e-5, reward=ends_with_answer
    ),
    "turns": Workload(
        steps=4, new_tokens=24, ignore_eos=True, shuffle=False, learning_rate=1e-6, reward=checksum, prompts=2, turns=4
    ),
    "curve": Workload(
        steps=30, new_tokens=16, ignore_eos=False, shuffle=True, learning_rate=1e-5, reward=ends_with_answer
    ),
}


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=[*WORKLOADS, "dpo"])
    parser.add_argument(
        "--train", required=True, help="JSON Lines with `question` and `answer`; for dpo, graded solutions"
    )
    parser.add_argument("--eval", default="", help="held-out rows, graded greedily before and after training")
    parser.add_argument("--eval-every", type=int, default=0, help="steps between more such evaluations")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=0, help="0: the workload's own number")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def read_rows(path: str) -> list[dict[str, Any]]:
    rows = map(json.loads, Path(path).read_text(encoding="utf-8").splitlines())
    return [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows]


def read_pairs(path: str) -> list[dict[str, Any]]:
    """From GSM8K's graded solutions: each problem's first right and first wrong solution."""
    pairs = []
    for row in map(json.loads, Path(path).read_text(encoding="utf-8").splitlines()):
        graded = [value for value in row.values() if isinstance(value, dict)]
        first = {solution["is_correct"]: solution["solution"] for solution in reversed(graded)}
        if len(first) == 2:
            chosen, rejected = ([{"role": "assistant", "content": first[right]}] for right in (True, False))
            pairs.append(
                {"prompt": [{"role": "user", "content": row["question"]}], "chosen": chosen, "rejected": rejected}
            )
    return pairs


def print_result(step_seconds: list[float], accuracy: list[float], **more: float) -> None:
    """The last line of a trainer's output, which measure.py reads."""
    print("\n" + json.dumps({"step_seconds": step_seconds, "accuracy": accuracy} | more))
