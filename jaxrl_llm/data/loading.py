"""Data for a loop of your own."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl_llm.data.chat.prompts import PromptEncoder, Rows
from jaxrl_llm.data.formats.layouts import Layout, Parse
from jaxrl_llm.data.formats.rows import make_row
from jaxrl_llm.data.limits import LONGEST, Limits
from jaxrl_llm.data.offline import READERS, Batches
from jaxrl_llm.data.sources.dataset import Source, load_dataset
from jaxrl_llm.errors import UserError


def load_prompts(
    source: Source | Mapping[str, Source],
    tokenizer: Any,
    *,
    held_out: bool = False,
    shuffle: bool = True,
    seed: int = 0,
    max_prompt_tokens: int = -1,
    max_dropped: float = 0.05,
    columns: Mapping[str, str] | None = None,
    system_prompt: str = "",
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Rows:
    """Reads the prompts that `Rollouts` samples from.

    Args:
        source: A file, glob, folder, URL, hub id or built-in task; a list of dicts; or a dict of named ones.
        tokenizer: The one that `load_model` returned, which knows its model's stop tokens and context.
        held_out: Take the test or validation split, where the source has splits.
        shuffle: Shuffle the rows, anew for each epoch.
        seed: Of that order.
        max_prompt_tokens: Longer prompts are dropped. -1 follows the model's context, and 0 is no limit.
        max_dropped: The share of the rows that may be dropped for any other reason than a limit that you set.
        columns: Which of the rows' fields stand for ours, such as `{"question": "input"}`.
        system_prompt: Begins every chat, in place of a row's own.
        chat_template_kwargs: For the chat template, such as `{"enable_thinking": False}`.

    Returns:
        The rows, with what turns them into tokens.

    Raises:
        UserError: If the source can't be read, or a row is malformed.
    """
    layout = Layout(columns=columns or {}, system_prompt=system_prompt, template_arguments=chat_template_kwargs or {})
    limits = Limits(max_prompt_tokens=max_prompt_tokens, max_dropped=max_dropped)
    return _load(source, tokenizer, make_row, layout, limits, held_out, seed if shuffle else None)


def load_examples(
    source: Source | Mapping[str, Source],
    tokenizer: Any,
    kind: str,
    *,
    batch_size: int,
    held_out: bool = False,
    shuffle: bool = True,
    seed: int = 0,
    max_tokens: int = -1,
    max_dropped: float = 0.05,
    columns: Mapping[str, str] | None = None,
    system_prompt: str = "",
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Batches:
    """Reads rows that hold their completions, for an offline method.

    Args:
        source: As for `load_prompts`.
        tokenizer: The one that `load_model` returned.
        kind: `demonstrations`, `pairs` or `labels`. Each example has a value `label`, which is 1 if it is
            demonstrated, chosen or good, and else 0.
        batch_size: Rows in each batch.
        held_out: Take the test or validation split, where the source has splits.
        shuffle: Shuffle the rows, anew for each epoch.
        seed: Of that order.
        max_tokens: Longer rows are dropped. -1 follows the model's context, and 0 is no limit.
        max_dropped: The share of the rows that may be dropped for any other reason than a limit that you set.
        columns: Which of the rows' fields stand for ours, such as `{"completion": "chosen"}`.
        system_prompt: Begins every chat, in place of a row's own.
        chat_template_kwargs: For the chat template.

    Returns:
        An object whose `next()` gives the next batch's examples.

    Raises:
        UserError: If the source can't be read, a row is malformed or of another kind, or too many would be dropped.
    """
    if kind not in READERS or batch_size < 1:
        raise UserError(f"load_examples needs a batch_size above 0, and one of these kinds: {', '.join(READERS)}.")
    layout = Layout(columns=columns or {}, system_prompt=system_prompt, template_arguments=chat_template_kwargs or {})
    limits = Limits(max_tokens=max_tokens, max_dropped=max_dropped)
    rows = _load(source, tokenizer, READERS[kind].parse, layout, limits, held_out, seed if shuffle else None)
    (batches := Batches(rows, READERS[kind], batch_size)).survey()
    return batches


def _load(
    source: Any, tokenizer: Any, parse: Parse, layout: Layout, limits: Limits, held_out: bool, seed: int | None
) -> Rows:
    """A tokenizer that didn't come from `load_model` knows only its own EOS token."""
    eos = [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)
    vocab_size, stop_ids, context = getattr(tokenizer, "model_info", (len(tokenizer), eos, LONGEST.tokens))
    dataset = load_dataset(source, "data", held_out=held_out, parse=parse, layout=layout)
    encoder = PromptEncoder(tokenizer, vocab_size, stop_ids)
    return Rows(dataset, encoder, dataclasses.replace(limits, context=context), seed)
