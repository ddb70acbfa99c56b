"""The flags of the commands that take a config."""

import argparse
from collections.abc import Collection, Sequence

from ml_collections import FrozenConfigDict

from jaxrl_llm.config.flags import parse_flags, split_flags
from jaxrl_llm.config.loading import bundled_configs, get_config, override
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.errors import UserError

# Those of `generate` and `eval`. Each is short for a config key.
_SHORT = {
    "--data": ("data.eval", "as data.train: files, a hub id or a built-in task"),
    "--reward": ("reward.functions", "comma-separated, as in training"),
    "--agent": ("agent.function", "your own agent, as file.py:function"),
    "--samples": ("eval.samples", "replies for each prompt"),
    "--temperature": ("eval.temperature", "by default 1, but greedy for a single sample of each row"),
    "--top-k": ("rollout.top_k", "0 is off"),
    "--top-p": ("rollout.top_p", "1 is off"),
    "--min-p": ("rollout.min_p", "0 is off"),
    "--stop": ("rollout.stop", "a string that ends a reply, or a JSON list of them"),
    "--max-new-tokens": ("eval.max_new_tokens", "the longest reply"),
    "--max-prompt-tokens": ("data.max_prompt_tokens", "longer prompts are dropped and counted"),
    "--max-rows": ("eval.max_rows", "use only the first rows"),
    "--seed": ("seed", "seeds every sampled token"),
    "--urls": ("rollout.urls", "vLLM servers, which are sent the model's weights"),
}


def make_parser(
    command: str, description: str | None, samples: bool = False, only: Collection[str] = _SHORT
) -> argparse.ArgumentParser:
    more = "--config=NAME_OR_FILE and --config.KEY=VALUE work as in training."
    parser = argparse.ArgumentParser(f"jaxrl-llm {command}", description=description, epilog=more, allow_abbrev=False)
    if samples:
        parser.add_argument("model", nargs="?", default="", help="a hub id, a folder, a PEFT adapter or RUN/STEP")
        for flag, (key, text) in ((flag, _SHORT[flag]) for flag in only):
            parser.add_argument(flag, dest=key, metavar="VALUE", help=f"{text} ({key})")
    return parser


def read_flags(parser: argparse.ArgumentParser, flags: Sequence[str]) -> argparse.Namespace:
    """With the config's name as `config`, and the keys that any flag sets as `values`."""
    long, short = split_flags(flags)
    args = parser.parse_args(short)
    args.config, args.values = parse_flags(long)
    args.values |= {key: value for key, _ in _SHORT.values() if (value := vars(args).get(key)) is not None}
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
