"""Runs' folders written by hand, from the format that docs/runs.md gives."""

import json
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
