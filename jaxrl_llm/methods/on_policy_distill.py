"""On-policy distillation (arXiv:2306.13649): a policy gradient, plus the KL to a teacher on the sampled tokens."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxrl_llm import losses
from jaxrl_llm.data.batch import Batch, Counts, Example, Metrics, Scalar, with_values
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.losses.objective import correction_of
from jaxrl_llm.methods.distill import teacher_kl
from jaxrl_llm.methods.method import Context, Method, Reduction
from jaxrl_llm.rollouts.examples import Group
from jaxrl_llm.training.outputs import Forward


def on_policy_distill(
    policy: Method,
    *,
    objective: losses.Objective,  # the policy's, for its sampler correction
    reduce: Reduction,
    teachers: Sequence[str] = ("teacher",),  # the teachers' roles
    choose: Callable[[Row], int] = lambda row: 0,  # the index in `teachers` of a row's teacher
    add_hint: Callable[[list[Example], Row], list[Example]] | None = None,
    loss_type: str = "sampled",
    weight: float = 1.0,
    temperature: float = 1.0,  # of sampling
) -> Method:
    def prepare(groups: Sequence[Group], context: Context) -> list[Example]:
        by_group: dict[int, list[Example]] = {}
        for example in policy.examples(groups, context):
            by_group.setdefault(example.group, []).append(dataclasses.replace(example, needs_gradient=True))
        rows, examples = {group[0].group: group[0].row for group in groups}, []
        for number, role in enumerate(teachers):
            taught = {group: own for group, own in by_group.items() if choose(rows[group]) == number}
            own = shown = [example for some in taught.values() for example in some]
            if add_hint:
                shown = [x for group, some in taught.items() for x in add_hint(some, rows[group])]
            if loss_type == "sampled":
                # The teacher's distribution isn't truncated, or it would depend on which token was drawn.
                shown = [dataclasses.replace(x, kept=None) for x in shown]
                examples += with_values(own, teacher_logprobs=context.logprobs(role, shown))
            else:
                own = [dataclasses.replace(x, twin=y if add_hint else None) for x, y in zip(own, shown, strict=True)]
                examples += with_values(own, teacher=number)
        return examples

    def outputs(student: Forward, **others: Forward) -> tuple[Any, list[Any]]:
        compared = () if loss_type == "sampled" else teachers
        kls = [teacher_kl(student, others[role], loss_type, temperature) for role in compared]
        return (policy.outputs or Forward.outputs)(student), kls

    def loss(found: tuple[Any, list[Any]], batch: Batch, counts: Counts) -> tuple[Scalar, Metrics]:
        own, kls = found
        if kls:
            values = kl = jnp.select([batch.values["teacher"] == number for number in range(len(kls))], kls)
        else:
            inputs = batch.loss_inputs(own)
            kl = losses.sampled_distillation_loss(inputs, batch.values["teacher_logprobs"])
            values = kl * correction_of(inputs, objective)[0]
        total, metrics = policy.loss(own, batch, counts)
        return total + weight * reduce(values, batch, counts), metrics | batch.means({"teacher/kl": kl}, counts)

    return dataclasses.replace(policy, prepare=prepare, outputs=outputs, loss=loss, needs=(*policy.needs, "teacher"))
