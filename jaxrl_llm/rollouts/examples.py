"""From episodes to examples."""

import dataclasses
import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_llm.array_text import array_from_text
from jaxrl_llm.data.batch import Example, with_values
from jaxrl_llm.rollouts.episodes import Episode

Group = Sequence[Episode]


def to_examples(groups: Sequence[Group], *, advantages: Any = None, keeps_group: bool = False) -> list[Example]:
    """Makes an example of each episode, whose loss mask is the tokens that the policy sampled.

    Args:
        groups: From `Rollouts.next`, or any part of them.
        advantages: Laid out like `groups`, as `losses.group_advantages` returns them. Each is a number, or an array
            with one for each sampled token. They are also written into the episodes, for the run's `rollouts/`.
        keeps_group: Keep each group whole in one micro-batch, for a loss that compares its members, as of a pair.

    Returns:
        The examples, group by group, with the values `sampler_logprobs` and `advantages`. They carry the temperature,
        any logits processor, and what top-k, top-p and min-p kept, so training and `logprobs` use the same.

    Raises:
        ValueError: If `advantages` is not laid out like `groups`.
    """
    episodes = [episode for group in groups for episode in group]
    examples = [
        dataclasses.replace(as_example(episode), group=number, keeps_group=keeps_group)
        for number, group in enumerate(groups)
        for episode in group
    ]
    if advantages is None:
        return examples
    advantages = np.asarray(advantages) if hasattr(advantages, "shape") else advantages
    if [len(x) if hasattr(x, "__len__") else 0 for x in advantages] != list(map(len, groups)):
        raise ValueError(f"advantages should be laid out like the groups, of {[len(x) for x in groups]} episodes.")
    examples = with_values(examples, advantages=[item for group in advantages for item in group])
    for episode, example in zip(episodes, examples, strict=True):
        episode.advantage = float(example.values["advantages"][0])
    return examples


def as_example(episode: Episode) -> Example:
    def joined(name: str, code: str) -> np.ndarray:
        return np.concatenate([_array(getattr(x, name), code) for x in sequences])

    sequences = episode.sequences
    sampled, lengths = joined("loss_mask", "?"), [len(x.prompt_ids) + len(x.completion_ids) for x in sequences]
    masks = ((np.zeros(len(x.prompt_ids), bool), _array(x.loss_mask, "?")) for x in sequences)
    top = np.hsplit(np.concatenate([x.top for x in sequences], dtype=np.float32), 2) if episode.top else ()
    return Example(
        tokens=np.concatenate([_array(ids, "i") for x in sequences for ids in (x.prompt_ids, x.completion_ids)]),
        loss_mask=np.concatenate([part for mask in masks for part in mask]),
        starts=tuple(itertools.accumulate(lengths[:-1])),
        group=episode.group,
        values={"sampler_logprobs": joined("sampler_logprobs", "f")[sampled]}
        | dict(zip(("top_ids", "sampler_top_logprobs"), top, strict=False)),
        temperature=episode.temperature or 1.0,
        kept=joined("kept", "i")[sampled] if episode.kept else None,
        logits_processor=episode.logits_processor,
        experts=np.concatenate([_experts(x.experts) for x in sequences]) if episode.experts else None,
    )


def _experts(text: str) -> np.ndarray:
    """A sequence's last token is never read, so it has none."""
    return np.pad(array_from_text(text), [(0, 1), (0, 0), (0, 0)])


def _array(values: Sequence[float], code: str) -> np.ndarray:
    """Read-only. For a list, this takes less than half as long as `np.array`."""
    return np.frombuffer(struct.Struct(f"{len(values)}{code}").pack(*values), code)
