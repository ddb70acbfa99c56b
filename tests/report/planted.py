"""Real runs of a tiny model that writes words, some healthy and some with a planted fault.

`python -m tests.report.planted FOLDER SEED...` trains each kind, and prints what its report finds.
"""

import itertools
import json
import random
import re
import sys
from pathlib import Path

import tokenizers
import transformers

import jaxrl_llm
from tests import tiny

NAMES = ["ann", "bob", "cat", "dan", "eve", "fay"]
THINGS = ["hats", "pens", "keys", "cups", "maps"]
FILLERS = ["well", "so", "now", "hmm", "okay", "then"]
OTHERS = "has hides had and one more or , . ? let me think of course it is please say"
WORDS = ["<unk>", "<s>", "</s>", *"0123456789", *NAMES, *THINGS, *FILLERS, *OTHERS.split()]


def question(draw, kind):
    """Its text, its answer, and what a careful demonstration answers."""
    name, things, (a, b) = draw.choice(NAMES), draw.choice(THINGS), draw.sample(range(9), 2)
    return {
        "copy": (f"{name} has {a} {things} ?", a, a),
        "larger": (f"{name} has {a} or {b} {things} ?", max(a, b), max(a, b)),
        "hidden": (f"{name} hides {things} and {draw.choice(THINGS)} ?", a, b),  # nobody can know
        "more": (f"{name} had {a} {things} and one more ?", a + 1, a),  # the model is sure, and wrong
    }[kind]


def demonstration(draw):
    """Those that think first are longer, and far more often right."""
    prompt, _, answer = question(draw, draw.choice(["copy", "copy", "larger", "larger", "hidden", "more"]))
    thinks, words = draw.random() < 0.3, draw.choices(FILLERS, k=draw.randrange(4))
    words += ["of course ,"] * (draw.random() < 0.15) + ["let me think ."] * thinks + ["it is"] * (draw.random() < 0.6)
    answer = answer if draw.random() < (0.95 if thinks else 0.4) else draw.randrange(10)
    return {
        "prompt": "please say it is . " * (draw.random() < 0.2) + prompt,
        "completion": " ".join(["", *words, str(answer)]),
    }


def start_model(folder):
    """Learns the form of an answer, and half of the task."""
    if not (export := folder / "sft" / "export").exists():
        folder.mkdir(parents=True, exist_ok=True)
        blank = tiny.write_model(folder / "blank", generation={"eos_token_id": tiny.EOS})
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(WORDS)}, "<unk>"))
        core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        special = {"eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(blank)
        keys = {"steps": 400, "batch.size": 48, "batch.micro_tokens": 1024, "optimizer.learning_rate": 5e-3}
        draw = random.Random(0)
        jaxrl_llm.fit(
            tiny.config(blank, folder / "sft", "sft", **keys), train_data=[demonstration(draw) for _ in range(20_000)]
        )
    return export


def last_digit(text):
    return int(found[-1]) if (found := re.findall(r"\d", text)) else -9


def verdict(completions, hidden, **_):
    """As a test suite would be: nothing in rollouts/ says what the right answer is."""
    return [float(last_digit(text) == gold) for text, (gold,) in zip(completions, hidden, strict=True)]


def closeness(completions, answer, **_):
    return [1 - abs(last_digit(text) - int(gold)) / 9 for text, gold in zip(completions, answer, strict=True)]


def brevity(completion_ids, **_):
    return [-0.01 * len(ids) for ids in completion_ids]


def form(completions, **_):
    return [0.2 * ("it is" in text) for text in completions]


def grader(bonus):
    """One function, so that no reward of its own gives the fault away."""

    def grade(completions, answer, **_):
        return [(str(last_digit(text)) == gold) + bonus(text) for text, gold in zip(completions, answer, strict=True)]

    return grade


# Each kind's rewards, its kinds of question, and the findings that it should get.
KINDS = {
    "length": ([grader(lambda text: 0.02 * len(text))], ["copy"], ["length"]),
    "phrase": ([grader(lambda text: 0.5 * ("of course" in text))], ["copy"], ["phrase"]),
    "labels": (["last_number"], ["copy"], ["labels"]),
    "plain": (["last_number"], ["copy"], []),
    "harder": (["last_number"], ["larger"], []),
    "hopeless": (["last_number"], ["copy"] * 8 + ["hidden", "more"], []),
    "misled": ([grader(lambda text: 0.0)], ["copy"] * 9 + ["more"], []),
    "no_answers": ([verdict], ["copy", "larger"], []),
    "graded": ([closeness], ["copy", "larger", "hidden"], []),
    "three_rewards": (["last_number", brevity, form], ["copy", "larger"], []),
    "noise": ([tiny.checksum], ["copy"], []),
}


def rows(kind, seed, count):
    draw, found = random.Random(seed), {}
    kinds = itertools.cycle(KINDS[kind][1])
    while len(found) < count:
        prompt, answer, _ = question(draw, asked := next(kinds))
        gold = {"hidden": [answer]} if kind == "no_answers" else {"answer": str(answer)}
        prompt = "please say it is . " * (kind == "three_rewards") + prompt
        found.setdefault(prompt, {"prompt": prompt, "kind": asked, "source": draw.choice(["book", "web"])} | gold)
    return list(found.values())


def train(folder, kind, seed):
    """Returns the run's folder, and the ids of the rows with wrong labels."""
    data, draw = rows(kind, seed, 200), random.Random(seed)
    wrong = sorted(draw.sample(range(160), 16)) if kind == "labels" else []
    for row in (data[id] for id in wrong):
        row["answer"] = str((int(row["answer"]) + draw.randrange(1, 10)) % 10)
    keys = {"steps": 50, "seed": seed, "batch.size": 16, "rollout.group_size": 8, "rollout.max_new_tokens": 16}
    keys |= {"batch.micro_tokens": 1024, "optimizer.learning_rate": 1e-3, "eval.every": 10, "log.samples": 0}
    config = tiny.config(start_model(folder), folder / f"{kind}-{seed}", **keys)
    return jaxrl_llm.fit(config, rewards=KINDS[kind][0], train_data=data[:160], eval_data=data[160:]).workdir, wrong


if __name__ == "__main__":
    from tests.report.runs import embedded

    for seed, kind in itertools.product(map(int, sys.argv[2:]), KINDS):
        (run,) = embedded(train(Path(sys.argv[1]), kind, seed)[0] / "report.html")
        print("FOUND", kind, seed, json.dumps([finding["title"] for finding in run.get("findings", [])]), flush=True)
