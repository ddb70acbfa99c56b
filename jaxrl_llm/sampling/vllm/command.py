"""The command of a vLLM server that a run, or its launcher, starts."""

import shlex

from jaxrl_llm.errors import UserError

FITTING_LENGTH = -1  # vLLM takes the model's context, or as much of it as its KV cache holds
START_SECONDS = 1800  # a first start compiles the model and captures CUDA graphs


def serve_command(
    python: str, model: str, dtype: str, longest: int, gpus: int, memory: float, flags: str, router_replay: bool
) -> list[str]:
    """The whole command except its host and port. The user's flags come last, so they override ours."""
    words = [python, "-m", "jaxrl_llm.cli", "serve", model, "--skip-load", "--tensor-parallel-size", str(gpus or 1)]
    words += ["--dtype", dtype, "--max-model-len", str(longest)]
    if memory:
        words += ["--gpu-memory-utilization", str(memory)]
    return words + ["--enable-return-routed-experts"] * router_replay + shlex.split(flags)


def check_vllm_temperature(key: str, temperature: float) -> None:
    """vLLM refuses a temperature above its range, and silently raises one below it."""
    low, high = 0.01, 2.0
    if temperature and not low <= temperature <= high:
        raise UserError(
            f"{key}={temperature:g}: vLLM samples only from {low:g} to {high:g}. Change it, or set rollout.backend=jax."
        )


def check_vllm_processor(processor: object) -> None:
    if processor:
        raise UserError(
            "vLLM can't run a logits processor, which is a JAX function. Leave it out, or sample with JAX: "
            "rollout.backend=jax, or a JaxSampler."
        )
