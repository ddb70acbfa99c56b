"""Examples, the micro-batch that they are packed into, and what a loss does with one."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, ScalarLike

from jaxrl_llm import losses
from jaxrl_llm.errors import UserError
from jaxrl_llm.losses.inputs import PerToken

Scalar = Float[Array, ""]
PerGroup = Float[Array, " groups"]
# A micro-batch's share of each of the update's metrics. Shares add up, but for names that end in /min or /max.
Metrics = dict[str, Scalar]


@dataclasses.dataclass
class Example:
    """A sequence to train on or to score, or all the sequences of one episode.

    Attributes:
        tokens: Its token ids, including the prompt.
        loss_mask: True at the scored tokens, whose logprobs the loss gets. The first token is never scored.
        group: The number of its prompt or row within the step. Every batch counts from 0, so renumber the groups if you
            join two batches.
        values: Arrays by name, with a number for each scored token. A loss finds them in `batch.values`.
        needs_gradient: False skips its backward pass. Use it where the gradient is known to be zero.
        temperature: The temperature that it was sampled at, and that its logprobs are computed at.
        keeps_group: Whether its whole group has to be in one micro-batch, as a preference pair does.
        kept: For each scored token, how many candidates top-k, top-p or min-p left to draw it from. A model then
            normalises over that many tokens: the drawn one, and the model's own likeliest others.
        logits_processor: The processor that it was sampled with. Its `position` restarts from 0 at each run of scored
            tokens.
        starts: The indices in `tokens` where further sequences begin, each with its own prompt. They don't attend to
            each other and may go to different micro-batches, but count as one sequence in every reduction.
        experts: The experts that the sampler chose for each token in each layer. A model with `router_replay` uses
            them.
        twin: An example with the same scored tokens after another prompt. The other models that are passed to a
            `grad_fn`, such as a teacher, read it instead of this one.
    """

    tokens: Int[np.ndarray, " length"]
    loss_mask: Bool[np.ndarray, " length"]
    group: int = 0
    values: dict[str, Float[np.ndarray, " scored"]] = dataclasses.field(default_factory=dict)
    needs_gradient: bool = True
    temperature: float = 1.0
    keeps_group: bool = False
    kept: Int[np.ndarray, " scored"] | None = None
    logits_processor: Callable[..., Any] | None = None
    starts: tuple[int, ...] = ()
    experts: Int[np.ndarray, "length layer active"] | None = None
    twin: "Example | None" = None

    def __post_init__(self) -> None:
        self.tokens, self.loss_mask = np.asarray(self.tokens), np.asarray(self.loss_mask, bool)
        if self.tokens.ndim != 1 or self.loss_mask.shape != self.tokens.shape:
            raise ValueError(f"loss_mask has shape {self.loss_mask.shape}, for tokens of shape {self.tokens.shape}.")
        self.targets_at = np.flatnonzero(self.loss_mask)
        if not len(self.targets_at) or self.loss_mask[[0, *self.starts]].any():
            raise ValueError("An example needs a scored token, and a token before it.")
        if self.kept is not None and (np.shape(self.kept) != self.targets_at.shape or np.min(self.kept) < 1):
            raise ValueError(f"kept needs a count of at least 1 for each of the {len(self.targets_at)} scored tokens.")
        if self.experts is not None and (self.experts.ndim != 3 or len(self.experts) != len(self.tokens)):
            raise ValueError(f"experts has shape {self.experts.shape}, for {len(self.tokens)} tokens.")

    @functools.cached_property
    def inputs(self) -> Int[np.ndarray, " read"]:
        """The tokens that the model reads, which end before the last scored token.

        Sequences share the prefix on which these agree. With `experts`, the upper 32 bits of each hold a hash of its
        experts, so that tokens with different experts are not shared.
        """
        tokens = self.tokens[: self.targets_at[-1]].astype(np.int64)
        if self.experts is None:
            return tokens
        experts = np.sort(self.experts[: len(tokens)]).reshape(len(tokens), -1)
        factors = np.random.default_rng(0).integers(2**32, size=experts.shape[1], dtype=np.uint32)
        return tokens | (experts @ factors).astype(np.int64) << 32

    def sequences(self) -> list["Example"]:
        """Splits it at `starts`, into one example for each sequence."""
        if not self.starts:
            return [self]
        found, bounds = [], [0, *self.starts, len(self.tokens)]
        for start, end in itertools.pairwise(bounds):
            own, scored = slice(start, end), slice(*np.searchsorted(self.targets_at, [start, end]))
            fields: dict[str, Any] = {"tokens": self.tokens[own], "loss_mask": self.loss_mask[own], "starts": ()}
            fields["values"] = {name: values[scored] for name, values in self.values.items()}
            fields["experts"] = None if self.experts is None else self.experts[own]
            found.append(dataclasses.replace(self, kept=None if self.kept is None else self.kept[scored], **fields))
        return found


def with_values(examples: Sequence[Example], **values: Any) -> list[Example]:
    """Adds values to examples, for a loss to read from `batch.values`.

    Args:
        examples: The examples, which are left unchanged.
        **values: Each is one number for all the examples, or a sequence with an item for each example. An item is a
            number, or an array with a value for each scored token, as `logprobs` returns. `Batch.loss_inputs` reads the
            names `advantages`, `ref_logprobs`, `old_logprobs` and `sampler_logprobs`.

    Returns:
        Copies of the examples, with the new values beside those that they had.
    """
    added: list[dict[str, np.ndarray]] = [{} for _ in examples]
    for name, given in values.items():
        items = given if isinstance(given, Sequence) or np.ndim(given) else [given] * len(examples)
        if len(items) != len(examples):
            raise ValueError(f"{name} has {len(items)} items, for {len(examples)} examples.")
        for own, example, item in zip(added, examples, items, strict=True):
            if np.shape(item) not in ((), shape := example.targets_at.shape):
                raise ValueError(f"{name} has shape {np.shape(item)}, for an example with {shape[0]} scored tokens.")
            own[name] = np.full(shape, item, np.float32)
    return [dataclasses.replace(x, values=x.values | own) for x, own in zip(examples, added, strict=True)]


class Counts(NamedTuple):
    """Totals over a whole update. A loss divides by these, so that the split into micro-batches doesn't change it.

    Attributes:
        tokens: The number of scored tokens.
        sequences: The number of examples.
        groups: The number of prompts, pairs or rows.
        sums: The sum of each of the examples' values, by name.
        whole_groups: The same as `groups` if every example has `keeps_group`, and else None.
    """

    tokens: ScalarLike
    sequences: ScalarLike
    groups: ScalarLike
    sums: Mapping[str, ScalarLike]
    whole_groups: ScalarLike | None

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Counts":
        counts = sum(len(x.targets_at) for x in examples), len(examples), len({x.group for x in examples})
        sums = {
            name: np.float32(np.concatenate([x.values[name] for x in examples]).sum()) for name in examples[0].values
        }
        tokens, sequences, groups = map(np.float32, counts)
        return cls(tokens, sequences, groups, sums, groups if all(x.keeps_group for x in examples) else None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A micro-batch, which has one row of packed examples for each data shard. A loss is given one such row.

    Attributes:
        targets: The ids of the row's scored tokens, followed by padding. The other attributes and the loss's `outputs`
            have a value for each of them.
        mask: False where `targets` is padding.
        sequence_ids: The index in the row of each target's sequence.
        group_ids: The group of each target's sequence.
        values: The examples' values, by name.
    """

    # The tokens that go through the model. Indices point into their own row, so no gather crosses devices.
    tokens: Int[ArrayLike, "*shard size"]
    positions: Int[ArrayLike, "*shard size"]
    span_end: Int[ArrayLike, "*shard size"]  # query q sees key k when k <= q < span_end[k]
    uses: Int[ArrayLike, "*shard size"]  # how many sequences share each
    targets: Int[ArrayLike, "*shard size"]
    sources: Int[ArrayLike, "*shard size"]  # the token whose output predicts the target
    mask: Bool[Any, "*shard size"]
    sequence_ids: Int[Any, "*shard size"]
    group_ids: Int[Any, "*shard size"]
    values: Mapping[str, Float[Any, "*shard size"]]
    shares: Float[ArrayLike, "*shard size"]  # its sequence's fraction of the example's scored tokens
    temperature: float = dataclasses.field(default=1.0, metadata={"static": True})
    kept: Int[ArrayLike, "*shard size"] | None = None
    logits_processor: Callable[..., Any] | None = dataclasses.field(default=None, metadata={"static": True})
    experts: Int[ArrayLike, "*shard size layer active"] | None = None  # for each of `tokens`
    twin: "Batch | None" = None

    def loss_inputs(self, outputs: Any) -> losses.LossInputs:
        """Makes the input of the functions in `jaxrl_llm.losses`, from a loss's `outputs` and this batch's values.

        Without the value `old_logprobs`, the old policy is taken to be the current one. That is right for a step with
        one update. For several updates, add the `logprobs` from before the first as `old_logprobs`.
        """
        old = self.values.get("old_logprobs", jax.lax.stop_gradient(outputs.logprobs))
        return losses.LossInputs(
            logprobs=outputs.logprobs,
            old_logprobs=old,
            sampler_logprobs=self.values.get("sampler_logprobs", old),
            ref_logprobs=self.values.get("ref_logprobs"),
            entropy=outputs.entropy,
            advantages=self.values["advantages"],
            mask=self.mask,
            sequence_ids=self.sequence_ids,
            group_ids=self.group_ids,
            top_logprobs=outputs.top_logprobs if "top_ids" in self.values else None,
            sampler_top_logprobs=self.values.get("sampler_top_logprobs"),
        )

    def reduce(self, values: PerToken, counts: Counts, reduction: str = "token", constant_length: int = 0) -> Scalar:
        """Reduces the per-token `values` to this row's share of the update's loss, by dividing by `counts`.

        `reduction` and `constant_length` are as for `losses.reduce_loss`.
        """
        totals = {"num_tokens": counts.tokens, "num_sequences": counts.sequences}
        values = values * self.shares if reduction == "sequence" else values
        return losses.reduce_loss(
            values, self.mask, self.sequence_ids, reduction, constant_length=constant_length, **totals
        )

    def means(self, metrics: Mapping[str, Any], counts: Counts) -> Metrics:
        """For each of the per-token `metrics`, this row's share of its mean over all the tokens in `counts`.

        A name that ends in `/min` or `/max` gets that extreme instead.
        """

        def share(name: str, values: Array) -> Scalar:
            values = jnp.asarray(values, jnp.float32)
            if name.endswith("/min"):
                return jnp.where(self.mask, values, jnp.inf).min()
            if name.endswith("/max"):
                return jnp.where(self.mask, values, -jnp.inf).max()
            return jnp.where(self.mask, values, 0.0).sum() / counts.tokens

        return {name: share(name, values) for name, values in metrics.items()}

    def groups(self, counts: Counts) -> "Groups":
        """The row's groups, for a loss on whole pairs or rows. Their means divide by `counts`.

        The examples need `keeps_group`.
        """
        if counts.whole_groups is None:
            raise UserError("batch.groups needs examples with keeps_group=True, or micro-batches would split a group.")
        return Groups(self, counts)


class Groups:
    """The pairs or other groups in one row of a Batch.

    An array for the groups is as long as the row, so that its shape is static. `mean` leaves out the unused entries.
    """

    def __init__(self, batch: Batch, counts: Counts) -> None:
        self._batch, self._total, ids = batch, counts.groups, batch.group_ids
        self.slots = jnp.cumsum(jnp.diff(ids, prepend=ids[:1]) != 0)
        self._tokens = self.sum(jnp.ones(ids.shape))

    def sum(self, values: PerToken, where: PerToken | bool = True) -> PerGroup:
        """Sums `values` over each group's tokens, or only over those that `where` marks."""
        counted = jnp.where(jnp.logical_and(self._batch.mask, where), values, 0.0)
        return jax.ops.segment_sum(counted, self.slots, len(counted), indices_are_sorted=True)

    def sides(self, values: PerToken) -> tuple[PerGroup, PerGroup]:
        """The sums of `values` over each pair's chosen completion, whose `label` is 1, and over its rejected one."""
        label = self._batch.values["label"]
        return self.sum(values, label), self.sum(values, 1 - label)

    def constant(self, values: PerToken) -> PerGroup:
        """For each group, the one number that all its tokens have in `values`."""
        return self.sum(values) / jnp.maximum(self._tokens, 1)

    def mean(self, values: PerGroup) -> Scalar:
        """This row's share of the mean of `values` over the update's groups."""
        return jnp.where(self._tokens > 0, values, 0.0).sum() / self._total

    def means(self, metrics: Mapping[str, PerGroup]) -> Metrics:
        """The `mean` of each of `metrics`."""
        return {name: self.mean(values) for name, values in metrics.items()}
