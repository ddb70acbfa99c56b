"""What more prompts in a step cost, in the step workload.

    python benchmarks/scale.py --train gsm8k_train.jsonl

Other flags go to run_ours.py.
"""

import argparse

from measure import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=int, nargs="+", default=[4, 40])
    args, others = parser.parse_known_args()
    print("| Prompts | Step | Peak memory |\n|---|---|---|")
    for count in args.prompts:
        run = measure("ours", "step", *others, f"--set=batch.size={count}")
        print(f"| {count} | {run['step']:.1f} s | {run['gib']:.2f} GiB |", flush=True)


if __name__ == "__main__":
    main()
