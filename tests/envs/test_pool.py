"""`env.reuse`: which instances play again, on which thread, and when they are closed."""

import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxrl_llm import fit
from jaxrl_llm.envs import ToolError, main_thread
from tests import episodes
from tests.envs.scripted import Scripted, observations


@pytest.fixture
def costly():
    class Costly:
        opened, closed, release = [], [], threading.Event()

        def setup(self):
            self._database = sqlite3.connect(":memory:")  # which only its own thread may use
            self.opened.append(self)

        def reset(self, start=0):
            self._total = start

        def step(self, completion):
            if completion in ("crash", "mistake"):
                raise (KeyError if completion == "crash" else ToolError)("no")
            self.release.wait(5 if completion == "hang" else 0.01)
            [[self._total]] = self._database.execute("select ? + 1", [self._total])
            return str(self._total), 0.0, True

        def close(self):
            self.closed.append(self)
            self._database.close()

    yield Costly
    Costly.release.set()


@pytest.mark.parametrize("on_main_thread", [False, True])
def test_a_few_instances_play_all_the_episodes_and_close_at_the_end(costly, on_main_thread, caplog):
    costly.needs_main_thread = on_main_thread
    table = Scripted(costly, reuse=True, concurrency=3, max_failures=0)
    with ThreadPoolExecutor(2) as threads:  # two batches at once, as with lag
        batches = [threads.submit(table.run_all, ["a"], [{"start": n} for n in range(12)]) for _ in range(2)]
        assert all(main_thread.wait(batch, 60) for batch in batches)
    for batch in batches:
        assert list(map(observations, batch.result())) == [[str(n + 1)] for n in range(12)]
    assert len(costly.opened) == 3 and not costly.closed
    table.envs.registry.close()
    assert sorted(map(id, costly.closed)) == sorted(map(id, costly.opened)) and not caplog.records


def test_by_default_or_with_no_reset_each_episode_has_its_own(costly):
    Scripted(costly, concurrency=1).run_all(["a"], samples=3)
    assert len(costly.opened) == len(costly.closed) == 3
    del costly.reset
    costly._total = 0
    assert list(map(observations, Scripted(costly, reuse=True, concurrency=1).run_all(["a"], samples=2))) == [["1"]] * 2


@pytest.mark.parametrize(("first", "is_kept"), [("mistake", True), ("crash", False), ("hang", False)])
def test_one_that_raised_or_was_late_is_closed_and_dropped(costly, first, is_kept):
    table = Scripted(costly, reuse=True, concurrency=1, max_failures=1, max_turns=1, timeout_seconds=1)
    table.run(first)
    assert costly.closed == ([] if is_kept else costly.opened)
    assert observations(table.run("a")) == ["1"] and len(costly.opened) == 2 - is_kept
    table.envs.registry.close()


def test_closing_has_a_deadline_and_reaches_an_instance_in_play(costly, caplog):
    table = Scripted(costly, reuse=True)
    with ThreadPoolExecutor(1) as threads:
        playing = threads.submit(table.run, "hang")
        while not (costly.opened or playing.done()):
            time.sleep(0.01)
        table.envs.registry.close()
        costly.release.set()
    assert costly.closed == costly.opened and observations(playing.result()) == ["1"]

    table.run("a")
    costly.close, start = lambda self: time.sleep(8), time.monotonic()
    table.envs.registry.close(seconds=0.2)
    assert time.monotonic() - start < 4 and "Costly failed to close: it took over 0.2 s" in caplog.text


@pytest.mark.wide
def test_a_run_closes_its_instances_when_it_ends(model_folder, tmp_path):
    events = []

    class Walk(episodes.Walk):
        def setup(self):
            events.append("setup")

        def close(self):
            events.append("close")

    fit(episodes.config(model_folder, tmp_path / "run", env__name="", env__reuse=True, env__concurrency=3), env=Walk)
    assert events == ["setup"] * 3 + ["close"] * 3
