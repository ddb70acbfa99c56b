"""Serves a model over OpenAI's API with the JAX sampler. Without --backend jax, the command starts vLLM."""

import argparse
import sys
from collections.abc import Sequence

from jaxrl_llm.errors import UserError
from jaxrl_llm.vllm_plugin.serve import api_keys, is_loopback, serve

_SAMPLING_FLAGS = ("--temperature", "--top-k", "--top-p", "--min-p", "--stop", "--max-new-tokens", "--seed")
_REPLY_TOKENS = 1024


def main(flags: Sequence[str]) -> None:
    chooser = argparse.ArgumentParser("jaxrl-llm serve", add_help=False, allow_abbrev=False)
    chooser.add_argument("--backend", choices=("vllm", "jax"), default="vllm")
    chosen, others = chooser.parse_known_args(flags)
    (serve if chosen.backend == "vllm" else _with_jax)(others)


def _with_jax(flags: Sequence[str]) -> None:
    from jaxrl_llm.cli.flags import make_parser, read_flags
    from jaxrl_llm.config.loading import get_config, override
    from jaxrl_llm.config.validation import resolve

    parser = make_parser("serve --backend jax", __doc__, _SAMPLING_FLAGS)
    parser.add_argument("--host", default="127.0.0.1", help="any but a loopback address needs a key")
    parser.add_argument("--port", type=int, default=8000, help="0 is any that is free")
    parser.add_argument("--api-key", nargs="+", help="as VLLM_API_KEY, but visible to other users")
    args = read_flags(parser, flags)
    if not args.model:
        parser.error("name a model: a hub id, a folder, a PEFT adapter or RUN/STEP")
    if not ((keys := api_keys(args.api_key)) or is_loopback(args.host)):
        raise UserError(f"--host {args.host} would let anyone use the model. Set VLLM_API_KEY to a secret.")
    values = {"rollout.backend": "jax", "eval.temperature": "1"} | args.values | {"model.name": args.model}
    config = resolve(override(get_config(args.config), values), training=False)

    from jaxrl_llm.parallel.compilation import enable_compilation_cache
    from jaxrl_llm.rollouts.endpoint.server import Endpoint
    from jaxrl_llm.rollouts.endpoint.serving import serve_model
    from jaxrl_llm.run.inference import SamplingParts

    (endpoint := Endpoint(args.model, args.host, args.port)).listen()
    enable_compilation_cache()
    parts = SamplingParts(config)
    context = parts.source.arch.max_positions
    sampling = parts.sampling(config.eval.max_new_tokens or min(_REPLY_TOKENS, context // 2))
    longest = parts.limits.of_prompts(sampling.max_new_tokens, "--max-new-tokens").tokens
    parts.sampler.update_weights(parts.policy.load(), 0)
    print(f"Serving at {endpoint.url}. The first request compiles, and takes longer.", file=sys.stderr, flush=True)
    serve_model(endpoint, keys, parts.sampler, parts.encoder, sampling, longest, config.seed)
