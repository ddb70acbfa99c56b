"""Runs in vLLM's API server. It leases the server to one run, and passes that run's uploads to the engine."""

import asyncio
import copy
import json
import logging
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import torch
import transformers
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest
from vllm.engine.protocol import EngineClient

from jaxrl_llm.vllm_plugin import wire
from jaxrl_llm.vllm_plugin.mirror import Mirror, Refusal, Shape

LEASE_SECONDS = 40


class Receiver:
    def __init__(self, engine: EngineClient) -> None:
        self._engine, self._config = engine, engine.vllm_config
        self._dtype = str(self._config.model_config.dtype).removeprefix("torch.")
        self._mirror = Mirror(_tensor_shapes(self._config.model_config.hf_config), self._dtype)
        self._lock = asyncio.Lock()  # nothing begins during an announcement or a commit
        self._run, self._holder, self._expiry = "", "", 0.0
        self.instance = self._mirror.location["name"]
        self.loaded: str | None = None  # the label of the engine's weights

    async def start(self) -> None:
        await self._engine.init_weight_transfer_engine(WeightTransferInitRequest(self._mirror.location))

    def claim(self, run: str, holder: str) -> dict[str, Any]:
        """Takes or renews the lease, and describes the server. `holder` is for people."""
        if self._engine.errored:
            raise Refusal(503, "its engine has died")
        if run != self._run and time.monotonic() < self._expiry:
            raise Refusal(
                409,
                f"it is in use by another run, {self._holder}. Stop that run, or use another server. "
                f"If that run's host has died, the server is free within {LEASE_SECONDS} s",
            )
        self._run, self._holder, self._expiry = run, holder, time.monotonic() + LEASE_SECONDS
        model, cache = self._config.model_config, self._config.cache_config
        return {
            "protocol": wire.PROTOCOL,
            "instance": self.instance,
            "dtype": self._dtype,
            "config": json.loads(model.hf_config.to_json_string(use_diff=False)),
            "max_model_len": model.max_model_len,
            "logprobs_mode": model.logprobs_mode,
            "quantization": model.quantization,
            "kv_cache_dtype": cache.cache_dtype,
            "kv_cache_tokens": cache.kv_cache_size_tokens or cache.num_gpu_blocks * cache.block_size,
            "max_replies": self._config.scheduler_config.max_num_seqs * self._config.parallel_config.data_parallel_size,
        }

    def release(self, run: str) -> None:
        if run == self._run:
            self._expiry = 0.0

    async def announce(self, run: str, version: int, tensors: Sequence[wire.Tensor]) -> dict[str, Any]:
        """Names the upload, and says which version of `run`'s the mirror holds, which a delta may start from."""
        async with self._lock:
            self._check_lease(run)
            upload = await self._mirror.announce(wire.label(run, version), tensors)
            return {"upload": upload, "holds": wire.parse_label(self._mirror.label, run)}

    async def stage(
        self, run: str, upload: str, version: int, base: int | None, share: range, chunks: AsyncIterator[bytes]
    ) -> None:
        async with self._lock:
            self._check_lease(run)
        # Shares arrive side by side. The mirror drops its label before it first waits, so no commit can begin.
        held = None if base is None else wire.label(run, base)
        await self._mirror.receive(upload, wire.label(run, version), held, share, chunks)

    async def commit(self, run: str, version: int) -> None:
        """Loads a staged version. The run's own requests go on, with their KV cache cleared and computed anew."""
        engine, label = self._engine, wire.label(run, version)
        async with self._lock:
            self._check_lease(run)
            if self._mirror.label != label:
                raise Refusal(400, f"version {version} is not staged")
            if self.loaded == label:  # the trainer gave up waiting for the first commit, or lost its connection
                return
            is_own = wire.parse_label(self.loaded, run) is not None
            try:
                await engine.pause_generation(mode="keep" if is_own else "abort", clear_cache=True)
                await engine.start_weight_update()
                await engine.update_weights(WeightTransferUpdateRequest(self._mirror.contents()))
                await engine.finish_weight_update(label)
            except Exception as error:
                logging.getLogger(__name__).exception("Loading %s failed", label)
                self.loaded = None
                # Resuming now would sample from half-loaded weights.
                raise Refusal(500, f"loading failed, and it stays paused until a load succeeds: {error}") from error
            await engine.resume_generation()
            self.loaded = label

    def _check_lease(self, run: str) -> None:
        if run != self._run:
            raise Refusal(409, f"it is in use by another run, {self._holder}" if self._run else "it was not claimed")


def _tensor_shapes(config: transformers.PretrainedConfig) -> dict[str, Shape]:
    """vLLM accepts a missing or oversized tensor in silence, so transformers says what a whole model is."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)
    shapes: dict[str, Shape] = {}
    stored = model.state_dict()
    for name, weight in (*model.named_parameters(), *model.named_buffers()):  # a tied weight comes once
        stem, _, leaf = name.rpartition(".")
        # These two are fused in memory, and apart in files.
        if stem.endswith(".mlp.experts") and config.model_type != "gpt_oss":
            parts, (count, rows, columns) = leaf.removesuffix("_proj").split("_"), weight.shape
            shapes |= {
                f"{stem}.{n}.{x}_proj.weight": (rows // len(parts), columns) for n in range(count) for x in parts
            }
        elif stem.endswith(".conv1d") and config.model_type == "olmo_hybrid":
            keys = config.linear_num_key_heads * config.linear_key_head_dim
            for x, rows in zip("qkv", (keys, keys, len(weight) - 2 * keys), strict=True):
                shapes[name.replace(".conv1d", f".{x}_conv1d")] = (rows, *weight.shape[1:])
        elif name in stored:
            shapes[name] = tuple(weight.shape)
    return shapes
