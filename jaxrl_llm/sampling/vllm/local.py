"""A vLLM server that the run starts itself, on GPUs that the trainer leaves free."""

import contextlib
import dataclasses
import functools
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax
from jax._src import xla_bridge

from jaxrl_llm.errors import ServerError, UserError, writing
from jaxrl_llm.parallel.gpus import visible_gpus
from jaxrl_llm.sampling.vllm.command import START_SECONDS

_STOP_SECONDS = 30
_LOG_LINES, _LOG_BYTES = 15, 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """Of a sampler's own server. With `is_exact`, its length limit is what the rows need, and not all that fits."""

    gpus: int = 1
    memory: float = 0.0
    python: str = ""
    flags: str = ""
    is_exact: bool = False

    @functools.cached_property
    def reserved(self) -> tuple[list[str], str]:
        """The server's GPUs and its interpreter. Read it before JAX has looked at its devices."""
        return reserve_gpus(self.gpus, self.memory), find_python(self.python)


def trainer_share(server_share: float) -> float:
    """JAX's share of a GPU that both use. Each also needs some memory for CUDA's context, kernels and graphs."""
    return round(0.9 - server_share, 3)


def reserve_gpus(count: int, share: float = 0.0) -> list[str]:
    """Keeps JAX off the last `count` visible GPUs, or off that `share` of their memory, and names them.

    Call it before JAX has looked at its devices.
    """
    gpus = visible_gpus()
    if share and gpus:
        return _share_gpus(gpus, count, share)
    on_cpu = jax.config.values["jax_platforms"] == "cpu"
    if gpus and len(gpus) < count + (not on_cpu):
        raise UserError(
            f"rollout.server_gpus={count} of the {len(gpus)} visible GPUs leaves none to train on. "
            "Lower it, share them with rollout.server_memory=0.3, list other hosts' servers in rollout.urls, "
            "or set rollout.backend=jax."
        )
    own = range(len(gpus) - count)
    if own:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
    devices = jax.local_devices()
    if devices[0].platform == "tpu":
        raise UserError("rollout.backend=vllm on a TPU needs servers on GPU hosts. List them in rollout.urls.")
    if devices[0].platform == "gpu" and any(device.local_hardware_id not in own for device in devices):
        raise UserError(
            "JAX already uses the GPUs that the local vLLM server needs. Call fit before any other JAX code, or start "
            "the server yourself and set rollout.urls."
        )
    return gpus[len(own) :]


def _share_gpus(gpus: list[str], count: int, server_share: float) -> list[str]:
    if len(gpus) < count:
        raise UserError(f"rollout.server_gpus={count}, but only {len(gpus)} GPUs are visible.")
    asked = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    own = trainer_share(server_share)
    if asked and float(asked) > own:
        raise UserError(
            f"rollout.server_memory={server_share} leaves JAX {own} of a GPU, but its memory fraction is {asked}. "
            "Lower one, or unset XLA_CLIENT_MEM_FRACTION and XLA_PYTHON_CLIENT_MEM_FRACTION."
        )
    if not asked:
        if xla_bridge.backends_are_initialized():
            raise UserError(
                "JAX has already taken its share of the GPUs' memory. Call fit before any other JAX code, or start "
                f"Python with XLA_CLIENT_MEM_FRACTION={own}."
            )
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(own)
    # JAX takes its share at its first array. vLLM sizes its cache by what changes as it starts, so that comes first.
    jax.block_until_ready([jax.device_put(0, device) for device in jax.local_devices()])
    return gpus[-count:]


def find_python(name: str) -> str:
    """The interpreter that will run the server, once it is known to have vLLM and the plugin."""
    python = shutil.which(os.path.expanduser(name)) if name else sys.executable
    probe = "import importlib.metadata as m; m.version('vllm'), m.version('jaxrl-llm')"
    if not python or subprocess.run([python, "-c", probe], capture_output=True, timeout=60).returncode:
        raise UserError(
            f"With no rollout.urls the run starts a vLLM server itself, but {name or python} is not a Python with vLLM "
            "and jaxrl_llm. Install the vllm extra, name another in rollout.server_python, or set rollout.urls."
        )
    return python


class LocalServer:
    def __init__(self, command: Sequence[str], gpus: Sequence[str], log: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self.key, self._log = f"http://127.0.0.1:{port}", secrets.token_urlsafe(), log
        self._deadline = time.monotonic() + START_SECONDS
        environment = os.environ | {"VLLM_API_KEY": self.key}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        serve = [*command, "--host", "127.0.0.1", "--port", str(port)]
        with writing(log), log.open("ab") as output:  # an earlier start's lines may say why it ended
            self._log_start = output.tell()
            self._guard = subprocess.Popen(
                [sys.executable, "-I", str(Path(__file__).with_name("guard.py")), str(os.getpid()), *serve],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for the trainer, which needs the server until it has saved
            )

    def failure(self, has_answered: bool) -> ServerError | None:
        """An error with the end of its log, if it has exited or is late to start."""
        if (status := self._guard.poll()) is not None:
            problem = f"exited with status {status}"
        elif not has_answered and time.monotonic() > self._deadline:
            problem = f"didn't start in {START_SECONDS} s"
        else:
            return None
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, self._log.stat().st_size - _LOG_BYTES))
            lines = file.read().decode(errors="replace").splitlines()
        errors = [line for line in lines if "Error" in line or "error:" in line]
        shown = "\n".join(line[:300] for line in (errors or lines)[-_LOG_LINES:])
        return ServerError(f"The local vLLM server {problem}. From {self._log}:\n{shown}")

    def close(self) -> None:
        self._guard.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):  # the guard kills what doesn't stop
            self._guard.wait(_STOP_SECONDS)
