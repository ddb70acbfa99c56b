"""Pure-function losses and their parts: arrays in, arrays out, under `jit`, `grad` and `vmap`."""

from jaxrl_llm.choices import PRESETS, Objective
from jaxrl_llm.losses.advantages import (
    gae,
    gdpo_advantages,
    group_advantages,
    leave_one_out_advantages,
    maxrl_advantages,
    whiten,
    whitened_returns,
)
from jaxrl_llm.losses.correction import dppo_mask, sampler_correction, score_centering
from jaxrl_llm.losses.distillation import distillation_loss, sampled_distillation_loss
from jaxrl_llm.losses.inputs import LossInputs
from jaxrl_llm.losses.kl import kl_estimate
from jaxrl_llm.losses.objective import grpo_loss, policy_loss, rloo_loss
from jaxrl_llm.losses.preference import bradley_terry_loss, dpo_loss, kto_loss
from jaxrl_llm.losses.reduction import reduce_loss, sequence_mean, sequence_sum
from jaxrl_llm.losses.surrogates import cispo_surrogate, clipped_surrogate
from jaxrl_llm.losses.value import value_loss

__all__ = [
    "PRESETS",
    "LossInputs",
    "Objective",
    "bradley_terry_loss",
    "cispo_surrogate",
    "clipped_surrogate",
    "distillation_loss",
    "dpo_loss",
    "dppo_mask",
    "gae",
    "gdpo_advantages",
    "group_advantages",
    "grpo_loss",
    "kl_estimate",
    "kto_loss",
    "leave_one_out_advantages",
    "maxrl_advantages",
    "policy_loss",
    "reduce_loss",
    "rloo_loss",
    "sampled_distillation_loss",
    "sampler_correction",
    "score_centering",
    "sequence_mean",
    "sequence_sum",
    "value_loss",
    "whiten",
    "whitened_returns",
]
