"""Which of a job's GPUs go to vLLM. The launcher, `plan` and a run all ask here."""

from collections.abc import Mapping
from typing import NamedTuple

from ml_collections import ConfigDict

from jaxrl_llm.config.keys import split_list
from jaxrl_llm.errors import UserError


class Split(NamedTuple):
    """vLLM has the last `nodes` nodes, or the last `gpus` GPUs of each node."""

    nodes: int = 0
    gpus: int = 0


def needs_servers(config: ConfigDict) -> bool:
    rollout = config.rollout
    return rollout.backend == "vllm" and not (split_list(rollout.urls) or rollout.urls_file)


def shares_gpus(config: ConfigDict) -> bool:
    """Whether the trainer starts a server on its own GPUs."""
    return needs_servers(config) and config.rollout.server_memory > 0


def resolve_split(config: ConfigDict, gpus: Mapping[str, int], asked: Split) -> Split:
    """Checks the split that was `asked` for, or else the config's default. `gpus` counts the GPUs of each node."""
    if not needs_servers(config) or shares_gpus(config):
        if any(asked):
            raise UserError(
                "--vllm-nodes and --vllm-gpus need rollout.backend=vllm, with no rollout.urls, urls_file or "
                "server_memory."
            )
        return asked
    size = config.rollout.server_gpus
    split = asked if any(asked) else Split(gpus=size)
    if split.nodes >= len(gpus):
        raise UserError(f"--vllm-nodes={split.nodes} of the job's {len(gpus)} nodes leaves none to train on.")
    for name, count in list(gpus.items())[-split.nodes :]:  # with 0, all of them
        if 0 < count <= split.gpus:
            raise UserError(
                f"vLLM would take {split.gpus} of the {count} GPUs of {name}, and leave none to train on. Ask for "
                "more, lower --vllm-gpus or rollout.server_gpus, or share them with rollout.server_memory=0.3."
            )
        if (taken := min(count, split.gpus or count)) % size:
            raise UserError(f"The {taken} vLLM GPUs of {name} don't divide into servers of rollout.server_gpus={size}.")
    return split
