"""Merges a PEFT adapter into its base, or merges models tensor by tensor."""

import argparse
import math
from collections.abc import Sequence
from typing import Any

from jaxrl_llm.cli.output import new_path
from jaxrl_llm.errors import UserError

# The flags that only some methods have, with their defaults.
_SPARSE = {"density": 0.5, "scale": 1.0}
_RANDOM = _SPARSE | {"seed": 0}
_METHODS = {"linear": {}, "slerp": {}, "ties": _SPARSE, "dare_linear": _RANDOM, "dare_ties": _RANDOM}


def main(flags: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("jaxrl-llm merge", description=__doc__, allow_abbrev=False)
    parser.add_argument("models", nargs="+", help="models or adapters, by folder or hub id")
    parser.add_argument("--output", required=True, help="a new folder; it gets the first model's config and tokenizer")
    parser.add_argument("--weights", default="", help="one for each model, with commas; equal by default")
    parser.add_argument("--method", choices=_METHODS, default="linear", help="by default linear, the weighted average")
    parser.add_argument(
        "--base", default="", help="the adapters' base model; for TIES and DARE, the model that all were tuned from"
    )
    parser.add_argument("--density", type=float, help="the share of each model's changes that TIES and DARE keep (0.5)")
    parser.add_argument("--scale", type=float, help="multiplies the change that TIES or DARE adds to the base (1)")
    parser.add_argument("--seed", type=int, help="seeds DARE's random choice (0)")
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16"), default="auto", help="auto is float32")
    args = parser.parse_args(flags)
    output, shares, options = new_path(args.output), _shares(args.weights, len(args.models)), _options(args)

    from jaxrl_llm.models.average import Recipe, write_merged
    from jaxrl_llm.models.hf import hub, peft
    from jaxrl_llm.models.hf.pretrained import open_pretrained
    from jaxrl_llm.run.checkpoints.names import names_a_checkpoint

    if checkpoint := next(filter(names_a_checkpoint, [*args.models, args.base]), None):
        raise UserError(f"{checkpoint} is a checkpoint. Make it a model first: jaxrl-llm export {checkpoint} FOLDER.")
    has_base, sources = bool(_METHODS[args.method]), []
    for name in args.models:
        with hub.blaming("merge"):
            is_adapter = args.base and (not has_base or (hub.locate(name) / peft.CONFIG).exists())
        sources.append(open_pretrained(args.base, "merge", name) if is_adapter else open_pretrained(name, "merge"))
    sources += [open_pretrained(args.base, "--base")] if has_base else []
    write_merged(sources, Recipe(args.method, shares, **options), output, args.dtype)
    print(f"Wrote {output}")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in _RANDOM if (value := vars(args)[name]) is not None}
    if unused := given.keys() - _METHODS[args.method]:
        raise UserError(f"--method={args.method} has no use for --{min(unused)}.")
    if _METHODS[args.method] and not args.base:
        raise UserError(f"--method={args.method} merges changes from a model that all began as. Name it with --base.")
    if args.method == "slerp" and len(args.models) != 2:
        raise UserError(f"--method=slerp merges two models, not {len(args.models)}.")
    options = _RANDOM | given
    if not (0 < options["density"] <= 1 and math.isfinite(options["scale"]) and 0 <= options["seed"] < 2**32):
        raise UserError("--density is above 0 and at most 1, --scale is finite, and --seed is from 0 to 2**32 - 1.")
    return options


def _shares(text: str, count: int) -> list[float]:
    try:
        weights = [float(weight) for weight in text.split(",")] if text else [1.0] * count
    except ValueError:
        weights = []
    if len(weights) != count or not 0 < sum(weights) < math.inf:
        raise UserError(f"--weights should be {count} numbers, one for each model, with a sum above 0; not {text!r}.")
    return [weight / sum(weights) for weight in weights]
