"""Reads a Hugging Face `config.json`, and refuses by name what the decoder would compute unlike transformers."""

import math
from typing import Any

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import ModelConfig, Scorer
from jaxrl_llm.models.hf.families import FAMILIES, MULTIMODAL
from jaxrl_llm.models.hf.families.family import FULL, LINEAR, SLIDING, Family, HfConfig, size, unsupported
from jaxrl_llm.models.ops import ACTIVATIONS
from jaxrl_llm.models.rope import ProportionalRope, Rope

_ROPE_TYPES = ["default", "linear", "llama3", "yarn"]
# Fields that change what a model computes, and the one value of each that the decoder implements.
_IMPLEMENTED: dict[str, Any] = {
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "per_layer_config": {},
    "linear_use_gate": True,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}


def read_architecture(config: HfConfig) -> ModelConfig:
    config = text_config(config)
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise unsupported("model_type", config.get("model_type"), [*FAMILIES, *MULTIMODAL])
    config = {**family.defaults, **config}
    config["rope_parameters"] = config.get("rope_parameters") or family.defaults.get("rope_parameters")
    _check_implemented(config, family)
    if config.get("quantization_config") is not None:
        _check_quantization(config["quantization_config"])
    field = "hidden_activation" if "hidden_activation" in family.defaults else "hidden_act"
    if (activation := config.get(field) or "silu") not in list(ACTIVATIONS):
        raise unsupported(field, activation, list(ACTIVATIONS))
    heads, layers = size(config, "num_attention_heads"), size(config, "num_hidden_layers")
    if heads % size(config, "num_key_value_heads", heads):
        raise UserError("config.json: num_attention_heads should be a multiple of num_key_value_heads.")
    types = _layer_types(config, family, layers)
    sliding = tuple(n for n, kind in enumerate(types) if kind == SLIDING)
    common: dict[str, Any] = {
        **{name: size(config, name) for name in ("vocab_size", "hidden_size", "intermediate_size")},
        "num_layers": layers,
        "num_heads": heads,
        "num_kv_heads": size(config, "num_key_value_heads", heads),
        "head_dim": size(config, "head_dim", size(config, "hidden_size") // heads),
        "max_positions": size(config, "max_position_embeddings"),
        "norm_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        "activation": activation,
        "tied_head": bool(config.get("tie_word_embeddings")),
        "rope": _rope(config, family, FULL) if FULL in types else None,
        "sliding_rope": _rope(config, family, SLIDING) if sliding else None,
        "sliding_layers": sliding,
        "window": size(config, "sliding_window") if sliding else 0,
        "scorer": _scorer(config, family),
    }
    return ModelConfig(**common | family.features(config | {"layer_types": types, "head_dim": common["head_dim"]}))


def text_config(config: HfConfig) -> dict[str, Any]:
    """The config of a multimodal model's language model, as if that had been saved alone. Any other is unchanged."""
    if not (text_type := MULTIMODAL.get(str(config.get("model_type")))):
        return dict(config)
    if not isinstance(config.get("text_config") or {}, dict):
        raise UserError("config.json: text_config should be an object.")
    shared = ("dtype", "torch_dtype", "eos_token_id", "quantization_config", "tie_word_embeddings", "id2label")
    text = {**(config.get("text_config") or {}), **{x: config[x] for x in shared if config.get(x) is not None}}
    kind = "sequence" if "ForSequenceClassification" in str(config.get("architectures")) else "token"
    return text | {"model_type": text_type, "architectures": [_classes(FAMILIES[text_type])[kind]]}


def with_scorer(config: HfConfig, scorer: Scorer | None) -> dict[str, Any]:
    """`config`, changed so that `read_architecture` finds `scorer` in it, and transformers the same head."""
    stale = ("num_labels", "id2label", "label2id", "problem_type", "reward_token_id", "step_separator")
    fields = {name: value for name, value in config.items() if name not in stale}
    fields["architectures"] = [_classes(FAMILIES[config["model_type"]])[scorer.kind if scorer else "token"]]
    match scorer:
        case Scorer("sequence"):
            fields |= {"pad_token_id": scorer.token_id, "id2label": {"0": "reward"}, "label2id": {"reward": 0}}
        case Scorer("steps"):
            fields |= {"id2label": {"0": "wrong", "1": "right"}, "label2id": {"wrong": 0, "right": 1}}
            fields["step_separator"] = scorer.separator
        case Scorer("token"):
            fields["reward_token_id"] = scorer.token_id
    return fields


def _scorer(config: HfConfig, family: Family) -> Scorer | None:
    classes = {kind: [name] for kind, name in _classes(family).items()}
    named = config.get("architectures") or classes["token"]
    if family.hf_alias and isinstance(named, list):
        named = [str(name).replace(f"{family.hf_alias}For", f"{family.hf_name}For") for name in named]
    labels = config.get("num_labels") or len(config.get("id2label") or ())
    for kind, supported in (("sequence", 1), ("steps", 2)):
        if named == classes[kind] and labels not in (0, supported):
            raise unsupported("the number of labels", labels, [supported])
    if named == classes["sequence"]:
        return Scorer("sequence", config.get("pad_token_id"))
    if named == classes["steps"]:
        return Scorer("steps", separator=str(config.get("step_separator", "\n")))
    if named != classes["token"]:
        raise unsupported("architectures", named, [name for (name,) in classes.values()])
    if (token := config.get("reward_token_id")) is not None and token not in range(config["vocab_size"]):
        raise UserError(f"config.json: reward_token_id should be a token's number, not {token!r}.")
    return None if token is None else Scorer("token", token)


def _classes(family: Family) -> dict[str, str]:
    scorers = family.hf_scorer_name or family.hf_name
    return {
        "token": f"{family.hf_name}ForCausalLM",
        "sequence": f"{scorers}ForSequenceClassification",
        "steps": f"{scorers}ForTokenClassification",
    }


def _layer_types(config: HfConfig, family: Family, layers: int) -> list[str]:
    types = config.get("layer_types")
    supported = [FULL] + [SLIDING] * bool(family.slides) + [LINEAR] * bool(family.recurs)
    if config.get("use_sliding_window") and not family.slides:
        raise unsupported("use_sliding_window", True, [False])
    if types is None:
        slides = family.slides if config.get("sliding_window") is not None else None
        is_other, other = (family.recurs, LINEAR) if family.recurs else (slides, SLIDING)
        return [other if is_other and is_other(config, n) else FULL for n in range(layers)]
    if not isinstance(types, list) or len(types) != layers:
        raise UserError(f"config.json: layer_types should be a list of {layers}, one for each layer.")
    for kind in (kind for kind in types if kind not in supported):
        raise unsupported("layer_types", kind, supported)
    if set(types) == {LINEAR}:
        raise UserError(f"config.json: layer_types should have at least one {FULL}.")
    return types


def _rope(config: HfConfig, family: Family, layer_type: str) -> Rope:
    """Reads `rope_parameters`, which may be by layer type, or the older `rope_theta` and `rope_scaling`."""
    theta, scaling, given = config.get("rope_theta"), config.get("rope_scaling"), config.get("rope_parameters") or {}
    try:
        if not family.sliding_theta:
            given = scaling or given
            if FULL in given or SLIDING in given:
                raise unsupported("rope_parameters", "by layer type", ["one for all layers"])
        elif set(given) - {FULL, SLIDING}:  # transformers would ignore it, in silence
            raise unsupported("rope_parameters", "for all layers", [f"one for {FULL} and one for {SLIDING}"])
        elif layer_type == SLIDING:
            given = given.get(SLIDING) or {}
            theta = given.get("rope_theta") or family.sliding_theta(config)
        else:
            given = (given.get(FULL) or {}) | (scaling or {})
        rope = {name: value for name, value in given.items() if value is not None}
        theta = float(rope.get("rope_theta") or theta or 10000.0)
        if family.sliding_theta and rope.get("rope_type") == "proportional":
            share = float(rope.pop("partial_rotary_factor", 1))
            found: Rope = ProportionalRope(theta, "proportional", float(rope.get("factor", 1)), share=share)
        else:
            found = _scaled_rope(config, theta, rope)
        _check_implemented(rope, family)
        if found.factor <= 0 or found.theta <= 0:
            raise ValueError("its factor and its rope_theta should be above 0")
        return found
    except UserError:
        raise
    except KeyError as missing:
        raise UserError(f"config.json: rope_scaling lacks {missing}.") from None
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"config.json: can't read its rope_parameters or rope_scaling: {error}.") from None


def _scaled_rope(config: HfConfig, theta: float, rope: HfConfig) -> Rope:
    field, longest = "original_max_position_embeddings", config["max_position_embeddings"]
    kind, original = rope.get("rope_type", rope.get("type", "default")), config.get(field) or rope.get(field, longest)
    match kind:
        case "default":
            return Rope(theta)
        case "linear":
            return Rope(theta, kind, float(rope["factor"]))
        case "llama3":
            turns = float(rope["low_freq_factor"]), float(rope["high_freq_factor"])
            return Rope(theta, kind, float(rope["factor"]), int(original), *turns)
        case "yarn":
            factor = float(rope.get("factor", longest / original))
            growth = 0.1 * math.log(max(factor, 1))
            own, overall = rope.get("mscale"), rope.get("mscale_all_dim")
            amplitude = (1 + growth * own) / (1 + growth * overall) if own and overall else 1 + growth
            turns = float(rope.get("beta_slow") or 1), float(rope.get("beta_fast") or 32)
            amplitude = float(rope.get("attention_factor", amplitude))
            return Rope(theta, kind, factor, int(original), *turns, amplitude, bool(rope.get("truncate", True)))
    raise unsupported("rope_scaling's rope_type", kind, _ROPE_TYPES)


def _check_implemented(fields: HfConfig, family: Family) -> None:
    """A family implements the fields that it has a default for."""
    for field, implemented in _IMPLEMENTED.items():
        if field not in family.defaults and fields.get(field) not in (None, implemented):
            raise unsupported(field, fields[field], [implemented])


def _check_quantization(fields: Any) -> None:
    """Only MXFP4 and FP8 checkpoints can be read, and both become bfloat16."""
    method, block = (fields.get(x) if isinstance(fields, dict) else None for x in ("quant_method", "weight_block_size"))
    if method not in ("mxfp4", "fp8"):
        raise unsupported("quantization_config's quant_method", method, ["mxfp4", "fp8"])
    is_pair = isinstance(block, list) and len(block) == 2 and all(isinstance(x, int) and x > 0 for x in block)
    if block is not None and not is_pair:
        raise UserError(f"config.json: weight_block_size should be two positive integers, not {block!r}.")
