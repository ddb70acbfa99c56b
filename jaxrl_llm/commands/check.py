"""Shows how a config's rows are read, rendered, dropped and rewarded, without loading any weights."""

import argparse
from collections.abc import Sequence

from jaxrl_llm.config.flags import parse_flags, split_flags
from jaxrl_llm.config.loading import get_config, override
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.errors import UserError
from jaxrl_llm.safe_text import for_terminal


def main(flags: Sequence[str]) -> None:
    more = "--config=NAME_OR_FILE and --config.KEY=VALUE work as in training."
    parser = argparse.ArgumentParser("jaxrl-llm check", description=__doc__, epilog=more, allow_abbrev=False)
    parser.add_argument("--rows", type=int, default=2000, help="to tokenise, spread over each dataset; 0 is all")
    parser.add_argument("--gold-rows", type=int, default=50, help="of those, to give to each reward")
    long, short = split_flags(flags)
    args, (name, values) = parser.parse_args(short), parse_flags(long)
    if not name:
        raise UserError("jaxrl-llm check needs --config, as training does.")
    if args.rows < 0 or args.gold_rows < 1:
        raise UserError("--rows should be at least 0, and --gold-rows at least 1.")
    config = resolve(override(get_config(name), values))

    from jaxrl_llm.learner.preview import preview

    for line in preview(config, args.rows, args.gold_rows):
        print(for_terminal(line), flush=True)
