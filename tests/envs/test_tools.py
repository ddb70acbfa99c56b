"""Tools that need the main thread, and what rewards see of a tool's result."""

import asyncio
import concurrent.futures
import signal

import pytest

from jaxrl_llm import cli
from jaxrl_llm.envs import Call
from jaxrl_llm.envs.openenv import OpenEnv
from tests import tiny

TOOLS = """
import contextlib, re, signal, sqlite3, threading, time
from jaxrl_llm.envs import Call

database, calls = sqlite3.connect(":memory:"), []

@contextlib.contextmanager
def limit(seconds):
    def ring(*_):
        raise TimeoutError("too slow")
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    yield
    signal.alarm(0)

def catches() -> str:
    calls.append(1)
    try:
        with limit(0.05):
            re.match("(a+)+$", "a" * 60 + "b")
    except Exception as error:
        return f"{error} {len(calls)}"

def interrupted() -> str:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    time.sleep(60)

def unhandled() -> str:
    from signal import ITIMER_REAL, setitimer
    setitimer(ITIMER_REAL, 0.05)
    time.sleep(60)

def hangs() -> str:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.alarm(100)
    time.sleep(60)

async def awaited() -> int:
    with limit(9):
        return 41

def query() -> list:
    return database.execute("select 41").fetchall()

def plain() -> bool:
    return threading.current_thread() is threading.main_thread() and signal.SIGKILL

def fails() -> None:
    raise ValueError("no bolt")

def parse(completion):
    return [Call(name, {}) for name in completion.split()]

def seen(completions, **_):
    print("SEEN", [x["content"] for x in completions[0] if x["role"] == "tool"])
    return [0]

class Ledger:
    def reset(self):
        self.own = sqlite3.connect(":memory:")

    def step(self, completion):
        with limit(9):
            return "", self.own.execute("select 41").fetchone()[0], True

    def close(self):
        self.own.close()
        print("CLOSED")

class Shared:
    def step(self, completion):
        return "", database.execute("select 41").fetchone()[0], True

class Declared(Shared):
    needs_main_thread = True
"""


@pytest.fixture
def run_episode(model_folder, tmp_path, capsys):
    """`check` runs an episode whose first completion names the tools to call."""
    (file := tmp_path / "mine.py").write_text(TOOLS)
    (tmp_path / "rows.jsonl").write_text('{"question": "a"}')
    handler = signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def run(completion, env="", status=0, **changes):
        tools = ",".join(f"{file}:{name}" for name in dict.fromkeys(completion.split()))
        changes |= {"env__name": f"{file}:{env}"} if env else {"env__tools": tools, "env__parser": f"{file}:parse"}
        changes |= {"data__train": tmp_path / "rows.jsonl", "data__max_prompt_tokens": 700}
        changes |= {"rollout__max_new_tokens": 300, "batch__micro_tokens": 1024}
        changes |= {"reward__functions": f"{file}:seen", "reward__isolation": "none"}
        flags = [
            *tiny.command(model_folder, tmp_path / "run", **changes)[3:],
            "--completion",
            completion,
            "--completion",
            "",
        ]
        assert cli.main(["check", *flags]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    yield run
    signal.signal(signal.SIGALRM, handler)


def test_a_tools_alarm_bounds_it_and_never_reaches_the_trainer(run_episode):
    ctrl_c = signal.getsignal(signal.SIGINT)
    shown = run_episode("unhandled catches catches interrupted hangs", env__timeout_seconds=0.5)
    assert [line.partition("tool: ")[2] for line in shown.splitlines() if "  tool: " in line] == [
        "'Error: TimeoutError: its alarm went off'",
        "'too slow 1'",
        "'too slow 2'",
        "'Error: KeyboardInterrupt: '",
        "'Error: it took too long.'",
    ]
    assert signal.alarm(0) == 0 and signal.getsignal(signal.SIGINT) is ctrl_c


def test_rewards_get_lists_as_they_are_and_the_rest_as_str_while_the_model_gets_text(run_episode):
    shown = run_episode("awaited query plain fails")
    assert f"""SEEN {["41", [(41,)], "False", "{'error': 'no bolt'}"]}""" in shown
    assert "tool: '[[41]]'" in shown and "tool: 'false'" in shown and "tool: 'Error: ValueError: no bolt'" in shown


def test_an_environment_that_needs_the_main_thread_gets_it_or_is_refused(run_episode):
    assert all(text in run_episode("a", "Ledger") for text in ("Total reward: 41.0", "CLOSED"))
    assert "needs_main_thread = True" in run_episode("a", "Shared", status=2)
    assert "Total reward: 41.0" in run_episode("a", "Declared")
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        assert "needs the main thread" in other.submit(run_episode, "catches", status=2).result(60)


def test_an_openenv_servers_verdict_on_a_failed_call_is_kept():
    async def answer(kind, data):
        return {
            "observation": {"error": {"error_type": "execution_error", "message": "no"}},
            "reward": -1,
            "done": True,
        }

    (server := OpenEnv("http://unused", [], "", is_mcp=True))._ask = answer
    assert asyncio.run(server.step(Call("f", {})))[:3] == ("Error: no", -1, True)
