"""Finds the other processes of a run, and joins them."""

import contextlib
import itertools
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax._src import distributed, xla_bridge  # the coordinator's store has no public name
from jax._src.clusters import cloud_tpu_cluster

from jaxrl_llm.errors import UserError
from jaxrl_llm.parallel import gpus, hosts
from jaxrl_llm.parallel.channel import HostChannel

_ADDRESS, _COUNT, _INDEX = "JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"
_calls, _for_good = itertools.count(), contextlib.ExitStack()


@contextlib.contextmanager
def joined(timeout_seconds: int) -> Iterator[HostChannel | None]:
    """Within it, `hosts` covers all the processes. Only the leader logs warnings, since they would repeat."""
    is_new = not jax.distributed.is_initialized() and _initialize(timeout_seconds)
    state = distributed.global_state
    if state.num_processes == 1:
        yield None
        return
    channel = HostChannel(
        state.client, state.process_id, state.num_processes, f"jaxrl_llm/{next(_calls)}", timeout_seconds
    )
    log = logging.getLogger("jaxrl_llm")
    with hosts.connected(channel), contextlib.ExitStack() as stack:
        if channel.index:
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        try:
            if is_new and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
                own = gpus.share(hosts.gather(gpus.identities()), channel.index)
                jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)) or "all")
            yield channel
        except BaseException as error:
            channel.announce_failure(error)
            raise


def join(timeout_seconds: int = 60) -> None:
    """Joins the hosts for the rest of the process's life, unless they are joined already."""
    if not hosts.own_channel():
        _for_good.enter_context(joined(timeout_seconds))


def find_cluster(environment: Mapping[str, str]) -> dict[str, Any] | None:
    """The arguments of `jax.distributed.initialize`, or None for a process on its own."""
    if _COUNT in environment or _INDEX in environment:
        address, count, index = (environment.get(name, "") for name in (_ADDRESS, _COUNT, _INDEX))
        if not (address.rpartition(":")[2].isdecimal() and ":" in address and count.isdecimal() and index.isdecimal()):
            raise UserError(
                f"A run on several hosts needs {_ADDRESS} (host:port of process 0), {_COUNT} and {_INDEX}. "
                f"They are {address!r}, {count!r} and {index!r}."
            )
        if int(index) >= int(count):
            raise UserError(f"{_INDEX}={index} should be below {_COUNT}={count}: processes count from 0.")
        given = {"coordinator_address": address, "num_processes": int(count), "process_id": int(index)}
        return given | {"cluster_detection_method": "deactivate"} if int(count) > 1 else None
    # A job script has SLURM_NTASKS too, but is one process. Only srun's tasks have the step's size.
    if (tasks := int(environment.get("SLURM_STEP_NUM_TASKS", "1"))) > 1:
        return {"num_processes": tasks, "cluster_detection_method": "slurm"}
    for tpus in (cloud_tpu_cluster.GkeTpuCluster, cloud_tpu_cluster.GceTpuCluster):
        with contextlib.suppress(OSError):  # a TPU without a metadata server, as in Colab
            if tpus.is_env_present():
                return {"cluster_detection_method": tpus.name} if tpus.get_process_count() > 1 else None
    return None


def _initialize(timeout_seconds: int) -> bool:
    if not (found := find_cluster(os.environ)):
        return False
    if xla_bridge.backends_are_initialized():
        raise UserError(
            "This is one of several processes, but JAX was used before they were joined. Call fit or make_mesh before "
            "any other JAX code, or jax.distributed.initialize() first."
        )
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    print(f"Joining the other hosts: {', '.join(f'{k}={v}' for k, v in found.items())}", file=sys.stderr, flush=True)
    jax.distributed.initialize(
        **found, heartbeat_timeout_seconds=timeout_seconds, shutdown_timeout_seconds=timeout_seconds
    )
    return True
