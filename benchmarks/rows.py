"""What a large file adds to the start of a run: one step of the learn workload, from files of different lengths.

    python benchmarks/rows.py gsm8k_train.jsonl

The files repeat those rows, each with a number of its own. Other flags go to run_ours.py.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

from measure import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="JSON Lines with `question` and `answer`")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 1_000_000])
    args, others = parser.parse_known_args()
    rows = list(map(json.loads, args.source.read_text(encoding="utf-8").splitlines()))
    print("| Rows | File | Whole command | Without its step | Peak memory |\n|---|---|---|---|---|")
    for count in args.rows:
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            file.writelines(json.dumps(row | {"id": n}) + "\n" for n, row in zip(range(count), itertools.cycle(rows)))
            file.flush()
            # In the file's order, each run's step has the same rows.
            run = measure("ours", "learn", "--steps=1", *others, f"--train={file.name}", "--set=data.shuffle=false")
            seconds = f"{run['whole']:.1f} s | {run['whole'] - run['step']:.1f} s"
            print(f"| {count:,} | {file.tell() / 1e6:.1f} MB | {seconds} | {run['gib']:.2f} GiB |")


if __name__ == "__main__":
    main()
