"""Many episodes at once, and environments that fail."""

import asyncio
import functools
import itertools
import random
import threading
import time

import pytest

from jaxrl_llm.errors import EpisodeError, UserError
from jaxrl_llm.sampling.jax.inbox import Inbox
from tests.envs.scripted import Scripted, call, observations

both_ways = pytest.mark.parametrize("by_inbox", [False, True], ids=["as with vLLM", "as with JAX"])


@both_ways
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_256_episodes_are_in_their_tool_at_once(kind, by_inbox):
    """Each call returns only when all have begun."""
    threads, tasks = threading.Barrier(256), asyncio.Barrier(256)

    def meet() -> int:
        return threads.wait(30)

    async def meet_async() -> int:
        return await asyncio.wait_for(tasks.wait(), 30)

    script = Scripted(tools={"meet": meet if kind == "sync" else meet_async})
    episodes = script.run_all([call("meet"), "done"], [{}] * 32, 8, by_inbox)
    assert sorted(int(observations(episode)[0]) for episode in episodes) == list(range(256))


@both_ways
def test_no_more_than_the_concurrency_are_open_and_all_are_closed(by_inbox):
    opened, counts = set(), []

    class Held:
        async def reset(self):
            opened.add(self)
            counts.append(len(opened))
            await asyncio.sleep(0.05)

        def step(self, completion):
            return ""

        def close(self):
            opened.remove(self)

    episodes = Scripted(Held, concurrency=3, max_turns=2).run_all(["a", "b"], [{}] * 2, 4, by_inbox)
    assert (len(episodes), len(counts), max(counts), opened) == (8, 8, 3, set())


def test_what_a_round_holds_does_not_depend_on_timing():
    async def agent(number, turns, generate):
        for turn in range(turns):
            await asyncio.sleep(random.random() / 50)
            assert await generate((number, turn)) == [(number, turn)]
        return number

    async def all_rounds():
        agents = [functools.partial(agent, number, turns) for number, turns in enumerate([3, 1, 0, 2, 1, 2])]
        inbox, seen = Inbox(agents, 3, asyncio.get_running_loop(), in_rounds=True), []
        while asked := await inbox.take(wait=True):
            seen.append([request for _, request in asked])
            for number, request in asked:
                inbox.answer(number, [request])
        return seen, inbox.results()

    expected = [[(0, 0), (1, 0), (3, 0)], [(0, 1), (3, 1), (4, 0)], [(0, 2), (5, 0)], [(5, 1)]]
    for _ in range(5):
        assert asyncio.run(all_rounds()) == (expected, list(range(6)))


def test_an_episodes_sync_calls_share_a_thread_of_its_own():
    class Database:
        def reset(self):
            self._thread = threading.current_thread()

        def step(self, completion):
            return str(self._thread is threading.current_thread() is not threading.main_thread())

    assert observations(Scripted(Database, max_turns=2).run("a", "b")) == ["True", "True"]


def test_a_group_shares_a_seed_and_no_state():
    class Dice:
        def reset(self, seed, seen):
            self._random, self._seen = random.Random(seed), seen

        def step(self, completion):
            self._seen.append(self._random.random())
            return self._seen

    def seen():
        return [observations(x)[0] for x in Scripted(Dice, max_turns=1).run_all(["a"], [{"seen": []}] * 2, 3)]

    first = seen()
    assert first == seen() == [first[0]] * 3 + [first[3]] * 3 and first[0] != first[3]


def test_a_group_that_starts_differently_is_refused_or_warned_of(caplog):
    numbers = itertools.count()

    class Unseeded:
        def reset(self, is_shown):
            self.secret = [next(numbers)]
            return f"Find {self.secret}." if is_shown else None

        def step(self, completion):
            return "", 0, True

    with pytest.raises(UserError, match=r"Two episodes of row 0 began differently, with 'Find .\d..' and .*`seed`"):
        Scripted(Unseeded).run_all(["a"], [{"is_shown": True}], 2)
    Scripted(Unseeded).run_all(["a"], [{"is_shown": False}], 2)
    assert "different values of Unseeded.secret" in caplog.text


@pytest.fixture
def faulty():
    released = threading.Event()

    class Faulty:
        opened = set()  # noqa: RUF012

        def reset(self, fault=""):
            self._fault = fault
            self.opened.add(self)
            if fault == "reset":
                raise KeyError("no level")
            return "x" * 1000 if fault == "wordy" else None

        def step(self, completion):
            match self._fault:
                case "raise":
                    raise KeyError("no move")
                case "exit":
                    raise SystemExit(3)
                case "hang":
                    released.wait(60)
                case "hang async":
                    return asyncio.sleep(60)
            return "fine", 1.0, False

        def close(self):
            self.opened.remove(self)

    yield Faulty
    released.set()
    assert not Faulty.opened


@pytest.mark.parametrize(
    ("fault", "seen", "count"),
    [
        ("raise", "Error: KeyError: 'no move'", "failures"),
        ("exit", "Error: RuntimeError: SystemExit(3)", "failures"),
        ("hang", "Error: it took too long.", "timeouts"),
        ("hang async", "Error: it took too long.", "timeouts"),
    ],
)
def test_a_failure_is_an_observation_and_the_others_go_on(faulty, fault, seen, count, caplog):
    script = Scripted(faulty, max_turns=2, timeout_seconds=0.5, error_reward=-1.0)
    bad, good = script.run_all(["a", "b"], [{"fault": fault}, {}])
    assert (observations(bad), bad.transcript["turn_rewards"], bad.transcript["counts"][count]) == (
        [seen] * 2,
        [-1, -1],
        2,
    )
    assert good.transcript["turn_rewards"] == [1, 1]
    assert caplog.text.count("An environment failed in an episode of row 0") == 1


@pytest.mark.parametrize("fault", ["reset", "wordy"])
def test_an_episode_that_cant_begin_ends_as_a_failure(faulty, fault):
    bad, _ = Scripted(faulty, max_turns=2).run_all(["a", "b"], [{"fault": fault}, {}])
    assert (bad.transcript["ending"], bad.transcript["turn_rewards"], bad.transcript["counts"]["failures"]) == (
        "failure",
        [],
        1,
    )


@both_ways
@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        ("raise", KeyError, "no move"),
        ("reset", KeyError, "no level"),
        ("hang", EpisodeError, "Faulty took over env.timeout_seconds=0.5"),
        ("wordy", EpisodeError, "data.max_prompt_tokens is 500"),
    ],
)
def test_an_environment_that_always_fails_stops_the_batch_with_the_cause(faulty, fault, error, cause, by_inbox):
    with pytest.raises(error, match=rf"(?s)(?=.*{cause})(?=.*failed in [5-8] of a batch's 8 episodes)"):
        Scripted(faulty, timeout_seconds=0.5).run_all(["a"] * 8, [{"fault": fault}] * 2, 4, by_inbox)


def test_an_environment_is_closed_after_its_reset_when_the_batch_stops_during_it():
    events = []

    class Slow:
        def reset(self, fails):
            time.sleep(0.1 if fails else 0.5)
            events.append(("reset", 1 / (not fails)))

        def step(self, completion): ...

        def close(self):
            events.append("close")

    with pytest.raises(ZeroDivisionError):
        Scripted(Slow, max_failures=0).run_all(["a"], [{"fails": True}, {"fails": False}])
    assert events == ["close", ("reset", 1), "close"]


def test_failures_in_a_refill_are_a_share_of_the_whole_batch(faulty):
    script = Scripted(faulty, max_turns=1)
    script.envs.batch_episodes = 4
    assert len(script.run_all(["a"], [{"fault": "raise"}], 2)) == 2


def test_an_episode_ends_when_its_environment_has_had_its_time():
    def wait() -> None:
        time.sleep(0.3)

    episode = Scripted(tools=[wait], episode_seconds=0.55, max_failures=0).run(call("wait") * 5)
    assert episode.transcript["ending"] == "time" and observations(episode)[-1] == "Error: it took too long."
    assert episode.transcript["counts"]["tool_calls"] <= 2


@pytest.mark.parametrize(
    "result",
    [
        ("", float("nan")),
        ("", "high"),
        ("", 0, "yes"),
        ("lost", True),
        ("", True, 0.0),
        (1, 2, 3, 4, 5, 6),
        {"observation": "", "reward": 1},
    ],
)
def test_a_step_that_returns_nonsense_is_refused_by_name(result):
    class Odd:
        def step(self, completion):
            return result

    with pytest.raises(UserError, match="The environment Odd returned"):
        Scripted(Odd).run("a")


def test_a_batch_that_fails_waits_for_a_close_that_has_begun():
    has_begun, closed = threading.Event(), []

    class Slow:
        def reset(self, fails=False):
            self._fails = fails

        def step(self, completion):
            if self._fails and has_begun.wait(30):
                raise UserError("Stop.")
            return "", 0.0, True

        def close(self):
            if not self._fails:
                has_begun.set()
                time.sleep(0.3)
            closed.append(self._fails)

    with pytest.raises(UserError, match="Stop"):
        Scripted(Slow).run_all(["a"], [{"fails": False}, {"fails": True}])
    assert sorted(closed) == [False, True]
