"""The flags of the commands that take a config."""

import argparse
from collections.abc import Collection, Sequence

from ml_collections import FrozenConfigDict

from jaxrl_llm.config.flags import split_flags
from jaxrl_llm.config.loading import bundled_configs, get_config, override
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.errors import UserError

# The flags of the commands that sample. Each is short for a config key.
SAMPLING_FLAGS = {
    "--data": ("data.eval", "the prompts: files, a hub id or a built-in task"),
    "--reward": ("reward.functions", "comma-separated rewards, as in training"),
    "--agent": ("agent.function", "your own agent, as file.py:function"),
    "--samples": ("eval.samples", "the number of completions for each prompt"),
    "--temperature": ("eval.temperature", "by default greedy for one sample, and 1 for more"),
    "--top-k": ("rollout.top_k", "sample only from the k likeliest tokens; 0 is off"),
    "--top-p": ("rollout.top_p", "sample only from the likeliest tokens with this total probability; 1 is off"),
    "--min-p": ("rollout.min_p", "leave out tokens below this share of the top probability; 0 is off"),
    "--stop": ("rollout.stop", "a string that ends a completion, or a JSON list of them"),
    "--max-new-tokens": ("eval.max_new_tokens", "the most tokens in a completion"),
    "--max-prompt-tokens": ("data.max_prompt_tokens", "longer prompts are dropped and counted"),
    "--max-rows": ("eval.max_rows", "use only this many rows"),
    "--seed": ("seed", "seeds every sampled token"),
    "--urls": ("rollout.urls", "vLLM servers, which are sent the model's weights"),
}


def make_parser(command: str, description: str | None, sampling: Collection[str] = ()) -> argparse.ArgumentParser:
    """A command that samples names the `SAMPLING_FLAGS` that it takes, and gets a `model` argument too."""
    more = "--config=NAME_OR_FILE and --config.KEY=VALUE work as in training."
    parser = argparse.ArgumentParser(f"jaxrl-llm {command}", description=description, epilog=more, allow_abbrev=False)
    if sampling:
        parser.add_argument("model", nargs="?", default="", help="a hub id, a folder, a PEFT adapter or RUN/STEP")
        for flag in sampling:
            key, text = SAMPLING_FLAGS[flag]
            parser.add_argument(flag, dest=key, metavar="VALUE", help=f"{text} ({key})")
    return parser


def read_flags(parser: argparse.ArgumentParser, flags: Sequence[str]) -> argparse.Namespace:
    """Adds `config`, which is the config's name, and `values`, which are the keys that any flag sets."""
    name, values, others = split_flags(flags)
    args = parser.parse_args(others, argparse.Namespace(config=name, values=values))
    args.values |= {key: value for key, _ in SAMPLING_FLAGS.values() if (value := vars(args).get(key)) is not None}
    return args


def training_config(args: argparse.Namespace) -> FrozenConfigDict:
    if not args.config:
        raise UserError(f"--config is required: a .py or .yaml file, or one of {', '.join(bundled_configs())}.")
    return resolve(override(get_config(args.config), args.values))


def sampling_config(args: argparse.Namespace) -> FrozenConfigDict:
    values = args.values | ({"model.name": args.model} if args.model else {})
    if not args.config and not values.keys() >= {"model.name", "data.eval"}:
        raise UserError("Sampling needs a MODEL and --data, or a --config that names them.")
    # As in a run's evaluation, training's top-k, top-p and min-p don't apply.
    implied = {"rollout.top_k": "0", "rollout.top_p": "1", "rollout.min_p": "0"}
    implied |= {} if args.config else {"reward.functions": ""}
    implied |= {"rollout.backend": "vllm"} if values.get("rollout.urls") else {}
    config = override(get_config(args.config), implied | values)
    if config.eval.samples > 1 and "eval.temperature" not in values:
        config.eval.temperature = config.eval.temperature or 1.0
    return resolve(config, training=False)
