"""The marks around a thought. Some models think on a channel of their own, which everything else reads as <think>."""

import json
import re
from collections.abc import Callable, Container
from typing import NamedTuple

from jaxrl_llm.envs.syntax import harmony

THINK, END_THINK = "<think>", "</think>"


class Channel(NamedTuple):
    opening: str  # of a thought, as a chat template writes it
    closing: str  # up to where the rest of the reply begins
    end: str  # the token in `closing`
    marks: tuple[str, ...]  # the special tokens that `with_tags` needs. The first tells the model's family
    with_tags: Callable[[str], str]  # rewrites a reply


def _from_harmony(reply: str) -> str:
    """Also rewrites its calls as <tool_call>, since their headers would be lost from the text."""
    found, thoughts, rest = harmony.messages(reply), [], []
    is_opened = len(found) > 1 and found[0].channel is None  # by the prompt
    for number, (channel, tool, text) in enumerate(found):
        if tool is not None:
            rest.append(f'<tool_call>{{"name": {json.dumps(tool)}, "arguments": {text}}}</tool_call>')
        elif channel == "analysis" or (is_opened and not number):
            thoughts.append(_inert(text))
        elif text or channel == "final":
            rest.append(text)
    thought = THINK * (not is_opened) + "\n".join(thoughts) + END_THINK * bool(rest) if thoughts else ""
    return thought + "\n".join(rest)


def _from_gemma(reply: str) -> str:
    start, closing, rest = reply.partition("<channel|>")
    text = (_inert(start) if closing or "<|channel>" in start else start) + closing + rest
    return re.sub(r"<\|channel>(thought)?", THINK, text).replace("<channel|>", END_THINK)


def _inert(thought: str) -> str:
    """Escapes a </think> that the model writes inside its thought, so that it doesn't end the thought."""
    return thought.replace(END_THINK, "<\\/think>")


HARMONY = Channel(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|end|>", harmony.MARKS, _from_harmony
)
GEMMA = Channel("<|channel>thought\n", "\n<channel|>", "<channel|>", ("<|channel>", "<channel|>"), _from_gemma)
CHANNELS = HARMONY, GEMMA
ENDS = {THINK: END_THINK} | {channel.opening.strip(): channel.end for channel in CHANNELS}  # by a thought's opening


def channel_in(tokens: Container[str]) -> Channel | None:
    """`tokens` are a tokenizer's, or a chat template."""
    return next((channel for channel in CHANNELS if channel.marks[0] in tokens), None)


def opened_thought(prompt: str) -> str:
    """The opening, if the prompt ends with one. Some chat templates do, so that a completion only closes it."""
    return next(filter(prompt.rstrip().endswith, ENDS), "")
