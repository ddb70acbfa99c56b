"""Checks that a server samples from the same model that the trainer trains."""

import statistics
from collections.abc import Sequence
from typing import Any

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.hf.config import read_architecture
from jaxrl_llm.sampling.vllm.server import ServerInfo, Unsuitable


def check_info(info: ServerInfo, arch: ModelConfig, longest: int) -> None:
    """Checks a server whenever it joins. `longest` is the most tokens that a prompt and its completion can have."""
    if info.config.get("quantization_config"):
        raise Unsuitable(
            f"it was built for a quantised checkpoint ({info.quantization}), and the trainer sends unquantised "
            "weights. Start it with `jaxrl-llm serve`, on the model that model.name names"
        )
    try:
        theirs = read_architecture(info.config)
    except UserError as error:
        raise Unsuitable(f"it serves another model than model.name: {str(error).rstrip('.')}") from None
    if differences := theirs.differences(arch):
        raise Unsuitable(
            f"it serves another model than model.name, so its logprobs can't match: {'; '.join(differences)}"
        )
    for field, assumed in _assumed(info.config["model_type"], arch.num_layers).items():
        if (value := info.config.get(field)) not in (None, assumed):
            raise Unsuitable(f"vLLM ignores the model's {field} {value}, and takes {assumed}. Set rollout.backend=jax")
    if info.logprobs_mode != "processed_logprobs":
        raise Unsuitable(
            f"with --logprobs-mode {info.logprobs_mode} its logprobs ignore the temperature. Leave that flag out"
        )
    if info.max_model_len < longest:
        raise Unsuitable(too_short(info, longest))


def _assumed(model_type: str, layers: int) -> dict[str, Any]:
    """Fields of config.json that transformers and the trainer read, and vLLM does not."""
    match model_type:
        case "qwen3_5_text" | "qwen3_5_moe_text" | "olmo_hybrid":
            return {"attention_bias": False}
        case "deepseek_v3" | "glm4_moe_lite":
            mlps = {"mlp_layer_types": ["dense"] + ["sparse"] * (layers - 1)} if model_type == "glm4_moe_lite" else {}
            return {"attention_bias": False, "rope_interleave": True, **mlps}
        case "gpt_oss":
            types = (["sliding_attention", "full_attention"] * layers)[:layers]
            return {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "layer_types": types}
    return {}


def too_short(info: ServerInfo, longest: int) -> str:
    return (
        f"its length limit is {info.max_model_len} tokens, and a prompt and its completion may have {longest}. "
        "Raise its --max-model-len or its memory, or lower data.max_prompt_tokens or max_new_tokens"
    )


def check_gaps(url: str, info: ServerInfo, gaps: Sequence[float], tolerance: float, trainer_dtype: str) -> None:
    """`gaps` are absolute differences between the server's logprobs and the trainer's, with equal weights."""
    if (gap := statistics.fmean(gaps)) <= tolerance:
        return
    if info.quantization:
        cause = f"the server quantises the weights ({info.quantization})"
    elif info.kv_cache_dtype not in ("auto", info.dtype):
        cause = f"the server's KV cache is {info.kv_cache_dtype}"
    elif {info.dtype, trainer_dtype} != {"float32"} and gap < 0.3:
        cause = f"rounding: the server computes in {info.dtype}, and the trainer in {trainer_dtype}"
    else:
        cause = "a flag of the server's that changes the model or its logits, such as a logits processor"
    raise UserError(
        f"With the same weights, the logprobs of the vLLM server at {url} differ from the trainer's by {gap:.3g} on "
        f"average, over rollout.logprob_tolerance={tolerance:g}. The likely cause is {cause}. "
        "Remove the cause, or raise the tolerance to accept it."
    )
