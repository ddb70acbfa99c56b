"""Trains on a Cloud TPU: creates it, installs this clone, replaces it after a preemption, and deletes it."""

import argparse
import contextlib
import io
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from processes import FINISHED, MISTAKE, STOPPED, TRAIN, say, shown, telling_status
from sweeps import CLONE, Run, count, files_matching, new_parser, run_launcher

from jaxrl_llm.config.keys import split_list
from jaxrl_llm.errors import ServerError, UserError
from jaxrl_llm.safe_text import KEY_VARIABLES

_BUNDLE, _WORKER = "jaxrl-llm.tar.gz", "bash jaxrl-llm/code/launch/tpu_worker.sh"
_LABEL = "jaxrl-llm"
_LOST = ("SUSPENDING", "SUSPENDED", "FAILED", "DELETING")
_COMMAND_SECONDS = 1800
_POLLS_AFTER_FAILURE = 4  # a preemption breaks the connection before it shows in the state
_FAILED_POLLS = 60
_SSH_FAILED, _RECONNECTIONS = 255, 20


class Tpu:
    """A queued resource, and its one node of the same name."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._name = options, options.name
        self._where = [f"--zone={options.zone}", *([f"--project={options.project}"] if options.project else [])]
        self._connection = ["--worker=all", *(["--internal-ip"] if options.internal_ip else [])]

    def create_command(self) -> list[str]:
        options = self._options
        flags = [f"--node-id={self._name}", f"--accelerator-type={options.accelerator_type}", f"--labels={_LABEL}=true"]
        flags += [f"--runtime-version={options.runtime_version}", *(["--spot"] if options.spot else [])]
        return self._gcloud("queued-resources", "create", self._name, *flags, *options.create_flag)

    def delete_command(self) -> list[str]:
        return self._gcloud("queued-resources", "delete", self._name, "--force")

    def copy_command(self, file: Path) -> list[str]:
        return self._gcloud("tpu-vm", "scp", str(file), f"{self._name}:", *self._connection, "--scp-flag=-p")

    def ssh_command(self, script: str) -> list[str]:
        flags = [*self._connection, "--ssh-flag=-oServerAliveInterval=30", f"--command={script}"]
        return self._gcloud("tpu-vm", "ssh", self._name, *flags)

    def claim(self) -> None:
        """Refuses a TPU of this name that the launcher had no part in, since it would delete it at the end."""
        try:
            resource = self._find(tries=1)
        except ServerError as error:
            raise UserError("gcloud can't list the TPUs. Check its login, --project and --zone.") from error
        if resource:
            node = resource["tpu"]["nodeSpec"][0]["node"]
            if _LABEL not in node.get("labels", {}):
                raise UserError(f"{self._name} exists, and this launcher didn't make it. Choose another name.")
            if (kind := node.get("acceleratorType")) != self._options.accelerator_type:
                raise UserError(f"{self._name} exists, and is a {kind}. Delete it, or choose another name.")

    def state(self) -> str | None:
        return resource["state"]["state"] if (resource := self._find()) else None

    def obtain(self) -> None:
        deadline, requested = time.monotonic() + self._options.wait_hours * 3600, False
        while (state := self.state()) != "ACTIVE":
            if time.monotonic() > deadline:
                raise ServerError(f"No TPU within --wait-hours={self._options.wait_hours}. Try another zone or type.")
            if state == "FAILED" and requested:
                raise ServerError(f"The request for {self._name} failed: {self._find().get('state')}")
            if state is None:
                say(f"Requesting {self._name}, and waiting for it.")
                requested = True
                if self.call(self.create_command()):
                    raise UserError(f"gcloud refused to create {self._name}.")
            elif state in ("SUSPENDED", "FAILED"):
                self.call(self.delete_command())
            time.sleep(self._options.poll_seconds)

    def delete(self) -> None:
        """A resource that is being provisioned or suspended can't be deleted until that is over."""
        for _ in range(_FAILED_POLLS):
            if self.state() is None or self.call(self.delete_command()) == 0:
                return
            time.sleep(self._options.poll_seconds)
        raise ServerError(f"{self._name} is still there, and may be billed. Run: {shlex.join(self.delete_command())}")

    def stop_trainer(self) -> None:
        """It outlives its connection, and saves when it is stopped."""
        if self.state() == "ACTIVE":
            self.call(self.ssh_command(f"{_WORKER} stop"))

    def is_lost(self, polls: int) -> bool:
        for poll in range(polls):
            time.sleep(self._options.poll_seconds if poll else 0)
            if self.state() in (None, *_LOST):
                return True
        return False

    def call(self, command: Sequence[str]) -> int:
        with _started(command) as process, contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(_COMMAND_SECONDS)
        return 1

    def watch(self, command: Sequence[str]) -> int:
        """A connection to a machine that has vanished can hang, so the TPU's state is the deadline."""
        with _started(command) as process:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(self._options.poll_seconds)
                if self.is_lost(polls=1):
                    return STOPPED

    def _find(self, tries: int = _FAILED_POLLS) -> dict[str, Any]:
        """By listing, since `describe` fails alike for a missing TPU and a network that is down."""
        command = self._gcloud("queued-resources", "list", "--format=json")
        for attempt in range(tries):
            time.sleep(self._options.poll_seconds if attempt else 0)
            with contextlib.suppress(subprocess.SubprocessError):
                output = subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=120, start_new_session=True)
                return next((each for each in json.loads(output) if each["name"].endswith(f"/{self._name}")), {})
        raise ServerError(f"gcloud can't list the TPUs. If {self._name} exists: {shlex.join(self.delete_command())}")

    def _gcloud(self, *words: str) -> list[str]:
        return ["gcloud", "compute", "tpus", *words, *self._where, "--quiet"]


def launch(options: argparse.Namespace, runs: Sequence[Run]) -> int:
    _check(options, runs)
    tpu, files = Tpu(options), _files_to_send(runs, options.include)
    variables = [name for name in dict.fromkeys([*KEY_VARIABLES, *options.env]) if name in os.environ]
    if variables:
        say(f"Sending the variables {', '.join(variables)}.")
    if options.dry_run:
        print(*map(shown, [tpu.create_command(), *_setup(tpu, Path(_BUNDLE), runs, options.extras)]), sep="\n")
        for point, run in enumerate(runs):
            print(shown(tpu.ssh_command(f"{_WORKER} run {point} ATTEMPT")))
            print(f"# which runs: {shown(['python', *TRAIN, *run.flags])}")
        print("# --keep leaves the TPU." if options.keep else shown(tpu.delete_command()))
        return FINISHED
    if not shutil.which("gcloud"):
        raise UserError("gcloud is not on PATH. Install the Google Cloud CLI.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(STOPPED))
    with tempfile.TemporaryDirectory() as folder:
        setup = _setup(tpu, _pack(Path(folder, _BUNDLE), runs, files, variables), runs, options.extras)
        tpu.claim()  # a wrong zone or login fails here too, before there is anything to clean up
        try:
            return telling_status([_train(tpu, setup, point, options.retries) for point in range(len(runs))])
        except (KeyboardInterrupt, SystemExit, UserError, ServerError):
            say("Saving, then stopping.")
            tpu.stop_trainer()
            raise
        finally:
            if not options.keep:
                say(f"Deleting {options.name}.")
                tpu.delete()


def _train(tpu: Tpu, setup: Sequence[Sequence[str]], point: int, retries: int) -> int:
    crashes = reconnections = 0
    while True:
        tpu.obtain()
        if any(tpu.call(command) for command in setup):
            status = 1
        else:
            status = tpu.watch(tpu.ssh_command(f"{_WORKER} run {point} {secrets.token_hex(4)}"))
        if status in (FINISHED, MISTAKE):
            return status
        if tpu.is_lost(_POLLS_AFTER_FAILURE):
            say("The TPU was preempted. The run will resume on a new one.")
            crashes = 0
        elif status == _SSH_FAILED and (reconnections := reconnections + 1) <= _RECONNECTIONS:
            say("The connection was lost. Saving, and starting again.")
        elif (crashes := crashes + 1) > retries:
            say(f"Status {status}, and {crashes} failures on one TPU. Giving up on this run.")
            tpu.stop_trainer()
            return status
        else:
            say(f"Status {status}. Starting again.")


def _setup(tpu: Tpu, bundle: Path, runs: Sequence[Run], extras: str) -> list[list[str]]:
    """Safe to repeat, and stops a trainer that an earlier launcher or attempt left."""
    loggers = {name for run in runs for name in split_list(run.config.log.loggers)} & {"tensorboard", "wandb"}
    steps = [
        "umask 077",
        f"if [ -f jaxrl-llm/code/launch/tpu_worker.sh ]; then {_WORKER} stop; fi",
        "rm -rf jaxrl-llm/code jaxrl-llm/runs",
        f"tar -xzf {_BUNDLE}",
        f"{_WORKER} install {','.join(['tpu', 'gcs', *sorted(loggers | set(split_list(extras)))])}",
    ]
    return [tpu.copy_command(bundle), tpu.ssh_command(" && ".join(steps))]


def _files_to_send(runs: Sequence[Run], included: Sequence[str]) -> list[Path]:
    """Any other file may hold a secret, so it goes only when it is named."""
    tracked, untracked = _listed("--cached"), _listed("--others", "--exclude-standard")
    files = {file for file in tracked if not any(part.startswith(".") for part in file.parts)}
    files |= (tracked | untracked) & {file for run in runs for file in run.named_files()}
    for pattern in included:
        if not (matches := files_matching(pattern)):
            raise UserError(f"--include={pattern}: there is no such file in {CLONE}. Give a path relative to that.")
        files |= matches
    if left_out := sorted(map(str, untracked - files)):
        names = ", ".join(left_out[:10]) + ", ..." * (len(left_out) > 10)
        say(f"Not sending what git doesn't track: {names}. --include=PATH sends one.")
    return sorted(files)


def _listed(*flags: str) -> set[Path]:
    try:
        names = os.fsdecode(subprocess.check_output(["git", "ls-files", "-z", *flags], cwd=CLONE, timeout=120))
    except (OSError, subprocess.SubprocessError) as error:
        raise UserError(f"git lists the files to send, and failed in {CLONE}: {error}") from error
    return {Path(name) for name in names.split("\0") if (CLONE / name).is_file()}


def _pack(bundle: Path, runs: Sequence[Run], files: Sequence[Path], variables: Sequence[str]) -> Path:
    """Flags and secrets travel in files, so no shell reads them and no command line shows them."""
    lists: dict[str, Iterable[str]] = {f"runs/{point}": [*TRAIN, *run.flags] for point, run in enumerate(runs)}
    lists["secrets"] = [f"{name}={os.environ[name]}" for name in variables]
    bundle.touch(0o600)
    with tarfile.open(bundle, "w:gz", dereference=True) as archive:
        for file in files:
            archive.add(CLONE / file, f"jaxrl-llm/code/{file}")
        for name, words in lists.items():
            content, entry = os.fsencode("".join(f"{word}\0" for word in words)), tarfile.TarInfo(f"jaxrl-llm/{name}")
            entry.size, entry.mode, entry.mtime = len(content), 0o600, int(time.time())
            archive.addfile(entry, io.BytesIO(content))
    return bundle


def _check(options: argparse.Namespace, runs: Sequence[Run]) -> None:
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", options.name):
        raise UserError(f"--name={options.name!r}: a TPU's name has lower-case letters, digits and hyphens.")
    if options.poll_seconds <= 0 or any(flag.startswith("--labels") for flag in options.create_flag):
        raise UserError("--poll-seconds must be above 0, and --create-flag can't replace the launcher's --labels.")
    if not all(name in os.environ for name in options.env):  # not echoed, since it may be NAME=SECRET
        raise UserError("--env takes the name of a variable that is set here.")
    known = tomllib.loads((CLONE / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    if unknown := set(split_list(options.extras)) - set(known):
        raise UserError(f"--extras: there is no {unknown.pop()!r}, only {', '.join(known)}.")
    for run in runs:
        run.require_bucket()
        if run.needs_servers:
            raise UserError("rollout.backend=vllm on a TPU needs servers on GPU hosts. List them in rollout.urls.")
        run.require_config_in_clone()


@contextlib.contextmanager
def _started(command: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """gcloud starts an ssh for each worker, and those have to go with it."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    parser = new_parser("tpu.py", __doc__)
    parser.add_argument("--name", required=True, help="of the TPU; the same command again finds it")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project", help="by default gcloud's")
    parser.add_argument("--accelerator-type", required=True, help="such as v5litepod-16")
    parser.add_argument("--runtime-version", required=True, help="such as v2-alpha-tpuv5-lite")
    parser.add_argument("--spot", action="store_true", help="cheaper, and can be preempted")
    parser.add_argument(
        "--create-flag", action="append", default=[], help="for `queued-resources create`: --create-flag=--reserved"
    )
    parser.add_argument("--extras", default="datasets,math", help="of the package, beside tpu, gcs and the loggers'")
    parser.add_argument(
        "--include", action="append", default=[], metavar="PATH", help="a file, folder or pattern of the clone to send"
    )
    parser.add_argument("--env", action="append", default=[], metavar="NAME", help="a variable to send")
    parser.add_argument("--internal-ip", action="store_true", help="connect from inside the TPU's network")
    parser.add_argument("--keep", action="store_true", help="don't delete the TPU at the end")
    parser.add_argument("--retries", type=count, default=2, help="restarts on one TPU after a crash")
    parser.add_argument("--wait-hours", type=float, default=24.0, help="how long to wait for each TPU")
    parser.add_argument("--poll-seconds", type=float, default=30.0, help="how often to ask for its state")
    run_launcher(parser, launch)
