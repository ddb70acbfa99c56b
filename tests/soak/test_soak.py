"""Long runs, while the trainer and any servers are killed at seeded random moments."""

import bisect
import contextlib
import itertools
import random
import signal
import statistics
import subprocess
import time

import pytest

from tests import tiny
from tests.endpoint import tiny_agent
from tests.hosts.processes import write_rows
from tests.vllm.servers import KEY, RealServer, wait_until

pytestmark = pytest.mark.timeout(5400)
STEPS, ROWS, EVERY = 1000, 50, 10


class Soak(contextlib.ExitStack):
    """A trainer, started again after each kill."""

    def __init__(self, model, folder, **changes):
        super().__init__()
        rows = write_rows(folder / "rows.jsonl", [{"prompt": [user(f"the sun {n}")]} for n in range(ROWS)])
        changes |= {"data__train": rows, "data__eval": rows, "data__shuffle": False, "loss__beta": 0.1}
        changes |= {"eval__max_rows": 4, "eval__every": EVERY, "checkpoint__every": EVERY}
        self.folder, self.run, self.draw, self.kill_times = folder, folder / "run", random.Random(0), []
        self.command = tiny.command(model, self.run, steps=STEPS, log__loggers="tests.soak.vitals:Vitals", **changes)

    def kills(self, counts):
        """Runs to the end. It kills the trainer itself, and yields any other victim when its moment has come."""
        victims = [name for name, count in counts.items() for _ in range(count)]
        self.draw.shuffle(victims)
        self._start()
        for step, victim in zip(sorted(self.draw.sample(range(STEPS - 5 * EVERY), len(victims))), victims, strict=True):
            wait_until(lambda step=step: self._has_reached(step), 900)
            time.sleep(self.draw.random())
            self.kill_times.append(time.time())
            if isinstance(victim, str):
                yield victim
                continue
            self.trainer.send_signal(victim)
            assert self.trainer.wait(120) in (-victim, 128 + victim)
            self._start()
        assert self.trainer.wait(1800) == 0, self._log()

    def vitals(self):
        with contextlib.suppress(FileNotFoundError, ValueError):  # a line may be half written
            return tiny.read_lines(self.folder / "vitals.jsonl")
        return []

    def _start(self):
        with (self.folder / "trainer.log").open("a") as log:
            self.trainer = subprocess.Popen(self.command, env=tiny.environment(), cwd=tiny.ROOT, stdout=log, stderr=log)
        self.callback(self.trainer.wait, 60)
        self.callback(self.trainer.kill)

    def _has_reached(self, step):
        assert self.trainer.poll() is None, self._log()
        time.sleep(0.1)
        return any(line["pid"] == self.trainer.pid and line["step"] >= step for line in self.vitals()[-1:])

    def _log(self):
        return (self.folder / "trainer.log").read_text()[-5000:]


def user(text):
    return {"role": "user", "content": text}


def test_through_two_vllm_servers(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    servers = [RealServer(model_folder, tmp_path / f"server{n}.log", "--skip-load") for n in range(2)]
    keys = {"backend": "vllm", "urls": ",".join(server.url for server in servers), "max_lag": 2}
    with Soak(model_folder, tmp_path, **{f"rollout__{name}": value for name, value in keys.items()}) as soak:
        for server in servers:
            soak.enter_context(server)
        for victim in soak.kills({signal.SIGKILL: 10, signal.SIGTERM: 2, "server": 8, "both servers": 2}):
            wait_until(lambda: any(server.is_healthy() for server in servers), 500)
            order = sorted(soak.draw.sample(servers, 2), key=lambda x: not x.is_healthy())  # one at work is hit
            for server in order[: 1 if victim == "server" else 2]:
                server.kill()
                server.start()
    assert_each_step_and_row_came_once(soak.run, lag=2)
    calm = assert_flat(soak)
    # Across a server's kill, files are compared only while one server has all the load.
    lone = [lines for lines in calm if len(lines) >= EVERY and lines[0]["servers"] == 1]
    assert_files_are_flat([(a, b) for a, b in itertools.combinations(lone, 2) if a[0]["pid"] == b[0]["pid"]])


def test_with_an_agent_and_the_jax_sampler(model_folder, tmp_path):
    with Soak(model_folder, tmp_path, rollout__max_lag=1, **tiny_agent.SETTINGS) as soak:
        assert not list(soak.kills({signal.SIGKILL: 16, signal.SIGTERM: 4}))
    assert_each_step_and_row_came_once(soak.run, lag=1)
    assert_flat(soak)


def assert_each_step_and_row_came_once(run, lag):
    lines = tiny.read_lines(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(STEPS + 1))
    assert [line["step"] for line in lines if "eval/reward" in line] == list(range(0, STEPS + 1, EVERY))
    assert all(line["rollout/lag"] <= lag and line["grad_norm"] > 0 for line in lines[1:])
    used = [row for step in range(1, STEPS + 1) for row in rows_of_episodes(tiny.rollouts(run, step))]
    assert used == [n % ROWS for n in range(4 * STEPS) for _ in range(4)]


def rows_of_episodes(lines):
    """An agent's episode may have several lines."""
    return {(line["group"], line.get("episode", n)): line["row_id"] for n, line in enumerate(lines)}.values()


def assert_flat(soak):
    """Returns the stretches between kills."""
    vitals = soak.vitals()
    lives = [life for life in settled(vitals, lambda line: line["pid"]) if len(life) >= 4 * EVERY]
    assert len(lives) >= 3
    for life in lives:
        early, late = compare(halves(life), "mib", "compiles")
        assert life[0]["compiles"] == life[-1]["compiles"] > 0
        assert late["mib"] < 1.05 * early["mib"]
        early, late = compare(halves(life), "threads", by=statistics.median)  # native pools shrink in any long wait
        assert late["threads"] <= early["threads"] + 2

    # A server's pool of sockets stays as large as its greatest load, which grows when the other server is killed.
    calm = settled(vitals, lambda line: (line["pid"], line["servers"], bisect.bisect(soak.kill_times, line["time"])))
    long = [halves(lines) for lines in calm if len(lines) >= 4 * EVERY]
    assert len(long) >= 3 and max(map(len, calm)) >= 8 * EVERY
    assert_files_are_flat(long)
    return calm


def assert_files_are_flat(pairs):
    assert pairs
    for parts in pairs:
        early, late = compare(parts, "files", "servers")
        assert late["files"] <= early["files"] + 2


def settled(vitals, key):
    """Each run of lines with one key, from when it has evaluated and saved twice."""
    return [list(lines)[2 * EVERY :] for _, lines in itertools.groupby(vitals, key)]


def halves(lines):
    return lines[: len(lines) // 2], lines[len(lines) // 2 :]


def compare(parts, *names, by=min):
    """Of each of two stretches, by default the least: a save's files and memory come and go."""
    early, late = ({name: by(line[name] for line in part) for name in names} for part in parts)
    print(f"\nFrom step {parts[0][0]['step']} to {parts[1][-1]['step']}: {early} -> {late}")
    return early, late
