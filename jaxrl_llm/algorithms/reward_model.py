"""Reward models: Bradley-Terry on pairs, the causal classifier on labelled replies, and process rewards on steps."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_llm import losses
from jaxrl_llm.algorithms.algorithm import Algorithm, Forwards, Reader, Reduction, Shares, Totals, token_means
from jaxrl_llm.algorithms.offline import Groups, check_distinct, with_values
from jaxrl_llm.data import formats
from jaxrl_llm.data.packing import Batch, Example
from jaxrl_llm.data.replies import ReplyEncoder
from jaxrl_llm.data.rows import Row
from jaxrl_llm.losses.inputs import PerToken
from jaxrl_llm.losses.preference import binary_cross_entropy
from jaxrl_llm.models.architecture import Scorer


def read_at(ids: Sequence[int], positions: Sequence[int]) -> Example:
    """A Batch gives the output of the token before a scored one, so those after `positions` are marked."""
    return Example(np.array([*ids, 0], np.int32), np.isin(np.arange(len(ids) + 1) - 1, positions))


def read_at_end(ids: Sequence[int], scorer: Scorer) -> Example:
    """transformers takes trailing pad tokens for padding, even where the pad token is the one that ends a reply."""
    padding = scorer.token_id if scorer.kind == "sequence" else None
    return read_at(ids, [max((n for n, token in enumerate(ids) if token != padding), default=0)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardModel:
    scorer: Scorer
    reduce: Reduction
    center_weight: float = 0.0

    def algorithm(self) -> Algorithm:
        if self.scorer.kind == "sequence":
            return Algorithm(reader=Reader(formats.pair, self.pair), outputs=_scores, loss=self.rank, whole_groups=True)
        by_step = self.scorer.kind == "steps"
        reader = Reader(formats.stepwise, self.steps) if by_step else Reader(formats.labelled, self.reply)
        return Algorithm(reader=reader, outputs=_scores, loss=self.classify)

    def pair(self, row: Row, encoder: ReplyEncoder) -> list[Example]:
        chosen, rejected = ([read_at_end(ids, self.scorer)] for ids in encoder.judged(row))
        check_distinct(chosen, rejected)
        both = with_values(chosen, label=1) + with_values(rejected, label=0)
        return with_values(both, margin=row.columns.get("margin") or 0.0)

    def reply(self, row: Row, encoder: ReplyEncoder) -> list[Example]:
        return with_values([read_at_end(encoder.judged(row)[0], self.scorer)], label=row.labels[0])

    def steps(self, row: Row, encoder: ReplyEncoder) -> list[Example]:
        example = read_at(*encoder.steps(row, self.scorer.separator))
        return [dataclasses.replace(example, values={"label": np.array(row.labels, np.float32)})]

    def rank(self, scores: PerToken, batch: Batch, totals: Totals) -> tuple[Float[Array, ""], Shares]:
        pairs, is_chosen = Groups(batch, totals), jnp.asarray(batch.values["label"]) > 0
        per_pair, metrics = losses.bradley_terry_loss(
            pairs.sum(scores, is_chosen),
            pairs.sum(scores, ~is_chosen),
            margin=pairs.constant(jnp.asarray(batch.values["margin"])),
            center_weight=self.center_weight,
        )
        return pairs.mean(per_pair), pairs.means(metrics)

    def classify(self, scores: PerToken, batch: Batch, totals: Totals) -> tuple[Float[Array, ""], Shares]:
        labels = jnp.asarray(batch.values["label"])
        margin = (2 * labels - 1) * scores
        metrics = token_means({"accuracy": margin > 0, "margin": margin}, batch, totals)
        return self.reduce(binary_cross_entropy(scores, labels), batch, totals), metrics


def _scores(forward: Forwards) -> Float[Array, "shard size"]:
    return forward["policy"].scores()
