"""Online DPO (arXiv:2402.04792): each group's best completion is chosen, and its worst rejected."""

import dataclasses
from collections.abc import Sequence

from jaxrl_llm import losses
from jaxrl_llm.data.batch import Batch, Counts, Example, Metrics, Scalar, with_values
from jaxrl_llm.methods.method import Context, Method, with_reference
from jaxrl_llm.rollouts.examples import Group, as_example
from jaxrl_llm.training.outputs import Outputs


def online_dpo(*, pairs: Method, mask_truncated: bool = False, several_updates: bool = False) -> Method:
    """`pairs` is the offline method whose loss is used, such as `dpo()`."""

    def prepare(groups: Sequence[Group], context: Context) -> list[Example]:
        """A tied group gives no pair. Among equal rewards the first is taken, which is as good as a random one."""
        examples = []
        for group in groups:
            usable = [x for x in group if x.reward is not None and not (mask_truncated and x.finish_reason == "length")]
            if len({episode.reward for episode in usable}) > 1:
                best, worst = (pick(usable, key=lambda episode: episode.reward or 0.0) for pick in (max, min))
                best.advantage, worst.advantage = 1.0, -1.0
                pair = [dataclasses.replace(as_example(episode), keeps_group=True) for episode in (best, worst)]
                examples += with_values(pair, label=[1, 0])
        if several_updates:
            examples = with_values(examples, old_logprobs=context.logprobs("policy", examples))
        return with_reference(examples, context)

    def loss(outputs: Outputs, batch: Batch, counts: Counts) -> tuple[Scalar, Metrics]:
        loss, metrics = pairs.loss(outputs, batch, counts)
        gap = abs(batch.values.get("old_logprobs", outputs.logprobs) - batch.values["sampler_logprobs"])
        kl = losses.kl_estimate(outputs.logprobs, batch.values["ref_logprobs"])
        return loss, metrics | batch.means({"rollout/logprob_gap": gap, "kl": kl}, counts)

    return Method(prepare=prepare, loss=loss, needs=("reference",))
