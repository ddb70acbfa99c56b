"""KTO and BCO, on completions that are each labelled good or bad."""

import collections
import statistics
from collections.abc import Sequence

import numpy as np

from jaxrl_llm import losses
from jaxrl_llm.data.batch import Batch, Counts, Example, Metrics, Scalar, with_values
from jaxrl_llm.methods.method import Context, Method, with_reference
from jaxrl_llm.training.outputs import Outputs


def kto(
    *, loss_type: str = "kto", beta: float = 0.1, desirable_weight: float = 1.0, undesirable_weight: float = 1.0
) -> Method:
    def prepare(examples: Sequence[Example], context: Context) -> list[Example]:
        examples = with_reference(examples, context)
        baseline = _kto_baseline if loss_type == "kto" else _bco_baseline
        return with_values(examples, baseline=baseline(examples, context))

    def loss(outputs: Outputs, batch: Batch, counts: Counts) -> tuple[Scalar, Metrics]:
        rows = batch.groups(counts)
        baseline = rows.constant(batch.values["baseline"])
        per_row, metrics = losses.kto_loss(
            rows.sum(outputs.logprobs),
            rows.sum(batch.values["ref_logprobs"]),
            rows.sum(batch.values["label"]) > 0,
            baseline=baseline,
            loss_type=loss_type,
            beta=beta,
            desirable_weight=desirable_weight,
            undesirable_weight=undesirable_weight,
        )
        entropy = batch.means({"entropy": outputs.entropy}, counts)
        return rows.mean(per_row), rows.means(metrics | {"baseline": baseline}) | entropy

    return Method(rows="labels", prepare=prepare, loss=loss, needs=("reference",))


def _kto_baseline(examples: Sequence[Example], context: Context) -> float:
    """KTO's baseline: the mean log-ratio of each prompt with the previous row's completion, and at least 0."""
    rows = list({example.group: example for example in reversed(examples)}.values())[::-1]
    mismatched = [
        Example(
            np.r_[row.tokens[: row.targets_at[0]], other.tokens[other.targets_at[0] :]],
            np.r_[row.loss_mask[: row.targets_at[0]], other.loss_mask[other.targets_at[0] :]],
            row.group,
        )
        for row, other in zip(rows, rows[-1:] + rows[:-1], strict=True)
    ]
    policy, reference = context.logprobs("policy", mismatched), context.logprobs("reference", mismatched)
    return max(statistics.fmean((p - r).sum() for p, r in zip(policy, reference, strict=True)), 0.0)


def _bco_baseline(examples: Sequence[Example], context: Context) -> float:
    """BCO's baseline: midway between the mean log-ratios of the step's good and bad completions."""
    by_label: dict[float, dict[int, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for x, logprobs in zip(examples, context.logprobs("policy", examples), strict=True):
        by_label[x.values["label"][0]][x.group] += float((logprobs - x.values["ref_logprobs"]).sum())
    return statistics.fmean(statistics.fmean(ratios.values()) for ratios in by_label.values())
