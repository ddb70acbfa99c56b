"""`jaxrl-llm COMMAND`. A command is imported only when it runs, since `serve` has to work without JAX."""

import pkgutil
import sys
from collections.abc import Sequence

from jaxrl_llm.background import exit_process
from jaxrl_llm.errors import exit_status

_COMMANDS = {
    "train": "jaxrl_llm.train:train",
    "check": "jaxrl_llm.cli.check:main",
    "eval": "jaxrl_llm.cli.evaluate:main",
    "generate": "jaxrl_llm.cli.generate:main",
    "export": "jaxrl_llm.cli.export:main",
    "merge": "jaxrl_llm.cli.merge:main",
    "plan": "jaxrl_llm.cli.plan:main",
    "replay": "jaxrl_llm.cli.replay:main",
    "report": "jaxrl_llm.cli.report:main",
    "serve": "jaxrl_llm.cli.serve:main",
}
_USAGE = """\
usage: jaxrl-llm train --config=NAME_OR_FILE [--config.KEY=VALUE ...]
       jaxrl-llm check --config=NAME_OR_FILE [--config.KEY=VALUE ...]
       jaxrl-llm eval MODEL --data FILE --reward FUNCTION [--samples N] [--agent FUNCTION]
       jaxrl-llm eval RUN/STEP [--data FILE]
       jaxrl-llm generate MODEL --data FILE [--output FILE] [--reward FUNCTION --samples N --best]
       jaxrl-llm export RUN/STEP OUTPUT
       jaxrl-llm merge MODEL_OR_ADAPTER ... --output FOLDER [--weights A,B,...] [--method slerp|ties|dare_ties]
       jaxrl-llm plan --config=NAME_OR_FILE --topology=v5e:16x16
       jaxrl-llm replay RUN/STEP [--config.loss.KEY=VALUE ...]
       jaxrl-llm report RUN ... [--output FILE]
       jaxrl-llm serve MODEL [--host ADDRESS] [--port PORT] [vLLM's flags ...]
       jaxrl-llm serve MODEL --backend jax [--port PORT]
`jaxrl-llm COMMAND --help` says more."""


def main(arguments: Sequence[str] | None = None) -> int:
    command, *flags = (sys.argv[1:] if arguments is None else arguments) or [""]
    if command in _COMMANDS:
        return exit_status(pkgutil.resolve_name(_COMMANDS[command]), flags)
    asked = command in ("-h", "--help")
    print(_USAGE, file=sys.stdout if asked else sys.stderr)
    return 0 if asked else 2


def run() -> None:
    exit_process(main())
