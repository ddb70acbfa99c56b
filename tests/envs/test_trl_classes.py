"""Classes that were written for TRL's `environment_factory`, and the rewards that read them."""

import collections
import dataclasses
import itertools
import json
import threading
import types

import pytest

from jaxrl_llm import fit
from jaxrl_llm.envs import snapshots
from jaxrl_llm.errors import UserError
from jaxrl_llm.rewards.loading import load_rewards
from jaxrl_llm.rewards.of_episodes import environment_reward
from jaxrl_llm.rewards.scoring import close_rewards
from jaxrl_llm.rollouts.runner import EpisodeRunner
from jaxrl_llm.sampling.sampler import SamplingParams
from tests import episodes, tiny
from tests.envs.scripted import Scripted, call, observations

ADD = call("add", '{"amount": 2}')


class Tally:
    GOAL = 4

    def __init__(self):
        self.lock = threading.Lock()

    def reset(self, **row):
        self.total, self.seen, self.fields = row["start"] + 0, {(0, "a"): {1}}, sorted(row)
        return row.get("hint")

    def add(self, amount: int) -> int:
        """Add to the total.

        Args:
            amount: What to add.
        """
        if amount < 0:
            raise ValueError("only upwards")
        self.total += amount
        return self.total

    @property
    def gap(self):
        with self.lock:
            return self.GOAL - self.total


class Graded(Tally):
    async def get_reward(self):
        return None if self.total > 100 else 8 / self.total


def gaps(environments, **_):
    return [env.gap + 100 * isinstance(env, Graded) for env in environments]


def scripted(*given, **options):
    table = Scripted(*given, **options)
    table.envs.max_prompt_tokens = 2000
    return table


def scores(table, played, *functions):
    rewards = [*(load_rewards(functions) if functions else ()), environment_reward("sum", bool(functions))]
    for reward in rewards:
        reward.adapter.has_environments = True
    runner = EpisodeRunner(SamplingParams(max_new_tokens=1, samples=1), 0, 0, table.tokenizer, rewards, [])
    saved = [dataclasses.replace(x, transcript=json.loads(json.dumps(x.transcript))) for x in played]
    try:
        runner.assign(saved, runner.score(saved, runner.scoring()))
    finally:
        close_rewards(rewards)
    return [episode.reward for episode in saved]


def test_methods_are_tools_and_reset_gets_the_row_and_continues_the_prompt():
    episode = scripted(Tally).run(ADD, call("add", '{"amount": -1}'), "Done.", start=1, hint=" Now.", empty=None)
    assert [tool["function"]["name"] for tool in episode.row.columns["tools"]] == ["add"]
    assert episode.row.prompt == [{"role": "user", "content": "Go. Now."}]
    assert observations(episode) == ["3", "Error: ValueError: only upwards"]
    left = snapshots.Snapshot(episode.transcript["snapshot"])
    assert left.fields == ["empty", "hint", "prompt", "start"] and left.seen == {(0, "a"): {1}} and left.GOAL == 4


@pytest.mark.parametrize("reward", [gaps, f"{__file__}:gaps"], ids=["here", "in a worker"])
def test_a_reward_sees_what_its_own_episode_left_though_one_instance_played_them_all(reward):
    made = []
    table = scripted({"plain": lambda: made.append(1) or Tally(), "graded": Graded}, concurrency=1, max_failures=1)
    rows = [{"start": 0}, {"start": 1}, {"start": 6, "environment": "graded"}, {"start": None}, {"start": 2}]
    played = table.run_all([ADD, "Done."], rows)
    assert scores(table, played, reward) == [2, 1, 100 - 4 + 1, None, 0]
    assert len(made) == 3  # to read its tools, for the episodes, and after the reset that failed
    table.envs.registry.close()


def test_get_reward_scores_the_last_completion_however_the_episode_ends():
    table = scripted(Graded, max_turns=2, max_failures=1)
    assert table.run(ADD, "Done.", start=2).transcript["turn_rewards"] == [0, 2]
    assert table.run(ADD, ADD, start=4).transcript["turn_rewards"] == [0, 1]
    played = table.run_all(["Done."], [{"start": 1}, {"start": 101}, {"start": 0}])
    assert scores(table, played) == [8, None, 0] and played[2].transcript["counts"]["crashes"] == 1


def test_what_a_reward_cannot_see_is_refused(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", key := "0123456789abcdef")
    env, loop = Tally(), []
    loop.append(loop)
    vars(env).update(headers={"key": key}, loop=loop, words=["word"] * 30_000)
    left = snapshots.Snapshot(taken := snapshots.take(env))
    for name in ("lock", "add", "headers", "loop", "words"):
        with pytest.raises(UserError, match=f"A reward reads {name} of the environment Tally"):
            getattr(left, name, 0)
    assert key not in taken and not hasattr(left, "total")


def test_a_class_that_draws_its_own_task_gets_a_warning(caplog):
    class Drawn(Tally):
        def reset(self, numbers=itertools.count(), **_):  # noqa: B008
            return f" {next(numbers)}"

    assert {x.row.prompt[0]["content"] for x in scripted(Drawn).run_all(["a"], samples=2)} == {"Go. 0", "Go. 1"}
    assert "began differently" in caplog.text


def test_one_with_a_tool_named_step_is_taken_among_the_tools(caplog):
    class Stepper(Graded):
        def step(self, amount: int):
            """Go on.

            Args:
                amount: How far.
            """
            return self.add(amount)

    assert observations(scripted(tools=[Stepper]).run(call("step", '{"amount": 2}'), "Done.", start=1)) == ["3"]
    scripted(Stepper)
    assert "list it in env.tools" in caplog.text


class Named:
    def reset(self, seed):
        self.number = seed % 100
        return f"go {self.number}"

    def get_reward(self):
        return self.number


@pytest.mark.wide
def test_a_run_gives_rewards_the_environments_and_one_without_them_is_refused(model_folder, tmp_path):
    def number(environments, completions):
        return [
            env.number + len(completion[0]["content"])
            for env, completion in zip(environments, completions, strict=True)
        ]

    result = fit(episodes.config(model_folder, tmp_path / "run", steps=1, env__name=""), env=Named, rewards=[number])
    for episode in tiny.rollouts(result.workdir):
        own = int(
            tiny.tokenizer().decode(episode["prompt_ids"], skip_special_tokens=True).split()[1].removesuffix("a:")
        )
        assert episode["reward"] == 2 * own + len(episode["messages"][0]["content"])
    with pytest.raises(UserError, match=r"number can't be called .* 'environments'"):
        fit(episodes.config(model_folder, tmp_path / "other"), rewards=[number])
    with pytest.raises(UserError, match="last_number can't be called"):  # and the class gives no reward
        fit(episodes.config(model_folder, tmp_path / "bare", env__name="", reward__functions="last_number"), env=Tally)


def test_a_snapshots_containers_behave_as_the_instances_did_or_are_refused():
    counts, seen = collections.Counter(a=2), collections.defaultdict(list, a=[1])
    point, other = collections.namedtuple("Point", "x")(1), collections.defaultdict(lambda: 5)
    left = snapshots.Snapshot(snapshots.take(types.SimpleNamespace(counts=counts, seen=seen, point=point, other=other)))
    assert (left.counts["a"], left.counts["b"], left.seen["a"], left.seen["b"]) == (2, 0, [1], [])
    for name in ("point", "other"):
        with pytest.raises(UserError, match=f"A reward reads {name}"):
            getattr(left, name)
