"""A logger of what the trainer's process holds at each step."""

import json
import os
import time

import jax
import psutil


class Vitals:
    def __init__(self, run):
        self._path, self._compiles = run.workdir.parent / "vitals.jsonl", 0
        jax.monitoring.register_event_duration_secs_listener(self._count)

    def _count(self, event, *_, **__):
        self._compiles += event == "/jax/core/compile/backend_compile_duration"

    def log(self, step, metrics):
        own = psutil.Process()
        line = {"pid": os.getpid(), "step": step, "compiles": self._compiles, "mib": own.memory_info().rss / 2**20}
        line |= {"time": time.time(), "servers": metrics.get("rollout/servers", 0)}
        with self._path.open("a") as file:
            print(json.dumps(line | {"files": own.num_fds(), "threads": own.num_threads()}), file=file)

    def close(self):
        pass
