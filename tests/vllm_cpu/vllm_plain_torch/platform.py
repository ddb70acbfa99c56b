import sys
import types

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from vllm_plain_torch.ops import OPS

# Qwen3.5's file imports an image processor, which a text model never calls. torchvision has no build for this torch.
sys.modules["torchvision.transforms.v2"] = types.SimpleNamespace(functional=None)


class PlainTorchPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        # An unknown processor gets the model runner that needs no Triton, and no special kernels.
        return CpuArchEnum.OTHER

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "vllm_plain_torch.worker.Worker"
        super().check_and_update_config(vllm_config)
        if vllm_config.aux_output_config.enabled:  # which that worker adds
            type(vllm_config)._get_standalone_cpu_model_runner_unsupported_features = lambda self: []

    @classmethod
    def import_kernels(cls):
        for op in OPS:
            setattr(torch.ops._C, op.__name__, op)
        # With these, vLLM would hand bfloat16 products and convolutions to more C++ ops, whatever the architecture.
        torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
