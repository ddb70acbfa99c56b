"""Shows how a config's rows are read, rendered, dropped and rewarded, without loading any weights."""

import argparse
import contextlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from ml_collections import FrozenConfigDict

from jaxrl_llm.cli.flags import make_parser, read_flags, training_config
from jaxrl_llm.errors import UserError
from jaxrl_llm.safe_text import for_terminal


def main(flags: Sequence[str]) -> None:
    parser = make_parser("check", __doc__)
    parser.add_argument("--rows", type=int, default=2000, help="how many rows of each set to tokenise; 0 is all")
    parser.add_argument("--gold-rows", type=int, default=50, help="how many gold answers each reward scores")
    parser.add_argument("--row", type=int, metavar="N", help="show only the training row with this row_id, from 0")
    parser.add_argument(
        "--completion",
        action="append",
        default=[],
        metavar="TEXT",
        help="score this reply to that row, or to the first; repeat it for an episode's later turns",
    )
    parser.add_argument("--output", metavar="FILE", help="write every training row's input_ids and loss_mask to it")
    config = training_config(args := read_flags(parser, flags))
    if args.rows < 0 or args.gold_rows < 1:
        raise UserError("--rows should be at least 0, and --gold-rows at least 1.")

    from jaxrl_llm.cli.processes import on_one_cpu

    on_one_cpu(lambda: _check(config, args), config.hosts.timeout_seconds)


def _check(config: FrozenConfigDict, args: argparse.Namespace) -> None:
    from jaxrl_llm.cli.json_lines import JsonLines
    from jaxrl_llm.cli.preview import Preview
    from jaxrl_llm.parallel.mesh import host_mesh
    from jaxrl_llm.run.parts.build import Parts
    from jaxrl_llm.run.parts.checks import check_parts

    output = JsonLines(args.output, may_replace=_is_ours) if args.output else None
    parts, is_one_row = Parts(config, mesh=host_mesh()), args.row is not None or args.completion
    if args.completion and not parts.is_online:
        raise UserError(f"--completion is scored by rewards, and method={config.method} has none. --row shows a row.")
    preview = Preview(parts)
    _print(preview.row(args.row, args.completion) if is_one_row else preview.summary(args.rows, args.gold_rows))
    if output:
        with output:
            lines = list(preview.write(output.write))
        _print(lines)
    if not is_one_row:
        check_parts(parts)  # last, so that all else has been shown by the time that too many dropped rows are refused


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(for_terminal(line), flush=True)


def _is_ours(path: Path) -> bool:
    """Whether it is empty or an earlier output, which holds no text, and so is no run's input."""
    with contextlib.suppress(OSError, ValueError, TypeError), path.open("rb") as file:
        line = file.readline(2**26)
        return not line or {*json.loads(line)} - {"label"} == {"row_id", "where", "input_ids", "loss_mask"}
    return False
