"""Samples replies to a dataset's prompts, and writes one JSON object for each."""

from collections.abc import Sequence

from jaxrl_llm.cli.flags import SAMPLING_FLAGS, make_parser, read_flags, sampling_config
from jaxrl_llm.errors import UserError


def main(flags: Sequence[str]) -> None:
    parser = make_parser("generate", __doc__, SAMPLING_FLAGS)
    parser.add_argument("--output", default="", help="a new JSON Lines file; standard output by default")
    parser.add_argument("--best", action="store_true", help="keep only each prompt's reply with the highest reward")
    config = sampling_config(args := read_flags(parser, flags))

    from jaxrl_llm.cli.json_lines import JsonLines
    from jaxrl_llm.cli.processes import on_all_hosts
    from jaxrl_llm.rollouts.records import completion_record
    from jaxrl_llm.run.inference import SamplingParts

    with on_all_hosts(config.hosts.timeout_seconds):
        output, parts = JsonLines(args.output), SamplingParts(config)
        rewards = parts.held_out.runner.rewards  # the rows are checked too, before anything is written
        if args.best and not (rewards and config.eval.samples > 1):
            raise UserError("--best picks among a prompt's replies, so it needs --reward and --samples of at least 2.")
        with output:
            for group in parts.groups():
                replies = list(enumerate(group))
                if args.best:
                    replies = [max(replies, key=lambda reply: (reply[1].reward is not None, reply[1].reward or 0.0))]
                output.write(completion_record(episode, number) for number, episode in replies)
