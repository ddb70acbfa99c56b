"""The hardware that a run is planned for, and the run's parts on it."""

import dataclasses
import math
import os
import re
import types
from collections.abc import Sequence
from typing import Any

from ml_collections import FrozenConfigDict

from jaxrl_llm.config.servers import Split, resolve_split, shares_gpus
from jaxrl_llm.errors import UserError, did_you_mean
from jaxrl_llm.parallel.devices import CHIPS, Chip
from jaxrl_llm.run.parts.build import Parts
from jaxrl_llm.run.parts.meshes import make_meshes
from jaxrl_llm.run.sizing.memory import GIB
from jaxrl_llm.sampling.vllm.local import trainer_share

_MOST_DEVICES = 2**15
_GPUS_PER_HOST = 8  # unless the topology says otherwise
_JAX_SHARE = 0.75  # of a GPU's memory, unless the environment says otherwise


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    chip: Chip
    count: int  # of JAX devices, if the trainer had them all
    per_host: int
    asked: Split  # by the launcher's flags

    @classmethod
    def parse(cls, topology: str, vllm_nodes: int = 0, vllm_gpus: int = 0) -> "Target":
        name, _, shape = topology.lower().partition(":")
        is_gpu = (chip := named_chip(name, "--topology")).platform == "gpu"
        examples = ["8", "2x4"] if is_gpu else ["4x4" if name.endswith("e") else "2x2x4"]
        if not any(re.fullmatch(re.sub(r"\d", "[1-9][0-9]{0,4}", example), shape) for example in examples):
            like = " or ".join(f"{name}:{example}" for example in examples)
            raise UserError(f"--topology should be like {like}, not {topology!r}.")
        sizes = list(map(int, shape.split("x")))
        if (count := math.prod(sizes) * chip.cores) > _MOST_DEVICES:
            raise UserError(f"--topology: {topology} is more than {_MOST_DEVICES} devices.")
        per_host = min(count, 4 * chip.cores if not is_gpu else sizes[1] if sizes[1:] else _GPUS_PER_HOST)
        if is_gpu and count % per_host:
            raise UserError(f"--topology: {count} GPUs are not whole hosts of {per_host}. Write {name}:HOSTSxGPUS.")
        if not is_gpu and (vllm_nodes or vllm_gpus):
            raise UserError("--vllm-nodes and --vllm-gpus are for GPUs. The servers of a TPU run are on other hosts.")
        return cls(f"{name}:{shape}", chip, count, per_host, Split(vllm_nodes, vllm_gpus))

    @property
    def hosts(self) -> int:
        return -(-self.count // self.per_host)

    def trainers(self, config: FrozenConfigDict) -> tuple[int, int]:
        """How many hosts train, and how many devices of each."""
        if self.chip.platform == "tpu":
            return self.hosts, self.per_host
        split = resolve_split(config, {f"host {n}": self.per_host for n in range(self.hosts)}, self.asked)
        if shares_gpus(config) and (self.hosts > 1 or config.rollout.server_gpus > self.count):
            raise UserError(
                f"rollout.server_memory is for one host with at least rollout.server_gpus={config.rollout.server_gpus} "
                f"GPUs, which {self.name} is not."
            )
        return self.hosts - split.nodes, self.per_host - split.gpus

    def server_gpus(self, config: FrozenConfigDict) -> int:
        """How many of the target's GPUs run vLLM."""
        if self.chip.platform == "tpu":
            return 0
        return self.count - math.prod(self.trainers(config)) or config.rollout.server_gpus * shares_gpus(config)

    def limit(self, config: FrozenConfigDict) -> float:
        """Bytes that the trainer may use of each device."""
        if self.chip.platform == "tpu":
            return self.chip.gib * GIB
        asked = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
        try:
            share = float(asked or _JAX_SHARE)
        except ValueError:
            raise UserError(f"JAX's MEM_FRACTION in the environment should be a number, not {asked!r}.") from None
        if self.server_gpus(config) and config.rollout.server_memory:
            share = min(share if asked else 1.0, trainer_share(config.rollout.server_memory))
        return self.chip.gib * GIB * share

    def parts(self, config: FrozenConfigDict, devices: Sequence[Any] = ()) -> Parts:
        """On `devices`, or else on stand-ins that nothing can be compiled for."""
        (hosts, each), devices = self.trainers(config), devices or [_StandIn(n, self.chip) for n in range(self.count)]
        mesh, critic_mesh = make_meshes(config, [devices[host * self.per_host :][:each] for host in range(hosts)])
        automatic = "bfloat16" if self.chip.teraflops else "float32"
        parts = Parts(
            config, mesh=mesh, critic_mesh=critic_mesh, dtype=automatic if config.model.dtype == "auto" else ""
        )
        parts.source.tokenizer = types.SimpleNamespace(eos_token_id=0, pad_token_id=0)  # no shape depends on them
        return parts


def named_chip(name: str, flag: str) -> Chip:
    if name not in CHIPS:
        raise UserError(f"{flag}: {name!r} is not one of {', '.join(CHIPS)}.{did_you_mean(name, CHIPS)}")
    return CHIPS[name]


class _StandIn:
    """What a mesh and a model read of a device."""

    process_index, core_on_chip = 0, 0

    def __init__(self, number: int, chip: Chip) -> None:
        self.id, self.coords, self.platform, self.device_kind = number, (number, 0, 0), chip.platform, ""
        self.compute_capability = chip.capability
        self.client = types.SimpleNamespace(process_index=lambda: 0)

    def default_memory(self) -> Any:
        return types.SimpleNamespace(kind="device")

    def addressable_memories(self) -> list[str]:
        return ["device", "pinned_host"]
