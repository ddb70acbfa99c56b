"""What a bundled config fits to its own small task does not reach another."""

import json
import shlex

import pytest

from jaxrl_llm import fit, get_config
from jaxrl_llm.config.defaults import without_task_limits
from jaxrl_llm.config.flags import parse_flags
from jaxrl_llm.config.loading import bundled_configs, override
from tests import manual, tiny

LIMITS = "rollout.max_new_tokens batch.micro_tokens eval.max_rows data.shuffle".split()  # noqa: SIM905
LIMITS += ["env.max_turns", "env.turn_tokens", "env.observation_tokens"]
SMALL = [name for name in bundled_configs() if not name.endswith(("_h100", "_v5e", "_gsm8k"))]


def limits(config):
    return {name: config[name] for name in LIMITS}


@pytest.mark.parametrize("name", SMALL)
def test_other_data_gets_the_usual_limits(name):
    rules = {"env.max_turns": 6} if name == "wordle" else {"env.max_turns": 128} if name == "agent" else {}
    assert limits(override(get_config(name), {"data.train": "mine.jsonl"})) == limits(get_config()) | rules
    assert limits(get_config(name)) != limits(get_config())


@pytest.mark.parametrize("key", ["reward.functions", "env.name", "env.tools"])
def test_so_does_any_other_part_of_a_task(key):
    assert limits(override(get_config("grpo"), {key: "mine.py:mine"})) == limits(get_config())


def test_another_evaluation_set_is_used_whole_and_changes_nothing_in_training():
    config = override(get_config("wordle"), {"data.eval": "mine.jsonl"})
    assert limits(config) == limits(get_config("wordle")) | {"eval.max_rows": get_config().eval.max_rows}
    assert limits(without_task_limits(get_config("wordle"), "data.eval")) == limits(config)


def test_wordle_allows_six_guesses_whatever_the_words():
    assert override(get_config("wordle"), {"data.train": "mine.jsonl"}).env.max_turns == 6


def test_the_task_keeps_its_limits_and_a_set_key_wins_in_either_order():
    assert override(get_config("rloo"), {"model.name": "other", "data.eval": ""}).rollout.max_new_tokens == 12
    for order in (1, -1):
        changes = dict([("rollout.max_new_tokens", "12"), ("data.train", "mine.jsonl")][::order])
        assert override(get_config("grpo"), changes).rollout.max_new_tokens == 12


def test_rows_given_to_fit_are_not_cut_to_the_tasks_length(model_folder, tmp_path):
    config = tiny.change(get_config("grpo"), model__name=str(model_folder), workdir=str(tmp_path), steps=1)
    result = fit(config, train_data=[{"prompt": "a", "answer": "1"}])
    recorded = json.loads((tmp_path / "config.json").read_text())["config"]
    assert recorded["rollout"]["max_new_tokens"] == 256 and result.metrics[-1]["rollout/length/max"] > 12
    assert config.rollout.max_new_tokens == 12


def test_the_manuals_recipe_for_a_reward_model_has_a_kl_and_room_to_reply():
    [command] = [x for x in manual.commands("runs") if "reward.functions=runs/reward_model" in x]
    name, values = parse_flags(shlex.split(command)[2:])
    config = override(get_config(name), values)
    assert config.loss.beta > 0 and config.rollout.max_new_tokens == 256
