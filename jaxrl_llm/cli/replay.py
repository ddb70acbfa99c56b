"""Repeats a step of a run from its checkpoint and saved rollouts, and compares it with the step under another loss."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxrl_llm import storage
from jaxrl_llm.cli.flags import make_parser, read_flags
from jaxrl_llm.cli.output import new_path
from jaxrl_llm.config.loading import get_config, override
from jaxrl_llm.errors import UserError
from jaxrl_llm.safe_text import for_terminal


def main(flags: Sequence[str]) -> None:
    parser = make_parser("replay", __doc__)
    parser.epilog = "--config.loss.KEY=VALUE changes the loss. A key such as mesh.fsdp or model.name is for both sides."
    parser.add_argument("step", metavar="RUN/STEP", help="the step to repeat, which needs no checkpoint of its own")
    parser.add_argument("--catch-up", type=int, default=50, metavar="N", help="redo at most N steps before it (50)")
    parser.add_argument(
        "--run-code", action="store_true", help="run the loss or other code that the run's record names"
    )
    parser.add_argument("--output", metavar="FOLDER", help="export the weights after the step, with any change")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = read_flags(parser, flags)
    run, _, step = args.step.rstrip("/").rpartition("/")
    if args.config or not step.isdecimal():
        raise UserError("replay takes RUN/STEP, such as runs/grpo/20, and no --config: it uses the run's own.")
    folder = storage.locate(run.removesuffix("/checkpoints") or ".")
    timeout_seconds = override(get_config(), args.values).hosts.timeout_seconds

    from jaxrl_llm.cli.processes import on_all_hosts
    from jaxrl_llm.parallel import hosts
    from jaxrl_llm.parallel.compilation import enable_compilation_cache
    from jaxrl_llm.run.replay import Replay

    with on_all_hosts(timeout_seconds):
        output = storage.locate(hosts.on_leader(lambda: str(new_path(args.output)))) if args.output else None
        enable_compilation_cache()
        found = Replay(folder, int(step), args.values, args.catch_up, args.run_code).compare(output)
        if hosts.is_leader():
            print(json.dumps(found, indent=2) if args.json else for_terminal("\n".join(_described(found))))


def _described(found: Mapping[str, Any]) -> Iterator[str]:
    step, changes = found["step"], ", ".join(f"{key}={value}" for key, value in found.get("changes", {}).items())
    yield f"Step {step}, from the weights of step {found['from']}" + (
        f", and again with {changes}." if changes else "."
    )
    sides = {side: found[side] for side in ("logged", "replayed", "changed") if side in found}
    names = dict.fromkeys(name for metrics in sides.values() for name in metrics)
    width = max(map(len, names))
    yield "\n" + " " * width + "".join(f"{side:>16}" for side in sides)
    for name in names:
        yield name.ljust(width) + "".join(f"{_number(x[name]) if name in x else '':>16}" for x in sides.values())

    differing = [name for name, value in found["replayed"].items() if value != found["logged"][name]]
    yield f"\nThese differ from the log: {', '.join(differing)}." if differing else "\nThe metrics are the logged ones."
    if found["strayed_at"]:
        yield f"On the way there, the metrics first differed from the log at step {found['strayed_at']}."
    if not (saved := found["checkpoint"]):
        yield f"Step {step} has no checkpoint to compare the weights with."
    elif saved["is_same"]:
        yield f"The weights are those of checkpoint {step}, bit for bit."
    else:
        yield f"The weights differ from those of checkpoint {step} by up to {_number(saved['largest_difference'])}."
    for role, update in found["updates"].items():
        norm, changed, distance, cosine = map(_number, update.values())
        more = f", and with the change {changed}. The two are {distance} apart, with a cosine of {cosine}"
        yield f"The {role}'s update has a norm of {norm}{more if changes else ''}."


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.7g}"
