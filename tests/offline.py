"""Tiny rows and configs for each method."""

import numpy as np

from tests import tiny

WORDS = ["sun", "red", "a b", "42", "up", "cat", "7, 8", "zebra"]
# By bundled config.
METHODS = ["sft", "dpo", "kto", "distill", "reward_model", "classifier", "process_reward"]
LORA = {"lora__rank": 4, "lora__alpha": 8.0}


def turn(role, content):
    return {"role": role, "content": content}


def rows(method, count=12, chat=True, seed=0):
    random = np.random.default_rng(seed)

    def text(most):
        return " ".join(random.choice(WORDS, random.integers(1, most + 1)))

    def reply(ending):
        return [turn("assistant", text(3) + ending)] if chat else text(3) + ending

    def row(n):
        prompt = f"{text(4)} {n}?"
        columns = {
            "sft": {"completion": reply("y")},
            "dpo": {"chosen": reply("y"), "rejected": reply("x")},
            "kto": {"completion": reply("xyy"[n % 3]), "label": n % 3 > 0},
            "process_reward": {"completions": [text(2) + "y", text(2) + "xy"[n % 2]], "labels": [True, n % 2 > 0]},
            "grpo": {},
        }
        alike = {"distill": "sft", "reward_model": "dpo", "classifier": "kto", "ppo": "grpo", "online_dpo": "grpo"}
        return {"prompt": [turn("user", prompt)] if chat else prompt} | columns[alike.get(method, method)]

    return [row(n) for n in range(count)]


def needed(method, teacher):
    return {"distill": {"teacher__name": str(teacher)}, "process_reward": {"data__step_separator": ","}}.get(method, {})


def config(method, model, workdir, teacher=None, **changes):
    return tiny.config(model, workdir, method, **needed(method, teacher) | changes)
