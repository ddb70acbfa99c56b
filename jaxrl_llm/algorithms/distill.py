"""Distillation: the KL between the policy and a teacher, at each token of given replies."""

import dataclasses

from jaxtyping import Array, Float

from jaxrl_llm import losses
from jaxrl_llm.algorithms.algorithm import Algorithm, Forwards, Reduction, Shares, Totals, token_means
from jaxrl_llm.algorithms.sft import DEMONSTRATIONS
from jaxrl_llm.data.packing import Batch
from jaxrl_llm.losses.inputs import Metrics
from jaxrl_llm.models.head import Logits, PerToken, compare_logits


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distill:
    loss_type: str
    reduce: Reduction
    temperature: float = 1.0
    sft_weight: float = 0.0

    def algorithm(self) -> Algorithm:
        return Algorithm(reader=DEMONSTRATIONS, outputs=self.outputs, loss=self.loss, needs=("teacher",))

    def outputs(self, forward: Forwards) -> Metrics:
        student, teacher = forward["policy"], forward["teacher"]
        vocab = min(x.decoder.arch.vocab_size for x in (student, teacher))  # sizes of one family pad theirs differently

        def compare(own: Logits, other: Logits) -> PerToken:
            return losses.distillation_loss(
                own[..., :vocab], other[..., :vocab], loss_type=self.loss_type, temperature=self.temperature
            )

        own, other = ((x.hidden, x.decoder.head()) for x in (student, teacher))
        kl = compare_logits(compare, own, other, student.scored_count)
        return {"kl": kl, "sft_loss": -student.logprobs().logprobs} if self.sft_weight else {"kl": kl}

    def loss(self, outputs: Metrics, batch: Batch, totals: Totals) -> tuple[Float[Array, ""], Shares]:
        per_token = outputs["kl"] + self.sft_weight * outputs.get("sft_loss", 0.0)
        return self.reduce(per_token, batch, totals), token_means(outputs, batch, totals)
