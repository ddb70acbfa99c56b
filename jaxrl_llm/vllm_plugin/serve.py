"""`jaxrl-llm serve`: becomes `vllm serve`, with the plugin and the flags that training needs."""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import ipaddress
import json
import os
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from jaxrl_llm import storage
from jaxrl_llm.errors import UserError
from jaxrl_llm.vllm_plugin import NAME, wire

_FLAGS = {
    "--weight-transfer-config": json.dumps({"backend": NAME}),
    "--logprobs-mode": "processed_logprobs",  # the default ones ignore the temperature
    "--generation-config": "vllm",  # else the model's own penalties and limits apply
    # Mistral's repositories also hold their own format, which vLLM would prefer.
    **dict.fromkeys(("--config-format", "--tokenizer-mode", "--load-format"), "hf"),
    "--api-server-count": "1",  # the mirror and the lease live in that process
}
_DEFAULTS = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    "VLLM_ENGINE_READY_TIMEOUT_S": "3600",  # vLLM's default of ten minutes is too short for a large model
}
# Development mode adds routes that change the weights. The Rust front end lacks our routes and key check.
_FIXED = {"VLLM_SERVER_DEV_MODE": "0", "VLLM_USE_RUST_FRONTEND": "0", "VLLM_MAX_STOP_STRINGS": str(wire.STOP_STRINGS)}
_TEXT_MODELS = {"gemma3": "Gemma3", "gemma4": "Gemma4", "qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5Moe"}
# What transformers takes for granted, and so leaves out of a config that it makes. vLLM has to be told.
_IMPLICIT_FIELDS: dict[str, dict[str, object]] = {
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
}


def serve(flags: Sequence[str]) -> NoReturn:
    arguments = vllm_arguments(flags)
    if not importlib.util.find_spec("vllm"):
        raise UserError(
            "vLLM is not installed here. In a clone of jaxrl_llm, run: pip install '.[vllm]'. "
            "Only to talk to a model, add --backend jax."
        )
    os.environ.update(vllm_environment())  # before the hub's client is imported
    arguments += as_trained(flags[0])
    os.execv(sys.executable, [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments])


def vllm_arguments(flags: Sequence[str]) -> list[str]:
    parser = argparse.ArgumentParser(
        "jaxrl-llm serve",
        description="Starts a vLLM server that a trainer can stream weights to. Other flags go to `vllm serve`.",
        epilog="With --backend jax, the JAX sampler serves the model to OpenAI clients. That has a --help of its own.",
        allow_abbrev=False,
    )
    parser.add_argument("model", help="a folder, or a Hugging Face hub id with an optional @REVISION; it comes first")
    parser.add_argument("--host", default="127.0.0.1", help="any but a loopback address needs VLLM_API_KEY")
    parser.add_argument("--api-key", "--api_key", nargs="+", help="as VLLM_API_KEY, but visible to other users")
    parser.add_argument("--skip-load", action="store_true", help="read no weights; the trainer sends its own anyway")
    ours, others = parser.parse_known_args(flags)
    if flags[0] != ours.model:
        parser.error("the model comes first, before any flag")
    if "--grpc" in others:
        parser.error("--grpc would serve without the plugin, and without asking for the key")
    check_exposure(ours.host, ours.api_key)
    name, revision = _with_revision(ours.model)
    return [
        *("serve", name),
        *(["--revision", revision] if revision else []),
        *(word for pair in _FLAGS.items() for word in pair),
        "--disable-uvicorn-access-log",  # a line for each request is gigabytes in a long run
        *(["--load-format", "dummy"] if ours.skip_load else []),
        *others,
        *(["--api-key", *ours.api_key] if ours.api_key else []),
        *("--host", ours.host),  # last, so that what was checked is what counts
    ]


def as_trained(model: str) -> list[str]:
    """Flags that build the model that a trainer sends: the language model alone, and not quantised."""
    import huggingface_hub

    try:
        file, (name, revision) = Path(model, "config.json"), _with_revision(model)
        file = file if file.exists() else Path(huggingface_hub.hf_hub_download(name, file.name, revision=revision))
        stored = json.loads(file.read_bytes())
        config, kind = dict(stored), stored["model_type"]
        if kind in _TEXT_MODELS:
            shared = ("dtype", "torch_dtype", "tie_word_embeddings")
            config = stored["text_config"] | {x: stored[x] for x in shared if stored.get(x) is not None}
            config |= {"model_type": f"{kind}_text", "architectures": [f"{_TEXT_MODELS[kind]}ForCausalLM"]}
        if (config.get("quantization_config") or {}).get("quant_method") in ("fp8", "mxfp4"):
            del config["quantization_config"]
    except Exception:  # vLLM will say what is wrong with it
        return []
    # Nor can vLLM read OLMo hybrid's norms, under the names that transformers saves.
    flags = ["--load-format", "dummy"] if config != stored or kind == "olmo_hybrid" else []
    if flags:
        print(f"The weights of {model} are not read. They are random until a trainer sends its own.", flush=True)
    config |= _IMPLICIT_FIELDS.get(kind, {})
    if config == stored:
        return flags
    content = json.dumps({x: value for x, value in config.items() if x != "auto_map"})  # that code is not in the copy
    folder = storage.cache_folder("text_configs") / hashlib.sha256(content.encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    (own := folder / f"config.{uuid.uuid4().hex}").write_text(content)
    own.replace(folder / "config.json")  # whole, since other servers may be reading it
    return ["--hf-config-path", str(folder), *flags]


def _with_revision(model: str) -> tuple[str, str | None]:
    """A trainer's ID@REVISION, which vLLM would take for a repository's name."""
    name, _, revision = model.partition("@")
    return (model, None) if Path(model).exists() else (name, revision or None)


def vllm_environment(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Our routes load only if VLLM_PLUGINS names them, and that turns off every plugin that it doesn't name."""
    plugins = environment.get("VLLM_PLUGINS")
    if plugins is None:
        points = importlib.metadata.entry_points()
        groups = (group for group in points.groups if group.startswith("vllm.") and group != "vllm.endpoint_plugins")
        plugins = ",".join(sorted(name for group in groups for name in points.select(group=group).names))
    return {**_DEFAULTS, **environment, **_FIXED, "VLLM_PLUGINS": f"{plugins},{NAME}".lstrip(",")}


def api_keys(flag: Sequence[str] | None) -> list[str]:
    """The keys from --api-key, or else from VLLM_API_KEY, as vLLM reads them."""
    return [key for key in flag or [os.environ.get("VLLM_API_KEY", "")] if key]


def check_exposure(host: str | None, keys: Sequence[str] | None) -> None:
    if not is_loopback(host or "") and not api_keys(keys):
        raise UserError(
            f"--host {host or '0.0.0.0'} would let anyone who can reach this machine replace the weights. "
            "Set VLLM_API_KEY to a secret, here and for the trainer, or use --host 127.0.0.1."
        )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
