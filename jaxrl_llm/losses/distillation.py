"""The KL between a student's and a teacher's next-token distributions: whole, or from the sampled token."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_llm.losses.inputs import LossInputs, PerToken, bounded_exp, check_same_shape


def distillation_loss(
    logits: Float[Array, "*tokens vocab"],
    teacher_logits: Float[Array, "*tokens vocab"],
    *,
    loss_type: str = "forward_kl",
    temperature: float = 1.0,
) -> Float[Array, "*tokens"]:
    """Each token's KL between the distributions of the student's `logits` and of `teacher_logits`, at `temperature`.

    The `loss_type` `forward_kl` is KL(teacher || student), and `reverse_kl` is KL(student || teacher).
    """
    if loss_type not in ("forward_kl", "reverse_kl"):
        raise ValueError(f"Unknown loss_type {loss_type!r}; choose from ('forward_kl', 'reverse_kl').")
    check_same_shape(logits=logits, teacher_logits=teacher_logits)
    student = jax.nn.log_softmax(logits.astype(jnp.float32) / temperature)
    teacher = jax.nn.log_softmax(jax.lax.stop_gradient(teacher_logits).astype(jnp.float32) / temperature)
    p, q = (teacher, student) if loss_type == "forward_kl" else (student, teacher)
    possible = p > -jnp.inf
    return (jnp.exp(p) * (jnp.where(possible, p, 0.0) - jnp.where(possible, q, 0.0))).sum(-1)


def sampled_distillation_loss(inputs: LossInputs, teacher_logprobs: PerToken) -> PerToken:
    """Estimates KL(student || teacher) from the sampled tokens of `inputs` alone. It is 0 at masked tokens.

    The loss is `ratio * stop_gradient(logprobs - teacher_logprobs)`, where `ratio` is `exp(logprobs - old_logprobs)`.
    Over the tokens that the old policy samples, its mean and its mean gradient are those of the KL at that position.
    """
    check_same_shape(logprobs=inputs.logprobs, teacher_logprobs=teacher_logprobs)
    inputs = inputs.zero_masked()
    gap = jax.lax.stop_gradient(inputs.logprobs - jnp.where(inputs.mask, teacher_logprobs, 0.0))
    return bounded_exp(inputs.logprobs - inputs.old_logprobs) * gap
