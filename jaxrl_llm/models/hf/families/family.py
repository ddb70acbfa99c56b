"""What a family's entry holds, and readers of the fields that several families share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import Delta, Experts, ModelConfig

HfConfig = Mapping[str, Any]
Features = dict[str, Any]  # fields of a ModelConfig
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


@dataclasses.dataclass(frozen=True)
class Family:
    hf_name: str  # how its classes in transformers begin
    defaults: HfConfig  # what transformers assumes for fields that a config.json leaves out
    features: Callable[[HfConfig], Features]  # its config has those defaults, and `layer_types`
    slides: Callable[[HfConfig, int], bool] | None = None  # whether a layer slides, unless `layer_types` says
    recurs: Callable[[HfConfig, int], bool] | None = None  # whether a layer is a delta net, unless `layer_types` says
    sliding_theta: Callable[[HfConfig], float] | None = None  # if sliding layers have a RoPE of their own
    hf_scorer_name: str = ""  # where its reward models' classes begin otherwise
    hf_alias: str = ""  # how a config may name its classes too
    # Whether its files may hold such a tensor, which isn't computed with. An export keeps those.
    is_unused: Callable[[HfConfig, ModelConfig, str], bool] = lambda config, arch, name: False


def size(config: HfConfig, field: str, default: int | None = None, least: int = 1) -> int:
    value = default if config.get(field) is None else config[field]
    if not isinstance(value, int) or value < least:
        wanted = "a positive integer" if least else "0 or a positive integer"
        raise UserError(f"config.json: {field} should be {wanted}, not {value!r}.")
    return value


def number(config: HfConfig, field: str) -> float:
    if not (isinstance(value := config.get(field), int | float) and value > 0):
        raise UserError(f"config.json: {field} should be a positive number, not {value!r}.")
    return float(value)


def unsupported(field: str, value: object, supported: list[Any]) -> UserError:
    return UserError(f"config.json: {field} {value!r} is not supported. Supported: {', '.join(map(str, supported))}.")


def require(config: HfConfig, field: str, *supported: Any) -> None:
    if config.get(field) not in (None, *supported):
        raise unsupported(field, config[field], list(supported))


def layers_of(config: HfConfig, kind: str) -> list[int]:
    return [n for n, own in enumerate(config["layer_types"]) if own == kind]


def rope_fields(config: HfConfig) -> HfConfig:
    """The RoPE's fields, for a family with one RoPE. A field given twice has the value that transformers takes."""
    outer = {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if name in config}
    return outer | (config.get("rope_scaling") or config.get("rope_parameters") or {})


def biases(config: HfConfig) -> Features:
    return dict.fromkeys(("qkv_bias", "output_bias"), bool(config.get("attention_bias")))


def partial_rope(config: HfConfig) -> Features:
    field, share = "partial_rotary_factor", rope_fields(config).get("partial_rotary_factor") or 1.0
    if not (isinstance(share, int | float) and 0 < share <= 1 and int(share * config["head_dim"]) % 2 == 0):
        raise UserError(f"config.json: {field} {share!r} should leave an even part of a head.")
    return {"rotary_share": float(share)}


def experts(config: HfConfig, counted_in: str, normalize: bool, active_in: str = "num_experts_per_tok") -> Experts:
    count, active = size(config, "num_local_experts", size(config, counted_in)), size(config, active_in)
    if active > count:
        raise UserError(f"config.json: {active_in} is {active}, and there are only {count} experts.")
    return Experts(count, active, normalize)


def delta_net(config: HfConfig, **options: Any) -> Delta:
    fields = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    key_heads, value_heads, key_dim, value_dim, taps = (size(config, f"linear_{field}") for field in fields)
    if value_heads % key_heads:
        raise UserError("config.json: linear_num_value_heads should be a multiple of linear_num_key_heads.")
    for field in ("hidden_act", "output_gate_type"):  # of the convolution, and of the norm after the recurrence
        require(config, field, "silu", "swish")
    return Delta(key_heads, value_heads, key_dim, value_dim, taps, **options)
