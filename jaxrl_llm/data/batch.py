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
        tokens: Its ids, with the prompt.
        loss_mask: True at the tokens whose logprob is wanted. It is never true at the first.
        group: Which of the step's prompts or rows it belongs to. Each batch counts from 0, so number them anew if you
            join two.
        values: By name, a number for each token of the loss mask. A loss finds them in `batch.values`.
        needs_gradient: False spares it the backward pass, if its loss is known to be flat.
        temperature: That it was sampled at. Its logprobs are computed at the same.
        keeps_group: Whether its group has to be whole in one micro-batch, as a pair does.
        kept: After top-k, top-p or min-p: for each token of the loss mask, how many tokens it was drawn from. A model
            scores it among itself and that model's likeliest others, that many in all.
        logits_processor: That it was sampled with. Its `position` starts from 0 at each run of the loss mask.
        starts: Where further sequences begin in `tokens`, each with a prompt of its own. They see nothing of each
            other and may go to different micro-batches, but count as one in every reduction.
        experts: That a sampler chose for each of `tokens`, in each layer. A model with `router_replay` uses them.
        twin: The same scored tokens after other prompts, which the other models of a `grad_fn` read instead.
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
        """The tokens that are read, as the last target never is. Sequences share the start on which these agree.

        So the upper 32 bits of each are a hash of its experts.
        """
        tokens = self.tokens[: self.targets_at[-1]].astype(np.int64)
        if self.experts is None:
            return tokens
        experts = np.sort(self.experts[: len(tokens)]).reshape(len(tokens), -1)
        factors = np.random.default_rng(0).integers(2**32, size=experts.shape[1], dtype=np.uint32)
        return tokens | (experts @ factors).astype(np.int64) << 32

    def sequences(self) -> list["Example"]:
        """An example of each."""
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
    """Adds values for the loss, which finds them in `batch.values`.

    Args:
        examples: They are not changed.
        **values: Each is a number, or a sequence with an item for each example: a number, or an array with one for each
            token of that example's loss mask, as `logprobs` returns. `Batch.loss_inputs` reads `advantages`,
            `ref_logprobs`, `old_logprobs` and `sampler_logprobs`.

    Returns:
        Copies of the examples, with those values beside their own.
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
    """Of a whole update, before it is split. A loss divides by these, so that the split doesn't change it.

    Attributes:
        tokens: In the loss masks.
        sequences: The examples.
        groups: Their prompts, pairs or rows.
        sums: Of each of the examples' values.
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
    """A micro-batch: one row of packed examples for each data shard. A loss is given one such row.

    Attributes:
        targets: The tokens of the loss masks, from the start of the row. All that a loss uses is laid out like them.
        mask: False where `targets` is padding.
        sequence_ids: Which of the row's sequences each target is of.
        group_ids: That sequence's group.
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
    shares: Float[ArrayLike, "*shard size"]  # that each target's sequence has of its example's scored tokens
    temperature: float = dataclasses.field(default=1.0, metadata={"static": True})
    kept: Int[ArrayLike, "*shard size"] | None = None
    logits_processor: Callable[..., Any] | None = dataclasses.field(default=None, metadata={"static": True})
    experts: Int[ArrayLike, "*shard size layer active"] | None = None  # of `tokens`
    twin: "Batch | None" = None

    def loss_inputs(self, outputs: Any) -> losses.LossInputs:
        """What the functions of `jaxrl_llm.losses` take, from a loss's `outputs` and this batch's values.

        Without `old_logprobs` among the values, the policy is taken to be the one that was sampled from. That is right
        for a step of one update. For several, add the `logprobs` from before the first.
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
        """This row's share of the update's loss, from the `values` of its tokens and the update's `counts`.

        `reduction` and `constant_length` are as for `losses.reduce_loss`.
        """
        totals = {"num_tokens": counts.tokens, "num_sequences": counts.sequences}
        values = values * self.shares if reduction == "sequence" else values
        return losses.reduce_loss(
            values, self.mask, self.sequence_ids, reduction, constant_length=constant_length, **totals
        )

    def means(self, metrics: Mapping[str, Any], counts: Counts) -> Metrics:
        """This row's share of the mean of each of `metrics`, by token, over all the tokens of `counts`.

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
        """For a loss of whole pairs or rows, whose examples have `keeps_group`. Its means divide by `counts`."""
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
        """Of `values` over each group's tokens, or only over those that `where` marks."""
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
