"""Adds a hint to the prompts of what was sampled. No token is rendered again, so it suits any agent's history."""

import itertools
import string

import numpy as np

from jaxrl_llm.data.batch import Example
from jaxrl_llm.data.chat.dialogue import cleaned
from jaxrl_llm.data.chat.prompts import PromptEncoder
from jaxrl_llm.data.chat.template import MARK
from jaxrl_llm.data.formats.rows import Row

_SEPARATOR = "\n\n"


def with_hint(examples: list[Example], row: Row, template: str, encoder: PromptEncoder) -> list[Example]:
    """The hint ends a chat's last message, or begins a string. A row that lacks one of its columns gets none."""
    parts = [(text, row.columns.get(name) if name else "") for text, name, *_ in string.Formatter().parse(template)]
    if any(value is None for _, value in parts):
        return [_spliced(example, [], [], []) for example in examples]
    text = "".join(text + encoder.template.escaped(cleaned(str(value))) for text, value in parts)
    if isinstance(row.prompt, str):
        hint, ending = encoder.plain(row, text + _SEPARATOR), []
    else:
        rendered = encoder.template.render(row.conversation([{"role": "user", "content": MARK}]), for_reply=True)
        hint, ending = (encoder.following(row, "?", x) for x in (_SEPARATOR + text, rendered.rpartition(MARK)[2]))
    return [_spliced(example, hint, ending, encoder.with_bos([])) for example in examples]


def _spliced(example: Example, hint: list[int], ending: list[int], bos: list[int]) -> Example:
    """The example with `hint` in each of its prompts. It is only for scoring, so it has no values."""
    starts = [0, *example.starts]
    prompts = (example.tokens[start : example.targets_at[example.targets_at > start][0]].tolist() for start in starts)
    at = np.repeat([x + _place(ids, ending, bos) for x, ids in zip(starts, prompts, strict=True)], len(hint))
    return Example(
        temperature=example.temperature,
        kept=example.kept,
        logits_processor=example.logits_processor,
        tokens=np.insert(example.tokens, at, hint * len(starts)),
        loss_mask=np.insert(example.loss_mask, at, False),
        starts=tuple(start + n * len(hint) for n, start in enumerate(example.starts, start=1)),
    )


def _place(prompt: list[int], ending: list[int], bos: list[int]) -> int:
    """Where the most of `ending` last occurs, or else at the start. An agent may have asked for another ending."""
    candidates = itertools.product(range(len(ending), 0, -1), range(len(prompt) - 1, 0, -1))
    start = len(bos) * (prompt[: len(bos)] == bos)
    return next((at for size, at in candidates if prompt[at : at + size] == ending[:size]), start)
