"""vLLM's CPU worker, without the limits of the kernels that `ops` replaces."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import OlmoHybridGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import _resolve_layer_name
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_plain_torch.ops import refuse


class Worker(CPUWorker):
    def load_model(self, *arguments, **options):
        MLACommonBackend.supports_head_size = classmethod(lambda cls, size: True)
        CPUUnquantizedExperts.output_alignment = 1
        super().load_model(*arguments, **options)
        torch.ops.vllm.cpu_gdn_attention_core = delta_net  # over the one just registered, which takes only bfloat16

    def initialize_from_config(self, kv_cache_config):
        super().initialize_from_config(kv_cache_config)
        if self.vllm_config.aux_output_config.enabled:
            record_experts(self.model_runner, kv_cache_config)


def record_experts(runner, kv_cache_config):
    """With vLLM's own connector, which only its GPU runner calls."""
    connector = get_aux_output_connector(runner.get_model(), runner.vllm_config)
    connector.initialize_output_storage(kv_cache_config)
    execute, sample = runner.execute_model, runner.sample_tokens

    def begin_and_execute(scheduled, *arguments, **options):
        if not options.get("dummy_run"):
            connector.begin_step(scheduled.aux_output_connector_metadata)
        return execute(scheduled, *arguments, **options)

    def sample_and_report(grammar):
        pending = runner.execute_model_state and connector.prepare_output(runner.execute_model_state.input_batch)
        output = sample(grammar)
        if pending:
            counts = np.array(list(map(len, output.sampled_token_ids)))
            pending.enqueue_cpu_copy(counts, 0 * counts)
            output.aux_output_connector_output = pending.process_output()
        return output

    runner.execute_model, runner.sample_tokens = begin_and_execute, sample_and_report


@PluggableLayer.register_oot(name=OlmoHybridGatedDeltaNetAttention.__name__)
class OlmoDeltaNet(OlmoHybridGatedDeltaNetAttention):
    """vLLM refuses to build it on a CPU, whose kernel can't double beta."""

    def __init__(self, config, *arguments, **options):
        plain = copy.copy(config)
        plain.linear_allow_neg_eigval = False
        super().__init__(plain, *arguments, **options)
        self.beta_scale = 1.0 + config.linear_allow_neg_eigval


def delta_net(mixed, b, a, out, name):
    """The convolution and the delta rule, a token at a time, on the slots of state that vLLM has chosen."""
    context = get_forward_context()
    if context.attn_metadata is None:  # a trial run, with no cache yet
        return
    layer = context.no_compile_layers[_resolve_layer_name(name)]
    plan, (windows, states) = context.attn_metadata[layer.prefix], layer.kv_cache
    refuse(speculative_decoding=plan.num_spec_decodes, convolution_bias=layer.conv1d.bias is not None)
    windows = windows.transpose(1, 2) if is_conv_state_dim_first() else windows
    heads, width = len(layer.A_log), layer.conv_kernel_size
    decays = (-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias.float())).exp()
    betas, starts = layer.beta_scale * b.float().sigmoid(), plan.non_spec_query_start_loc.tolist()
    for row, slot in enumerate(plan.non_spec_state_indices_tensor[: plan.num_decodes + plan.num_prefills].tolist()):
        if plan.has_initial_state is not None and not plan.has_initial_state[row]:
            windows[slot], states[slot] = 0, 0
        inputs, state = torch.cat([windows[slot], mixed[starts[row] : starts[row + 1]]]).float(), states[slot].float()
        convolved = F.silu((inputs.unfold(0, width, 1) * layer.conv1d.weight[:, 0]).sum(-1))
        q, k, v = (x[0].repeat_interleave(heads // x.shape[2], 1) for x in layer.rearrange_mixed_qkv(convolved))
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        for token, (query, key, value) in enumerate(zip(q, k, v, strict=True), starts[row]):
            state = state * decays[token, :, None, None]
            error = value - torch.einsum("hvk,hk->hv", state, key)
            state = state + torch.einsum("h,hv,hk->hvk", betas[token], error, key)
            out[token] = torch.einsum("hvk,hk->hv", state, query) * layer.head_k_dim**-0.5
        windows[slot], states[slot] = inputs[1 - width :], state
