"""Online DPO (arXiv:2402.04792): each group's best reply is chosen, and its worst rejected."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_llm import losses
from jaxrl_llm.algorithms.algorithm import Algorithm, Score, Shares, Totals, token_means
from jaxrl_llm.algorithms.dpo import Dpo
from jaxrl_llm.algorithms.offline import with_reference, with_values
from jaxrl_llm.algorithms.outputs import Outputs
from jaxrl_llm.algorithms.policy_gradient import as_example
from jaxrl_llm.data.packing import Batch, Example
from jaxrl_llm.rollout.episodes import Episode


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnlineDpo:
    pairs: Dpo
    temperature: float = 1.0
    mask_truncated: bool = False
    several_updates: bool = False

    def algorithm(self) -> Algorithm:
        return Algorithm(
            prepare=self.prepare,
            outputs=lambda forward: forward["policy"].logprobs(self.temperature),
            loss=self.loss,
            needs=("reference",),
            whole_groups=True,
            temperature=self.temperature,
        )

    def prepare(self, episodes: Sequence[Episode], score: Score) -> list[Example]:
        """A tied group gives no pair. Of equals, the first is taken, and they were sampled alike."""
        examples = []
        usable = (
            e for e in episodes if e.reward is not None and not (self.mask_truncated and e.finish_reason == "length")
        )
        for _, members in itertools.groupby(usable, lambda episode: episode.group):
            group = list(members)
            best, worst = (pick(group, key=lambda episode: episode.reward or 0.0) for pick in (max, min))
            if best.reward != worst.reward:
                best.advantage, worst.advantage = 1.0, -1.0
                examples += with_values([as_example(best)], label=1, reply=1)
                examples += with_values([as_example(worst)], label=0, reply=1)
        for example, before in zip(examples, score("policy", examples) if self.several_updates else (), strict=False):
            example.values["policy"] = before
        return with_reference(examples, score)

    def loss(self, outputs: Outputs, batch: Batch, totals: Totals) -> tuple[Float[Array, ""], Shares]:
        loss, shares = self.pairs.loss(outputs, batch, totals)
        gap = abs(
            jnp.asarray(batch.values["policy"] if self.several_updates else outputs.logprobs) - batch.values["sampler"]
        )
        kl = losses.kl_estimate(outputs.logprobs, jnp.asarray(batch.values["reference"]))
        return loss, shares | token_means({"rollout/logprob_gap": gap, "kl": kl}, batch, totals)
