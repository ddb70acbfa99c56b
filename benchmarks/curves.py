"""Trains on reasoning-gym's `chain_sum` in jaxrl_llm and in TRL, with the same settings, and plots held-out accuracy.

    python benchmarks/curves.py results/curves

Each run's figures are kept in that folder, so the same command goes on where it stopped. Other flags go to the
trainers' scripts.
"""

import argparse
import itertools
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import reasoning_gym
from compare import NAMES
from matplotlib.figure import Figure
from measure import measure

TASK = {"name": "chain_sum", "max_terms": 2, "max_digits": 2}  # the most that a model of 135M can partly do
HELD_OUT, EVERY = 200, 10
COLORS = {"ours": "tab:blue", "trl": "tab:orange"}


def write_task(folder: Path) -> list[str]:
    """No question is in both files. Returns the flags that name them."""
    drawn = reasoning_gym.create_dataset(**TASK, size=2000, seed=0)
    lines = list(dict.fromkeys(json.dumps({key: row[key] for key in ("question", "answer")}) + "\n" for row in drawn))
    splits = {"eval": lines[:HELD_OUT], "train": lines[HELD_OUT:]}
    for name, split in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(split), encoding="utf-8")
    return [f"--{name}={folder / name}.jsonl" for name in splits]


def evaluated_steps(run: dict[str, Any]) -> list[int]:
    return [*range(0, len(run["step_seconds"]), EVERY), len(run["step_seconds"])]


def plot(runs: dict[str, list[dict[str, Any]]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for trainer, seeds in runs.items():
        for number, run in enumerate(seeds):
            steps, elapsed = evaluated_steps(run), [0, *itertools.accumulate(run["step_seconds"])]
            style = {"color": COLORS[trainer], "marker": "o", "markersize": 3, "alpha": 0.8}
            by_step.plot(steps, run["accuracy"], label=None if number else NAMES[trainer], **style)
            by_time.plot([elapsed[step] / 60 for step in steps], run["accuracy"], **style)
    by_step.set(xlabel="Step", ylabel="Held-out accuracy", ylim=(0, 1))
    by_time.set(xlabel="Minutes of training, with compilation")
    by_step.legend(title="One line for each seed", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path, help="for the task's rows, each run's figures, and curves.png")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--ours-python", default=sys.executable)
    parser.add_argument("--trl-python", default=sys.executable)
    args, others = parser.parse_known_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    flags = ["curve", *write_task(args.folder), f"--eval-every={EVERY}", *others]

    runs: dict[str, list[dict[str, Any]]] = {"ours": [], "trl": []}
    for seed, trainer in itertools.product(args.seeds, runs):
        path = args.folder / f"{trainer}-{seed}.json"
        if not path.exists():
            run = measure(trainer, *flags, f"--seed={seed}", python=getattr(args, f"{trainer}_python"))
            path.write_text(json.dumps(run | {"flags": others}), encoding="utf-8")
        runs[trainer].append(run := json.loads(path.read_text(encoding="utf-8")))
        if run["flags"] != others:
            parser.error(f"{path} is of a run with the flags {run['flags']}. Name another folder.")

    steps = evaluated_steps(runs["ours"][0])
    print("| Trainer |", *(f"Step {step} |" for step in steps), "Training |")
    print("|---" * (len(steps) + 2) + "|")
    for trainer, seeds in runs.items():
        by_step = zip(*(run["accuracy"] for run in seeds), strict=True)
        cells = [f"{statistics.mean(x):.3f} ({min(x):.3f} to {max(x):.3f}) |" for x in by_step]
        print(f"| {NAMES[trainer]} |", *cells, f"{statistics.mean(sum(x['step_seconds']) for x in seeds):.0f} s |")
    plot(runs, args.folder / "curves.png")


if __name__ == "__main__":
    main()
