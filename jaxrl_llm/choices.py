"""The choices that a config makes among losses and adapters, and the published methods as presets of them.

They are apart from the code that acts on them, so that `--help` and a config's mistakes don't wait for JAX's import.
"""

import dataclasses
import types

ADVANTAGES = ("group", "centered", "leave_one_out", "gdpo", "maxrl", "whitened_returns", "gae", "none")
KL_ESTIMATORS = ("k1", "k2", "k3")
REDUCTIONS = ("token", "sequence", "constant")
CORRECTIONS = ("none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
CHOICES = {
    "surrogate": ("clipped", "cispo"),
    "ratio": ("token", "sequence_mean", "sequence_sum"),
    "kl_estimator": KL_ESTIMATORS,
    "kl_in": ("loss", "reward"),
    "reduction": REDUCTIONS,
    "correction": CORRECTIONS,
    "dppo_mask": ("none", "tv", "kl"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """The independent choices that make a method. Each field is the config key `loss.<field>`."""

    advantage: str = "group"
    surrogate: str = "clipped"
    ratio: str = "token"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float = 0.0
    beta: float = 0.0
    kl_estimator: str = "k3"
    kl_in: str = "loss"
    kl_times_ratio: bool = True
    entropy_bonus: float = 0.0
    reduction: str = "token"
    correction: str = "none"
    correction_floor: float = 0.0
    correction_cap: float = 2.0
    dppo_mask: str = "none"
    dppo_delta: float = 0.2
    score_centering: int = 0

    def __post_init__(self) -> None:
        for field, choices in CHOICES.items():
            if getattr(self, field) not in choices:
                raise ValueError(f"Unknown {field} {getattr(self, field)!r}; choose from {choices}.")
        if self.score_centering and (self.ratio != "token" or self.correction.startswith("sequence")):
            raise ValueError("score_centering goes token by token, so it takes no sequence's ratio or correction.")
        if self.advantage not in ADVANTAGES and ":" not in self.advantage:
            raise ValueError(f"Unknown advantage {self.advantage!r}; choose from {ADVANTAGES}, or file.py:function.")


PRESETS = types.MappingProxyType(
    {
        "grpo": Objective(),
        "rloo": Objective(advantage="leave_one_out", ratio="sequence_sum", kl_estimator="k1", kl_in="reward"),
        "dapo": Objective(clip_high=0.28),
        "dr_grpo": Objective(advantage="centered", reduction="constant"),
        "gspo": Objective(ratio="sequence_mean", clip_low=3e-4, clip_high=4e-4, reduction="sequence"),
        "cispo": Objective(surrogate="cispo", clip_low=1.0, clip_high=4.0),
        "dppo": Objective(surrogate="cispo", clip_low=1.0, clip_high=19.0, correction_cap=20.0, dppo_mask="tv"),
        "reinforce_pp": Objective(advantage="whitened_returns", kl_estimator="k1", kl_in="reward"),
        "ppo": Objective(advantage="gae", kl_estimator="k1", kl_in="reward"),
    }
)

# The kinds of loss on preference pairs.
WITH_REFERENCE = ("sigmoid", "robust", "ipo", "hinge", "bco_pair", "apo_zero", "apo_down", "sigmoid_norm")
WITHOUT_REFERENCE = ("simpo", "orpo", "cpo")
SMOOTHED = ("sigmoid", "robust", "sigmoid_norm", "simpo", "cpo")

# The projections that LoRA can adapt.
PROJECTIONS = (
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "a_proj", "b_proj", "g_proj"),  # of delta nets
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),  # of latent attention
    *("gate_up_proj", "per_layer_input_gate", "per_layer_projection"),
)
