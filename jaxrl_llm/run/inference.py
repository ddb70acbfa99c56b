"""A run's evaluation without the run, for `eval` and `generate`. On several hosts, each calls these alike."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import FrozenConfigDict

from jaxrl_llm.config.loading import flatten
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.hf import fingerprint
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.compilation import enable_compilation_cache
from jaxrl_llm.rewards.scoring import close_rewards
from jaxrl_llm.rollouts.evaluation import Evaluator
from jaxrl_llm.rollouts.harness import opened
from jaxrl_llm.rollouts.jobs import Group
from jaxrl_llm.run import loop
from jaxrl_llm.run.checkpoints.fingerprint import START_WEIGHTS
from jaxrl_llm.run.parts.build import HeldOutExamples, Parts
from jaxrl_llm.run.parts.checks import check_same_tokens
from jaxrl_llm.run.parts.models import Models, read_only
from jaxrl_llm.run.recorded import EVAL_ROWS
from jaxrl_llm.safe_text import redact, redact_config
from jaxrl_llm.training.logprob_cache import LogprobCache


def evaluator_of(parts: Parts) -> Evaluator:
    assert isinstance(parts.held_out, Evaluator)
    return parts.held_out


def sample_groups(parts: Parts) -> Iterator[Group]:
    """Each held-out prompt's scored completions, in the data's order."""
    evaluator, total = evaluator_of(parts), len(evaluator_of(parts).prompts)
    _begin(parts)
    with opened(parts.sampler, parts.harness, evaluator.sampled_tokens), contextlib.ExitStack() as stack:
        stack.callback(close_rewards, parts.rewards)
        for done, group in enumerate(evaluator.groups(parts.policy.load()), start=1):
            yield group
            if hosts.is_leader() and (done == total or not done % evaluator.prompts_at_once):
                print(f"{done} of {total} prompts; {evaluator.dropped_rows} rows dropped", file=sys.stderr)


def held_out_loss(config: FrozenConfigDict, model: str, expected: Mapping[str, str]) -> dict[str, Any]:
    """What a run of `config` logs as `eval/*`, if `model` were its policy. By default that is the start model.

    `expected` are a run's fingerprints, which the rows, the reference and the teacher have to match.
    """
    start = Parts(config, use="score")
    parts = Parts(config, use="score", model=model) if model else start
    assert isinstance(parts.held_out, HeldOutExamples) and parts.held_out_rows
    others = {role: parts.others.get(role) or read_only(start, role) for role in parts.method.needs}
    check_same_tokens(parts.source, others)

    found = {EVAL_ROWS: parts.held_out_rows.fingerprint}
    for role, other in others.items():
        found[f"the weights of {role}.name" if role in parts.others else START_WEIGHTS] = other.fingerprint()
    if changed := [name for name, now in found.items() if not fingerprint.matches(expected.get(name, now), now)]:
        raise UserError(
            f"{model}: {changed[0]} are not those of its run. They have changed, or were given to fit. "
            "Name them with --data or --config.KEY."
        )

    _begin(parts, **found)
    frozen = {role: each.load(seed=config.seed) for role, each in ({"policy": parts.policy} | others).items()}
    metrics = loop.evaluate(parts, Models({}, frozen, parts.sizes.micro_tokens), 0, LogprobCache())
    assert isinstance(metrics, dict)
    names = {"model": model or config.model.name} | {x: config[x].name or config.model.name for x in others}
    counts = {"rows": len(parts.held_out_rows.ids) - parts.held_out.dropped_rows}
    results = {name.removeprefix("eval/"): value for name, value in metrics.items() if name.startswith("eval/")}
    return {role: redact(name) for role, name in names.items()} | counts | results


def _begin(parts: Parts, **fingerprints: str) -> None:
    enable_compilation_cache()
    if hosts.count() > 1 and (rows := parts.held_out_rows):
        fingerprints |= {EVAL_ROWS: rows.fingerprint, "the weights of the model": parts.policy.fingerprint()}
        hosts.agree(redact_config(flatten(parts.config)) | fingerprints)
