"""Calls whose arguments are JSON."""

import functools
import re

from jaxrl_llm.envs.interface import Call
from jaxrl_llm.envs.syntax.calls import Calls, Read, each_call, malformed, read_json

PYTHON_TAG = "<|python_tag|>"
STARTS_A_CALL = re.compile(r"""\{\s*["'](name|type["']\s*:\s*["']function)["']""")
# DeepSeek's tokens have wide bars, and a low block for a space.
DEEPSEEK_MARKS = BEGIN_CALLS, BEGIN_CALL, SEPARATOR, END_CALL, END_CALLS = tuple(
    f"<\uff5ctool {x}\uff5c>".replace(" ", "\u2581")
    for x in ("calls begin", "call begin", "sep", "call end", "calls end")
)


def hermes(reply: str) -> Calls:
    """JSON inside <tool_call> tags, as Qwen also writes."""
    return each_call(reply, "<tool_call>", read_json)


def llama3(reply: str) -> Calls:
    """A reply that is only JSON objects. One that doesn't begin like a call is an answer."""
    is_bare = STARTS_A_CALL.match(reply.lstrip())
    if not (is_bare or PYTHON_TAG in reply):
        return []
    rest = reply if is_bare else reply.partition(PYTHON_TAG)[2]
    calls: Calls = []
    while not calls or (isinstance(calls[-1], Call) and rest.startswith("{")):
        call, rest = read_json(rest)
        calls.append(call)
        rest = rest.lstrip("; \n")
    return calls


def _deepseek(head: str, order: str, reply: str) -> Calls:
    def read(text: str) -> Read:
        found = re.match(head, text)
        return read_json(text[found.end() :], found[1]) if found else (error, text)

    error = malformed(f"begin each call with its own mark, and then write {order}.")
    return each_call(reply, BEGIN_CALL, read) or [error] * (BEGIN_CALLS in reply)


deepseek_v3 = functools.partial(
    _deepseek, rf"\s*function{SEPARATOR}\s*([^\s<`]+)\s*```(?:json)?", "function, the separator, its name and ```json"
)
deepseek_v31 = functools.partial(_deepseek, rf"\s*([^\s<]+)\s*{SEPARATOR}", "its name, the separator and its JSON")
