"""`jaxrl-llm serve`: becomes `vllm serve`, with the plugin and the flags that training needs."""

import argparse
import importlib.metadata
import importlib.util
import ipaddress
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from jaxrl_llm.errors import UserError
from jaxrl_llm.vllm_plugin import NAME

_FLAGS = {
    "--weight-transfer-config": json.dumps({"backend": NAME}),
    "--logprobs-mode": "processed_logprobs",  # the default ones ignore the temperature
    "--generation-config": "vllm",  # else the model's own penalties and limits apply
    "--api-server-count": "1",  # the mirror and the lease live in that process
}


def serve(flags: Sequence[str]) -> NoReturn:
    arguments = vllm_arguments(flags)
    if not importlib.util.find_spec("vllm"):
        raise UserError("vLLM is not installed here. In a clone of jaxrl_llm, run: pip install '.[vllm]'")
    os.execve(sys.executable, [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments], vllm_environment())


def vllm_arguments(flags: Sequence[str]) -> list[str]:
    parser = argparse.ArgumentParser(
        "jaxrl-llm serve",
        description="Starts a vLLM server that a trainer can stream weights to. Other flags go to `vllm serve`.",
        allow_abbrev=False,
    )
    parser.add_argument("model", help="a Hugging Face hub id or folder; it comes first")
    parser.add_argument("--host", default="127.0.0.1", help="any but a loopback address needs VLLM_API_KEY")
    parser.add_argument("--api-key", "--api_key", nargs="+", help="as VLLM_API_KEY, but visible to other users")
    parser.add_argument("--skip-load", action="store_true", help="read no weights; the trainer sends its own anyway")
    ours, others = parser.parse_known_args(flags)
    if flags[0] != ours.model:
        parser.error("the model comes first, before any flag")
    check_exposure(ours.host, ours.api_key)
    return [
        *("serve", ours.model),
        *(word for pair in _FLAGS.items() for word in pair),
        "--language-model-only",  # only that part of a multimodal model is trained and sent
        *(["--load-format", "dummy"] if ours.skip_load else []),
        *others,
        *(["--api-key", *ours.api_key] if ours.api_key else []),
        *("--host", ours.host),  # last, so that what was checked is what counts
    ]


def vllm_environment(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Our routes load only if VLLM_PLUGINS names them, and that turns off every plugin that it doesn't name."""
    plugins = environment.get("VLLM_PLUGINS")
    if plugins is None:
        points = importlib.metadata.entry_points()
        groups = (group for group in points.groups if group.startswith("vllm.") and group != "vllm.endpoint_plugins")
        plugins = ",".join(sorted(name for group in groups for name in points.select(group=group).names))
    # Development mode adds routes that change the weights and take no key.
    return {**environment, "VLLM_PLUGINS": f"{plugins},{NAME}".lstrip(","), "VLLM_SERVER_DEV_MODE": "0"}


def check_exposure(host: str | None, keys: Sequence[str] | None) -> None:
    if not _is_loopback(host or "") and not any(keys or [os.environ.get("VLLM_API_KEY")]):
        raise UserError(
            f"--host {host or '0.0.0.0'} would let anyone who can reach this machine replace the weights. "
            "Set VLLM_API_KEY to a secret, here and for the trainer, or use --host 127.0.0.1."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
