"""In each of vLLM's workers: loads the mirror into the model. vLLM fuses and slices the tensors itself."""

import dataclasses
import math
import mmap
import os
from pathlib import Path

import torch
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload

from jaxrl_llm.vllm_plugin import kept


@dataclasses.dataclass
class Location(base.WeightTransferInitInfo):
    path: str
    name: str


@dataclasses.dataclass
class Contents(base.WeightTransferUpdateInfo):
    dtype: str
    tensors: list[tuple[str, list[int], int]]  # name, shape, first byte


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
        dtype = getattr(torch, contents.dtype)
        self.model.load_weights(
            (name, torch.frombuffer(self._memory, dtype=dtype, count=math.prod(shape), offset=start).view(shape))
            for name, shape, start in sorted(contents.tensors)  # a layer's parts together, so that it loads at once
        )

    def finish_weight_update(self) -> None:
        reload.finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """The mirror belongs to the API server, and outlasts any one trainer."""
