"""Gives each GPU of an allocation to one trainer process or one vLLM server."""

import dataclasses
import sys
from collections.abc import Sequence

from processes import TRAIN, Command
from sweeps import Run

from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.config.servers import Split, resolve_split, shares_gpus
from jaxrl_llm.errors import UserError
from jaxrl_llm.sampling.vllm.command import FITTING_LENGTH, START_SECONDS, serve_command


@dataclasses.dataclass(frozen=True)
class Node:
    name: str
    address: str
    tasks: Sequence[int]  # Slurm's ranks
    gpus: Sequence[str]  # as entries of CUDA_VISIBLE_DEVICES
    ports: Sequence[int]  # free ones: the first for JAX's coordinator, then one for each possible server


@dataclasses.dataclass(frozen=True)
class Role:
    node: str
    task: int
    command: Command


def assign(nodes: Sequence[Node], run: Run, asked: Split) -> tuple[list[Role], list[Role]]:
    """The trainers and the servers."""
    vllm_nodes, vllm_gpus = resolve_split(run.config, {x.name: len(x.gpus) for x in nodes}, asked)
    if shares_gpus(run.config) and sum(len(node.tasks) for node in nodes) > 1:
        raise UserError("rollout.server_memory is for a job of one task. Unset it, and vLLM gets GPUs of its own.")
    training, serving = nodes[: len(nodes) - vllm_nodes], nodes[len(nodes) - vllm_nodes :]
    if vllm_gpus:
        training = [dataclasses.replace(node, gpus=node.gpus[:-vllm_gpus]) for node in nodes]
        serving = [dataclasses.replace(node, gpus=node.gpus[-vllm_gpus:]) for node in nodes]
    trains = {node.name for node in training}
    servers = {url: role for node in serving for url, role in _servers(node, trains == {node.name}, run).items()}
    return _trainers(training, run, urls=list(servers)), list(servers.values())


def _trainers(nodes: Sequence[Node], run: Run, urls: Sequence[str]) -> list[Role]:
    places = []
    for node in nodes:
        tasks = node.tasks[: len(node.gpus) or None]  # tasks beyond the GPUs have nothing to do
        if len(node.gpus) % len(tasks):
            raise UserError(
                f"The {len(node.gpus)} training GPUs of {node.name} don't divide among its {len(tasks)} tasks. "
                "Use --ntasks-per-node=1."
            )
        places += [(node, *place) for place in zip(tasks, _split(node.gpus, len(tasks)), strict=True)]
    if len({len(gpus) for _, _, gpus in places}) > 1:
        counts = ", ".join(f"{len(node.gpus)} on {node.name}" for node in nodes)
        raise UserError(f"The trainer's processes would have unequal shares of GPUs ({counts}). Use --gpus-per-node.")

    words = [sys.executable, *TRAIN, *run.flags]
    if urls:
        words.append(f"--config.rollout.urls={','.join(urls)}")
        if run.config.rollout.wait_seconds == SCHEMA["rollout.wait_seconds"].default:
            words.append(f"--config.rollout.wait_seconds={START_SECONDS}")  # one that exits ends the job
    coordinator = f"{nodes[0].address if len(nodes) > 1 else '127.0.0.1'}:{nodes[0].ports[0]}"
    shared = {"JAX_COORDINATOR_ADDRESS": coordinator, "JAX_NUM_PROCESSES": str(len(places))}
    if len(nodes) == 1:
        shared["JAX_COORDINATOR_BIND_ADDRESS"] = coordinator
    return [
        Role(node.name, task, Command(words, shared | {"JAX_PROCESS_ID": str(index)} | _visible(gpus)))
        for index, (node, task, gpus) in enumerate(places)
    ]


def _servers(node: Node, is_local: bool, run: Run) -> dict[str, Role]:
    """By address. Every trainer sends them weights, and `is_local` if all are here. A node without GPUs has one."""
    config, size = run.config, run.config.rollout.server_gpus
    listen, address = ("127.0.0.1", "127.0.0.1") if is_local else ("0.0.0.0", node.address)
    prompt = config.data.max_prompt_tokens
    longest = prompt + max(config.rollout.max_new_tokens, config.eval.max_new_tokens) if prompt > 0 else FITTING_LENGTH
    python, servers = config.rollout.server_python or sys.executable, {}
    for gpus, port in zip(_split(node.gpus, len(node.gpus) // size or 1), node.ports[1:], strict=False):
        own = config.rollout.server_memory, config.rollout.server_flags, config.model.router_replay
        words = serve_command(python, config.model.name, config.model.dtype, longest, len(gpus), *own)
        words += ["--host", listen, "--port", str(port)]
        servers[f"http://{address}:{port}"] = Role(node.name, node.tasks[-1], Command(words, _visible(gpus)))
    return servers


def _split(gpus: Sequence[str], parts: int) -> list[Sequence[str]]:
    size = len(gpus) // parts
    return [gpus[part * size : (part + 1) * size] for part in range(parts)]


def _visible(gpus: Sequence[str]) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
