"""Evaluates a model on held-out rows, and prints JSON: its replies' reward and pass@k, or an offline method's loss."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxrl_llm.cli.flags import SAMPLING_FLAGS, make_parser, read_flags, sampling_config
from jaxrl_llm.config.defaults import is_set
from jaxrl_llm.config.loading import flatten, get_config, override
from jaxrl_llm.config.validation import check_values, resolve
from jaxrl_llm.errors import UserError
from jaxrl_llm.safe_text import redact

_ASK_FOR_SAMPLING = {
    *("eval.samples", "eval.temperature", "eval.max_new_tokens", "eval.pass_reward"),
    *("rollout.top_k", "rollout.top_p", "rollout.min_p", "rollout.stop", "rollout.logits_processor"),
    *("rollout.urls", "env.name", "env.tools", "agent.function", "agent.command"),
}


def main(flags: Sequence[str]) -> None:
    parser = make_parser("eval", __doc__, SAMPLING_FLAGS)
    parser.add_argument("--pass-reward", metavar="VALUE", help="the least reward that passes (eval.pass_reward)")
    args = read_flags(parser, flags)
    args.values |= {"eval.pass_reward": args.pass_reward} if args.pass_reward else {}
    check_values(flatten(config := override(get_config(args.config), args.values)))

    from jaxrl_llm.cli.processes import on_all_hosts
    from jaxrl_llm.parallel import hosts

    with on_all_hosts(config.hosts.timeout_seconds):
        results = _by_loss(args, config) or _by_rewards(args)
        if hosts.is_leader():
            print(json.dumps(results, indent=2))


def _by_loss(args: argparse.Namespace, config: ConfigDict) -> dict[str, Any] | None:
    """None if a flag asks for sampling, or the method is online. Without --config, the method is the run's."""
    from jaxrl_llm.run.inference import held_out_loss
    from jaxrl_llm.run.parts.methods import make_method
    from jaxrl_llm.run.recorded import find_run, loss_keys, still_expected

    if (is_set(config, "reward.functions") and config.reward.functions) or _ASK_FOR_SAMPLING & args.values.keys():
        return None
    run = find_run(args.model) if args.model and not (args.config or "method" in args.values) else None
    if run and run.config["method"] != "online":
        config = override(get_config(), loss_keys(run, args.model) | args.values)
    if config.method == "online" or (":" in config.method and not make_method(resolve(config), None).rows):
        return None
    return held_out_loss(resolve(config), args.model, still_expected(run, args.values) if run else {})


def _by_rewards(args: argparse.Namespace) -> dict[str, Any]:
    from jaxrl_llm.parallel import hosts
    from jaxrl_llm.rollouts.watch import no_reward
    from jaxrl_llm.run.inference import SamplingParts

    if args.model and not (args.config or "data.eval" in args.values):
        raise UserError(
            f"Give --data or --config to evaluate {redact(args.model)} on. Only the RUN/STEP or RUN/export of an "
            "offline run can do without them, and this is neither."
        )
    config = sampling_config(args)
    parts = SamplingParts(config)
    evaluator = parts.held_out
    if not parts.rewards:
        raise UserError(
            "jaxrl-llm eval needs --reward: a built-in such as gsm8k, file.py:function or a reward model. "
            "For an offline method's loss, give its --config."
        )
    episodes = [episode for group in parts.groups() for episode in group]
    results = {name.removeprefix("eval/"): value for name, value in evaluator.summary(episodes).items()}
    if "reward" not in results:
        raise no_reward(episodes)
    if "pass@1" not in results and hosts.is_leader():
        print("pass@k needs --pass-reward, since the reward is not one verdict of right or wrong.", file=sys.stderr)
    counts = {"prompts": len(evaluator.prompts), "samples": config.eval.samples, "dropped_rows": evaluator.dropped_rows}
    return {"model": redact(config.model.name)} | counts | results
