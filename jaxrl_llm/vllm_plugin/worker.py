"""Runs in each of vLLM's workers, and loads the mirror into the model. vLLM fuses and slices the tensors itself."""

import dataclasses
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload

from jaxrl_llm.vllm_plugin import kept, wire

# When vLLM reloads layer by layer, as it does to quantise or offload, it drops gpt-oss's stacks of experts with only
# a warning. It takes them one by one, under these names.
_GPT_OSS_EXPERTS = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}


@dataclasses.dataclass
class Location(base.WeightTransferInitInfo):
    path: str
    name: str


@dataclasses.dataclass
class Contents(base.WeightTransferUpdateInfo):
    tensors: list[tuple[str, tuple[int, ...], str, int]]  # name, shape, type, first byte


class MirrorLoader(base.WeightTransferEngine):
    init_info_cls, update_info_cls = Location, Contents
    supports_draft_weight_update = False

    def init_transfer_engine(self, location: Location) -> None:
        if not os.path.islink(location.path) or location.name not in os.readlink(location.path):
            raise RuntimeError("jaxrl_llm needs all of a server's workers on its own host. Run one server on each.")
        with Path(location.path).open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        kept.count_in_worker()  # vLLM's sampler has been imported by now

    def start_weight_update(self) -> None:
        reload.start_reload(self.model)

    def receive_weights(self, contents: Contents) -> None:
        self.model.load_weights(self._tensors(contents))

    def _tensors(self, contents: Contents) -> Iterator[tuple[str, torch.Tensor]]:
        for name, shape, dtype, start in sorted(contents.tensors):  # a layer's parts together, so that it loads at once
            size = wire.Tensor(name, shape, dtype).nbytes
            data = torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=start)
            aligned = data.clone() if start % wire.ITEM_BYTES[dtype] else data
            tensor, (stem, _, leaf) = aligned.view(getattr(torch, dtype)).view(shape), name.rpartition(".")
            if self.model_config.hf_config.model_type == "gpt_oss" and leaf in _GPT_OSS_EXPERTS:
                yield from ((f"{stem}.{n}.{_GPT_OSS_EXPERTS[leaf]}", expert) for n, expert in enumerate(tensor))
            else:
                yield name, tensor

    def finish_weight_update(self) -> None:
        reload.finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """The mirror belongs to the API server, and outlasts any one trainer."""
