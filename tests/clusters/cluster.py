"""A machine with only loopback, and a real Slurm on it."""

import contextlib
import os
import re
import shutil
import subprocess
import time

import psutil
import pytest

from tests import tiny

LAUNCH = tiny.ROOT / "launch"
AWKWARD = """ two  spaces, 'single' "double" $(touch pwned) `touch pwned` $HOME $$ \\n; * %j é\nsecond line\n"""
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
KillWait=120
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port=6901 CPUs=8 Gres=gpu:4
NodeName=two NodeHostname=localhost NodeAddr=127.0.0.2 Port=6902 CPUs=8 Gres=gpu:4
PartitionName=normal Nodes=ALL Default=YES MaxTime=INFINITE State=UP PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL MaxTime=INFINITE State=UP PriorityTier=2
"""


def require(condition, what):
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def require_programs(*names):
    for name in names:
        require(shutil.which(name), name)


def wait_until(condition, seconds=240, explain=lambda: "timed out"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)
    return result


class Machine:
    """Namespaces for the network, host name and processes. Closing them ends whatever runs there."""

    def __init__(self):
        require_programs("unshare", "nsenter", "ip", "hostname")
        require(subprocess.run(["unshare", "--net", "true"]).returncode == 0, "root, for namespaces")
        setup = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && hostname localhost && echo ready && read -r _"
        unshare = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child", "bash", "-c", setup]
        self._holder = subprocess.Popen(unshare, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._holder.stdout.readline() == "ready\n"
        [self._init] = psutil.Process(self._holder.pid).children()
        self._started = []

    def start(self, *words, cwd=tiny.ROOT, **options):
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--uts", "--pid", "--mount"]
        enter += ["env", f"--chdir={cwd}"]  # nsenter's --wd is on the old mount, so renames from it fail
        self._started.append(subprocess.Popen([*enter, *map(str, words)], stdin=subprocess.DEVNULL, **options))
        return self._started[-1]

    def run(self, *words, **options):
        process = self.start(*words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
        output, errors = process.communicate(timeout=400)
        return subprocess.CompletedProcess(words, process.returncode, output, errors)

    def command_lines(self):
        return self.run("bash", "-c", "cat /proc/[0-9]*/cmdline").stdout

    def close(self):
        self._holder.communicate(timeout=60)
        for process in self._started:
            process.wait(60)


class Slurm:
    """Two nodes, each with four devices that Slurm allocates as GPUs."""

    def __init__(self, machine, folder):
        require_programs("munged", "slurmctld", "slurmd", "sbatch")
        self._machine, self._variables = machine, {"SLURM_CONF": str(folder / "slurm.conf")}
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3] Flags=nvidia_gpu_env\n")
        for gpu, device in enumerate(("null", "zero", "full", "urandom")):  # it ignores what isn't a device
            (folder / f"gpu{gpu}").symlink_to(f"/dev/{device}")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        with (folder / "daemons.log").open("w") as log:
            options = {"stdout": log, "stderr": log, "env": os.environ | self._variables}
            machine.start("munged", "-F", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()), **options)
            wait_until((folder / "munge.sock").exists, 30, (folder / "daemons.log").read_text)
            for daemon in (["slurmctld"], ["slurmd", "-N", "one"], ["slurmd", "-N", "two"]):
                machine.start(*daemon, "-D", **options)
        nodes = ("sinfo", "--noheader", "--Node", "--partition=normal", "--format=%T")
        wait_until(lambda: self(*nodes).split() == ["idle"] * 2, 60, (folder / "daemons.log").read_text)

    def __call__(self, *words, env=os.environ, **options):
        result = self._machine.run(*words, env=env | self._variables, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def submit(self, options, flags, cwd, env, script=LAUNCH / "slurm.sh"):
        return Job(self, self("sbatch", "--parsable", *options, script, *flags, cwd=cwd, env=env).strip(), cwd)

    def clear(self):
        self("scancel", "--user=root")
        wait_until(lambda: not self("squeue", "--noheader"))


class Job:
    def __init__(self, slurm, number, folder):
        self._slurm, self.id, self._folder = slurm, number, folder

    def element(self, index):
        return Job(self._slurm, f"{self.id}_{index}", self._folder)

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S+)", self._slurm("scontrol", "show", "job", self.id))[1]

    def log(self):
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / f"slurm-{self.id}.out").read_text()
        return ""

    def wait(self):
        """Its state, exit status and number of requeues."""
        wait_until(self._has_ended, 400, self.log)
        return self["JobState"], int(self["ExitCode"].partition(":")[0]), int(self["Restarts"])

    def wait_for(self, condition):
        wait_until(lambda: condition() or self._has_ended(), 400, self.log)
        assert condition(), self.log()

    def _has_ended(self):
        time.sleep(0.3)
        return self["JobState"] not in ("PENDING", "RUNNING", "COMPLETING")
