"""Runs each workload in jaxrl_llm and then in its peers, on the CPU, and prints the table.

    python benchmarks/compare.py DATA --workloads step dpo

`benchmarks/run` gives each trainer an environment of its own first. Other flags go to the trainers' scripts.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measure import measure

NAMES = {"ours": "jaxrl_llm", "trl": "TRL", "tunix": "Tunix"}
FILES = {
    "step": {"train": "gsm8k_train.jsonl"},
    "long": {"train": "gsm8k_train.jsonl"},
    "learn": {"train": "largest_train.jsonl", "eval": "largest_eval.jsonl"},
    "dpo": {"train": "gsm8k_graded_solutions.jsonl"},
    "turns": {"train": "gsm8k_train.jsonl"},
}
HEADER = "| Workload | Trainer | Step | Whole command | Peak memory | Our speed-up: step, whole | Held-out accuracy |"
_TABLE = re.compile(rf"^{re.escape(HEADER)}\n(?:\|.*\n)*", re.MULTILINE)


def rows(workload: str, runs: dict[str, dict[str, Any]]) -> Iterator[str]:
    for trainer, run in runs.items():
        ratios = [f"{run[key] / runs['ours'][key]:.2f}x" for key in ("step", "whole") if trainer != "ours"]
        figures = f"{run['step']:.1f} s | {run['whole']:.0f} s | {run['gib']:.2f} GiB | {', '.join(ratios)}"
        accuracy = " → ".join(f"{value:.3f}" for value in run["accuracy"])
        yield f"| `{workload}` | {NAMES[trainer]} | {figures} | {accuracy} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data", type=Path, help="the folder of the workloads' files")
    parser.add_argument("--workloads", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--write", type=Path, metavar="PAGE", help="replaces the table in this Markdown file")
    parser.add_argument("--ours-python", default=sys.executable)
    parser.add_argument("--trl-python", default=sys.executable)
    parser.add_argument("--tunix-python", help="without it, Tunix is left out")
    parser.add_argument("--check", action="store_true", help="only check these flags and the files")
    args, others = parser.parse_known_args()
    if missing := {name for x in args.workloads for name in FILES[x].values() if not (args.data / name).is_file()}:
        parser.error(f"{args.data} lacks {', '.join(sorted(missing))}.")
    if args.write and not (args.tunix_python and args.workloads == list(FILES)):
        parser.error("--write replaces the whole table, so it needs every workload, and Tunix.")
    if args.write and not (args.write.is_file() and _TABLE.search(args.write.read_text(encoding="utf-8"))):
        parser.error(f"{args.write} has no table that begins {HEADER}")
    if args.check:
        return

    table = [HEADER, "|---" * (HEADER.count("|") - 1) + "|"]
    print(*table, sep="\n", flush=True)
    for workload in args.workloads:
        flags = [workload, *(f"--{flag}={args.data / name}" for flag, name in FILES[workload].items()), *others]
        pythons = {"ours": args.ours_python, "trl": args.trl_python, "tunix": workload == "step" and args.tunix_python}
        runs = {trainer: measure(trainer, *flags, python=python) for trainer, python in pythons.items() if python}
        table += (new := list(rows(workload, runs)))
        print(*new, sep="\n", flush=True)
    if args.write:
        page = args.write.read_text(encoding="utf-8")
        args.write.write_text(_TABLE.sub("\n".join(table) + "\n", page), encoding="utf-8")


if __name__ == "__main__":
    main()
