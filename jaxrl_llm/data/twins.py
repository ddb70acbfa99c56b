"""Gives a micro-batch its examples' twins: the same scored tokens in the same places, after other prompts."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxrl_llm.data.batch import Batch, Example
from jaxrl_llm.data.packing import MicroBatch, Places, PrefixTree, grown, pack, sort_key


def pack_with_twins(examples: Sequence[Example], shards: int, budget: int) -> Iterator[MicroBatch]:
    twins = [sequence for x in examples if x.twin for sequence in x.twin.sequences()]
    if twins and not all(x.twin and len(x.twin.targets_at) == len(x.targets_at) for x in examples):
        raise ValueError("Either every example of a pass has a twin, with as many scored tokens, or none has.")
    for batch, places in pack(examples, shards, budget):
        yield MicroBatch(_with_twin(batch, places, twins) if twins else batch, places)


def _with_twin(batch: Batch, places: Places, twins: Sequence[Example]) -> Batch:
    """The batch with its `twin`, whose rows of tokens may be longer than its own."""
    trees, sources = [PrefixTree() for _ in np.asarray(batch.tokens)], np.zeros_like(batch.sources)
    for index in sorted(places, key=lambda index: sort_key(twins[index].inputs)):
        twin, place = twins[index], places[index]
        sources[place] = trees[place[0]].add(twin.inputs)[twin.targets_at - 1]
    size = grown(sources.shape[1], max(tree.size for tree in trees))
    tokens, positions, span_end = np.stack([tree.arrays(size) for tree in trees], axis=1)
    uses = np.stack([tree.uses(size) for tree in trees])
    rows: dict[str, Any] = {"tokens": tokens, "positions": positions, "span_end": span_end, "uses": uses}
    return dataclasses.replace(batch, twin=dataclasses.replace(batch, sources=sources, values={}, experts=None, **rows))
