"""Runs an XManager experiment with one work unit for each run: on this machine, or on Vertex AI."""

import argparse
import asyncio
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import psutil
from processes import FINISHED, INTERRUPTED, SAVE_SECONDS, STOPPED, TRAIN, say, shown
from sweeps import CLONE, Run, new_parser, run_launcher

from jaxrl_llm.errors import UserError

try:
    from absl import flags
    from xmanager import xm, xm_local
except ModuleNotFoundError:
    print("error: XManager is not installed here. In a clone, run: pip install '.[xmanager]'", file=sys.stderr)
    sys.exit(2)

_IN_THE_IMAGE = [line[1:] for line in (CLONE / ".dockerignore").read_text().splitlines() if line.startswith("!")]
# Those for which XManager 0.8 picks a machine that can hold them, and the counts that Vertex AI offers.
_GPUS = {"a100": ("a100", (1, 2, 4, 8, 16)), "l4": ("l4_24th", (1, 2, 4, 8))}


def launch(options: argparse.Namespace, runs: Sequence[Run]) -> int:
    flags.FLAGS.mark_as_parsed()  # XManager reads its own, and they keep their defaults
    if options.executor == "local":
        if options.gpus or options.image:
            raise UserError("--gpus and --image are for --executor=vertex.")
        executor = xm_local.Local(experimental_stream_output=False)
        package, where = xm.binary(xm_local.Local.Spec(), path=sys.executable, args=TRAIN), [sys.executable, *TRAIN]
    else:
        executor, package = _vertex(options, runs)
        where = [options.image or str(CLONE / "Dockerfile"), "train"]
    if options.dry_run:
        for run in runs:
            print(f"{shown([*where, *run.flags])}  # {options.executor} {options.gpus or ''}".rstrip())
        return FINISHED
    return asyncio.run(_experiment(options.title, package, executor, runs))


def _vertex(options: argparse.Namespace, runs: Sequence[Run]) -> tuple[Any, Any]:
    kind, _, number = (options.gpus or "").partition(":")
    resource, numbers = _GPUS.get(kind, ("", ()))
    if number not in map(str, numbers):
        offered = "; ".join(f"{kind}:{'|'.join(map(str, numbers))}" for kind, (_, numbers) in _GPUS.items())
        raise UserError(f"--executor=vertex needs --gpus, one of {offered}.")
    for run in runs:
        run.require_bucket()
        if run.config.rollout.backend == "vllm":
            raise UserError("rollout.backend=vllm: the image has no vLLM, and XManager can't pass a key secretly.")
        if not options.image:
            run.require_config_in_clone()
            if left_out := [name for name in run.named_files() if name.parts[0] not in _IN_THE_IMAGE]:
                raise UserError(
                    f"{left_out[0]} would not be in the image. Move it into configs/, or add the line "
                    f"!{left_out[0].parts[0]} to the list in .dockerignore."
                )
    spec = xm_local.Vertex.Spec()
    if options.image:
        package = xm.container(spec, image_path=options.image, args=["train"])
    else:
        package = xm.dockerfile_container(spec, path=str(CLONE), dockerfile=str(CLONE / "Dockerfile"), args=["train"])
    return xm_local.Vertex(xm.JobRequirements(**{resource: int(number)})), package


async def _experiment(title: str, package: Any, executor: Any, runs: Sequence[Run]) -> int:
    """Local runs take turns, since each uses every device. Cloud ones are only submitted."""
    is_local, status = isinstance(executor, xm_local.Local), FINISHED
    stopping: list[psutil.Process] = []

    def stop(number: int) -> None:
        """XManager would signal only the shell that it put around the trainer, and not wait for the save."""
        nonlocal status
        status = 128 + number
        stopping.extend(psutil.Process().children(recursive=True))
        for shell in psutil.Process().children():
            os.killpg(shell.pid, signal.SIGTERM)

    for number in (signal.SIGINT, signal.SIGTERM) if is_local else ():
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    try:
        async with xm_local.create_experiment(experiment_title=title) as experiment:
            [executable] = experiment.package([package])
            for run in runs:
                if status in (INTERRUPTED, STOPPED):
                    break
                unit = await experiment.add(xm.Job(executable, executor, args=list(run.flags)))
                try:
                    if is_local:
                        await unit.wait_until_complete()
                except xm.ExperimentUnitFailedError as error:
                    say(f"{run.config.workdir} did not finish: {error}")
                    status = status or 1
    except RuntimeError:  # XManager raises a run's failure again on the way out
        if not status:
            raise
    psutil.wait_procs(stopping, SAVE_SECONDS)
    return status


if __name__ == "__main__":
    parser = new_parser("xm_launch.py", __doc__)
    parser.add_argument("--executor", choices=("local", "vertex"), default="local")
    parser.add_argument("--title", default="jaxrl-llm", help="of the experiment")
    parser.add_argument("--gpus", metavar="TYPE:N", help="of each run's machine on Vertex AI, such as a100:8")
    parser.add_argument("--image", help="built from the Dockerfile; without it XManager builds and pushes one")
    run_launcher(parser, launch)
