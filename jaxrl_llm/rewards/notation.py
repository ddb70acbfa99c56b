"""The marks that set a completion's answer apart: boxes and tags."""

import re


def last_boxed(text: str) -> str | None:
    """What the last box holds. None if there is none, or it isn't closed."""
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
