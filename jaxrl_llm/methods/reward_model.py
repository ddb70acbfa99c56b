"""Reward models: Bradley-Terry on pairs, the causal classifier on labelled completions, and process rewards."""

from collections.abc import Sequence

import numpy as np

from jaxrl_llm import losses
from jaxrl_llm.data.batch import Batch, Counts, Example, Metrics, Scalar, with_values
from jaxrl_llm.data.chat.replies import ReplyEncoder
from jaxrl_llm.data.formats import offline_rows
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.data.offline import Reader, as_pair
from jaxrl_llm.losses.inputs import PerToken
from jaxrl_llm.losses.preference import binary_cross_entropy
from jaxrl_llm.methods.method import Method, Reduction
from jaxrl_llm.models.architecture import Scorer


def reward_model(*, scorer: Scorer, reduce: Reduction, center_weight: float = 0.0) -> Method:
    def pair(row: Row, encoder: ReplyEncoder) -> list[Example]:
        chosen, rejected = ([read_at_end(ids, scorer)] for ids in encoder.judged(row))
        return with_values(as_pair(chosen, rejected), margin=row.columns.get("margin") or 0.0)

    def labelled(row: Row, encoder: ReplyEncoder) -> list[Example]:
        return with_values([read_at_end(encoder.judged(row)[0], scorer)], label=row.labels[0])

    def steps(row: Row, encoder: ReplyEncoder) -> list[Example]:
        return with_values([read_at(*encoder.steps(row, scorer.separator))], label=[row.labels])

    def rank(scores: PerToken, batch: Batch, counts: Counts) -> tuple[Scalar, Metrics]:
        pairs = batch.groups(counts)
        margin = pairs.constant(batch.values["margin"])
        per_pair, metrics = losses.bradley_terry_loss(*pairs.sides(scores), margin=margin, center_weight=center_weight)
        return pairs.mean(per_pair), pairs.means(metrics)

    def classify(scores: PerToken, batch: Batch, counts: Counts) -> tuple[Scalar, Metrics]:
        margin = (2 * batch.values["label"] - 1) * scores
        metrics = batch.means({"accuracy": margin > 0, "margin": margin}, counts)
        return reduce(binary_cross_entropy(scores, batch.values["label"]), batch, counts), metrics

    return {
        "sequence": Method(rows=Reader(offline_rows.pair, pair), loss=rank),
        "token": Method(rows=Reader(offline_rows.labelled, labelled), loss=classify),
        "steps": Method(rows=Reader(offline_rows.stepwise, steps), loss=classify),
    }[scorer.kind]


def read_at(ids: Sequence[int], positions: Sequence[int]) -> Example:
    """An example whose outputs are read at `positions`. It marks the tokens after those, which they would predict."""
    return Example(np.array([*ids, 0], np.int32), np.isin(np.arange(len(ids) + 1) - 1, positions))


def read_at_end(ids: Sequence[int], scorer: Scorer) -> Example:
    """Reads at the last token that isn't the pad token, as transformers does even if that token ends a reply."""
    padding = scorer.token_id if scorer.kind == "sequence" else None
    return read_at(ids, [max((n for n, token in enumerate(ids) if token != padding), default=0)])
