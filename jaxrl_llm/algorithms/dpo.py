"""DPO and its variants, on pairs of a chosen and a rejected reply."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_llm import losses
from jaxrl_llm.algorithms.algorithm import Algorithm, Reader, Shares, Totals, token_means
from jaxrl_llm.algorithms.offline import Groups, check_distinct, policy_logprobs, with_reference, with_values
from jaxrl_llm.algorithms.outputs import Outputs
from jaxrl_llm.choices import SMOOTHED, WITHOUT_REFERENCE
from jaxrl_llm.data import formats
from jaxrl_llm.data.packing import Batch, Example
from jaxrl_llm.data.replies import ReplyEncoder
from jaxrl_llm.data.rows import Row


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dpo:
    loss_type: str = "sigmoid"
    beta: float = 0.1
    label_smoothing: float = 0.0
    simpo_gamma: float = 0.5
    sft_weight: float = 0.0
    sft_on_prompt: bool = False

    def algorithm(self) -> Algorithm:
        reader = Reader(formats.pair, self.encode)
        alone = Algorithm(reader=reader, outputs=policy_logprobs, loss=self.loss, whole_groups=True)
        if self.loss_type in WITHOUT_REFERENCE:
            return alone
        return dataclasses.replace(alone, prepare=with_reference, needs=("reference",))

    def encode(self, row: Row, encoder: ReplyEncoder) -> list[Example]:
        chosen, rejected = encoder.scored(row)
        check_distinct(chosen, rejected)
        if not (self.sft_weight and self.sft_on_prompt):
            return with_values(chosen, label=1, reply=1) + with_values(rejected, label=0, reply=1)
        whole = [Example(e.tokens, np.arange(len(e.tokens)) > 0, values={"reply": e.scored[1:] * 1.0}) for e in chosen]
        return with_values(whole, label=1) + with_values(rejected, label=0, reply=1)

    def loss(self, outputs: Outputs, batch: Batch, totals: Totals) -> tuple[Float[Array, ""], Shares]:
        pairs, values = Groups(batch, totals), {name: jnp.asarray(value) for name, value in batch.values.items()}
        sides = values["reply"] * values["label"], values["reply"] * (1 - values["label"])
        chosen, rejected = (pairs.sum(outputs.logprobs, side) for side in sides)
        per_pair, metrics = losses.dpo_loss(
            chosen,
            rejected,
            *(pairs.sum(values["reference"], side) for side in sides if "reference" in values),
            loss_type=self.loss_type,
            beta=self.beta,
            chosen_length=pairs.sum(sides[0]),
            rejected_length=pairs.sum(sides[1]),
            label_smoothing=self.label_smoothing if self.loss_type in SMOOTHED else 0.0,
            simpo_gamma=self.simpo_gamma if self.loss_type == "simpo" else Dpo.simpo_gamma,
        )
        sft_loss = -pairs.sum(outputs.logprobs, values["label"]).sum() / totals.sums["label"]
        shares = pairs.means(metrics | {"chosen_logprob": chosen, "rejected_logprob": rejected})
        shares |= token_means({"entropy": outputs.entropy}, batch, totals) | {"sft_loss": sft_loss}
        return pairs.mean(per_pair) + self.sft_weight * sft_loss, shares
