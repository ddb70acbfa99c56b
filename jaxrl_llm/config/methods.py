"""The methods, and the loss types of each. The first is its default."""

from typing import Any

from jaxrl_llm.choices import PRESETS, SMOOTHED, WITH_REFERENCE, WITHOUT_REFERENCE

ONLINE_PAIRS = {"online_dpo": "sigmoid", "online_ipo": "ipo"}  # and DPO's loss that each uses
LOSS_TYPES = {
    "online": (*PRESETS, *ONLINE_PAIRS),
    "sft": ("sft",),
    "dpo": WITH_REFERENCE + WITHOUT_REFERENCE,
    "kto": ("kto", "bco"),
    "distill": ("forward_kl", "reverse_kl"),
    "reward_model": ("bradley_terry", "classifier", "process"),
}

# The defaults of `loss` keys, by method or loss type. They are TRL's, except that simpo has no SFT term, as published.
OFFLINE_DEFAULTS: dict[str, dict[str, Any]] = {
    "dpo": {"beta": 0.1, "reduction": "sequence"},
    "kto": {"beta": 0.1, "reduction": "sequence"},
    **{name: {"beta": 0.1, "reduction": "sequence"} for name in ONLINE_PAIRS},
    "cpo": {"sft_weight": 1.0},
    "orpo": {"sft_weight": 1.0, "sft_on_prompt": True},
}

# The `loss` keys that each loss type reads. The policy gradients are not listed.
_REDUCED, _PAIRED = ("reduction", "constant_length"), ("beta", "sft_weight", "sft_on_prompt")
OFFLINE_KEYS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("sft", "classifier", "process"), _REDUCED),
    **dict.fromkeys(LOSS_TYPES["dpo"], _PAIRED),
    **dict.fromkeys(SMOOTHED, (*_PAIRED, "label_smoothing")),
    "simpo": (*_PAIRED, "label_smoothing", "simpo_gamma"),
    **dict.fromkeys(LOSS_TYPES["kto"], ("beta", "desirable_weight", "undesirable_weight")),
    **dict.fromkeys(LOSS_TYPES["distill"], (*_REDUCED, "temperature", "sft_weight")),
    "bradley_terry": ("center_weight",),
    "online_dpo": ("beta", "sft_weight", "mask_truncated", "label_smoothing"),
    "online_ipo": ("beta", "sft_weight", "mask_truncated"),
}
