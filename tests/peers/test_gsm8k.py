"""`jaxrl-llm eval` with the real SmolLM2 on real problems, against transformers' greedy replies."""

import json
import subprocess
import sys

import pytest
import transformers

from jaxrl_llm import rewards
from tests import tiny
from tests.peers import reference

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBLEMS = tiny.GSM8K / "gsm8k_test.jsonl"
ROWS, NEW_TOKENS = 100, 256
RECORDER = """
import json

def record(prompts, completions, **_):
    with open(__file__ + ".jsonl", "a") as file:
        for prompt, reply in zip(prompts, completions):
            print(json.dumps([prompt[-1]["content"], reply[0]["content"]]), file=file)
    return [0.0] * len(completions)
"""


def their_replies(questions):
    model, tokenizer = reference.load(SMOL), transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    for start in range(0, len(questions), 25):
        chats = [[{"role": "user", "content": question}] for question in questions[start : start + 25]]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
        yield from tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.wide
@pytest.mark.timeout(3600)
@pytest.mark.skipif(not PROBLEMS.exists(), reason=f"{PROBLEMS} is absent; set GSM8K_DATA")
def test_eval_gives_the_greedy_replies_of_transformers(tmp_path):
    (recorder := tmp_path / "recorder.py").write_text(RECORDER)
    flags = [f"--data={PROBLEMS}", f"--max-rows={ROWS}", f"--max-new-tokens={NEW_TOKENS}", "--max-prompt-tokens=256"]
    command = [sys.executable, "-m", "jaxrl_llm.cli", "eval", SMOL, *flags, f"--reward=gsm8k,{recorder}:record"]
    optimised = tiny.environment() | {"XLA_FLAGS": ""}
    printed = subprocess.run(
        [*command, "--config.reward.isolation=none"], env=optimised, capture_output=True, timeout=1800
    )
    assert printed.returncode == 0, printed.stderr
    result, replies = json.loads(printed.stdout), dict(tiny.read_lines(f"{recorder}.jsonl"))

    rows = tiny.read_lines(PROBLEMS)[:ROWS]
    ours = [replies[row["question"]] for row in rows]
    same = sum(a == b for a, b in zip(ours, their_replies([row["question"] for row in rows]), strict=True))
    print(f"{same} of {ROWS} replies are the same; {result}")
    scores = rewards.get("gsm8k")(completions=ours, answer=[row["answer"] for row in rows])
    assert same >= 95 and result["prompts"] == ROWS and result["reward"] == pytest.approx(sum(scores) / ROWS)
