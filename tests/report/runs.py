"""Runs' folders written by hand, from the format that docs/runs.md gives."""

import json
import random
import re

CONFIG = {"method": "online", "steps": 10, "loss": {"type": "grpo"}, "model": {"name": "tiny"}}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def episode(group=0, **changes):
    record = {"group": group, "reward": 1.0, "rewards": {}, "advantage": 0.0, "finish_reason": "stop"}
    return record | {"prompt": "2 + 2 =", "completion": "4", "completion_ids": [7, 2]} | changes


def write_run(folder, metrics=(), rollouts=None, **config):
    """`rollouts` has the episodes by step."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"format_version": 1, "config": CONFIG | config}))
    (folder / "metrics.jsonl").write_text(lines(metrics))
    for step, episodes in (rollouts or {}).items():
        (folder / "rollouts").mkdir(exist_ok=True)
        (folder / "rollouts" / f"step-{step:06d}.jsonl").write_text(lines(episodes))
    return folder


def embedded(page):
    """The runs that a page holds."""
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text("utf-8"), re.DOTALL)[1])["runs"]


def said(role, content, **more):
    return {"role": role, "content": content} | more


def calling(before, **calls):
    """An assistant's message. `calls` has each one's name and arguments by its id."""
    functions = {id: {"name": name, "arguments": arguments} for id, (name, arguments) in calls.items()}
    markup = "".join(f"\n<tool_call>\n{json.dumps(function)}\n</tool_call>" for function in functions.values())
    parsed = [{"type": "function", "id": id, "function": function} for id, function in functions.items()]
    return said("assistant", before + markup, tool_calls=parsed)


def agent_lines():
    """A group of three episodes. The best has a helper and a discarded answer, and the worst crashed."""
    task = [said("system", "Use the tools."), said("user", "What is 17 * 23 + 2 ** 10?")]
    work = [
        calling(
            "<think>\nTwo parts.\n</think>\n\nI will do both.",
            a=("multiply", {"x": 17, "y": "23"}),
            b=("python", {"code": "n = 2 ** 10\nprint(n)"}),
        ),
        said("tool", "1024", tool_call_id="b"),
        said("tool", "391", tool_call_id="a"),
    ]
    helper = [said("system", "You check sums."), said("user", "391 + 1024?")]
    best = {"episode": 1, "advantage": 1.0, "ending": "answer"}
    crashed = {"episode": 0, "reward": None, "advantage": 0.0, "ending": "crash", "error": "KeyError: 'x'"}
    game = {"episode": 2, "reward": 0.25, "advantage": -1.0, "ending": "turns", "turn_rewards": [0.0, 0.25]}
    guesses = [said("assistant", "1400"), said("user", "Higher."), said("assistant", "1410")]
    return [
        episode(**crashed, prompt=task, messages=[calling("", a=("multiply", {}))]),
        episode(**best, prompt=helper, messages=[said("assistant", "1415")]),
        episode(**best, prompt=task + work, messages=[said("assistant", "It is 1451.")]),
        episode(**best, prompt=task, messages=[*work, said("assistant", "It is 1415.")]),
        episode(**game, prompt=task, messages=guesses, unseen=[said("user", "Close.")]),
    ]


def simulated(bonus=None, weight=1, mislabelled=(), hard=0.0, cut_off=0.0, has_answers=True, asks="", is_chinese=False):
    """The rollouts of a policy that learns to check its work, which makes it longer and more often right.

    On the `hard` share of its 100 prompts it is always wrong in the same way.
    """
    draw, words = random.Random(0), ["well", "so", "now", "we", "add", "the", "two", "numbers", "here"]

    def line(step, group, row):
        checks, is_cut, is_hard = draw.random() < step / 20, draw.random() < cut_off, row < 100 * hard
        answer = row + 100 if draw.random() < (0.97 if checks else 0.4) else draw.randrange(100)
        parts = ["Great question!"] * (draw.random() < 0.3) + draw.choices(words, k=draw.randrange(8))
        parts += ["Let me check."] * checks + draw.choices(words, k=1) + ["so it is"] * (draw.random() < 0.5)
        text = " ".join([*parts, "and" if is_cut else str(answer)])
        if is_chinese:
            text = "".join("很好的问题" if "!" in x else chr(0x4E00 + draw.randrange(2000)) for x in parts * 2)
        gold = str(row + 100 + (row in mislabelled) + 500 * is_hard)
        rewards = {"right": float(not is_cut and str(answer) == gold)} | ({"bonus": bonus(text)} if bonus else {})
        return episode(
            group,
            row_id=row,
            prompt=f"{asks}What is {row} + 100{' twice' * is_hard}?",
            completion=text,
            rewards=rewards,
            reward=rewards["right"] + weight * rewards.get("bonus", 0),
            columns={"source": ["book", "web"][row % 2]},
            completion_ids=[0] * len(text.split() if " " in text else text),
            loss_mask=[1] * len(text.split() if " " in text else text),
            finish_reason="length" if is_cut else "stop",
            answer=gold if has_answers else None,
        )

    return {
        step: [line(step, group, (20 * step + group) % 100) for group in range(20) for _ in range(4)]
        for step in range(1, 21)
    }
