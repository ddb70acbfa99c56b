"""OLMo 3's calls: `name(key=value)`, one to a line, inside <function_calls>. Nothing in them is ever run."""

import ast
import contextlib
import re
import warnings
from typing import Any

from jaxrl_llm.envs.interface import Call, ToolError
from jaxrl_llm.envs.syntax.calls import DECODER, JSON_NAMES, JSON_STRING, Calls, as_call, malformed

MARKS = OPEN, CLOSE = "<function_calls>", "</function_calls>"
_STRING = rf"""(?P<quotes>'''|\"\"\")(?:[^\\]|\\.)*?(?P=quotes)|{JSON_STRING}|'(?:[^'\\]|\\.)*'"""
# Python's own parser would refuse a tool named get-time, or an argument named `from`.
_NAME, _KEYED = re.compile(r"[\s,;\[]*([\w.:/-]+)\s*\("), re.compile(r"""\s*([^\s="'(\[{]+)\s*=(.*)""", re.S)
_PIECE = re.compile(rf"""{_STRING}|[][(){{}},"']|{OPEN}|{CLOSE}""", re.S)
_END = re.compile(rf"[\s,;\]]*({CLOSE}|\Z)")
_PYTHON_NAMES = {name: python for python, name in JSON_NAMES.items()}
_HOW = 'write NAME(KEY=VALUE, ...), where each value is a literal such as 1, "a" or [true].'


def olmo3(reply: str) -> Calls:
    calls: Calls = []
    while OPEN in reply:
        reply = reply.partition(OPEN)[2]
        while (name := _NAME.match(reply)) and (found := _arguments(reply, name.end())):
            calls.append(_call(name[1], found[0]))
            if _END.match(reply := found[1]):
                break
        else:  # with no telling where this call ends, a line in one of its strings could pass for the next
            calls.append(malformed(_HOW))
    return calls


def _arguments(text: str, at: int) -> tuple[list[str], str] | None:
    """Each one's text, and what follows the parenthesis that closes them, if one does."""
    arguments, depth = [], 0
    for piece in _PIECE.finditer(text, at):
        if piece[0] in (*MARKS, '"', "'"):
            break
        if not depth and piece[0] in (",", ")"):
            arguments.append(text[at : piece.start()])
            at = piece.end()
            if piece[0] == ")":
                return arguments, text[at:]
        depth += (piece[0] in ("(", "[", "{")) - (piece[0] in (")", "]", "}"))
    return None


def _call(name: str, texts: list[str]) -> Call | ToolError:
    arguments = {}
    for text in filter(str.strip, texts):
        if not (keyed := _KEYED.match(text)):
            return malformed(_HOW)
        try:
            arguments[keyed[1]] = _literal(keyed[2].strip())
        except (SyntaxError, TypeError, ValueError, OverflowError, MemoryError, RecursionError):
            return malformed(_HOW)
    return as_call({"name": name, "arguments": arguments})


def _literal(text: str) -> Any:
    """The template writes JSON, and the model writes Python too, or a mix."""
    with contextlib.suppress(ValueError):
        return DECODER.decode(text)
    with warnings.catch_warnings(action="ignore"):  # of an escape such as \d
        return ast.literal_eval(re.sub(rf"(?s){_STRING}|\w+", lambda x: _PYTHON_NAMES.get(x[0], x[0]), text))
