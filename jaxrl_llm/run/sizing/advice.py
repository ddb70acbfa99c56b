"""Changes to a config that make it fit, each checked by the estimate."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ml_collections import FrozenConfigDict

from jaxrl_llm.config.keys import split_list
from jaxrl_llm.config.loading import flatten
from jaxrl_llm.config.validation import has_critic, resolve
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.decoder import REMAT_POLICIES
from jaxrl_llm.run.sizing.choice import SizeChooser
from jaxrl_llm.run.sizing.estimate import estimate
from jaxrl_llm.run.sizing.target import Target

Change = dict[str, Any]
_SHORTEST_ROW = 512  # that is suggested


def suggest(config: FrozenConfigDict, target: Target, limit: float, longest: int) -> list[tuple[Change, float]]:
    """The mildest change of each kind that fits alone, or else one combination, each with its peak.

    A micro-batch has to hold `longest` tokens.
    """

    def peak(*changes: Change) -> float:
        try:
            changed = resolve(flatten(config) | _merged(changes))
            chooser = SizeChooser(target.parts(changed), longest, target.limit(config))
            return estimate(chooser.memory, chooser.grown(chooser.by_estimate())).peak
        except UserError:  # such as a mesh that doesn't divide
            return math.inf

    ladders = list(filter(None, _ladders(config, longest)))
    alone = (next(((x, need) for x in ladder if (need := peak(x)) <= limit), None) for ladder in ladders)
    if found := list(filter(None, alone)):
        return found

    chosen: list[Change] = []
    for ladder in ladders:
        chosen.append(min([*ladder, {}], key=lambda change: peak(*chosen, change)))
        if peak(*chosen) <= limit:
            break
    else:
        return []
    for n, ladder in enumerate(ladders[: len(chosen)]):  # then each as mild as the others allow
        chosen[n] = next(x for x in [{}, *ladder] if peak(*chosen[:n], x, *chosen[n + 1 :]) <= limit)
    return [(_merged(chosen), peak(*chosen))]


def _ladders(config: FrozenConfigDict, longest: int) -> Iterator[list[Change]]:
    """One list for each kind of change, from the mildest on. Only the last two kinds change the update."""
    rollout, mesh, is_online = config.rollout, config.mesh, config.method == "online"
    remats = [*REMAT_POLICIES, "auto"]
    heavier = remats[remats.index(config.model.remat) + 1 : -1]
    yield [{"model.remat": remat} for remat in heavier]
    yield [{"batch.micro_tokens": size} for size in _halvings(config.batch.micro_tokens, max(longest, _SHORTEST_ROW))]
    if is_online and rollout.backend == "jax":
        yield [{"rollout.cache_tokens": size} for size in _halvings(rollout.cache_tokens, longest)]
        yield [{"rollout.gather_weights": False}] * rollout.gather_weights
    yield [{"reference.cache": "reference_cache"}] * (not is_online and not config.reference.cache)
    sharded = {"mesh.data": 1, "mesh.fsdp": -1}
    sharded |= {f"mesh.{axis}": max(mesh[axis], 1) for axis in ("context", "tensor", "expert")}
    meshes = [sharded | {axis: sharded[axis] * n} for n in (2, 4, 8) for axis in ("mesh.context", "mesh.tensor")]
    values = flatten(config)
    yield [{key: x for key, x in axes.items() if x != values[key]} for axes in [sharded] * (mesh.data != 1) + meshes]
    offloaded = split_list(config.memory.offload)
    models = ["reference", "reward"] if is_online else ["reference"] * (not config.teacher.name)
    models += ["teacher"] * bool(config.teacher.name)
    models += ["critic"] * has_critic(config)
    steps = (*([name] for name in (*models, "optimizer")), [*models, "optimizer"])
    yield [{"memory.offload": ",".join(dict.fromkeys(offloaded + more))} for more in steps]
    yield [{"memory.accumulate_dtype": "bfloat16"}] * (config.memory.accumulate_dtype == "float32")
    adapter = {} if config.lora.rank else {"lora.rank": 16}
    yield [adapter] * bool(adapter) + [adapter | {"lora.base_bits": n} for n in (8, 4) if n != config.lora.base_bits]


def _halvings(size: int, least: int) -> Iterator[int]:
    while size > least:
        yield (size := max(size // 2, least))


def _merged(changes: Sequence[Change]) -> Change:
    return {key: value for change in changes for key, value in change.items()}
