"""The dpo workload with every weight trained, with LoRA and with QLoRA, each in a process of its own.

python benchmarks/memory.py --train gsm8k_graded_solutions.jsonl

Other flags go to run_ours.py.
"""

import sys

from measure import measure

VARIANTS = {
    "Every weight": [],
    "LoRA": ["lora.rank=16"],
    "QLoRA, int8": ["lora.rank=16", "lora.base_bits=8"],
    "QLoRA, NF4": ["lora.rank=16", "lora.base_bits=4"],
}


def main() -> None:
    flags = ["dpo", *sys.argv[1:]]
    runs = {name: measure("ours", *flags, *(f"--set={key}" for key in keys)) for name, keys in VARIANTS.items()}
    print("| Trained | Arrays held between steps | Peak memory of the process | Median step after the first |")
    print("|---|---|---|---|")
    for name, run in runs.items():
        print(f"| {name} | {run['held_bytes'] / 2**20:.0f} MiB | {run['gib']:.1f} GiB | {run['step']:.1f} s |")


if __name__ == "__main__":
    main()
