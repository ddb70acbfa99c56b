"""Distillation: the KL between the policy and a teacher, at each token of given completions."""

from jaxrl_llm import losses
from jaxrl_llm.data.batch import Batch, Counts, Metrics, Scalar
from jaxrl_llm.methods.method import Method, Reduction
from jaxrl_llm.models.head import Logits, PerToken, capped, compare_logits
from jaxrl_llm.training.outputs import Forward


def distill(*, loss_type: str, reduce: Reduction, temperature: float = 1.0, sft_weight: float = 0.0) -> Method:
    def outputs(student: Forward, teacher: Forward) -> dict[str, PerToken]:
        kl = teacher_kl(student, teacher, loss_type, temperature)
        return {"kl": kl, "sft_loss": -student.logprobs().logprobs} if sft_weight else {"kl": kl}

    def loss(outputs: dict[str, PerToken], batch: Batch, counts: Counts) -> tuple[Scalar, Metrics]:
        per_token = outputs["kl"] + sft_weight * outputs.get("sft_loss", 0.0)
        return reduce(per_token, batch, counts), batch.means(outputs, counts)

    return Method(rows="demonstrations", outputs=outputs, loss=loss, needs=("teacher",))


def teacher_kl(student: Forward, teacher: Forward, loss_type: str, temperature: float) -> PerToken:
    """The KL at each scored token, over the whole vocabulary. It is computed a chunk of tokens at a time."""
    vocab = min(x.decoder.arch.vocab_size for x in (student, teacher))  # a family's models differ in their padding

    def compare(own: Logits, other: Logits) -> PerToken:
        own, other = (capped(x[..., :vocab], y.decoder.arch.logit_cap) for x, y in ((own, student), (other, teacher)))
        return losses.distillation_loss(own, other, loss_type=loss_type, temperature=temperature)

    own, other = ((x.hidden, x.decoder.head()) for x in (student, teacher))
    return compare_logits(compare, own, other, student.scored_count)
