"""The marks that set a completion's answer apart: boxes, tags and thoughts."""

import re


def last_boxed(text: str) -> str | None:
    """None if there is none, or the last one isn't closed."""
    _, found, rest = text.rpartition("\\boxed")
    if not found or not (rest := rest.lstrip()).startswith("{"):
        return None
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[1 : brace.start()].strip()
    return None


def marked_answer(text: str) -> str:
    """What the last answer tags or box hold; with neither, all of it."""
    inside, is_closed, _ = text.rpartition("<answer>")[2].partition("</answer>")
    text = inside if is_closed and "<answer>" in text else text
    return last_boxed(text) or text.strip()


def after_thought(text: str, is_thinking: bool = False) -> str | None:
    """All of a text that has no thought. None if one never closes; with `is_thinking`, one was open at its start."""
    _, is_closed, answer = text.rpartition("</think>")
    return None if "<think>" in answer or (is_thinking and not is_closed) else answer
