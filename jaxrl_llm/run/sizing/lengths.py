"""The lengths that a run is sized for: its rows' own where they are at hand, and else assumed."""

import glob
import os

from ml_collections import FrozenConfigDict

from jaxrl_llm.config.loading import flatten
from jaxrl_llm.config.validation import has_agent, resolve, sampled_unit
from jaxrl_llm.data.sources.locations import split_sources
from jaxrl_llm.data.tasks import TASKS
from jaxrl_llm.errors import UserError
from jaxrl_llm.parallel.mesh import host_mesh
from jaxrl_llm.run.parts.build import Parts
from jaxrl_llm.run.sizing.target import Target

_ASSUMED = 512  # tokens, where neither rows nor a limit tell
_ANY_REWARD = {"reward.functions": "length", "reward.weights": ""}  # the run's own may need what isn't here


def find_longest(config: FrozenConfigDict, target: Target) -> tuple[tuple[int, int], str]:
    """Returns `Parts.longest` and an empty string, or else assumed lengths and the reason for assuming them."""
    data = config.data
    if reader := target.parts(config).reader:
        assumed = 0, data.max_tokens * (2 if reader.is_paired else 1) if data.max_tokens > 0 else _ASSUMED
    else:
        assumed = _assumed_online(config)
    if not all(map(_is_here, split_sources(f"{data.train},{data.eval}"))):
        return assumed, "the data is not all on this machine, and plan downloads none"
    try:
        measured = Parts(resolve(flatten(config) | _ANY_REWARD), mesh=host_mesh()).longest
    except UserError as error:
        return assumed, str(error).rstrip(".")
    if (config.env.name or has_agent(config)) and measured[0] < assumed[0]:
        return assumed, "an environment's reset or an agent may add to a prompt"
    return measured, ""


def longest_row(parts: Parts) -> int:
    """For a real run. What an environment or an agent adds to a prompt can't be measured yet, so it is assumed."""
    return max(parts.longest[1], _assumed_online(parts.config)[1] if parts.harness.sets_tasks else 0)


def _assumed_online(config: FrozenConfigDict) -> tuple[int, int]:
    prompt = config.data.max_prompt_tokens if config.data.max_prompt_tokens > 0 else _ASSUMED
    return prompt, sampled_unit(config, prompt)


def _is_here(source: str) -> bool:
    path = os.path.expanduser(source if os.path.exists(source) else source.split("=", 1)[-1])
    return path in (*TASKS, "auto") or os.path.exists(path) or bool(glob.glob(path, recursive=True))
